pkg_check_modules(LMDB REQUIRED IMPORTED_TARGET GLOBAL lmdb)
pkg_check_modules(IMAGES REQUIRED IMPORTED_TARGET GLOBAL libpng libjpeg zlib)

monsoon_module(worker USES mn_client PkgConfig::LMDB PkgConfig::IMAGES)
