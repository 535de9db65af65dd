# What `cmake --install` installs, and so what the packages and the wheel hold. No installed file
# but the systemd units names the prefix, so the tree can be moved.
set(module_folder ${CMAKE_INSTALL_LIBDIR}/monsoon)

# The scripts beside this file run at install or packing time, and learn of the build from this one.
get_property(loaded_libraries GLOBAL PROPERTY MONSOON_LOADED_LIBRARIES)
set(facts ${PROJECT_BINARY_DIR}/package/Facts.cmake)
file(GENERATE OUTPUT ${facts} CONTENT "
set(program \"${CMAKE_INSTALL_BINDIR}/monsoon\")
set(library \"${CMAKE_INSTALL_LIBDIR}/$<TARGET_FILE_NAME:monsoon_library>\")
set(module_folder \"${module_folder}\")
set(licence_folder \"${CMAKE_INSTALL_DOCDIR}/licenses\")
set(loaded_libraries \"${loaded_libraries}\")
set(built_files \"$<TARGET_FILE:monsoon>;$<TARGET_FILE:monsoon_library>\")
set(CMAKE_OBJDUMP \"${CMAKE_OBJDUMP}\")
set(CMAKE_STRIP \"${CMAKE_STRIP}\")
set(conda_prefix \"${MONSOON_CONDA_PREFIX}\")
set(source_folder \"${PROJECT_SOURCE_DIR}\")
")

# Libraries from outside the system's folders, such as those of CUDA, are found where the build
# found them.
set_target_properties(monsoon monsoon_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS monsoon)
if(TARGET monsoon_cuda)
  set_target_properties(monsoon_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS monsoon_cuda DESTINATION ${module_folder})
endif()

# The program embeds Chart.js, so its licence goes wherever the program does.
find_file(MONSOON_CHART_JS_LICENSE copyright PATHS /usr/share/doc/libjs-chart.js NO_DEFAULT_PATH)
if(MONSOON_CHART_JS_LICENSE)
  file(REAL_PATH ${MONSOON_CHART_JS_LICENSE} chart_licence)
  install(FILES ${chart_licence} DESTINATION ${CMAKE_INSTALL_DOCDIR}/licenses RENAME libjs-chart.js)
endif()

install(TARGETS monsoon_library EXPORT monsoon INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES client/monsoon.h TYPE INCLUDE)

if(SKBUILD)
  include(${CMAKE_CURRENT_LIST_DIR}/Wheel.cmake)
  return()
endif()

include(CMakePackageConfigHelpers)
set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/monsoon)
set_target_properties(monsoon_library PROPERTIES EXPORT_NAME monsoon)
install(EXPORT monsoon NAMESPACE monsoon:: FILE monsoon-config.cmake DESTINATION ${cmake_folder})
write_basic_package_version_file(package/monsoon-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/monsoon-config-version.cmake DESTINATION ${cmake_folder})

file(RELATIVE_PATH library_to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/monsoon.pc.in package/monsoon.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/package/monsoon.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# monsoon_prints(FILE DESTINATION arguments...): installs what the program prints for the arguments.
function(monsoon_prints name destination)
  set(output ${PROJECT_BINARY_DIR}/package/${name})
  add_custom_command(OUTPUT ${output} COMMAND monsoon ${ARGN} > ${output} DEPENDS monsoon)
  target_sources(monsoon_manual PRIVATE ${output})
  install(FILES ${output} DESTINATION ${destination})
endfunction()
add_custom_target(monsoon_manual ALL)
monsoon_prints(monsoon.1 ${CMAKE_INSTALL_MANDIR}/man1 manual)
monsoon_prints(monsoon ${CMAKE_INSTALL_DATADIR}/bash-completion/completions completion bash)
monsoon_prints(_monsoon ${CMAKE_INSTALL_DATADIR}/zsh/site-functions completion zsh)
monsoon_prints(monsoon.fish ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d completion fish)

# In the checkout's layout, so that the pages' links to one another and to the examples hold.
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
install(DIRECTORY docs examples deploy TYPE DOC
  PATTERN __pycache__ EXCLUDE PATTERN "*_lmdb" EXCLUDE PATTERN "*.caffemodel" EXCLUDE
  PATTERN "*.solverstate" EXCLUDE)

install(FILES deploy/systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME monsoon.conf)
install(CODE "
  include(\"${facts}\")
  include(\"${CMAKE_CURRENT_LIST_DIR}/package/Units.cmake\")
  get_filename_component(prefix \"\${CMAKE_INSTALL_PREFIX}\" ABSOLUTE)
  monsoon_write_units(\"\$ENV{DESTDIR}\${prefix}\" \"\${prefix}\")")

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_PACKAGE_CONTACT "The monsoon project" CACHE STRING "The maintainer that the .deb names")
set(CPACK_PACKAGE_DESCRIPTION
  "Servers hold shards of a model, workers compute gradients on CPUs or GPUs,
and a scheduler assigns shards, queues jobs and tracks liveness. This package
has the program, the C library with its header, and systemd units.")
set(CPACK_PACKAGE_FILE_NAME monsoon-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PRE_BUILD_SCRIPTS ${facts} ${CMAKE_CURRENT_LIST_DIR}/package/Finish.cmake)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/deploy/debian/postinst
  ${PROJECT_SOURCE_DIR}/deploy/debian/prerm ${PROJECT_SOURCE_DIR}/deploy/debian/triggers)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
