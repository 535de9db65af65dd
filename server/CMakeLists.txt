monsoon_module(server USES mn_client PkgConfig::XXHASH)

set_source_files_properties(row_math.c PROPERTIES COMPILE_OPTIONS
  "-O3;-fopenmp-simd;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")
