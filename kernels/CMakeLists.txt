monsoon_module(kernels EXCLUDE "^(cpu/simd|cuda)/" USES mn_base mn_public_header)

find_package(OpenMP REQUIRED COMPONENTS C)
target_link_libraries(mn_kernels PRIVATE OpenMP::OpenMP_C m)

# Debian's CMake package for oneDNN asks for OpenCL's development files, which we do not need.
find_path(DNNL_INCLUDE_DIR dnnl.h REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)
target_include_directories(mn_kernels SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
target_link_libraries(mn_kernels PRIVATE ${DNNL_LIBRARY})

# Builds cpu/simd for one instruction set; the remaining arguments are its compiler flags.
function(monsoon_simd isa title lanes)
  file(GLOB sources CONFIGURE_DEPENDS cpu/simd/*.c)
  add_library(mn_simd_${isa} OBJECT ${sources})
  target_include_directories(mn_simd_${isa} PRIVATE ${PROJECT_BINARY_DIR}/include/mn_kernels)
  target_link_libraries(mn_simd_${isa} PRIVATE mn_base)
  target_compile_definitions(mn_simd_${isa} PRIVATE
    MN_ISA=${isa} MN_ISA_NAME="${title}" MN_LANES=${lanes})
  target_compile_options(mn_simd_${isa} PRIVATE
    -fopenmp-simd -ffp-contract=fast -fno-math-errno -fno-trapping-math -fno-signed-zeros ${ARGN})
  if(NOT MONSOON_SANITIZE)
    target_compile_options(mn_simd_${isa} PRIVATE -O3)
  endif()
  target_sources(mn_kernels PRIVATE $<TARGET_OBJECTS:mn_simd_${isa}>)
endfunction()

monsoon_simd(baseline "128-bit vectors" 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  monsoon_simd(avx2 AVX2 8 -march=x86-64-v3)
  monsoon_simd(avx512 AVX-512 16 -march=x86-64-v4 -mprefer-vector-width=512)
endif()

set_source_files_properties(optimizers/optimizer.c optimizers/damping.c optimizers/outer_step.c
  codec.c PROPERTIES COMPILE_OPTIONS
  "-O3;-fopenmp-simd;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")

add_subdirectory(cuda)
