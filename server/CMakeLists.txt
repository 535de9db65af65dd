monsoon_module(server USES mn_client PkgConfig::XXHASH)
