monsoon_module(base USES Threads::Threads m ${CMAKE_DL_LIBS})
