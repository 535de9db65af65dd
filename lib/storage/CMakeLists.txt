pkg_check_modules(EXPAT REQUIRED IMPORTED_TARGET GLOBAL expat)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET GLOBAL libcrypto)
pkg_check_modules(CURL REQUIRED libcurl)
pkg_check_modules(ARCHIVE REQUIRED libarchive)

monsoon_module(storage USES mn_base PkgConfig::CRYPTO PkgConfig::EXPAT PkgConfig::JANSSON PkgConfig::XXHASH)
monsoon_loads(mn_storage CURL)
monsoon_loads(mn_storage ARCHIVE)
