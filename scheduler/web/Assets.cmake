# libmicrohttpd is loaded when the first browser comes; the pages and Chart.js are embedded.
pkg_check_modules(MICROHTTPD REQUIRED libmicrohttpd)
monsoon_loads(mn_scheduler MICROHTTPD)

file(GLOB assets CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/assets/*)
set_source_files_properties(web/assets.c PROPERTIES
  COMPILE_DEFINITIONS
    "MN_ASSETS=\"${CMAKE_CURRENT_LIST_DIR}/assets\";MN_CHART_JS=\"${MONSOON_CHART_JS}\""
  OBJECT_DEPENDS "${assets};${MONSOON_CHART_JS}")
