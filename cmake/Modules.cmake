# monsoon_module(NAME [SOURCES extra...] [USES targets...] [EXCLUDE regex])
#
# Makes the static library mn_NAME from the C files under the current folder. Its include path
# holds a link to that folder alone, so including a module that USES does not reach fails to compile.
function(monsoon_module name)
  cmake_parse_arguments(ARG "" "EXCLUDE" "SOURCES;USES" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
  if(ARG_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX "${ARG_EXCLUDE}")
  endif()
  set(view ${PROJECT_BINARY_DIR}/include/${name})
  file(MAKE_DIRECTORY ${view})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${view}/${name} SYMBOLIC)
  add_library(mn_${name} STATIC ${sources} ${ARG_SOURCES})
  target_include_directories(mn_${name} PUBLIC ${view})
  target_link_libraries(mn_${name} PUBLIC ${ARG_USES})
endfunction()
