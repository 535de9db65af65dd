/* The job that a `monsoon slurm` command line describes, fitted to the allocation. */
#pragma once

#include "cli/caffe/train_job.h"
#include "cli/slurm/rendezvous.h"

/* Starts zeroed. */
struct mn_slurm_job {
    Mn__JobSpec spec;
    struct mn_train_flags flags;
    struct mn_train_job training;
    struct mn_words words;
};

/* `usage` has the flags of `slurm` itself. */
int mn_slurm_job_parse(const struct mn_rendezvous *rendezvous, const struct mn_usage *usage,
                       struct mn_slurm_job *job, struct mn_error *err);

/* Checks it against the allocation, and checks its files. */
int mn_slurm_job_prepare(const struct mn_allocation *allocation, struct mn_slurm_job *job,
                         struct mn_error *err);
void mn_slurm_job_release(struct mn_slurm_job *job);
