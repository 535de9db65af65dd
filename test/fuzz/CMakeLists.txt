# Every build compiles the targets, so that they cannot rot. They become programs in a Clang build
# with -DMONSOON_SANITIZE=address,undefined,fuzzer-no-link.
file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz_*.c)
if(MONSOON_SANITIZE MATCHES "fuzzer-no-link")
  foreach(source ${fuzz_sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source} fuzz.c)
    target_link_libraries(${name} PRIVATE mn_cli -fsanitize=fuzzer)
  endforeach()
else()
  add_library(mn_fuzz_targets OBJECT ${fuzz_sources} fuzz.c)
  target_link_libraries(mn_fuzz_targets PRIVATE mn_cli)
endif()
