#include <stdlib.h>

#include "cli/caffe/follow_ups.h"
#include "cli/caffe/train_job.h"
#include "cli/jobs/submission.h"
#include "lib/base/memory.h"

static int parse(struct mn_usage usage, int argc, char **argv, struct mn_train_flags *flags,
                 struct mn_follow_ups *ups, struct mn_error *err) {
    const struct mn_flag last[] = {MN_FOLLOW_UP_FLAGS(*ups), {0}};
    struct mn_flag *all = NULL;
    size_t count = 0;
    for (const struct mn_flag *flag = usage.flags; flag->name; flag++) MN_APPEND(all, count, *flag);
    for (size_t i = 0; i < MN_COUNT(last); i++) MN_APPEND(all, count, last[i]);
    usage.flags = all;
    int code = mn_train_flags_parse(&usage, argc, argv, flags, err);
    free(all);
    return code;
}

int mn_submit_training(struct mn_submission *submission, int argc, char **argv,
                       struct mn_error *err) {
    struct mn_train_flags flags;
    struct mn_follow_ups ups = {0};
    struct mn_job_steps steps = {0};
    struct mn_train_job job = {0};
    int code = parse(submission->usage, argc, argv, &flags, &ups, err);
    if (code == MN_OK)
        code = mn_submission_open(submission, flags.training.output_folder, true, err);

    uint32_t cores = mn_submission_needs(submission).cores;
    if (code == MN_OK)
        code = mn_follow_ups_add(&ups, &flags, cores, submission->job_files, &steps, err);
    if (code == MN_OK) code = mn_train_job_pack(&flags, submission->job_files, &job, err);
    job.spec.n_steps = steps.count;
    job.spec.steps = steps.items;
    if (code == MN_OK) code = mn_submission_send(submission, job.spec, err);
    mn_train_job_release(&job);
    mn_job_steps_release(&steps);
    mn_train_flags_release(&flags);
    return code;
}
