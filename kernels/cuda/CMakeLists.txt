# The CUDA module, libmonsoon_cuda.so. It is built if nvcc, cuBLAS and cuDNN are found.
option(MONSOON_CUDA "Build the CUDA module if the toolkit is found" ON)
if(NOT MONSOON_CUDA)
  return()
endif()

find_package(CUDAToolkit 13 QUIET)
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h
  HINTS ${CUDNN_ROOT}/include ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9
  HINTS ${CUDNN_ROOT}/lib ${CUDAToolkit_LIBRARY_DIR})
find_program(NVCC_HOST_COMPILER g++)
if(NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cublas OR NOT CUDAToolkit_FOUND)
  message(STATUS "No CUDA 13 toolkit with cuBLAS: building without GPU support")
  return()
elseif(NOT NVCC_HOST_COMPILER)
  message(STATUS "No g++, which nvcc needs: building without GPU support")
  return()
elseif(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
  message(STATUS "No cuDNN 9 (CUDNN_ROOT can name its folder): building without GPU support")
  return()
endif()

# Code for one GPU runs on later ones of its major version. The driver compiles it for the others.
set(MONSOON_CUDA_ARCHITECTURES "75;80;90" CACHE STRING
  "Compute capabilities to compile for; newer GPUs compile the last when they first start")
set(nvcc_flags -std=c++17 -O2 -Xcompiler=-fPIC,-fvisibility=hidden)
foreach(architecture ${MONSOON_CUDA_ARCHITECTURES})
  list(APPEND nvcc_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET MONSOON_CUDA_ARCHITECTURES -1 newest)
list(APPEND nvcc_flags -gencode=arch=compute_${newest},code=compute_${newest})
if(MONSOON_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings)
endif()

# One rule does for one file, and spares every configuration CMake's slow probe of nvcc.
set(kernels_object ${CMAKE_CURRENT_BINARY_DIR}/kernels.o)
add_custom_command(OUTPUT ${kernels_object}
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${nvcc_flags} -I${PROJECT_SOURCE_DIR}
    -MD -MF kernels.d -c ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu -o ${kernels_object}
  DEPENDS kernels.cu
  DEPFILE ${CMAKE_CURRENT_BINARY_DIR}/kernels.d
  COMMENT "Compiling the CUDA kernels")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/module\\.c$")
add_library(mn_cuda STATIC ${sources} ${kernels_object})
target_include_directories(mn_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_INCLUDE_DIR})
target_link_libraries(mn_cuda PUBLIC mn_kernels CUDA::cudart CUDA::cublas ${CUDNN_LIBRARY} stdc++)
# LD_LIBRARY_PATH goes before the folders that the build used.
target_link_options(mn_cuda INTERFACE
  LINKER:--as-needed,--no-undefined,--enable-new-dtags)

add_library(monsoon_cuda MODULE module.c)
target_link_libraries(monsoon_cuda PRIVATE mn_cuda)
set_target_properties(monsoon_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
