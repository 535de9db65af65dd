# `monsoon bench`. It uses the other commands' code; only cli/main.c calls it.
monsoon_module(bench USES mn_cli)
target_link_libraries(monsoon PRIVATE mn_bench)
