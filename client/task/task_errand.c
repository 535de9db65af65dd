/* Pulls and stores of all the tensors, a plane at a time. */
#include "client/task/task_parts.h"

static uint32_t state_planes(const struct mn_task *task) {
    return (uint32_t)monsoon_state_count(task->layout->model->method);
}

static void move_plane(struct mn_task *task, uint32_t plane) {
    struct mn_task_errand *errand = &task->errand;
    float *values = mn_arrays_plane(&task->arrays, plane, NULL); /* its pages exist already */
    errand->plane = plane;
    task->has_weights = false;
    if (errand->is_storing) {
        mn_exchange_store(task->exchange, plane, values, errand->overwrites);
        return;
    }
    Mn__Pull pull = mn_task_moment(task);
    pull.plane = plane;
    if (errand->takes_latest) pull.iteration = MN_LATEST;
    mn_exchange_pull(task->exchange, &pull, values);
}

/* Returns false if there is nothing more to move. */
static bool move_next(struct mn_task *task) {
    struct mn_task_errand *errand = &task->errand;
    if (!errand->is_begun) {
        errand->is_begun = true;
        errand->is_storing = errand->kind == MN_STORE;
        if (errand->kind == MN_PULL_STATE && state_planes(task) == 0) return false;
        move_plane(task, errand->kind == MN_PULL_STATE);
    } else if (mn_exchange_state(task->exchange)->is_obsolete) {
        if (mn_task_is_in_cut(task)) task->is_withdrawn = true;
        if (mn_task_is_in_cut(task) || errand->takes_latest) return false;
        errand->takes_latest = true; /* others have done our ticket, and gone on */
        move_plane(task, errand->plane);
    } else if (errand->plane < state_planes(task) &&
               (errand->is_storing ? task->arrays.state != NULL : errand->kind == MN_PULL_STATE)) {
        move_plane(task, errand->plane + 1);
    } else if (errand->is_storing && mn_task_is_in_ticket(task)) {
        errand->is_storing = false;
        mn_task_note_change(task);
        move_plane(task, 0);
    } else {
        return false;
    }
    return true;
}

void mn_task_advance_errand(struct mn_task *task) {
    struct mn_task_errand *errand = &task->errand;
    if (task->phase == MN_FINISHING && task->work.kind != MN__WORK__KIND__LOAD) return;
    struct mn_reporter *reporter = &task->reporter;
    Mn__StoreReport *store = &reporter->store;
    bool needs_leave = errand->kind == MN_STORE && store->wanted > store->done;
    if (reporter->is_recovering ||
        (needs_leave && !errand->is_begun && reporter->store_orders.permitted < store->wanted))
        return;
    while (errand->kind != MN_NO_ERRAND && !errand->is_done) {
        const struct mn_exchange_state *state = mn_exchange_state(task->exchange);
        if (mn_task_is_in_cut(task) && task->is_withdrawn) break;
        if (errand->is_begun && state->unacknowledged + state->undelivered > 0) break;
        errand->is_done = !move_next(task);
    }
    if (needs_leave && errand->is_done) {
        store->done = store->wanted;
        store->stored_steps = store->steps;
        mn_reporter_hurry(reporter);
    }
}

int mn_task_end_errand(struct mn_task *task, const char *call, struct mn_error *err) {
    if (task->is_storing_rows || (task->errand.kind == MN_STORE && !task->errand.is_done))
        return mn_fail(err, MN_EINVAL, "%s came before a store had completed", call);
    task->errand = (struct mn_task_errand){0};
    return MN_OK;
}

int mn_task_await_errand(struct mn_task *task, struct mn_error *err) {
    mn_task_adopt_next_map(task);
    MN_TRY(mn_task_check_health(task, err));
    mn_task_advance_errand(task);
    bool is_withdrawn = mn_task_is_in_cut(task) && task->is_withdrawn;
    if (!is_withdrawn && !task->errand.is_done) return MN_ETIMEOUT;
    task->errand = (struct mn_task_errand){0};
    return is_withdrawn ? mn_fail(err, MN_EWITHDRAWN, "this cut has been withdrawn") : MN_OK;
}

int mn_task_check_reading(const struct mn_task *task, const char *call, struct mn_error *err) {
    bool is_in_place = task->map && !mn_task_is_loading(task) &&
                       !(mn_task_is_in_ticket(task) && task->push.is_begun);
    return mn_task_check_call(task, is_in_place, call,
                              "in a cut, in a ticket before any push, or after the end", err);
}

int mn_task_pull(struct mn_task *task, uint64_t *request, struct mn_error *err) {
    MN_TRY(mn_task_check_reading(task, "monsoon_pull", err));
    MN_TRY(mn_task_end_errand(task, "monsoon_pull", err));
    task->errand = (struct mn_task_errand){.kind = MN_PULL, .request = ++task->latest_request};
    if (request) *request = task->errand.request;
    return MN_OK;
}

int mn_task_pull_state(struct mn_task *task, struct mn_error *err) {
    MN_TRY(mn_task_check_reading(task, "monsoon_pull_state", err));
    if (task->errand.kind == MN_PULL) MN_TRY(mn_task_await_errand(task, err));
    if (task->errand.kind != MN_PULL_STATE) {
        if (task->phase == MN_FINISHING) return MN_ETIMEOUT;
        MN_TRY(mn_task_end_errand(task, "monsoon_pull_state", err));
        if (state_planes(task) > 0 && !mn_arrays_plane(&task->arrays, 1, err)) return MN_ENOMEM;
        task->errand.kind = MN_PULL_STATE;
    }
    return mn_task_await_errand(task, err);
}

int mn_task_store(struct mn_task *task, bool overwrites, struct mn_error *err) {
    MN_TRY(mn_task_check_call(task, mn_task_is_in_ticket(task) && !task->push.is_begun,
                              "monsoon_store", "in a ticket, before any push", err));
    if (task->errand.kind != MN_STORE) {
        MN_TRY(mn_task_end_errand(task, "monsoon_store", err));
        task->errand = (struct mn_task_errand){.kind = MN_STORE, .overwrites = overwrites};
        mn_task_note_change(task);
        if (!overwrites) mn_task_disown_weights(task);
        if (overwrites && task->reporter.report.store) {
            task->reporter.store.wanted++;
            mn_reporter_hurry(&task->reporter);
        }
    }
    return mn_task_await_errand(task, err);
}

void mn_task_progress(struct mn_task *task, uint64_t steps) {
    struct mn_reporter *reporter = &task->reporter;
    if (!reporter->report.store) mn__store_report__init(&reporter->store);
    reporter->report.store = &reporter->store;
    reporter->store.steps = steps;
}

float *mn_task_state(struct mn_task *task, size_t index, struct mn_error *err) {
    if (index < state_planes(task)) return mn_arrays_plane(&task->arrays, (uint32_t)index + 1, err);
    mn_error_set(err, MN_EINVAL, "the optimizer has no state %zu", index);
    return NULL;
}
