/* `test` and `features` as commands of a job on a standing cluster. With several workers each is
 * two commands: the shares, and then one task that joins them. */
#pragma once

#include "cli/caffe/inference_flags.h"
#include "cli/jobs/job_files.h"

/* Starts zeroed, and owns all that it points to. */
struct mn_job_steps {
    Mn__FollowUp **items;
    size_t count;
};
void mn_job_steps_release(struct mn_job_steps *steps);

/* Checks what can be checked here, and ships the net, the weights and the arrays. `cores` are those
 * that a task reserves, or 0. */
int mn_inference_job_add(struct mn_inference_flags *flags, uint32_t cores,
                         struct mn_job_files *job_files, struct mn_job_steps *steps,
                         struct mn_error *err);
