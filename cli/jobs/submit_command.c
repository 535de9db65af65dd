/* `submit -- COMMAND`: any program as a job's tasks. */
#include <stdlib.h>
#include <string.h>

#include "cli/jobs/roles.h"
#include "cli/jobs/submission.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "worker/runner/task_setup.h"

static const char *const consistencies[] = {"async", "sync", NULL};
static const char *const transports[] = {"auto", "tcp", NULL};

struct options {
    int64_t workers, least_workers, servers, least_servers, replicas, staleness, checkpoint_s,
        grace_s;
    int is_sync, is_tcp;
    bool is_plain;
    const char *output, *framework;
    struct mn_words roles;
};

static struct options options_of(const Mn__JobSpec *earlier) {
    if (!earlier)
        return (struct options){.workers = 1,
                                .least_workers = 1,
                                .replicas = 1,
                                .staleness = -1,
                                .checkpoint_s = 60,
                                .grace_s = -1};
    return (struct options){
        earlier->workers,
        earlier->min_workers,
        .replicas = earlier->replicas,
        .staleness = earlier->has_staleness_bound ? (int64_t)earlier->staleness_bound : -1,
        .checkpoint_s = (int64_t)earlier->checkpoint_period_ms / 1000,
        .grace_s = earlier->has_grace_ms ? (int64_t)earlier->grace_ms / 1000 : -1,
        .is_sync = earlier->is_sync,
        .is_plain = earlier->is_plain_async,
        .is_tcp = !earlier->allow_shared_memory,
        .framework = earlier->framework};
}

static int parse(const struct mn_usage *usage, int argc, char **argv, struct options *options,
                 struct mn_error *err) {
    const struct mn_flag flags[] = {
        {"workers", "N|MIN:MAX", "Tasks to run (default 1)", .integer = &options->workers,
         .least = &options->least_workers, .min = 1, .max = MN_MAX_WORKERS},
        {"output", "DIR|URL", "Where the tasks' outputs go", .text = &options->output},
        {"grace", "SECONDS", "From SIGTERM to SIGKILL, for a task that is stopped (default 30)",
         .integer = &options->grace_s, .max = MN_MAX_GRACE_S},
        {"framework", "NAME", "pytorch, tensorflow, mxnet, xgboost or lightgbm",
         .text = &options->framework},
        {"role", "NAME=COUNT,...", "A framework's other tasks, as in ps=2,cores=4,memory=8G",
         .repeated = &options->roles},
        {"servers", "M|MIN:MAX", "Parameter servers: the framework's, or else ours for monsoon.h",
         .integer = &options->servers, .least = &options->least_servers, .min = 1,
         .max = MN_MAX_SERVERS},
        {"replicas", "R", "For monsoon.h, as in `monsoon train`", .integer = &options->replicas,
         .min = 1, .max = 2},
        {"consistency", NULL, "Likewise", .choice = &options->is_sync, .choices = consistencies},
        {"staleness", "K", "Likewise", .integer = &options->staleness, .max = INT32_MAX},
        {"plain-async", NULL, "Likewise", .present = &options->is_plain},
        {"checkpoint-interval", "SECONDS", "Likewise", .integer = &options->checkpoint_s,
         .max = INT32_MAX},
        {"transport", NULL, "Likewise", .choice = &options->is_tcp, .choices = transports},
        {0},
    };
    return mn_flags_parse_shared(usage, (struct mn_shared_flags){flags, NULL}, argc, argv, err);
}

static int add_roles(const struct mn_submission *submission, struct options *options,
                     struct mn_roles *roles, Mn__JobSpec *spec, struct mn_error *err) {
    if (!options->framework)
        return options->roles.count ? mn_fail(err, MN_EUSAGE, "--role needs --framework") : MN_OK;
    MN_TRY(mn_roles_start(roles, options->framework, mn_submission_needs(submission),
                          submission->earlier, err));
    if (options->servers && mn_roles_set_servers(roles, (uint32_t)options->servers))
        options->servers = 0;
    for (size_t i = 0; i < options->roles.count; i++)
        MN_TRY(mn_roles_set(roles, options->roles.items[i], err));
    mn_roles_fill(roles, spec);
    return MN_OK;
}

/* Most programs use no server of ours, so a job waits for one only if it asks. */
static int add_servers(const Mn__JobSpec *earlier, const struct options *options, Mn__JobSpec *spec,
                       struct mn_error *err) {
    spec->replicas = (uint32_t)options->replicas;
    if (options->servers && options->least_servers < options->replicas)
        return mn_fail(err, MN_EUSAGE, "--replicas 2 needs at least two --servers");
    spec->min_servers = options->servers ? (uint32_t)options->least_servers
                        : earlier        ? earlier->min_servers
                                         : 0;
    spec->servers = options->servers ? (uint32_t)options->servers : earlier ? earlier->servers : 1;
    if (spec->replicas > 1) spec->min_servers = MN_MAX(spec->min_servers, spec->replicas);
    spec->servers = MN_MAX(spec->servers, spec->min_servers);
    return MN_OK;
}

static int submit(struct mn_submission *submission, struct options *options, int argc, char **argv,
                  struct mn_error *err) {
    const Mn__JobSpec *earlier = submission->earlier;
    int end = 0;
    while (end < argc && strcmp(argv[end], "--") != 0) end++;
    MN_TRY(parse(&submission->usage, end, argv, options, err));
    bool is_same = earlier && end == argc;
    if (!is_same && (end + 1 >= argc || !*argv[end + 1]))
        return mn_fail(err, MN_EUSAGE, "give a command after --");
    Mn__JobSpec spec = {MN_MESSAGE(job_spec),
                        .n_command = is_same ? earlier->n_command : (size_t)(argc - end - 1),
                        .command = is_same ? earlier->command : argv + end + 1,
                        .folder = "",
                        .workers = (uint32_t)options->workers,
                        .is_sync = options->is_sync,
                        .has_staleness_bound = options->staleness >= 0,
                        .staleness_bound = (uint64_t)options->staleness,
                        .is_plain_async = options->is_plain,
                        .allow_shared_memory = !options->is_tcp,
                        .min_workers = (uint32_t)options->least_workers,
                        .checkpoint_period_ms = 1000 * (uint64_t)options->checkpoint_s,
                        .has_grace_ms = options->grace_s >= 0,
                        .grace_ms = 1000 * (uint64_t)MN_MAX(options->grace_s, 0)};
    spec.name = (char *)mn_path_name(spec.command[0]);
    struct mn_roles roles;
    MN_TRY(add_roles(submission, options, &roles, &spec, err));
    MN_TRY(add_servers(earlier, options, &spec, err));
    MN_TRY(mn_submission_open(submission, options->output, false, err));
    return mn_submission_send(submission, spec, err);
}

int mn_submit_command(struct mn_submission *submission, int argc, char **argv,
                      struct mn_error *err) {
    struct options options = options_of(submission->earlier);
    int code = submit(submission, &options, argc, argv, err);
    free(options.roles.items);
    return code;
}
