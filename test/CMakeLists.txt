pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# Helpers that several tests share; a test links only those that it calls.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(mn_test_support STATIC ${support_sources})
target_include_directories(mn_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(mn_test_support PUBLIC MN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(mn_test_support PUBLIC mn_bench PkgConfig::CMOCKA)

add_library(mn_test_filter OBJECT unit/filter.c)
target_link_libraries(mn_test_filter PRIVATE PkgConfig::CMOCKA)

file(GLOB unit_sources CONFIGURE_DEPENDS unit/*/test_*.c)
foreach(source ${unit_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE mn_test_filter mn_test_support)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()

# Our SIMD kernels follow oneDNN's limit, so these run the builds for older processors.
foreach(isa SSE41 AVX2)
  add_test(NAME test_cpu_kernels_${isa} COMMAND test_cpu_kernels)
  set_tests_properties(test_cpu_kernels_${isa} PROPERTIES
    TIMEOUT 300 ENVIRONMENT ONEDNN_MAX_CPU_ISA=${isa})
endforeach()

# Sets RESULT to the C files, under the folders that follow, in which a bug can be planted.
function(monsoon_files_with_planted_bugs result)
  list(TRANSFORM ARGN REPLACE ".+" "${PROJECT_SOURCE_DIR}/\\0/*.c" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources ${patterns})
  foreach(source ${sources})
    file(STRINGS ${source} hooks REGEX "MN_PLANTED\\(")
    if(hooks)
      list(APPEND found ${source})
    endif()
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

add_subdirectory(cuda)
add_subdirectory(fuzz)
add_subdirectory(library)
add_subdirectory(threads)
add_subdirectory(sim)
add_subdirectory(tasks)
