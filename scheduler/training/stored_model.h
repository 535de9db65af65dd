/* The model of a job whose tasks take the steps themselves (monsoon_progress), and store it on the
 * servers now and then. A store is not atomic, so the scheduler gives leave for one at a time and
 * takes no snapshot meanwhile. If the task is lost halfway, the servers hold parts of two models,
 * and no checkpoint is taken until another store is complete.
 *
 * Reports and orders carry only counts that grow, so any may be lost, late or repeated. */
#pragma once

#include "proto/message.h"

struct mn_job;
struct mn_seat;

/* Starts zeroed. */
struct mn_stored_model {
    bool is_used, is_torn;
    uint64_t steps, stored_steps;
    uint64_t wanted_steps;    /* a person has asked for a checkpoint with so many */
    int64_t awaited_until_ms; /* 0 unless a checkpoint is waiting for a store */
};

/* One seat's. Starts zeroed. */
struct mn_seat_store {
    uint64_t wanted, permitted, done, steps;
};

void mn_stored_model_hear(struct mn_job *job, struct mn_seat *seat, const Mn__StoreReport *report);

/* Before the seat is emptied. */
void mn_stored_model_part(struct mn_job *job, const struct mn_seat *seat);

/* The servers go back to a checkpoint, or with NULL to the start. */
void mn_stored_model_rewind(struct mn_job *job, const Mn__Checkpoint *checkpoint);

/* Gives leave for a store, if one is waiting and may begin. */
void mn_stored_model_permit(struct mn_job *job);
Mn__StoreOrders mn_stored_model_orders(const struct mn_job *job, const struct mn_seat *seat);
bool mn_stored_model_is_changing(const struct mn_job *job);

/* Whether a snapshot should wait for the tasks to store. It waits a few seconds at most, since
 * they may be busy with something else. */
bool mn_stored_model_is_awaited(struct mn_job *job, int64_t now_ms);
