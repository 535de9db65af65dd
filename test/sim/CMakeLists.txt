file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(mn_simulator OBJECT ${sources})
target_include_directories(mn_simulator PRIVATE ..)
target_link_libraries(mn_simulator PUBLIC mn_cli)

add_executable(simulator)
target_link_libraries(simulator PRIVATE mn_simulator)
add_test(NAME simulator COMMAND simulator --seeds 1000)
add_test(NAME simulator_own_data COMMAND simulator --own-data --seeds 500)
add_test(NAME simulator_local_steps COMMAND simulator --local-steps --seeds 500)
add_test(NAME simulator_local_steps_own_data COMMAND simulator --local-steps --own-data --seeds 300)
if(MONSOON_SANITIZE)
  return()
endif()
add_test(NAME simulator_large_async COMMAND simulator --workers 1000 --steps 8)
add_test(NAME simulator_large_sync COMMAND simulator --workers 1000 --steps 8 --sync)
add_test(NAME simulator_large_bits COMMAND simulator --workers 100 --steps 8 --sync --seeds 3)

# With each planted bug (lib/base/planted.h), the simulator must find a seed that fails. These
# builds of the files that have one take the place of the libraries' ones.
monsoon_files_with_planted_bugs(planted_sources client lib/model scheduler server)
add_executable(simulator_with_bugs ${planted_sources})
target_compile_definitions(simulator_with_bugs PRIVATE MN_HAS_PLANTED_BUGS)
set_target_properties(simulator_with_bugs PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(simulator_with_bugs PRIVATE mn_simulator)

function(expect_to_catch bug)
  add_test(NAME simulator_${bug} COMMAND simulator_with_bugs --seeds 10000 ${ARGN})
  set_tests_properties(simulator_${bug} PROPERTIES
    ENVIRONMENT MN_PLANTED_BUG=${bug} PASS_REGULAR_EXPRESSION "seed [0-9]+ failed")
endfunction()

foreach(bug no_fencing no_wait_for_backup old_leases_count no_fresh_region no_reservations)
  expect_to_catch(${bug})
endforeach()
foreach(bug rebuild_without_weights rebuild_without_rows settlement_drops_all commit_of_rows_first)
  expect_to_catch(${bug} --own-data)
endforeach()
expect_to_catch(tickets_done_when_sent --local-steps)
