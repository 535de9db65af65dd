/* Keeps each part of a kept checkpoint on two lasting servers, by having servers copy parts from
 * one another's disks. That empties a server that is being drained, and makes up for one that is
 * gone. It goes by the servers' lists of parts alone, so it reads no ended job's record, and a
 * restarted scheduler plans the same copies again. When a server returns, a part may have more than
 * two copies, and the surplus is discarded. */
#pragma once

#include "scheduler/jobs/history.h"

/* Starts zeroed. */
struct mn_copies {
    struct mn_copy **items; /* under way, or to be tried again; by key */
    size_t count;
    struct mn_surplus *surplus; /* by key */
    size_t surplus_count;
    uint64_t roster_version; /* at the latest plan */
    int64_t due_ms;
};

void mn_copies_release(struct mn_copies *copies);

/* For when a server's parts have changed, or `parts_to_copy` must be up to date. */
static inline void mn_copies_hurry(struct mn_copies *copies) {
    copies->due_ms = 0;
}

/* Ends and begins copies, and sets each server's `parts_to_copy` and `copy_failure`. It counts
 * the copies in the history's bytes. */
void mn_copies_plan(struct mn_copies *copies, struct mn_history *history,
                    int64_t listening_since_ms, const struct mn_job_context *context);

/* Adds the parts that this server is to copy. They are valid until the next plan. */
void mn_copies_order_server(struct mn_copies *copies, const struct mn_node *server,
                            Mn__ServerOrders *orders);

bool mn_copies_is_surplus(const struct mn_copies *copies, const struct mn_node *server,
                          const Mn__PartKey *key);
