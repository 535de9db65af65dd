monsoon_module(base USES Threads::Threads m)
