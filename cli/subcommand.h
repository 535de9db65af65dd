/* For a command with kinds, whose name may come after some of its flags. */
#pragma once

#include <string.h>

#include "cli/commands.h"

/* Runs it with all the words but its name, which is argv[at]. */
static inline int mn_run_subcommand(mn_command *run, int at, int argc, char **argv,
                                    struct mn_error *err) {
    memmove(argv + 1, argv, (size_t)at * sizeof *argv);
    return run(argc - 1, argv + 1, err);
}
