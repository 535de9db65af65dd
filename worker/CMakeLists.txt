pkg_check_modules(LMDB REQUIRED IMPORTED_TARGET GLOBAL lmdb)

monsoon_module(worker USES mn_client PkgConfig::LMDB)
