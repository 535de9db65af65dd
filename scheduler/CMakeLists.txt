monsoon_module(scheduler USES mn_client mn_storage PkgConfig::LMDB PkgConfig::XXHASH)
include(web/Assets.cmake)
