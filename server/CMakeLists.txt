monsoon_module(server USES mn_model mn_node PkgConfig::XXHASH)

set_source_files_properties(rows/row_initializer.c PROPERTIES COMPILE_OPTIONS
  "-O3;-fopenmp-simd;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")
