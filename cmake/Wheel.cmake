# What differs in the wheel, whose prefix is monsoon/_native in the Python package.

# A wheel cannot hold links, so the library is one file. Its soname is then libmonsoon.so.
set_property(TARGET monsoon_library PROPERTY VERSION)
set_property(TARGET monsoon_library PROPERTY SOVERSION)

# Where pip puts NVIDIA's libraries, which PyTorch brings.
if(TARGET monsoon_cuda)
  set(nvidia $ORIGIN/../../../../nvidia)
  set_target_properties(monsoon_cuda PROPERTIES INSTALL_RPATH "${nvidia}/cu13/lib;${nvidia}/cudnn/lib")
endif()

install(CODE "
  include(\"${facts}\")
  include(\"${CMAKE_CURRENT_LIST_DIR}/package/Bundle.cmake\")
  monsoon_bundle(\"\${CMAKE_INSTALL_PREFIX}\")")
