pkg_check_modules(IMAGES REQUIRED IMPORTED_TARGET GLOBAL libpng libjpeg zlib)

monsoon_module(worker USES mn_client PkgConfig::LMDB PkgConfig::IMAGES)

# HDF5 is loaded at first use, by the name that a linker would have recorded.
pkg_search_module(HDF5 REQUIRED hdf5-serial hdf5)
list(GET HDF5_LINK_LIBRARIES 0 hdf5_library)
execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${hdf5_library} OUTPUT_VARIABLE hdf5_headers
  COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE ".*SONAME +([^\n]+).*" "\\1" hdf5_soname "${hdf5_headers}")
set_source_files_properties(caffe/hdf5_file.c PROPERTIES
  COMPILE_DEFINITIONS MN_HDF5_LIBRARY="${hdf5_soname}")
target_include_directories(mn_worker SYSTEM PRIVATE ${HDF5_INCLUDE_DIRS})
target_link_libraries(mn_worker PRIVATE ${CMAKE_DL_LIBS})
