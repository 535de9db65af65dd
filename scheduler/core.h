/* What the scheduler decides: who is alive, which jobs run where, and who does which work. */
#pragma once

#include "proto/message.h"
#include "proto/state.pb-c.h"

struct mn_scheduler;

/* The strings outlive the scheduler. */
struct mn_scheduler_config {
    const char *host, *address;
    uint32_t pid;
    int64_t start_ms;
    int64_t timeout_ms; /* the silence after which a node or task is dead */
    /* Above every serial that an earlier scheduler of this cluster can have used, or the nodes
     * would take our orders for old ones. */
    uint64_t first_serial;
};

struct mn_scheduler *mn_scheduler_new(const struct mn_scheduler_config *config);
void mn_scheduler_free(struct mn_scheduler *scheduler);

/* Before the first step, give it every stored job in order. */
int mn_scheduler_recall(struct mn_scheduler *scheduler, const Mn__JobRecord *record,
                        struct mn_error *err);

int64_t mn_scheduler_deadline_ms(const struct mn_scheduler *scheduler);
void mn_scheduler_step(struct mn_scheduler *scheduler, const struct mn_event *event,
                       struct mn_outbox *outbox);

/* After a step, and before its letters are sent, the shell stores records until this returns NULL.
 * So nobody is ever told something that a restart could forget. Free each. */
uint8_t *mn_scheduler_next_record(struct mn_scheduler *scheduler, uint64_t *job, size_t *bytes);
