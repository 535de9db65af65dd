file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(mn_simulator OBJECT ${sources})
target_include_directories(mn_simulator PRIVATE ..)
target_link_libraries(mn_simulator PUBLIC mn_cli)

add_executable(simulator)
target_link_libraries(simulator PRIVATE mn_simulator)
add_test(NAME simulator COMMAND simulator --seeds 1000)
add_test(NAME simulator_own_data COMMAND simulator --own-data --seeds 500)
if(MONSOON_SANITIZE)
  return()
endif()
add_test(NAME simulator_large COMMAND simulator --large)

# plant_bug(NAME FILE GOOD BAD [FLAG]): a simulator in which FILE has BAD for GOOD must find a
# failing seed.
function(plant_bug name file good bad)
  set(source ${PROJECT_SOURCE_DIR}/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} text)
  string(FIND "${text}" "${good}" at)
  if(at EQUAL -1)
    message(FATAL_ERROR "To plant the bug ${name}, ${file} must contain: ${good}")
  endif()
  string(REPLACE "${good}" "${bad}" text "${text}")
  file(GENERATE OUTPUT ${name}.c CONTENT "${text}")
  add_executable(simulator_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.c)
  set_target_properties(simulator_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(simulator_${name} PRIVATE mn_simulator)
  add_test(NAME simulator_${name} COMMAND simulator_${name} --seeds 10000 ${ARGN})
  set_tests_properties(simulator_${name} PROPERTIES PASS_REGULAR_EXPRESSION "^seed [0-9]+ failed")
endfunction()

plant_bug(no_fencing server/shard.c
  "sender->generation == shard->generation" "sender->generation <= shard->generation")
plant_bug(no_wait_for_backup server/dense/service.c
  "mn_forwarder_hold(shard->forwarder, outbox, first_reply)" "(void)first_reply")
plant_bug(old_leases_count scheduler/training/crew.c
  "report->generation >= job->map->message.term" "report->generation > 0")
plant_bug(no_fresh_window client/exchange/exchange.c
  "if (!is_harmless) return true" "if (!is_harmless) return false")
plant_bug(reuse_of_begun_tickets scheduler/training/ledger.c
  "unseat(ledger, rank, true)" "unseat(ledger, rank, false)" --own-data)
plant_bug(rebuild_without_weights client/task/rebuild.c
  "if (code == MN_OK && offers_weights) mn_exchange_offer" "if (false) mn_exchange_offer" --own-data)
plant_bug(rebuild_without_rows client/task/rebuild.c
  "if (push->rows) mn_rows_unpack" "if (false) mn_rows_unpack" --own-data)
plant_bug(no_reservations scheduler/queue/planner.c
  "-1, room->worker->reserved" "0, room->worker->reserved")
