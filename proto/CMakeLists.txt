pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET GLOBAL libprotobuf-c)
find_program(PROTOC_C protoc-c REQUIRED)

set(generated_root ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated_root})
file(GLOB schemas CONFIGURE_DEPENDS *.proto)
foreach(schema ${schemas})
  get_filename_component(name ${schema} NAME_WE)
  set(stem ${generated_root}/proto/${name}.pb-c)
  add_custom_command(OUTPUT ${stem}.c ${stem}.h
    COMMAND ${PROTOC_C} --proto_path=${PROJECT_SOURCE_DIR} --proto_path=${PROTOBUF_C_INCLUDEDIR}
            --c_out=${generated_root} ${schema}
    DEPENDS ${schemas})
  list(APPEND generated ${stem}.c ${stem}.h)
endforeach()

monsoon_module(proto SOURCES ${generated} USES mn_base PkgConfig::PROTOBUF_C)
target_include_directories(mn_proto SYSTEM PUBLIC ${generated_root})
