#include <inttypes.h>

#include "cli/submission.h"
#include "cli/train_job.h"

int mn_submit_training(struct mn_submission *submission, int argc, char **argv,
                       struct mn_error *err) {
    struct mn_train_flags flags;
    struct mn_train_job job = {0};
    int code = mn_train_flags_parse(&submission->usage, argc, argv, &flags, err);
    if (code == MN_OK)
        code = mn_submission_open(submission, flags.training.output_folder, true, err);

    char threads[48];
    uint32_t cores = mn_submission_needs(submission).cores;
    snprintf(threads, sizeof threads, "--default-threads=%" PRIu32, cores);
    if (cores || submission->earlier) mn_words_add(&flags.words, threads);
    if (code == MN_OK) code = mn_train_job_pack(&flags, submission->cargo, &job, err);
    if (code == MN_OK) code = mn_submission_send(submission, job.spec, err);
    mn_train_job_release(&job);
    mn_train_flags_release(&flags);
    return code;
}
