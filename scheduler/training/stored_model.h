/* The model of a job whose tasks take the steps themselves (monsoon_progress), and store it on the
 * servers now and then. A store is not atomic, so the scheduler permits one at a time and
 * takes no snapshot meanwhile. If the task is lost halfway, the servers hold parts of two models,
 * and no checkpoint is taken until another store is complete.
 *
 * Reports and orders carry only counts that grow, so any may be lost, late or repeated. */
#pragma once

#include "scheduler/training/training.h"

/* Starts zeroed, but for `training`. */
struct mn_stored_model {
    struct mn_training *training;
    bool is_used, is_torn;
    bool needs_recount; /* `steps` may be those of a task that no longer has them */
    uint64_t steps, stored_steps;
    uint64_t wanted_steps;    /* a person has asked for a checkpoint with so many */
    int64_t awaited_until_ms; /* 0 unless a checkpoint is waiting for a store */
};

static inline bool mn_slot_is_storing(const struct mn_slot *slot) {
    return slot->store.permitted > slot->store.done;
}

void mn_stored_model_hear(struct mn_stored_model *model, struct mn_slot *slot,
                          const Mn__StoreReport *report);

/* Before the slot is emptied. */
void mn_stored_model_drop_task(struct mn_stored_model *model, const struct mn_slot *slot);

/* The servers go back to a checkpoint, or with NULL to the start. */
void mn_stored_model_rewind(struct mn_stored_model *model, const Mn__Checkpoint *checkpoint);

/* Permits a store, if one is waiting and no other is under way. */
void mn_stored_model_permit(struct mn_stored_model *model);
Mn__StoreOrders mn_stored_model_orders(const struct mn_stored_model *model,
                                       const struct mn_slot *slot);
bool mn_stored_model_is_changing(const struct mn_stored_model *model);

/* Whether a snapshot should wait for the tasks to store. It waits a few seconds at most, since
 * they may be busy with something else. */
bool mn_stored_model_is_awaited(struct mn_stored_model *model, int64_t now_ms);
