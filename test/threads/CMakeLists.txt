# The program with ThreadSanitizer in the code that our own threads share. These objects take the
# place of the libraries' ones, so the rest is not compiled twice.
file(GLOB threaded_sources CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/cli/main.c
  ${PROJECT_SOURCE_DIR}/client/*/*.c
  ${PROJECT_SOURCE_DIR}/lib/node/*.c
  ${PROJECT_SOURCE_DIR}/lib/base/background.c
  ${PROJECT_SOURCE_DIR}/lib/base/thread_pool.c
  ${PROJECT_SOURCE_DIR}/lib/transport/io_threads.c
  ${PROJECT_SOURCE_DIR}/proto/message.c
  ${PROJECT_SOURCE_DIR}/scheduler/charts/chart_store.c
  ${PROJECT_SOURCE_DIR}/scheduler/daemon.c
  ${PROJECT_SOURCE_DIR}/scheduler/artifacts/*.c
  ${PROJECT_SOURCE_DIR}/server/checkpoints/disk.c
  ${PROJECT_SOURCE_DIR}/server/checkpoints/checkpointer.c
  ${PROJECT_SOURCE_DIR}/server/checkpoints/part_*.c
  ${PROJECT_SOURCE_DIR}/worker/engine/data/feed.c
  ${PROJECT_SOURCE_DIR}/worker/engine/data/lmdb_reader.c
  ${PROJECT_SOURCE_DIR}/worker/engine/data/prefetcher.c
  ${PROJECT_SOURCE_DIR}/worker/runner/log_sender.c
  ${PROJECT_SOURCE_DIR}/worker/runner/runner.c
  ${PROJECT_SOURCE_DIR}/lib/storage/parallel.c)
add_executable(monsoon_threads EXCLUDE_FROM_ALL ${threaded_sources})
target_compile_options(monsoon_threads PRIVATE -fsanitize=thread -O1)
target_link_libraries(monsoon_threads PRIVATE mn_bench -fsanitize=thread)
set_target_properties(monsoon_threads PROPERTIES OUTPUT_NAME monsoon EXPORT_COMPILE_COMMANDS OFF)
