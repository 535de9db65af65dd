monsoon_module(server USES mn_model mn_node PkgConfig::LMDB PkgConfig::XXHASH)

set_source_files_properties(rows/row_form.c PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd")
