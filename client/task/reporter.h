/* A task's side of its conversation with the scheduler: heartbeats, facts that are repeated until
 * they are acknowledged, and the leases that it holds. No I/O. */
#pragma once

#include "proto/message.h"

/* Starts zeroed but for `report`'s job and task. The owner keeps the rest of `report` current. */
struct mn_reporter {
    Mn__TaskReport report;
    uint64_t latest_fact, orders_sequence;
    int64_t next_report_ms;
    Mn__Work *leases; /* most urgent first, and none that a fact has finished or given back */
    size_t lease_count;
    size_t granted_count; /* by the latest orders */
    int64_t latest_report_ms, quick_since_ms;
    uint32_t quick_tickets;
    bool is_unanswered; /* no orders have come since the latest report */
    Mn__Totals totals;
    bool is_job_finished, is_recalled, is_patient, is_known_to_have_left, has_checkpoint;
    bool is_recovering, can_checkpoint, is_model_lost;
    Mn__CheckpointMark checkpoint;
    Mn__StoreReport store; /* `report` has it once the task has told of its progress */
    Mn__StoreOrders store_orders;
    uint64_t pause;  /* or 0 */
    char *hindrance; /* may be NULL */
    /* Silence is counted in heartbeats, so that time for which we were stopped is not part of it.
     */
    uint64_t unanswered_beats;
    int64_t next_beat_ms;
    Mn__ChartCursor chart_cursor;
    Mn__ChartNews *chart_news; /* up to the cursor; for the owner to take */
};

void mn_reporter_release(struct mn_reporter *reporter);

/* Numbers and copies the fact, and makes a report due. */
void mn_reporter_tell(struct mn_reporter *reporter, Mn__Fact fact);

/* The same for a finished ticket in async mode. While the task has leases to spare, several of
 * these share a report. A task that proves quick asks to hold `quick_look_ahead` tickets. */
void mn_reporter_tell_ticket(struct mn_reporter *reporter, Mn__Fact fact,
                             uint32_t quick_look_ahead);
void mn_reporter_hurry(struct mn_reporter *reporter);

void mn_reporter_follow_chart(struct mn_reporter *reporter);

/* Drops the leases, and all that the facts say about work. */
void mn_reporter_void_work(struct mn_reporter *reporter);

/* Returns false for orders older than some already seen. */
bool mn_reporter_accept(struct mn_reporter *reporter, const Mn__TaskOrders *orders);

void mn_reporter_flush(struct mn_reporter *reporter, int64_t now_ms, struct mn_outbox *outbox);

bool mn_work_equal(const Mn__Work *a, const Mn__Work *b);
