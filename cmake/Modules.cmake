# monsoon_show(TARGET SCOPE PATH)
#
# Lets TARGET include PATH, a folder or file named from the project's root, and nothing beside it.
function(monsoon_show target scope path)
  set(view ${PROJECT_BINARY_DIR}/include/${target})
  get_filename_component(parent ${view}/${path} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${path} ${view}/${path} SYMBOLIC)
  target_include_directories(${target} ${scope} ${view})
endfunction()

# monsoon_module(NAME [SOURCES extra...] [USES targets...] [EXCLUDE regex])
#
# Makes the static library mn_NAME from the C files under the current folder. It sees that folder
# and what it USES, so including any other module fails to compile.
function(monsoon_module name)
  cmake_parse_arguments(ARG "" "EXCLUDE" "SOURCES;USES" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
  if(ARG_EXCLUDE)
    list(FILTER sources EXCLUDE REGEX "${ARG_EXCLUDE}")
  endif()
  add_library(mn_${name} STATIC ${sources} ${ARG_SOURCES})
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  monsoon_show(mn_${name} PUBLIC ${folder})
  target_link_libraries(mn_${name} PUBLIC ${ARG_USES})
endfunction()

# monsoon_loads(TARGET PREFIX)
#
# Prepares TARGET to load, at first use, the library that pkg-config found as PREFIX: it gets the
# headers, and in MN_<PREFIX>_LIBRARY the name that a linker would have recorded. Packages
# learn of it from the global property MONSOON_LOADED_LIBRARIES.
function(monsoon_loads target prefix)
  list(GET ${prefix}_LINK_LIBRARIES 0 library)
  execute_process(COMMAND ${CMAKE_OBJDUMP} -p ${library} OUTPUT_VARIABLE headers
    COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX REPLACE ".*SONAME +([^\n]+).*" "\\1" soname "${headers}")
  target_compile_definitions(${target} PRIVATE MN_${prefix}_LIBRARY="${soname}")
  file(REAL_PATH ${library} library)
  get_filename_component(folder ${library} DIRECTORY)
  set_property(GLOBAL APPEND PROPERTY MONSOON_LOADED_LIBRARIES ${folder}/${soname})
  target_include_directories(${target} SYSTEM PRIVATE ${${prefix}_INCLUDE_DIRS})
endfunction()
