/* `submit test` and `submit features`. */
#include <string.h>
#include <unistd.h>

#include "cli/caffe/inference_job.h"
#include "cli/jobs/submission.h"
#include "lib/base/file.h"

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

static int submit(struct mn_submission *submission, struct mn_inference_flags *flags,
                  struct mn_job_steps *steps, struct mn_error *err) {
    sort_inputs(&flags->inputs, &submission->job_files_flags.inputs);
    submission->follows |= submission->waits && flags->kind == MN_TEST; /* the log has the scores */
    MN_TRY(mn_submission_open(submission, flags->output_folder, true, err));
    MN_TRY(mn_inference_job_add(flags, mn_submission_needs(submission).cores, submission->job_files,
                                steps, err));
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

static int parse_and_submit(enum mn_inference_kind kind, struct mn_submission *submission, int argc,
                            char **argv, struct mn_error *err) {
    struct mn_inference_flags flags;
    struct mn_job_steps steps = {0};
    int code = mn_inference_flags_parse(kind, &submission->usage, argc, argv, &flags, err);
    if (code == MN_OK) code = submit(submission, &flags, &steps, err);
    mn_job_steps_release(&steps);
    mn_inference_flags_release(&flags);
    return code;
}

int mn_submit_test(struct mn_submission *submission, int argc, char **argv, struct mn_error *err) {
    return parse_and_submit(MN_TEST, submission, argc, argv, err);
}

int mn_submit_features(struct mn_submission *submission, int argc, char **argv,
                       struct mn_error *err) {
    return parse_and_submit(MN_FEATURES, submission, argc, argv, err);
}
