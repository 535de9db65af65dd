/* A task's side of its conversation with the scheduler: heartbeats, facts that are repeated until
 * they are acknowledged, and the leases that it holds. No I/O.
 *
 * A report has all that the task has to say, and orders all that it should know. Both are numbered
 * and only the newest counts, so any may be lost, late or repeated. */
#pragma once

#include "proto/message.h"

/* The task's other modules keep their parts of `report` and `custody` current. */
struct mn_reporter {
    Mn__TaskReport report;
    Mn__Custody custody;   /* its changes to the model, and its part in pauses and rebuilds */
    Mn__Readings readings; /* to be told with the cut at hand */
    uint64_t latest_fact, orders_sequence;
    int64_t next_report_ms;
    Mn__Work *leases; /* most urgent first, and none that a fact has finished or given back */
    size_t lease_count;
    size_t granted_count; /* by the latest orders */
    int64_t latest_report_ms, quick_since_ms;
    uint32_t quick_tickets;
    bool is_unanswered; /* no orders have come since the latest report */

    /* As the latest orders have it. */
    Mn__Totals totals;
    uint64_t iteration;
    uint32_t starting_workers, missing_workers;
    bool is_job_finished, is_recalled, is_patient, is_known_to_have_left, has_checkpoint;
    bool is_recovering, can_checkpoint, is_model_lost;
    uint64_t answered_checkpoints;
    Mn__CheckpointMark checkpoint;
    Mn__StoreOrders store_orders;
    uint64_t pause;  /* or 0 */
    char *hindrance; /* may be NULL */

    Mn__StoreReport store; /* `report` has it once the task has told of its progress */
    /* Silence is counted in heartbeats, which leaves out any time for which we were stopped. */
    uint64_t unanswered_beats;
    int64_t next_beat_ms;
    Mn__ChartCursor chart_cursor;
    Mn__ChartNews *chart_news; /* up to the cursor; for the owner to take */
};

void mn_reporter_init(struct mn_reporter *reporter, uint64_t job, uint64_t task, uint64_t session);
void mn_reporter_release(struct mn_reporter *reporter);

/* Numbers and copies the fact, and makes a report due. */
void mn_reporter_tell(struct mn_reporter *reporter, Mn__Fact fact);

/* The same for a finished ticket in async mode. While the task has leases to spare, several of
 * these share a report. A task that proves quick asks to hold `quick_look_ahead` tickets. */
void mn_reporter_tell_ticket(struct mn_reporter *reporter, Mn__Fact fact,
                             uint32_t quick_look_ahead);

void mn_reporter_drop_lease(struct mn_reporter *reporter, const Mn__Work *lease);

/* Makes a report due. */
void mn_reporter_hurry(struct mn_reporter *reporter);

/* Counts a change to the model, so that the scheduler knows what a loss of that era would cost. */
void mn_reporter_note_change(struct mn_reporter *reporter, uint64_t era);

/* For a task that takes the steps itself (see monsoon_progress). Any other may always store. */
void mn_reporter_progress(struct mn_reporter *reporter, uint64_t steps);
void mn_reporter_ask_to_store(struct mn_reporter *reporter);
bool mn_reporter_may_store(const struct mn_reporter *reporter);
void mn_reporter_note_stored(struct mn_reporter *reporter);

/* As in monsoon.h. The first two add to the readings. */
int mn_reporter_score(struct mn_reporter *reporter, const char *name, float value,
                      struct mn_error *err);
void mn_reporter_saved(struct mn_reporter *reporter, const char *path);
int mn_reporter_log(struct mn_reporter *reporter, const char *const *names, const float *values,
                    size_t count, struct mn_error *err);
void mn_reporter_clear_readings(struct mn_reporter *reporter);

void mn_reporter_follow_chart(struct mn_reporter *reporter);

/* Drops the leases, and all that the facts say about work. */
void mn_reporter_withdraw_work(struct mn_reporter *reporter);

/* Returns false for orders older than some already seen. */
bool mn_reporter_accept(struct mn_reporter *reporter, const Mn__TaskOrders *orders);

void mn_reporter_flush(struct mn_reporter *reporter, int64_t now_ms, struct mn_outbox *outbox);

bool mn_work_equal(const Mn__Work *a, const Mn__Work *b);
