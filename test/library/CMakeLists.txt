# Programs that use only the public header and the shared library, for test/e2e/python/test_library.py.
function(library_user name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/client)
  target_link_libraries(${name} PRIVATE monsoon_library m ${CMAKE_DL_LIBS})
endfunction()

library_user(logistic ${PROJECT_SOURCE_DIR}/examples/logistic/logistic.c)
library_user(scenes scenes.c scenes_alone.c scenes_together.c)
library_user(starved starved.c)
