# Programs that tests and benchmarks run as a job's tasks.
add_executable(table_task table_task.c)
add_executable(large_model ${PROJECT_SOURCE_DIR}/bench/large_model.c)
add_executable(serving ${PROJECT_SOURCE_DIR}/bench/serving.c)
foreach(name table_task large_model serving)
  target_link_libraries(${name} PRIVATE mn_client m)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
