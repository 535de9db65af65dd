/* A task's share in keeping the model safe: it pauses for snapshots and recoveries, and in a job
 * with its own data, where no step can be computed again, it holds what a rebuild needs.
 *
 * Each step that the task has pushed is in the weights that it holds, or else its gradient is still
 * in the window. Its rows are in the latest checkpoint, or else in the log. */
#include <assert.h>

#include "client/task/task_parts.h"
#include "lib/base/memory.h"
#include "lib/model/held_weights.h"

static size_t log_limit_bytes(const struct mn_task *task) {
    return task->config.row_log_bytes ? task->config.row_log_bytes : MN_ROW_LOG_BYTES;
}

void mn_task_note_change(struct mn_task *task) {
    Mn__Custody *report = &task->custody.report;
    if (report->changes++ > 0) return;
    report->first_era = task->map->era;
    mn_reporter_hurry(&task->reporter);
}

void mn_task_forfeit_push(struct mn_task *task) {
    if (!task->push.is_unsent) return;
    mn_task_drop_push(task);
    mn_task_note_change(task);
    task->custody.report.first_era = 0;
    mn_reporter_hurry(&task->reporter);
}

bool mn_task_is_paused(const struct mn_task *task) {
    return task->reporter.pause ||
           (task->reporter.can_checkpoint && task->custody.log.bytes > log_limit_bytes(task));
}

void mn_task_send_rows(struct mn_task *task, const Mn__Step *step) {
    if (!task->rows) return;
    if (task->map->is_rebuildable) {
        struct mn_logged_push push = {.ticket = task->work.number, .age = task->push.age};
        Mn__Step for_tables = *step;
        for_tables.n_skipped = 0;
        push.step = mn_message_copy(&for_tables);
        if (!step->is_void) push.rows = mn_rows_pack(task->rows, &push.row_bytes);
        mn_row_log_add(&task->custody.log, push);
    }
    mn_rows_push(task->rows, task->map->term, task->work.number, step);
}

void mn_task_disown_weights(struct mn_task *task) {
    if (!task->map->is_rebuildable) return;
    for (uint32_t chunk = 0; chunk < task->layout->dense_chunk_count; chunk++)
        mn_held_weights_label(task->arrays.window, task->layout, chunk,
                              &(struct mn_chunk_version){0});
}

/* A server that the scheduler has given up may still answer. From now on it is not heard, so
 * nothing counts as done that the new servers have not been given. */
void mn_task_begin_rebuild(struct mn_task *task, const Mn__Rebuild *order) {
    struct mn_task_custody *custody = &task->custody;
    const Mn__ShardMap *map = order->map, *latest = task->next_map ? task->next_map : task->map;
    if (task->failure.code || map->generation <= custody->report.rebuild ||
        (latest && map->generation <= latest->generation))
        return;
    custody->report.rebuild = map->generation;
    mn_rebuild_free(custody->rebuild);
    custody->rebuild = NULL;
    custody->report.lacks_rows =
        custody->log.dropped_below > mn_row_log_age_of(order->checkpoint, map->policy->is_sync) ||
        (custody->has_stored_rows && !order->checkpoint);
    mn_reporter_hurry(&task->reporter);
    custody->report.has_rebuilt = !task->map;
    if (custody->report.lacks_rows || !task->map) return;
    /* Before its first step, a script may put its own first weights in the arrays. */
    struct mn_exchange_config transport = mn_task_transport(task);
    struct mn_error err;
    if (mn_rebuild_new(&transport, map, custody->report.has_pushed, &custody->log,
                       &custody->rebuild, &err) != MN_OK)
        mn_task_abort(task, err.text);
}

/* The chunks whose weights include the push have its ticket, and ignore it. A void need not be
 * repeated: the scheduler leases it again. */
void mn_task_repeat_push(struct mn_task *task) {
    struct mn_task_custody *custody = &task->custody;
    if (task->phase == MN_FINISHING &&
        (task->work.kind != MN__WORK__KIND__TICKET || task->work.is_void))
        task->phase = MN_SEEKING;
    custody->is_repeating = custody->can_repeat;
    assert(!custody->can_repeat || task->phase != MN_WORKING);
    if (custody->can_repeat)
        mn_exchange_repeat_push(task->exchange, custody->sent_ticket, task->push.step);
}

static void advance_rebuild(struct mn_task *task, int64_t now_ms, struct mn_outbox *outbox) {
    struct mn_task_custody *custody = &task->custody;
    const Mn__ShardMap *latest = task->next_map ? task->next_map : task->map;
    bool is_over = latest && latest->generation > custody->report.rebuild;
    if (!is_over) mn_rebuild_flush(custody->rebuild, now_ms, outbox);
    if (!is_over && !mn_rebuild_is_done(custody->rebuild)) return;
    custody->report.has_rebuilt = true;
    mn_rebuild_free(custody->rebuild);
    custody->rebuild = NULL;
}

static bool is_pushing(const struct mn_task *task) {
    return task->push.is_open || task->custody.is_repeating ||
           (task->phase == MN_FINISHING && task->work.kind == MN__WORK__KIND__TICKET);
}

void mn_task_advance_custody(struct mn_task *task, int64_t now_ms, struct mn_outbox *outbox) {
    struct mn_task_custody *custody = &task->custody;
    struct mn_reporter *reporter = &task->reporter;
    Mn__Custody *report = &custody->report, before = *report;
    if (custody->rebuild) advance_rebuild(task, now_ms, outbox);
    if (custody->is_repeating && mn_exchange_state(task->exchange)->unacknowledged == 0)
        custody->is_repeating = false;
    /* With no checkpoint to wait for, the oldest rows go. A rebuild then says that it lacks them.
     */
    if (task->map && !reporter->is_recovering)
        mn_row_log_trim(&custody->log,
                        mn_row_log_age_of(reporter->has_checkpoint ? &reporter->checkpoint : NULL,
                                          mn_task_is_sync(task)),
                        reporter->can_checkpoint ? SIZE_MAX : log_limit_bytes(task));
    if (reporter->pause && !is_pushing(task)) report->paused = reporter->pause;
    report->is_held_up = reporter->pause && (task->push.is_unsent || custody->is_waiting);
    report->wants_checkpoint =
        reporter->can_checkpoint && custody->log.bytes > log_limit_bytes(task) / 2;
    if (report->paused != before.paused || report->has_rebuilt != before.has_rebuilt ||
        report->is_held_up > before.is_held_up ||
        report->wants_checkpoint != before.wants_checkpoint)
        mn_reporter_hurry(reporter);
}
