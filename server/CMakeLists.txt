monsoon_module(server USES mn_model mn_node PkgConfig::XXHASH)
