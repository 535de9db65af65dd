/* Makes a training job ready to submit: checked here, where a mistake is cheap. */
#pragma once

#include "cli/caffe/train_flags.h"
#include "cli/jobs/job_files.h"

struct mn_train_job {
    Mn__JobSpec spec;
    char *summary_path;

    struct mn_words command;
    char *folder, *solver_weights;
};

/* `flags` outlives the job. Release `*job` whatever this returns. */
int mn_train_job_prepare(struct mn_train_flags *flags, struct mn_train_job *job,
                         struct mn_error *err);

/* Likewise for a standing cluster: the solver, its nets and the first weights join the job's files,
 * which outlives the job too. Data that is not on this machine is left for the tasks to check. */
int mn_train_job_pack(struct mn_train_flags *flags, struct mn_job_files *job_files,
                      struct mn_train_job *job, struct mn_error *err);
void mn_train_job_release(struct mn_train_job *job);
