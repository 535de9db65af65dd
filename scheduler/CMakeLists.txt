monsoon_module(scheduler USES mn_client PkgConfig::LMDB PkgConfig::XXHASH)
