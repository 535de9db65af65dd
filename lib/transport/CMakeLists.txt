pkg_check_modules(ZMQ REQUIRED IMPORTED_TARGET GLOBAL libzmq)
pkg_check_modules(SODIUM REQUIRED IMPORTED_TARGET GLOBAL libsodium)

monsoon_module(transport USES mn_proto PkgConfig::ZMQ PkgConfig::JANSSON PkgConfig::SODIUM)
