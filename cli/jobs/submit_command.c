/* `submit -- COMMAND`: any program as a job's tasks. */
#include <stdlib.h>
#include <string.h>

#include "cli/jobs/job_options.h"
#include "cli/jobs/roles.h"
#include "cli/jobs/submission.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "worker/runner/task_setup.h"

struct options {
    struct mn_job_options job;
    const char *output, *framework;
    struct mn_words roles;
};

static int parse(const struct mn_usage *usage, int argc, char **argv, struct options *options,
                 struct mn_error *err) {
    struct mn_job_options *job = &options->job;
    const struct mn_flag flags[] = {
        {"workers", "N|MIN:MAX", "Tasks to run (default 1)", .integer = &job->workers,
         .least = &job->least_workers, .min = 1, .max = MN_MAX_WORKERS},
        {"processes", "P", "Copies of a PyTorch script in each task, which train as one worker",
         .integer = &job->processes, .min = 1, .max = MN_MAX_PROCESSES},
        {"output", "DIR|URL", "Where the tasks' outputs go", .text = &options->output},
        {"grace", "SECONDS", "From SIGTERM to SIGKILL, for a task that is stopped (default 30)",
         .integer = &job->grace_s, .max = MN_MAX_GRACE_S},
        {"framework", "NAME", "pytorch, tensorflow, mxnet, xgboost or lightgbm",
         .text = &options->framework},
        {"role", "NAME=COUNT,...", "A framework's other tasks, as in ps=2,cores=4,memory=8G",
         .repeated = &options->roles},
        {"servers", "M|MIN:MAX", "Parameter servers: the framework's, or else ours for monsoon.h",
         .integer = &job->servers, .least = &job->least_servers, .min = 1, .max = MN_MAX_SERVERS},
        {"replicas", "R", "For monsoon.h, as in `monsoon train`", .integer = &job->replicas,
         .min = 1, .max = 2},
        {"consistency", NULL, "Likewise", .choice = &job->is_sync, .choices = mn_consistency_names},
        {"staleness", "K", "Likewise", .integer = &job->staleness, .max = INT32_MAX},
        {"plain-async", NULL, "Likewise", .present = &job->is_plain},
        {"checkpoint-interval", "SECONDS", "Likewise", .integer = &job->checkpoint_s,
         .max = INT32_MAX},
        {"transport", NULL, "Likewise", .choice = &job->is_tcp, .choices = mn_transport_names},
        {0},
    };
    return mn_flags_parse_shared(usage, flags, NULL, argc, argv, err);
}

static int add_roles(const struct mn_submission *submission, struct options *options,
                     struct mn_roles *roles, Mn__JobSpec *spec, struct mn_error *err) {
    if (!options->framework)
        return options->roles.count ? mn_fail(err, MN_EUSAGE, "--role needs --framework") : MN_OK;
    MN_TRY(mn_roles_start(roles, options->framework, mn_submission_needs(submission),
                          submission->earlier, err));
    return mn_roles_finish(roles, &options->job.servers, &options->roles, spec, err);
}

/* Most programs use no server of ours, so a job waits for one only if it asks. */
static int add_servers(const Mn__JobSpec *earlier, const struct mn_job_options *job,
                       Mn__JobSpec *spec, struct mn_error *err) {
    if (job->servers && job->least_servers < job->replicas)
        return mn_fail(err, MN_EUSAGE, "--replicas 2 needs at least two --servers");
    if (job->servers) return MN_OK;
    spec->min_servers = earlier ? earlier->min_servers : 0;
    if (spec->replicas > 1) spec->min_servers = MN_MAX(spec->min_servers, spec->replicas);
    spec->servers = MN_MAX(earlier ? earlier->servers : 1, spec->min_servers);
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
    if (options->framework && options->job.processes > 1)
        return mn_fail(err, MN_EUSAGE,
                       "--processes is for monsoon.torch.prepare; with --framework, have the "
                       "command start them, as torchrun does");
    MN_TRY(mn_job_options_check_gpus(&options->job, mn_submission_needs(submission).gpus, err));
    Mn__JobSpec spec = mn_job_options_spec(&options->job);
    spec.n_command = is_same ? earlier->n_command : (size_t)(argc - end - 1);
    spec.command = is_same ? earlier->command : argv + end + 1;
    spec.name = (char *)mn_path_name(spec.command[0]);
    struct mn_roles roles;
    MN_TRY(add_roles(submission, options, &roles, &spec, err));
    MN_TRY(add_servers(earlier, &options->job, &spec, err));
    MN_TRY(mn_submission_open(submission, options->output, false, err));
    return mn_submission_send(submission, spec, err);
}

int mn_submit_command(struct mn_submission *submission, int argc, char **argv,
                      struct mn_error *err) {
    const Mn__JobSpec *earlier = submission->earlier;
    struct options options = {mn_job_options_of(earlier),
                              .framework = earlier ? earlier->framework : NULL};
    int code = submit(submission, &options, argc, argv, err);
    free(options.roles.items);
    return code;
}
