pkg_check_modules(ZMQ REQUIRED IMPORTED_TARGET GLOBAL libzmq)
pkg_check_modules(SODIUM REQUIRED IMPORTED_TARGET GLOBAL libsodium)
pkg_check_modules(SSL REQUIRED IMPORTED_TARGET GLOBAL libssl libcrypto)

monsoon_module(transport USES mn_proto PkgConfig::ZMQ PkgConfig::JANSSON PkgConfig::SODIUM
  PkgConfig::SSL)
