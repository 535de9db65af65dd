# Which libraries a file needs, and which packages they come from.

# The sonames that FILE itself asks for.
function(monsoon_needed file result)
  execute_process(COMMAND ${CMAKE_OBJDUMP} -p "${file}" OUTPUT_VARIABLE headers
    COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "NEEDED +[^\n]+" names "${headers}")
  list(TRANSFORM names REPLACE "NEEDED +" "")
  set(${result} ${names} PARENT_SCOPE)
endfunction()

# The paths of all that the program and the library link or load, and of all that those link.
function(monsoon_all_libraries result)
  execute_process(COMMAND ldd ${built_files} ${loaded_libraries} OUTPUT_VARIABLE listing
    COMMAND_ERROR_IS_FATAL ANY)
  if(listing MATCHES "([^\t]+) => not found")
    message(FATAL_ERROR "The build needs ${CMAKE_MATCH_1}, which is no longer there")
  endif()
  string(REGEX MATCHALL "=> [^\n]+ \\(0x" paths "${listing}")
  list(TRANSFORM paths REPLACE "^=> (.*) \\(0x$" "\\1")
  set(found)
  foreach(path ${loaded_libraries} ${paths})
    get_filename_component(name "${path}" NAME)
    if(NOT seen_${name})
      set(seen_${name} ON)
      list(APPEND found "${path}")
    endif()
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# The package that installed FILE, as the list of its name, version, source and the source's version.
# It is empty if dpkg does not know the file.
function(monsoon_package_of file result)
  file(REAL_PATH "${file}" file)
  # With /lib a link to /usr/lib, dpkg knows a file by only one of its two names.
  string(REGEX REPLACE "^/usr/" "/" alias "${file}")
  execute_process(COMMAND dpkg-query --search "${file}" "${alias}" OUTPUT_VARIABLE owner ERROR_QUIET)
  set(package)
  if(owner MATCHES "^([^ ]+): ")
    execute_process(COMMAND dpkg-query --show
      "--showformat=\${Package};\${Version};\${source:Package};\${source:Version}" ${CMAKE_MATCH_1}
      OUTPUT_VARIABLE package COMMAND_ERROR_IS_FATAL ANY)
  endif()
  set(${result} "${package}" PARENT_SCOPE)
endfunction()

# The package that installed FILE in the conda prefix, as the list of its name, source and version,
# and its licence's text. It may be one that pip has put there.
function(monsoon_conda_package_of file result licence)
  file(REAL_PATH "${file}" file)
  file(REAL_PATH "${conda_prefix}" prefix)
  file(RELATIVE_PATH file "${prefix}" "${file}")
  file(GLOB records "${prefix}/conda-meta/*.json")
  execute_process(COMMAND grep -lF "\"${file}\"" ${records} OUTPUT_VARIABLE record
    OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(record)
    file(READ "${record}" record)
    foreach(field name version build license extracted_package_dir)
      string(JSON ${field} GET "${record}" ${field})
    endforeach()
    set(source conda-forge)
    set(text "${name} ${version} (${build}) from conda-forge is under this licence: ${license}\n")
    file(GLOB_RECURSE files "${extracted_package_dir}/info/licenses/*"
      "${extracted_package_dir}/share/licenses/*")
  else()
    get_filename_component(base "${file}" NAME)
    file(GLOB records "${prefix}/lib/python*/site-packages/*.dist-info/RECORD")
    execute_process(COMMAND grep -lF "/${base}," ${records} OUTPUT_VARIABLE record
      OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCH "^(.*/([^/]+)-([^/]+)\\.dist-info)/RECORD$" record "${record}")
    set(name ${CMAKE_MATCH_2})
    set(version ${CMAKE_MATCH_3})
    set(source PyPI)
    set(text "")
    file(GLOB files "${CMAKE_MATCH_1}/LICENSE*" "${prefix}/share/doc/onednn/THIRD-PARTY*")
  endif()
  foreach(path ${files})
    file(READ "${path}" more)
    string(APPEND text "\n${more}")
  endforeach()
  set(${result} ${name} ${source} ${version} PARENT_SCOPE)
  set(${licence} "${text}" PARENT_SCOPE)
endfunction()

# A .deb's Depends field. dpkg-shlibdeps would miss the libraries that are loaded at first use, and
# would add those of the optional CUDA module.
function(monsoon_debian_dependencies result)
  set(direct ${loaded_libraries})
  list(TRANSFORM direct REPLACE ".*/" "")
  foreach(file ${built_files})
    monsoon_needed("${file}" names)
    list(APPEND direct ${names})
  endforeach()
  monsoon_all_libraries(paths)
  set(dependencies)
  foreach(path ${paths})
    get_filename_component(name "${path}" NAME)
    list(FIND direct ${name} index)
    if(index EQUAL -1)
      continue()
    endif()
    monsoon_package_of("${path}" package)
    if(NOT package)
      message(FATAL_ERROR "A .deb cannot depend on ${path}, which no Debian package installed. "
        "`cpack -G TGZ` makes a tarball that carries it.")
    endif()
    list(POP_FRONT package name version)
    string(REGEX REPLACE "-[^-]*$" "" upstream_version ${version})
    list(APPEND dependencies "${name} (>= ${upstream_version})")
  endforeach()
  list(REMOVE_DUPLICATES dependencies)
  list(SORT dependencies)
  list(JOIN dependencies ", " dependencies)
  set(${result} "${dependencies}" PARENT_SCOPE)
endfunction()
