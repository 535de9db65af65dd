if(NOT TARGET monsoon_cuda)
  return()
endif()
enable_language(CXX)

# The stand-in answers to the names of the four libraries that it replaces. Sanitizers cannot
# follow its fibres; its guard pages watch the kernels instead.
set(standin_folder ${PROJECT_BINARY_DIR}/standin)
file(GLOB standin_sources CONFIGURE_DEPENDS standin/*.cpp)
add_library(cuda_standin MODULE ${standin_sources})
get_target_property(cuda_headers mn_cuda INTERFACE_SYSTEM_INCLUDE_DIRECTORIES)
target_include_directories(cuda_standin SYSTEM PRIVATE ${cuda_headers})
target_include_directories(cuda_standin PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_features(cuda_standin PRIVATE cxx_std_17)
target_compile_definitions(cuda_standin PRIVATE STANDIN_REAL_CUDNN="${CUDNN_LIBRARY}")
target_compile_options(cuda_standin PRIVATE -O2 -fopenmp-simd -fno-sanitize=all -fcf-protection=none
  -fno-strict-aliasing -Wall -Wextra $<$<BOOL:${MONSOON_WERROR}>:-Werror>)
target_link_options(cuda_standin PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/standin/versions.map)
set_target_properties(cuda_standin PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${standin_folder})
file(MAKE_DIRECTORY ${standin_folder})
foreach(name libcuda.so.1 libcudart.so.13 libcublas.so.13 libcudnn.so.9)
  file(CREATE_LINK libcuda_standin.so ${standin_folder}/${name} SYMBOLIC)
endforeach()

# All but test_gpu_plans take whatever GPU they find, so scripts/gpu-check runs them too.
add_executable(test_gpu_ops test_gpu_ops.c program.c)
add_executable(test_gpu_step test_gpu_step.c program.c)
add_executable(test_gpu_plans test_gpu_plans.c program.c)
add_executable(gpu_step ${PROJECT_SOURCE_DIR}/bench/gpu_step.c)
foreach(name test_gpu_ops test_gpu_step test_gpu_plans gpu_step)
  target_link_libraries(${name} PRIVATE mn_test_support)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_dependencies(${name} monsoon_cuda cuda_standin)
endforeach()

# standin_test(PROGRAM VARIANT [SETTING=value...]). A failed capture fails the test, unless the
# variant's name begins with no_.
function(standin_test program variant)
  add_test(NAME ${program}_${variant} COMMAND ${program})
  set(settings LD_LIBRARY_PATH=${standin_folder} MONSOON_CUDA_MODULE=$<TARGET_FILE:monsoon_cuda>
    MONSOON_TEST_GPU=1 XDG_CACHE_HOME=/dev/null ${ARGN})
  set_tests_properties(${program}_${variant} PROPERTIES TIMEOUT 300 ENVIRONMENT "${settings}")
  if(NOT variant MATCHES "^no_")
    set_tests_properties(${program}_${variant} PROPERTIES
      FAIL_REGULAR_EXPRESSION "without a CUDA graph")
  endif()
endfunction()

standin_test(test_gpu_ops lazy)
standin_test(test_gpu_step lazy)
standin_test(test_gpu_step unpinned STANDIN_REFUSE=pinning)
standin_test(test_gpu_step no_capture STANDIN_REFUSE=capture)
if(MONSOON_SANITIZE)
  return() # the rest would show a sanitizer little more of the module
endif()
standin_test(test_gpu_step eager STANDIN_SCHEDULE=eager)
standin_test(test_gpu_step no_graphs STANDIN_REFUSE=graphs STANDIN_SCHEDULE=eager)
standin_test(test_gpu_ops unfused STANDIN_SCHEDULE=eager STANDIN_GPUS=a100
  STANDIN_REFUSE=fusion,normalization)
standin_test(test_gpu_ops own_kernels STANDIN_REFUSE=convolution,normalization)
standin_test(test_gpu_plans h100 STANDIN_DRY=1 STANDIN_GPUS=h100)
standin_test(test_gpu_plans a100 STANDIN_DRY=1 STANDIN_GPUS=a100)
standin_test(test_layers standin)
standin_test(test_layer_gradients standin STANDIN_SCHEDULE=eager)

# The module with its planted bugs (lib/base/planted.h), which test/e2e/gpu/test_gpu.py expects the
# programs above to find.
monsoon_files_with_planted_bugs(planted_sources kernels/cuda)
add_library(cuda_with_bugs MODULE ${planted_sources} ${PROJECT_SOURCE_DIR}/kernels/cuda/module.c)
target_compile_definitions(cuda_with_bugs PRIVATE MN_HAS_PLANTED_BUGS)
target_link_libraries(cuda_with_bugs PRIVATE mn_cuda)
set_target_properties(cuda_with_bugs PROPERTIES EXPORT_COMPILE_COMMANDS OFF
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
