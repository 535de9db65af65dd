#include "cli/local/command_flags.h"

#include <pwd.h>
#include <string.h>
#include <unistd.h>

#include "cli/jobs/job_options.h"
#include "lib/base/file.h"
#include "worker/runner/task_setup.h"

int mn_command_flags_parse(const struct mn_usage *usage, int argc, char **argv, Mn__JobSpec *spec,
                           struct mn_error *err) {
    struct mn_job_options job = mn_job_options_of(NULL);
    const struct mn_flag flags[] = {
        {"workers", "N", "Tasks to run (default 1)", .integer = &job.workers, .min = 1,
         .max = MN_MAX_WORKERS},
        {"processes", "P", "Copies of a PyTorch script in each task, which train as one worker",
         .integer = &job.processes, .min = 1, .max = MN_MAX_PROCESSES},
        {"servers", "M", "Parameter servers (default: as many as replicas)",
         .integer = &job.servers, .min = 1, .max = MN_MAX_SERVERS},
        {"replicas", "R", "Copies of each shard: 1 (the default) or 2", .integer = &job.replicas,
         .min = 1, .max = 2},
        {"consistency", NULL, "Apply each push on arrival (the default), or average a round's",
         .choice = &job.is_sync, .choices = mn_consistency_names},
        {"staleness", "K", "Refuse a gradient that is more updates late than this",
         .integer = &job.staleness, .max = INT32_MAX},
        {"plain-async", NULL, "No momentum per worker, warm-up or clipping",
         .present = &job.is_plain},
        {"checkpoint-interval", "SECONDS", "Between periodic checkpoints (default 60; 0 for none)",
         .integer = &job.checkpoint_s, .max = INT32_MAX},
        {"grace", "SECONDS", "From SIGTERM to SIGKILL, for a task that is stopped (default 30)",
         .integer = &job.grace_s, .max = MN_MAX_GRACE_S},
        {"transport", NULL, "auto shares memory on one host", .choice = &job.is_tcp,
         .choices = mn_transport_names},
        {0},
    };
    int end = 0;
    while (end < argc && strcmp(argv[end], "--") != 0) end++;
    int stray = mn_flags_find_argument(end, argv);
    if (stray < end && end == argc)
        return mn_fail(err, MN_EUSAGE, "put -- before the command, as in: -- %s", argv[stray]);
    MN_TRY(mn_flags_parse_shared(usage, flags, NULL, end, argv, err));
    job.least_workers = job.workers;
    job.least_servers = job.servers;
    MN_TRY(mn_job_options_check(&job, err));
    bool has_command = end + 1 < argc && *argv[end + 1];
    const struct passwd *user = getpwuid(getuid());
    *spec = mn_job_options_spec(&job);
    spec->name = has_command ? (char *)mn_path_name(argv[end + 1]) : "command";
    spec->n_command = has_command ? (size_t)(argc - end - 1) : 0;
    spec->command = has_command ? argv + end + 1 : NULL;
    spec->user = user ? user->pw_name : "";
    return MN_OK;
}
