cmake_minimum_required(VERSION 3.22)
project(monsoon VERSION 0.1.0 LANGUAGES C)

option(MONSOON_WERROR "Treat warnings as errors" OFF)
option(MONSOON_TESTS "Build the unit tests (needs cmocka)" OFF)
set(MONSOON_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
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

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
include(cmake/Modules.cmake)

foreach(folder base proto kernels client server scheduler worker cli)
  add_subdirectory(${folder})
endforeach()

if(MONSOON_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
