/* How a job comes to have a ledger: at its start, after the loss of a shard, and after a restart of
 * the scheduler.
 *
 *     a new era --(own data)--> REBUILDING --> DRAINING --> SURVEYING --> STEADY
 *
 * A job whose ticket fixes the data goes back to its checkpoint, and needs at most the survey.
 * After a restart, or the loss of a task, one with its own data begins at DRAINING.
 *
 * REBUILDING  The servers restore the checkpoint, and the tasks give them all that came after it.
 * DRAINING    The tasks complete the pushes that they had begun, and begin no other.
 * SURVEYING   In a generation that no task knows, the servers say which tickets they have taken. */
#pragma once

#include "scheduler/jobs/job.h"

struct mn_seat;

struct mn_recovery {
    enum mn_recovery_stage { MN_STEADY, MN_REBUILDING, MN_DRAINING, MN_SURVEYING } stage;
    bool wants_survey;
    bool is_rebuild;    /* the servers' chunks are not yet known to have every step */
    bool is_count_sure; /* this scheduler has heard of every step that a task has finished */
    uint64_t paused_generation; /* for which the drain's pause was made */
    uint64_t loaded_era;        /* the latest that began with the first weights */
    Mn__CheckpointMark base;    /* of the rebuild; its id is 0 if there is no checkpoint */
};

/* For a new era from `checkpoint`, which may be NULL. The first, which may start the job's tasks
 * again, comes before its map is published. It returns the term for that, or 0 for a new one. */
uint64_t mn_recovery_plan_era(struct mn_job *job, const Mn__Checkpoint *checkpoint,
                              const struct mn_job_context *context);
void mn_recovery_begin_era(struct mn_job *job, const Mn__Checkpoint *checkpoint,
                           const struct mn_job_context *context);

/* Likewise after a restart. */
uint64_t mn_recovery_begin_restart(struct mn_job *job, const Mn__ShardMap *stored,
                                   const struct mn_job_context *context);

/* Starts all tasks again if this one has changed a model that was then lost. Returns whether so. */
bool mn_recovery_check_task(struct mn_job *job, const struct mn_seat *seat,
                            const struct mn_job_context *context);

/* For a job that has a map, and no shard lost. */
/* Before the seat is emptied. */
void mn_recovery_part(struct mn_job *job, const struct mn_seat *seat);

void mn_recovery_supervise(struct mn_job *job, int64_t heard_since_ms,
                           const struct mn_job_context *context);
