#include <string.h>

#include "cli/commands.h"
#include "cli/jobs/submission.h"
#include "lib/base/memory.h"

static const struct {
    const char *name, *task;
    mn_job_kind *submit;
} kinds[] = {
    {"train", "trainer", mn_submit_training},
    {"test", "test", mn_submit_test},
    {"features", "features", mn_submit_features},
};

mn_job_kind *mn_job_kind_find(const char *name, const char *task) {
    for (size_t i = 0; i < MN_COUNT(kinds); i++)
        if ((name && strcmp(name, kinds[i].name) == 0) ||
            (task && strcmp(task, kinds[i].task) == 0))
            return kinds[i].submit;
    return NULL;
}

int mn_command_submit(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {
        .command = "submit",
        .synopsis = "[FLAGS] ([train] FLAGS | test FLAGS | features FLAGS | -- COMMAND...)",
        .actions = (const char *[]){"train", "test", "features", "--", NULL},
        .about = "Queues a job on a standing cluster, and prints its id. --workers and --servers "
                 "also take "
                 "MIN:MAX.\nFor the other kinds, see `monsoon submit test --help`, `features "
                 "--help` and `--help --`.",
        .example = "monsoon submit --cluster cluster.json --solver solver.prototxt --workers 2:8 "
                   "--servers 2\n"
                   "  monsoon submit --workers 4 --gpus 1 --framework pytorch --files train.py -- "
                   "python train.py"};
    int at = mn_flags_find_argument(argc, argv);
    if (at == argc) return mn_submission_run(mn_submit_training, usage, NULL, argc, argv, err);
    for (int i = 0; i < at && strcmp(argv[at], "--") == 0; i = mn_flags_skip(argc, argv, i))
        if (mn_flag_is(argv[i], "solver"))
            return mn_fail(err, MN_EUSAGE, "give --solver or a command after --, not both");
    if (strcmp(argv[at], "--") == 0)
        return mn_submission_run(mn_submit_command, usage, NULL, argc, argv, err);

    mn_job_kind *kind = mn_job_kind_find(argv[at], NULL);
    if (!kind)
        return mn_fail(
            err, MN_EUSAGE,
            "unexpected argument \"%s\"; give --solver FILE to train, or put -- before a program",
            argv[at]);
    memmove(argv + 1, argv, (size_t)at * sizeof *argv);
    return mn_submission_run(kind, usage, NULL, argc - 1, argv + 1, err);
}
