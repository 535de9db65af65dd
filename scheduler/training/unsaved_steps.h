/* Which of a job's steps exist where. A task with its own data cannot compute a step again, so each
 * must be in a checkpoint or else be held by a live task. When one leaves, it waits for a
 * checkpoint; when one is lost, a checkpoint is taken at once. */
#pragma once

#include "scheduler/training/training.h"

/* Starts zeroed. */
struct mn_unsaved {
    /* Steps that only the servers have, because their task has gone. This is stored. */
    enum mn_unsaved_steps {
        MN_ALL_SAVED,
        MN_OF_LOST_TASK,   /* which is started again */
        MN_OF_EXITED_TASK, /* which is not */
    } steps;
    uint64_t below;      /* in sync mode, they reach into the rounds before this */
    bool is_in_snapshot; /* no task has gone since the one under way was taken */
};

/* Whether the task has a session, and steps that may be in no checkpoint. */
static inline bool mn_slot_holds_steps(const struct mn_slot *slot) {
    return slot->worker && slot->heard_ms && !slot->steps.is_saved;
}

/* Decides whether a task that has left may exit. `report` may be NULL. */
void mn_unsaved_hear(const struct mn_training *training, struct mn_slot *slot,
                     const Mn__Custody *report, bool has_checkpoint);

/* Before the slot is emptied. */
void mn_unsaved_drop_task(struct mn_unsaved *unsaved, const struct mn_training *training,
                          const struct mn_slot *slot, bool has_succeeded);

/* Whether every task that holds steps has answered the pause. */
bool mn_tasks_are_paused(const struct mn_training *training, bool is_rebuild);

/* A snapshot is taken now; and later, its checkpoint stands, or with NULL, has failed. */
void mn_unsaved_mark(struct mn_unsaved *unsaved, struct mn_attempt *attempt);
void mn_unsaved_settle(struct mn_unsaved *unsaved, struct mn_attempt *attempt,
                       const Mn__Checkpoint *checkpoint);

/* Whether all this calls for a checkpoint after `newest`, which may be NULL. `is_possible` is false
 * if that would probably fail. */
bool mn_unsaved_wants_checkpoint(const struct mn_unsaved *unsaved,
                                 const struct mn_training *training, const Mn__Checkpoint *newest,
                                 bool is_possible);
