/* The links of a checkpoint's chain, oldest first. The checkpoint itself is number `n_bases`. */
#pragma once

#include "proto/message.h"

/* The reason of a job that fails because no copy of what it resumes from can be read. */
#define MN_DAMAGED_CHECKPOINT "the checkpoint to go on from is damaged"

static inline const Mn__Checkpoint *mn_checkpoint_link(const Mn__Checkpoint *checkpoint,
                                                       size_t index) {
    return index < checkpoint->n_bases ? checkpoint->bases[index] : checkpoint;
}

/* In the keys of its parts, where `job` is the one whose record holds it. */
static inline uint64_t mn_checkpoint_owner(const Mn__Checkpoint *checkpoint, uint64_t job) {
    return checkpoint->has_job ? checkpoint->job : job;
}

/* What people are told. With own data, tickets and rounds may be other than steps. */
static inline uint64_t mn_checkpoint_shown_iteration(const Mn__Checkpoint *checkpoint) {
    return checkpoint->has_steps ? checkpoint->steps : checkpoint->iteration;
}
