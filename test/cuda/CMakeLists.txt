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

# planted_bug(NAME FILE RIGHT WRONG) builds the module with one mistake, which test/e2e/gpu/test_gpu.py
# expects the programs above to find.
function(planted_bug name file right wrong)
  set(original ${PROJECT_SOURCE_DIR}/kernels/cuda/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} text)
  string(REPLACE "${right}" "${wrong}" changed "${text}")
  if(changed STREQUAL text)
    message(FATAL_ERROR "Cannot plant ${name}: ${file} no longer has \"${right}\"")
  endif()
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${name}.new "${changed}")
  configure_file(${CMAKE_CURRENT_BINARY_DIR}/${name}.new ${name}.c COPYONLY)
  add_library(${name} MODULE
    ${CMAKE_CURRENT_BINARY_DIR}/${name}.c ${PROJECT_SOURCE_DIR}/kernels/cuda/module.c)
  target_compile_options(${name} PRIVATE -w)
  target_link_libraries(${name} PRIVATE mn_cuda)
  set_target_properties(${name} PROPERTIES PREFIX "" EXPORT_COMPILE_COMMANDS OFF
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/planted)
endfunction()

planted_bug(weights_not_awaited uploads.c
  "if (bucket->first_op > op) return;" "if (bucket->first_op + 1 > op) return;")
planted_bug(inputs_not_awaited uploads.c
  "cudaStreamWaitEvent(gpu->compute, uploads->landed, cudaEventWaitDefault)" "cudaSuccess")
planted_bug(gradient_sent_early downloads.c
  "mn_gpu_order(gpu, gpu->compute, gpu->download)" "mn_gpu_order(gpu, gpu->upload, gpu->download)")
planted_bug(gradient_not_awaited downloads.c
  "cudaEventSynchronize(bucket->delivered)" "cudaSuccess")
planted_bug(stream_not_joined downloads.c "mn_gpu_order(gpu, gpu->download, gpu->compute)" "")
planted_bug(leading_dimension_swapped ops/algebra.c
  "CUBLAS_OP_N, (int)matrix->strides[0]" "CUBLAS_OP_N, (int)matrix->shape.dims[0]")
planted_bug(batch_frozen_by_capture executable.c
  "mn_uploads_queue_start("
  "cudaMemsetAsync(placement->step, executable->values->batch, 1, gpu->compute); mn_uploads_queue_start(")
planted_bug(allocation_in_capture executable.c
  "mn_uploads_queue_start(" "mn_memory_new(&executable->placement.memory, 4); mn_uploads_queue_start(")
planted_bug(host_reads_device_memory downloads.c
  "*(volatile uint64_t *)placement->fault" "placement->step->is_partial")
