monsoon_module(client USES mn_model mn_control ${CMAKE_DL_LIBS})

# The public library. The linker takes from our archives only what monsoon.h leads to, and so needs
# none of the libraries behind the engine.
add_library(monsoon_library SHARED session/session.c reader/reader.c session/local_rows.c
  session/last_reads.c)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(monsoon_library PRIVATE mn_client)
target_link_options(monsoon_library PRIVATE
  LINKER:--version-script=${exports} LINKER:--as-needed LINKER:--gc-sections)
if(NOT MONSOON_SANITIZE)
  target_link_options(monsoon_library PRIVATE LINKER:--no-undefined)
endif()
set_target_properties(monsoon_library PROPERTIES OUTPUT_NAME monsoon VERSION ${PROJECT_VERSION}
  SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} LINK_DEPENDS ${exports})
