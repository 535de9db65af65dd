/* What a worker decides: which task processes should exist. Its shell starts and kills them. */
#pragma once

#include "lib/node/membership.h"

struct mn_worker;

struct mn_worker_config {
    struct mn_membership membership;
    uint32_t slots;
    Mn__Resources capacity; /* what its tasks may reserve in all */
    const char *sole_user;  /* whose jobs alone it takes, or NULL; borrowed */
};

struct mn_worker *mn_worker_new(const struct mn_worker_config *config);
void mn_worker_free(struct mn_worker *worker);

int64_t mn_worker_deadline_ms(const struct mn_worker *worker);
void mn_worker_step(struct mn_worker *worker, const struct mn_event *event,
                    struct mn_outbox *outbox);

/* Start the task on this slot, or with no `order`, kill the one there. Either way the shell calls
 * mn_worker_task_ended when the process is gone. */
struct mn_worker_action {
    uint32_t slot;
    const Mn__TaskOrder *order; /* valid until that call */
};

/* Returns false when there is nothing more to do. */
bool mn_worker_next_action(struct mn_worker *worker, struct mn_worker_action *action);
void mn_worker_task_ended(struct mn_worker *worker, uint32_t slot, const Mn__TaskEnd *end);

/* The order of the task on a slot, with the latest `addresses` and `saves`; NULL if it is free. */
const Mn__TaskOrder *mn_worker_order(const struct mn_worker *worker, uint32_t slot);

/* How many tasks run here, or are about to. */
uint32_t mn_worker_wanted_tasks(const struct mn_worker *worker);

/* Why no task can start here for now, or NULL. */
void mn_worker_set_fault(struct mn_worker *worker, const char *fault);

/* Passes on whichever of `progress`, `address`, `saves` and `save_failure` are set. */
void mn_worker_task_told(struct mn_worker *worker, uint32_t slot, const Mn__TaskState *told);

/* Tells the scheduler, so that it need not wait for a timeout. */
void mn_worker_leave(struct mn_worker *worker, int64_t now_ms, struct mn_outbox *outbox);
