/* Keeps a job's model on live servers: the first placement, failover, moves towards balance, and
 * the way back to MN_TRAINING after the loss of a shard or of a task, or a restart of the
 * scheduler.
 *
 * Two things change, and only here. The health says whether the present era can go on. The stage
 * (training.h) says how far the job is on its way to leasing work:
 *
 *     a new era -------------------------------------------------> TRAINING
 *     a new era, with own data --> REBUILDING --> DRAINING --> SURVEYING --> TRAINING
 *     a restart or a lost task, with own data --> DRAINING
 *     any other restart -------------------------------------> SURVEYING
 *
 * Every change to the map makes a new generation, which is stored before anyone is told. Orders
 * repeat it until each server has answered, and an answer counts only in its own generation. So
 * messages may be lost, late or repeated, and a server that was wrongly given up serves nobody. */
#pragma once

#include "scheduler/training/checkpoints.h"
#include "scheduler/training/server_memory.h"

enum mn_health {
    MN_ERA_DUE,     /* There is no map yet, or what its servers hold has been given up. */
    MN_ERA_BLOCKED, /* Likewise, and the new era waits for servers, memory or a checkpoint. */
    MN_WHOLE,       /* Every chunk has a live copy. */
    MN_MISSING,     /* Some chunk has none. Until a new era begins, its server may yet return. */
};

/* Starts zeroed, but for the first three. */
struct mn_recovery {
    struct mn_training *training;
    struct mn_checkpoints *checkpoints;
    struct mn_memory memory;

    enum mn_health health;
    int64_t waiting_since_ms; /* while MN_ERA_BLOCKED or MN_MISSING */
    uint64_t damaged_digest;  /* of the latest restore that failed */
    uint64_t loaded_era;      /* the latest that began with the first weights */
    Mn__ShardSpec shard_spec; /* with a `restore` until the era's servers are ready */

    uint64_t balanced_version; /* of the roster, when no move was called for */
    int64_t move_again_ms;     /* after a server has refused one */

    bool wants_survey;
    Mn__Settlement *settlement; /* of the survey under way, once that has found pushes staged */
    bool is_rebuild;            /* the servers' chunks are not yet known to have every step */
    bool is_count_sure; /* this scheduler has heard of every step that a task has finished */
    uint64_t paused_generation; /* for which the drain's pause was made */
    Mn__CheckpointMark base;    /* of the rebuild; its id is 0 if there is no checkpoint */
};

/* What recovery cannot put right, and the job has to act on. */
struct mn_setback {
    enum mn_setback_kind {
        MN_NO_SETBACK,
        MN_REQUEUE,      /* it has never had servers, and should hold no workers while it waits */
        MN_FAIL_ATTEMPT, /* if another follows, call mn_recovery_forget_lost_steps */
        MN_FAIL_JOB,
    } kind;
    char *cause; /* of a failure; free it */
};

/* Whether the job has servers whose reports count. */
static inline bool mn_recovery_has_era(const struct mn_recovery *recovery) {
    return recovery->health == MN_WHOLE || recovery->health == MN_MISSING;
}

/* For a job with a model. The first only tends the map; the second also advances the stage. */
struct mn_setback mn_recovery_place(struct mn_recovery *recovery,
                                    const struct mn_job_context *context);
struct mn_setback mn_recovery_supervise(struct mn_recovery *recovery, int64_t heard_since_ms,
                                        const struct mn_job_context *context);

struct mn_setback mn_recovery_hear_server(struct mn_recovery *recovery,
                                          const struct mn_node *server,
                                          const struct mn_job_context *context);

/* Appends what the job wants of this server. The orders are borrowed from the job. */
void mn_recovery_order_server(struct mn_recovery *recovery, const struct mn_node *server,
                              Mn__ServerOrders *orders);

/* Every task leaves its slot through one of these. The second also closes the attempt. */
void mn_recovery_drop_task(struct mn_recovery *recovery, uint32_t rank, Mn__TaskStatus__State state,
                           const char *reason, uint64_t time_ms);
void mn_recovery_drop_tasks(struct mn_recovery *recovery, uint64_t time_ms);

/* The task has left in the middle of a push, which is then settled as if it had been lost. */
void mn_recovery_cut_off_task(struct mn_recovery *recovery);

/* Starts all tasks again if this one has changed a model that was then lost. Returns whether so. */
bool mn_recovery_check_task(struct mn_recovery *recovery, const struct mn_slot *slot,
                            const struct mn_job_context *context);

/* Sets the progress back to the checkpoint from which a rebuild was tried in vain. */
void mn_recovery_forget_lost_steps(struct mn_recovery *recovery);

/* Whatever its servers hold is not to be used again. */
void mn_recovery_give_up_era(struct mn_recovery *recovery);

/* After a restart, for a job that has its model and whose record has a map. */
int mn_recovery_load(struct mn_recovery *recovery, const Mn__JobRecord *record,
                     const struct mn_job_context *context, struct mn_error *err);

/* Enters MN_FLUSHING, for a job that has dropped its tasks and has all of its model. */
void mn_recovery_flush(struct mn_recovery *recovery);

/* In MN_SURVEYING or MN_FLUSHING: has the servers commit or drop what lost tasks have left staged.
 * Repeat it until it is true. */
bool mn_recovery_settle(struct mn_recovery *recovery);

/* Gives up the tasks, the servers, and all checkpoints but the newest. */
void mn_recovery_release(struct mn_recovery *recovery, uint64_t time_ms);

/* Whether its progress is still being learnt, from servers that are all there. */
bool mn_recovery_is_under_way(const struct mn_recovery *recovery);

/* Whether it is worth supervising now, and not at the next tick. */
bool mn_recovery_is_pressing(const struct mn_recovery *recovery);

/* Whether the tasks may have the map. */
bool mn_recovery_admits_tasks(const struct mn_recovery *recovery);

/* For a job with a map: whether its servers, though all live, may lack some of the model. */
bool mn_recovery_is_restoring(const struct mn_recovery *recovery);

/* Whether the training has finished, and its result is neither on the servers nor on disk. */
bool mn_recovery_has_lost_final_model(const struct mn_recovery *recovery);
