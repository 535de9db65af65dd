monsoon_module(model USES mn_public_header mn_kernels mn_transport)

set_source_files_properties(row_initializer.c PROPERTIES COMPILE_OPTIONS
  "-O3;-fopenmp-simd;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")
