/* `submit`, and the kinds of job that run our own commands: train, test and features. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/caffe/follow_ups.h"
#include "cli/caffe/inference_job.h"
#include "cli/caffe/train_job.h"
#include "cli/commands.h"
#include "cli/jobs/submission.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"

/* --input means an array to `features`, and data for the tasks to `submit`. */
static void sort_inputs(struct mn_words *arrays, struct mn_words *data) {
    size_t kept = 0;
    for (size_t i = 0; i < arrays->count; i++) {
        const char *word = arrays->items[i];
        if (word[strcspn(word, "=:#")] == '=' && access(word, F_OK) != 0)
            arrays->items[kept++] = word;
        else
            mn_words_add(data, word);
    }
    arrays->count = kept;
}

static int send_inference(struct mn_submission *submission, struct mn_inference_flags *flags,
                          struct mn_job_steps *steps, struct mn_error *err) {
    sort_inputs(&flags->inputs, &submission->job_files_flags.inputs);
    submission->follows |= submission->waits && flags->kind == MN_TEST; /* the log has the scores */
    MN_TRY(mn_submission_open(submission, flags->output_folder, true, err));
    MN_TRY(mn_inference_job_add(flags, mn_submission_needs(submission).cores,
                                &submission->job_files, steps, err));
    const char *net = flags->solver_path ? flags->solver_path : flags->net.model;
    return mn_submission_send(
        submission,
        (Mn__JobSpec){MN_MESSAGE(job_spec), .name = (char *)mn_path_name(net),
                      .n_command = steps->items[0]->n_command, .command = steps->items[0]->command,
                      .is_builtin = true, .folder = "", .workers = (uint32_t)flags->workers,
                      .min_workers = (uint32_t)flags->least_workers, .servers = 1, .replicas = 1,
                      .n_steps = steps->count - 1, .steps = steps->items + 1},
        err);
}

static int submit_inference(enum mn_inference_kind kind, struct mn_submission *submission, int argc,
                            char **argv, struct mn_error *err) {
    struct mn_inference_flags flags;
    struct mn_job_steps steps = {0};
    int code = mn_inference_flags_parse(kind, &submission->usage, argc, argv, &flags, err);
    if (code == MN_OK) code = send_inference(submission, &flags, &steps, err);
    mn_job_steps_release(&steps);
    mn_inference_flags_release(&flags);
    return code;
}

static int submit_test(struct mn_submission *submission, int argc, char **argv,
                       struct mn_error *err) {
    return submit_inference(MN_TEST, submission, argc, argv, err);
}

static int submit_features(struct mn_submission *submission, int argc, char **argv,
                           struct mn_error *err) {
    return submit_inference(MN_FEATURES, submission, argc, argv, err);
}

static int submit_training(struct mn_submission *submission, int argc, char **argv,
                           struct mn_error *err) {
    struct mn_train_flags flags;
    struct mn_follow_ups ups = {0};
    struct mn_job_steps steps = {0};
    struct mn_train_job job = {0};
    struct mn_flag *all = mn_flags_join(submission->usage.flags,
                                        (const struct mn_flag[]){MN_FOLLOW_UP_FLAGS(ups), {0}});
    submission->usage.flags = all;
    int code = mn_train_flags_parse(&submission->usage, argc, argv, &flags, err);
    free(all);
    if (code == MN_OK)
        code = mn_submission_open(submission, flags.training.output_folder, true, err);

    uint32_t cores = mn_submission_needs(submission).cores;
    if (code == MN_OK)
        code = mn_follow_ups_add(&ups, &flags, cores, &submission->job_files, &steps, err);
    if (code == MN_OK) code = mn_train_job_pack(&flags, &submission->job_files, &job, err);
    job.spec.n_steps = steps.count;
    job.spec.steps = steps.items;
    if (code == MN_OK) code = mn_submission_send(submission, job.spec, err);
    mn_train_job_release(&job);
    mn_job_steps_release(&steps);
    mn_train_flags_release(&flags);
    return code;
}

static const struct {
    const char *name, *task;
    mn_job_kind *submit;
} kinds[] = {
    {"train", "trainer", submit_training},
    {"test", "test", submit_test},
    {"features", "features", submit_features},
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
    if (at == argc) return mn_submission_run(submit_training, usage, NULL, argc, argv, err);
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
