#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "scheduler/daemon.h"

/* It is still our parent until its last thread has gone, but has no program once the first has. */
static bool has_ended(int64_t owner) {
    char path[40];
    snprintf(path, sizeof path, "/proc/%d/exe", (int)owner);
    return getppid() != owner || (readlink(path, &(char){0}, 1) < 0 && errno == ENOENT);
}

int mn_command_scheduler(int argc, char **argv, struct mn_error *err) {
    struct mn_scheduler_options options = {0};
    int64_t timeout_s = MN_NODE_TIMEOUT_S, owner = 0;
    const struct mn_flag flags[] = {
        {"state", "DIR", "Where it keeps its keys and writes cluster.json", .required = true,
         .text = &options.state_folder},
        {"keys", "FILE", "Use this scheduler.json, from `monsoon keys`",
         .text = &options.keys_path},
        {"listen", "HOST:PORT", "Default: as last time, or loopback and any port",
         .text = &options.listen},
        {"advertise", "HOST", "The name by which the other hosts reach this one",
         .text = &options.advertise},
        {"http", "HOST:PORT", "The dashboard's address (default: as last time, or loopback)",
         .text = &options.dashboard.listen},
        {"http-names", "NAME,...", "Other names by which browsers reach the dashboard",
         .text = &options.dashboard.names},
        {"node-timeout", "SECONDS", "The silence after which a process is dead (default 3)",
         .integer = &timeout_s, .min = 2, .max = 86400},
        {"history", "N", "How many ended jobs to keep, with their models (default 10000)",
         .integer = &options.kept_jobs, .min = 1, .max = 1000000},
        {"history-size", "SIZE",
         "The most that their checkpoints and files may take (default 100G)",
         .size = &options.kept_bytes},
        {"patience", "SECONDS", "After this wait, a low priority gets its turn (default 3600)",
         .integer = &options.patience_s, .min = 1, .max = INT32_MAX},
        {"trusted-network", NULL, "Send tensors in the clear, after a token check",
         .present = &options.trusts_network},
        {"log-limit", "SIZE", "Of each job's log, whose middle is then dropped (default 16M)",
         .size = &options.log_limit_bytes},
        {"quiet", NULL, "Log errors only", .present = &options.quiet},
        {"ignore-sigterm", .present = &options.ignores_sigterm},
        {"cancel-open-jobs", .present = &options.cancels_open_jobs},
        {"temporary-for", .integer = &owner, .min = 1, .max = INT32_MAX},
        {0},
    };
    const struct mn_usage usage = {
        .command = "scheduler",
        .synopsis = "--state DIR [FLAGS]",
        .about =
            "Runs a cluster's scheduler, which assigns shards, leases work and tracks liveness.",
        .example = "monsoon scheduler --state /var/lib/monsoon --listen 10.0.0.5:7400",
        .flags = flags};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    if (options.log_limit_bytes && options.log_limit_bytes < 1 << 20)
        return mn_fail(err, MN_EUSAGE, "--log-limit must be 1M at least");
    options.timeout_ms = timeout_s * 1000;
    mn_log_set_name("scheduler");
    options.is_temporary = owner != 0;
    int code = mn_scheduler_run(&options, err);
    /* The owner of a local cluster was killed, and cannot clear up. Its servers are dying too, and
     * may yet add a file. */
    for (int tries = 0;
         owner && has_ended(owner) && tries < 100 && !mn_remove_tree(options.state_folder); tries++)
        usleep(10000);
    return code;
}
