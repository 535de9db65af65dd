/* When a job's checkpoints are taken, and which are kept. A manifest joins the job's record last,
 * and only then is the oldest checkpoint let go.
 *
 * Where the ticket fixes the data, the regular ones are written from a cut. All others are written
 * from a snapshot, for which no task has to come to a given ticket:
 *
 *     IDLE -> PAUSING (tasks finish their pushes) -> COPYING (servers) -> WRITING -> IDLE
 *
 * The first is taken when a task is about to push, and training waits for it. So it has all that
 * was loaded or stored, and no task is ever asked for the first weights after it has trained. */
#pragma once

#include "lib/model/checkpoint_chain.h"
#include "scheduler/training/draft.h"

struct mn_job;
struct mn_job_context;

struct mn_checkpoints {
    Mn__Checkpoint **kept; /* oldest first */
    size_t kept_count;
    Mn__Model *model; /* that they hold, while the job has no layout */

    enum mn_checkpoint_stage { MN_IDLE, MN_PAUSING, MN_COPYING, MN_WRITING } stage;
    uint64_t id;
    struct mn_draft *draft; /* while WRITING */
    bool is_snapshot;
    uint64_t stored_steps; /* that it has; see stored_model.h */
    bool has_copy_alone;   /* no task will read it again */

    bool awaits_first;
    bool is_possible;               /* some server has a disk, and the latest did not fail */
    uint64_t wanted, served, tried; /* requests for a snapshot; the one under way serves so many */
    char *failure;                  /* of the latest that was tried, or NULL */
    int64_t due_ms;
    uint64_t damaged_digest;  /* of the latest restore that failed */
    uint64_t checked_version; /* of the roster, when the latest one's copies were counted */
};

static inline Mn__Checkpoint *mn_checkpoints_newest(const struct mn_checkpoints *checkpoints) {
    return checkpoints->kept_count ? checkpoints->kept[checkpoints->kept_count - 1] : NULL;
}

/* Asks for a snapshot that begins after now. */
static inline void mn_checkpoints_want(struct mn_checkpoints *checkpoints) {
    checkpoints->wanted++;
}

void mn_checkpoints_supervise(struct mn_job *job, const struct mn_job_context *context);

/* Whether supervising the job now would spare its tasks a wait, or its servers memory. */
bool mn_checkpoints_are_pressing(const struct mn_job *job);

/* Whether one has been asked for or begun, and is not yet written or given up. */
bool mn_checkpoints_are_owed(const struct mn_job *job);

/* A cut that serves a save has been copied; or has been finished, at that iteration. */
void mn_checkpoints_keep_cut(struct mn_job *job);
void mn_checkpoints_follow_save(struct mn_job *job, uint64_t iteration);

void mn_checkpoints_order_server(struct mn_job *job, const struct mn_node *server,
                                 Mn__ServerOrders *orders);

/* Adds to its order the snapshot to take, and which cuts' rows it can let go. */
void mn_checkpoints_order_member(struct mn_job *job, struct mn_member *member);

/* Gives up the one under way. If it was asked for, another is taken. */
void mn_checkpoints_abandon(struct mn_job *job);
void mn_checkpoints_forget(struct mn_job *job, uint64_t id);

/* For a job that is done with its servers: keeps the newest alone. */
void mn_checkpoints_retire(struct mn_job *job);
void mn_checkpoints_release(struct mn_checkpoints *checkpoints);
