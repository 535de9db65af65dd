# Looks for all that the build needs before any of it is used, so that one message names all that is
# missing. The package names are Debian's, and are among those in scripts/packages.sh.
set(missing_packages)

# monsoon_needs(PACKAGE find_command arguments...)
macro(monsoon_needs package command)
  unset(found)
  cmake_language(CALL ${command} found ${ARGN} NO_CACHE)
  if(NOT found)
    list(APPEND missing_packages ${package})
  endif()
endmacro()

# monsoon_needs_module(PACKAGE names...): pkg-config must know one of the names.
function(monsoon_needs_module package)
  foreach(name ${ARGN})
    execute_process(COMMAND ${PKG_CONFIG_EXECUTABLE} --exists ${name} RESULT_VARIABLE status)
    if(status EQUAL 0)
      return()
    endif()
  endforeach()
  set(missing_packages ${missing_packages} ${package} PARENT_SCOPE)
endfunction()

# Without a compiler CMake would stop here, with a message about that alone.
if(NOT CMAKE_C_COMPILER AND "$ENV{CC}" STREQUAL "")
  monsoon_needs("gcc;libc6-dev;binutils" find_program NAMES cc gcc clang)
endif()
if(NOT missing_packages)
  enable_language(C)
endif()

find_package(PkgConfig QUIET)
if(NOT PKG_CONFIG_FOUND)
  list(APPEND missing_packages pkg-config)
  set(PKG_CONFIG_EXECUTABLE false)
endif()
monsoon_needs_module(libzmq3-dev libzmq)
monsoon_needs_module(libsodium-dev libsodium)
monsoon_needs_module(libssl-dev libssl)
monsoon_needs_module(libjansson-dev jansson)
monsoon_needs_module(libxxhash-dev libxxhash)
monsoon_needs_module(libprotobuf-c-dev libprotobuf-c)
monsoon_needs_module(liblmdb-dev lmdb)
monsoon_needs_module(libhdf5-dev hdf5-serial hdf5)
monsoon_needs_module(libjpeg-dev libjpeg)
monsoon_needs_module(libpng-dev libpng)
monsoon_needs_module(zlib1g-dev zlib)
monsoon_needs_module(libcurl4-openssl-dev libcurl)
monsoon_needs_module(libarchive-dev libarchive)
monsoon_needs_module(libexpat1-dev expat)
monsoon_needs_module(libmicrohttpd-dev libmicrohttpd)
monsoon_needs(libfreeimage-dev find_path FreeImage.h)
monsoon_needs(libprotobuf-dev find_path google/protobuf/descriptor.proto)
if(NOT PROTOC_C)
  monsoon_needs(protobuf-c-compiler find_program protoc-c)
endif()
if(NOT DNNL_INCLUDE_DIR)
  monsoon_needs(libdnnl-dev find_path dnnl.h)
endif()
find_file(MONSOON_CHART_JS NAMES chart.umd.min.js chart.umd.js chart.min.js
  PATHS /usr/share/javascript/chart.js /usr/share/nodejs/chart.js/dist
  DOC "Chart.js 3 or 4, as one script" NO_DEFAULT_PATH)
if(NOT MONSOON_CHART_JS)
  list(APPEND missing_packages libjs-chart.js)
endif()
if(SKBUILD)
  monsoon_needs(patchelf find_program patchelf)
endif()

execute_process(COMMAND ${PKG_CONFIG_EXECUTABLE} --modversion libcurl OUTPUT_VARIABLE curl_version
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(curl_version AND curl_version VERSION_LESS 7.75)
  message(FATAL_ERROR "monsoon needs libcurl 7.75 or later, which signs requests to S3, and this "
    "host has ${curl_version}. Put a newer one on PKG_CONFIG_PATH, or run scripts/package, which "
    "brings its own libraries.")
endif()

if(missing_packages)
  list(JOIN missing_packages " " missing_packages)
  message(FATAL_ERROR
    "monsoon cannot be built, because packages are missing. On Debian or Ubuntu, run:\n"
    "  sudo apt-get install --no-install-recommends ${missing_packages}\n"
    "Elsewhere install their equivalents; see docs/guides/install.md.")
endif()
