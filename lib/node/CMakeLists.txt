monsoon_module(node USES mn_transport ${CMAKE_DL_LIBS})
