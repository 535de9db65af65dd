/* The command that a worker runs around each task. It is not for people. */
#include "worker/runner/runner.h"

#include <string.h>

#include "cli/commands.h"
#include "lib/base/log.h"
#include "worker/runner/sweep.h"

int mn_command_runner(int argc, char **argv, struct mn_error *err) {
    mn_log_set_name("runner");
    if (argc == 0 || strcmp(argv[0], "--sweep") != 0) return mn_runner_run(err);
    for (int i = 1; i < argc; i++) mn_task_sweep(argv[i]);
    return MN_OK;
}
