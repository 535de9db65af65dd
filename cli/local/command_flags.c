#include "cli/local/command_flags.h"

#include <pwd.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "worker/runner/task_setup.h"

static const char *const consistencies[] = {"async", "sync", NULL};
static const char *const transports[] = {"auto", "tcp", NULL};

int mn_command_flags_parse(const struct mn_usage *usage, int argc, char **argv, Mn__JobSpec *spec,
                           struct mn_error *err) {
    int64_t workers = 1, servers = 0, replicas = 1, staleness = -1, checkpoint_s = 60, grace_s = -1;
    int is_sync = 0, is_tcp = 0;
    bool is_plain = false;
    const struct mn_flag flags[] = {
        {"workers", "N", "Copies of the command to run (default 1)", .integer = &workers, .min = 1,
         .max = MN_MAX_WORKERS},
        {"servers", "M", "Parameter servers (default: as many as replicas)", .integer = &servers,
         .min = 1, .max = MN_MAX_SERVERS},
        {"replicas", "R", "Copies of each shard: 1 (the default) or 2", .integer = &replicas,
         .min = 1, .max = 2},
        {"consistency", NULL, "Apply each push on arrival (the default), or average a round's",
         .choice = &is_sync, .choices = consistencies},
        {"staleness", "K", "Refuse a gradient that is more updates late than this",
         .integer = &staleness, .max = INT32_MAX},
        {"plain-async", NULL, "No momentum per worker, warm-up or clipping", .present = &is_plain},
        {"checkpoint-interval", "SECONDS", "Between periodic checkpoints (default 60; 0 for none)",
         .integer = &checkpoint_s, .max = INT32_MAX},
        {"grace", "SECONDS", "From SIGTERM to SIGKILL, for a task that is stopped (default 30)",
         .integer = &grace_s, .max = MN_MAX_GRACE_S},
        {"transport", NULL, "auto shares memory on one host", .choice = &is_tcp,
         .choices = transports},
        {0},
    };
    int end = 0;
    while (end < argc && strcmp(argv[end], "--") != 0) end++;
    int stray = mn_flags_find_argument(end, argv);
    if (stray < end && end == argc)
        return mn_fail(err, MN_EUSAGE, "put -- before the command, as in: -- %s", argv[stray]);
    MN_TRY(mn_flags_parse_shared(usage, (struct mn_shared_flags){flags, NULL}, end, argv, err));
    if (is_sync && (staleness >= 0 || is_plain))
        return mn_fail(err, MN_EUSAGE, "--%s is for async training, not --consistency sync",
                       is_plain ? "plain-async" : "staleness");
    if (servers && servers < replicas)
        return mn_fail(err, MN_EUSAGE, "--replicas 2 needs at least two --servers");
    bool has_command = end + 1 < argc && *argv[end + 1];
    const struct passwd *user = getpwuid(getuid());
    *spec = (Mn__JobSpec){MN_MESSAGE(job_spec),
                          .name = has_command ? (char *)mn_path_name(argv[end + 1]) : "command",
                          .n_command = has_command ? (size_t)(argc - end - 1) : 0,
                          .command = has_command ? argv + end + 1 : NULL,
                          .folder = "",
                          .workers = (uint32_t)workers,
                          .servers = (uint32_t)MN_MAX(servers, replicas),
                          .is_sync = is_sync,
                          .has_staleness_bound = staleness >= 0,
                          .staleness_bound = (uint64_t)staleness,
                          .is_plain_async = is_plain,
                          .allow_shared_memory = !is_tcp,
                          .min_workers = (uint32_t)workers,
                          .min_servers = (uint32_t)MN_MAX(servers, replicas),
                          .replicas = (uint32_t)replicas,
                          .checkpoint_period_ms = 1000 * (uint64_t)checkpoint_s,
                          .has_grace_ms = grace_s >= 0,
                          .grace_ms = 1000 * (uint64_t)MN_MAX(grace_s, 0),
                          .user = user ? user->pw_name : ""};
    return MN_OK;
}
