/* When a job's checkpoints are taken, and which are kept. A manifest joins the job's record last,
 * and only then is the oldest checkpoint let go.
 *
 * Where the ticket fixes the data, the regular ones are written from a cut. All others are written
 * from a snapshot, for which no task has to come to a given ticket:
 *
 *     IDLE -> PAUSING (tasks finish their pushes) -> COPYING (servers) -> WRITING -> IDLE
 *
 * The first is taken when a task is about to push, and training waits for it. So it has all that
 * was loaded or stored, and no task is ever asked for the first weights after it has trained.
 *
 * Each try has a new id, which its orders and their answers carry, and orders are repeated until
 * they are answered. So one that is given up leaves only parts that no manifest names. */
#pragma once

#include "scheduler/training/pending_checkpoint.h"
#include "scheduler/training/stored_model.h"
#include "scheduler/training/unsaved_steps.h"

/* Starts zeroed, but for `training`, the same in `stored_model`, and `due_ms`: MN_NEVER. */
struct mn_checkpoints {
    struct mn_training *training;
    Mn__Checkpoint **kept; /* oldest first */
    size_t kept_count;
    Mn__Model *model;         /* that they hold, while the job has no layout */
    Mn__Restore *inheritance; /* see inheritance.h; or NULL */

    /* What they lack, and what the next must wait for. */
    struct mn_unsaved unsaved;
    struct mn_stored_model stored_model;

    /* The one under way. */
    enum mn_checkpoint_phase { MN_IDLE, MN_PAUSING, MN_COPYING, MN_WRITING } phase;
    uint64_t id;
    struct mn_pending *pending; /* while WRITING */
    bool is_snapshot;
    uint64_t stored_steps; /* that it has; see stored_model.h */
    bool has_copy_alone;   /* no task will read it again */

    bool is_possible;               /* some server has a disk, and the latest did not fail */
    uint64_t wanted, served, tried; /* requests for a snapshot; the one under way serves so many */
    char *failure;                  /* of the latest that was tried, or NULL */
    int64_t due_ms;
    uint64_t checked_version; /* of the roster, when the latest one's copies were counted */
};

static inline Mn__Checkpoint *mn_checkpoints_newest(const struct mn_checkpoints *checkpoints) {
    return checkpoints->kept_count ? checkpoints->kept[checkpoints->kept_count - 1] : NULL;
}

/* Asks for a snapshot that begins after now. */
static inline void mn_checkpoints_want(struct mn_checkpoints *checkpoints) {
    checkpoints->wanted++;
}

/* Takes the one under way a step further, or begins one. It is given up unless the model
 * `is_whole`. Once the last cut is in a checkpoint, this finishes the training. */
void mn_checkpoints_supervise(struct mn_checkpoints *checkpoints, bool is_whole,
                              const struct mn_job_context *context);

/* In MN_TRAINING: whether supervising now would spare the tasks a wait, or the servers memory. */
bool mn_checkpoints_are_pressing(const struct mn_checkpoints *checkpoints);

/* Whether one has been asked for or begun, and is not yet written or given up. */
bool mn_checkpoints_are_owed(const struct mn_checkpoints *checkpoints);
bool mn_checkpoints_have_final(const struct mn_checkpoints *checkpoints);

/* Whether parts of that checkpoint may still be needed. */
bool mn_checkpoints_need(const struct mn_checkpoints *checkpoints, uint64_t id);

/* A cut that serves a save has been copied; or has been finished, at that iteration. */
void mn_checkpoints_keep_cut(struct mn_checkpoints *checkpoints);
void mn_checkpoints_follow_save(struct mn_checkpoints *checkpoints, uint64_t iteration);

/* Adds to its order the snapshot to take, and which cuts' rows it can let go. */
void mn_checkpoints_order_member(struct mn_checkpoints *checkpoints, struct mn_member *member);

/* For the first model of a job, which may go on from another's checkpoint. */
int mn_checkpoints_adapt(struct mn_checkpoints *checkpoints, struct mn_error *err);

/* Gives up the one under way. If it was asked for, another is taken. */
void mn_checkpoints_abandon(struct mn_checkpoints *checkpoints);
void mn_checkpoints_forget(struct mn_checkpoints *checkpoints, uint64_t id);

/* For a job that is done with its servers: keeps the newest alone. */
void mn_checkpoints_retire(struct mn_checkpoints *checkpoints);
void mn_checkpoints_release(struct mn_checkpoints *checkpoints);
