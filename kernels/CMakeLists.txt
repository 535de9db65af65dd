monsoon_module(kernels USES mn_base)

find_package(OpenMP REQUIRED COMPONENTS C)
target_link_libraries(mn_kernels PRIVATE OpenMP::OpenMP_C m)
