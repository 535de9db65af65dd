/* A node's side of its conversation with the scheduler: when to report, which orders are the
 * newest, and saying so while there is no answer. Part of the server's and worker's cores. */
#pragma once

#include "proto/message.h"

struct mn_membership {
    /* Set by the owner; the rest starts as zeros. The strings are borrowed. */
    const char *host;
    uint32_t pid;
    const char *scheduler_address;
    Mn__Usage *usage; /* which the shell keeps current; may be NULL */

    uint64_t report_sequence, orders_sequence;
    int64_t next_report_ms;
    int64_t silent_since_ms, next_complaint_ms;
    bool is_heard;
    bool is_leaving, is_draining;
};

/* Returns whether a report is due. If so, fills in its Node, and the caller must send it. */
bool mn_membership_report(struct mn_membership *membership, int64_t now_ms, Mn__Node *node,
                          struct mn_outbox *outbox);

/* Makes a report due at once. */
void mn_membership_hurry(struct mn_membership *membership);

/* Whether these orders come from the scheduler and are newer than any before. */
bool mn_membership_accept(struct mn_membership *membership, const struct mn_event *event,
                          uint64_t sequence, struct mn_outbox *outbox);
