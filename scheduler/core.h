/* What the scheduler decides: who is alive, which jobs run where, and who does which work. */
#pragma once

#include "proto/message.h"

struct mn_scheduler;

struct mn_scheduler_config {
    int64_t timeout_ms; /* the silence after which a node or task is dead */
    /* Above every serial that an earlier scheduler of this cluster can have used, or the nodes
     * would take our orders for old ones. */
    uint64_t first_serial;
};

struct mn_scheduler *mn_scheduler_new(const struct mn_scheduler_config *config);
void mn_scheduler_free(struct mn_scheduler *scheduler);

int64_t mn_scheduler_deadline_ms(const struct mn_scheduler *scheduler);
void mn_scheduler_step(struct mn_scheduler *scheduler, const struct mn_event *event,
                       struct mn_outbox *outbox);
