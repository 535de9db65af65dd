monsoon_module(cli EXCLUDE "^main\\.c$" USES mn_client mn_server mn_scheduler mn_worker)

add_executable(monsoon main.c)
target_link_libraries(monsoon PRIVATE mn_cli)
set_target_properties(monsoon PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(TARGET monsoon_cuda)
  add_dependencies(monsoon monsoon_cuda)
endif()

get_property(sonames GLOBAL PROPERTY MONSOON_LOADED_LIBRARIES)
list(TRANSFORM sonames REPLACE "^.*/(.*)$" "\"\\1\"")
list(JOIN sonames "," sonames)
set_property(SOURCE doctor.c PROPERTY COMPILE_DEFINITIONS MN_LOADED_LIBRARIES=${sonames})
