# libmicrohttpd is loaded when the first browser comes; the pages and Chart.js are embedded.
pkg_check_modules(MICROHTTPD REQUIRED libmicrohttpd)
monsoon_loads(mn_scheduler MICROHTTPD)

find_file(MONSOON_CHART_JS NAMES chart.umd.min.js chart.umd.js chart.min.js
  PATHS /usr/share/javascript/chart.js /usr/share/nodejs/chart.js/dist
  DOC "Chart.js 3 or 4, as one script" NO_DEFAULT_PATH)
if(NOT MONSOON_CHART_JS)
  message(FATAL_ERROR
    "The dashboard needs Chart.js: install libjs-chart.js, or give -DMONSOON_CHART_JS=FILE")
endif()

file(GLOB assets CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/assets/*)
set_source_files_properties(web/assets.c PROPERTIES
  COMPILE_DEFINITIONS
    "MN_ASSETS=\"${CMAKE_CURRENT_LIST_DIR}/assets\";MN_CHART_JS=\"${MONSOON_CHART_JS}\""
  OBJECT_DEPENDS "${assets};${MONSOON_CHART_JS}")
