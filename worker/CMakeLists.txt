pkg_check_modules(IMAGES REQUIRED IMPORTED_TARGET GLOBAL libpng libjpeg zlib)
find_library(FREEIMAGE_LINK_LIBRARIES freeimage REQUIRED) # it has no file for pkg-config
find_path(FREEIMAGE_INCLUDE_DIRS FreeImage.h REQUIRED)
pkg_search_module(HDF5 REQUIRED hdf5-serial hdf5)

# The trainer is a user of the client like any other: it links it, and sees only its public header.
monsoon_module(worker USES mn_public_header $<LINK_ONLY:mn_client> mn_kernels mn_node mn_control
  mn_storage PkgConfig::LMDB PkgConfig::IMAGES)
monsoon_loads(mn_worker HDF5)
monsoon_loads(mn_worker FREEIMAGE)
# The one that scripts/package carries has its own libjpeg and zlib, which must not mix with ours.
set_property(SOURCE engine/data/image_other.c APPEND PROPERTY
  COMPILE_DEFINITIONS MN_FREEIMAGE_HAS_CODECS=$<BOOL:${MONSOON_CONDA_PREFIX}>)
