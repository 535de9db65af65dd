monsoon_module(scheduler
  USES mn_model mn_node mn_control mn_storage PkgConfig::LMDB PkgConfig::XXHASH)
include(web/Assets.cmake)
