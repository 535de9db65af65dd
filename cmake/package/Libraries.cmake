# Which libraries a file needs, and which Debian packages they come from.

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
