# CPack runs this between installing into its staging folder and packing that.
include(${CMAKE_CURRENT_LIST_DIR}/Bundle.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Units.cmake)

if(CPACK_GENERATOR STREQUAL DEB)
  set(prefix "${CPACK_TEMPORARY_DIRECTORY}${CPACK_PACKAGING_INSTALL_PREFIX}")
  monsoon_write_units("${prefix}" "${CPACK_PACKAGING_INSTALL_PREFIX}")
  monsoon_debian_dependencies(CPACK_DEBIAN_PACKAGE_DEPENDS)
  file(COPY_FILE "${source_folder}/LICENSE" "${prefix}/${licence_folder}/../copyright")
  # Debian's zsh looks in site-functions only under /usr/local.
  file(RENAME "${prefix}/share/zsh/site-functions" "${prefix}/share/zsh/vendor-completions")
else()
  monsoon_write_units("${CPACK_TEMPORARY_DIRECTORY}" "")
  monsoon_bundle("${CPACK_TEMPORARY_DIRECTORY}")
endif()
