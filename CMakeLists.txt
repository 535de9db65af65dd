cmake_minimum_required(VERSION 3.22)
# The one place for the version: the program, the library and every package take it from here.
project(monsoon VERSION 0.2.0 LANGUAGES NONE
  DESCRIPTION "Parameter-server training for Caffe nets, PyTorch models and sparse tables")

option(MONSOON_WERROR "Treat warnings as errors" OFF)
option(MONSOON_TESTS "Build the unit tests (needs cmocka)" OFF)
set(MONSOON_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
include(cmake/Dependencies.cmake)
include(GNUInstallDirs)

# Assertions guard invariants and stay on in every build.
set(CMAKE_C_FLAGS_RELEASE "-O2 -g1")
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE MN_VERSION="${PROJECT_VERSION}")
set(warnings -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla)
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
  list(APPEND warnings -Wno-format-truncation) # messages are cut to size on purpose
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${warnings}>")
if(MONSOON_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-Werror>)
endif()
if(MONSOON_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=${MONSOON_SANITIZE};-fno-sanitize-recover=all;-O1>")
  add_link_options(-fsanitize=${MONSOON_SANITIZE})
endif()

find_package(Threads REQUIRED)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(LMDB REQUIRED IMPORTED_TARGET lmdb)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
include(cmake/Modules.cmake)

# The public header alone: all of the client that the daemons see.
add_library(mn_public_header INTERFACE)
monsoon_show(mn_public_header INTERFACE client/monsoon.h)

foreach(folder lib/base proto kernels lib/storage lib/transport lib/model lib/node lib/control
    client server scheduler worker cli bench/harness)
  add_subdirectory(${folder})
endforeach()

# The way from the installed program to the CUDA module.
file(RELATIVE_PATH program_to_modules ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/monsoon)
set_property(SOURCE kernels/cuda_loader.c TARGET_DIRECTORY mn_kernels APPEND PROPERTY
  COMPILE_DEFINITIONS MN_MODULE_FOLDER="${program_to_modules}")

include(cmake/Install.cmake)

if(MONSOON_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
