/* Pulling, storing and reading out a table's rows, and waiting for requests. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/task/task_parts.h"
#include "lib/base/memory.h"

const Mn__Table *mn_task_table(const struct mn_task *task, size_t table, struct mn_error *err) {
    if (task->layout && table < task->layout->model->n_tables)
        return task->layout->model->tables[table];
    mn_error_set(err, MN_EINVAL, "no table %zu has been declared and started", table);
    return NULL;
}

int mn_task_check_ids(const struct mn_task *task, struct mn_task_ids ids, const void *values,
                      struct mn_error *err) {
    const Mn__Table *table = mn_task_table(task, ids.table, err);
    if (!table) return MN_EINVAL;
    if (ids.count > 0 && (!ids.ids || !values))
        return mn_fail(err, MN_EINVAL, "the ids or values for %s are NULL", table->name);
    if (ids.count > INT32_MAX)
        return mn_fail(err, MN_EINVAL, "%zu ids of %s are too many for one call", ids.count,
                       table->name);
    return MN_OK;
}

/* Between tickets in sync mode, our latest push shows only once its round has closed. */
static Mn__Pull moment_of_rows(const struct mn_task *task) {
    Mn__Pull moment = mn_task_moment(task);
    if (task->phase != MN_WORKING && task->pushed_rounds) moment.iteration = task->pushed_rounds;
    return moment;
}

static int begin_pull(struct mn_task *task, struct mn_row_request *request, Mn__Pull moment,
                      struct mn_error *err) {
    if (request->pull) mn_rows_end_pull(task->rows, request->pull);
    struct mn_row_pull *pull = NULL;
    int code = mn_rows_pull(task->rows, &moment, request->table, request->count, request->ids,
                            request->values, &pull, err);
    request->pull = pull;
    request->moment = moment;
    return code;
}

/* Whether its round cannot close, because we hold one of the tickets. */
static bool waits_for_us(const struct mn_task *task, const struct mn_row_request *request) {
    const Mn__Work *first = task->reporter.lease_count ? &task->reporter.leases[0] : NULL;
    return task->phase != MN_FINISHING && first && first->kind == MN__WORK__KIND__TICKET &&
           !first->is_void && request->moment.iteration != MN_LATEST &&
           mn_task_iteration(task, first) < request->moment.iteration;
}

void mn_task_advance_requests(struct mn_task *task) {
    for (size_t i = 0; i < task->request_count; i++) {
        struct mn_row_request *request = &task->requests[i];
        struct mn_error err = {0};
        if (!request->pull) {
            if (!task->push.is_begun) begin_pull(task, request, moment_of_rows(task), &err);
        } else if (!request->moment.is_cut) {
            enum mn_rows_progress progress = mn_row_pull_progress(request->pull);
            if (progress == MN_ROWS_OBSOLETE ||
                (progress == MN_ROWS_WAITING && waits_for_us(task, request)))
                begin_pull(task, request, (Mn__Pull){MN_MESSAGE(pull), .iteration = MN_LATEST},
                           &err);
        }
        if (err.code != MN_OK) mn_task_give_up(task, &err);
    }
}

static int check_cut(const struct mn_task *task, struct mn_error *err) {
    if (!mn_task_is_in_cut(task) || !task->is_withdrawn) return MN_OK;
    return mn_fail(err, MN_EWITHDRAWN, "this cut has been withdrawn");
}

int mn_task_pull_rows(struct mn_task *task, struct mn_task_ids ids, bool follows_push,
                      float *values, uint64_t *number, struct mn_error *err) {
    MN_TRY(mn_task_check_call(task, task->map, "monsoon_pull_rows",
                              "after monsoon_next has given work", err));
    MN_TRY(mn_task_check_ids(task, ids, values, err));
    MN_TRY(check_cut(task, err));
    struct mn_row_request request = {.number = ++task->latest_request,
                                     .table = (uint32_t)ids.table,
                                     .ids = malloc(ids.count * sizeof *ids.ids + 1),
                                     .count = ids.count,
                                     .values = values};
    if (!request.ids) return mn_fail(err, MN_ENOMEM, "out of memory for %zu ids", ids.count);
    if (ids.count) memcpy(request.ids, ids.ids, ids.count * sizeof *ids.ids);
    follows_push |= task->push.is_unsent && !mn_task_is_in_cut(task);
    if (!follows_push && begin_pull(task, &request, moment_of_rows(task), err) != MN_OK) {
        free(request.ids);
        return err->code;
    }
    MN_APPEND(task->requests, task->request_count, request);
    if (number) *number = request.number;
    return MN_OK;
}

void mn_task_forget_requests(struct mn_task *task) {
    while (task->request_count > 0) {
        struct mn_row_request *request = &task->requests[--task->request_count];
        if (request->pull) mn_rows_end_pull(task->rows, request->pull);
        free(request->ids);
    }
}

/* Forgets the requests that are over, of those that `number` means. */
static int collect(struct mn_task *task, uint64_t number, struct mn_error *err) {
    bool is_waiting = false, is_withdrawn = false, needs_finish = false;
    size_t kept = 0;
    for (size_t i = 0; i < task->request_count; i++) {
        struct mn_row_request request = task->requests[i];
        bool is_meant = number == MONSOON_EVERYTHING || number == request.number;
        enum mn_rows_progress progress =
            request.pull ? mn_row_pull_progress(request.pull) : MN_ROWS_WAITING;
        if (is_meant && progress != MN_ROWS_WAITING) {
            is_withdrawn |= progress == MN_ROWS_OBSOLETE;
            mn_rows_end_pull(task->rows, request.pull);
            free(request.ids);
            continue;
        }
        is_waiting |= is_meant;
        needs_finish |= is_meant && !request.pull && task->phase == MN_WORKING;
        task->requests[kept++] = request;
    }
    task->request_count = kept;
    if (is_withdrawn) {
        task->is_withdrawn |= mn_task_is_in_cut(task);
        return mn_fail(err, MN_EWITHDRAWN, "this cut has been withdrawn");
    }
    if (needs_finish)
        return mn_fail(err, MN_EINVAL, "rows that follow a push come only after monsoon_finish");
    return is_waiting ? MN_ETIMEOUT : MN_OK;
}

int mn_task_wait(struct mn_task *task, uint64_t request, struct mn_error *err) {
    MN_TRY(mn_task_check_health(task, err));
    if (request > task->latest_request)
        return mn_fail(err, MN_EINVAL, "there has been no request %" PRIu64, request);
    bool is_all = request == MONSOON_EVERYTHING;
    if (task->errand.kind == MN_PULL && (is_all || request == task->errand.request))
        MN_TRY(mn_task_await_errand(task, err));
    mn_task_advance_requests(task);
    MN_TRY(mn_task_check_health(task, err));
    int code = collect(task, request, err);
    bool is_pushing =
        task->phase == MN_FINISHING || (task->phase == MN_SEEKING && task->push.is_unsent);
    if (code == MN_OK && is_all && is_pushing) code = MN_ETIMEOUT;
    if (code == MN_ETIMEOUT) mn_task_serve(task);
    return code;
}

int mn_task_store_rows(struct mn_task *task, struct mn_task_ids ids, const float *values,
                       bool with_state, struct mn_error *err) {
    bool is_in_place =
        mn_task_is_loading(task) || (mn_task_is_in_ticket(task) && !task->push.is_begun);
    MN_TRY(mn_task_check_call(task, is_in_place, "storing rows",
                              "in a load, or in a ticket before any push", err));
    MN_TRY(mn_task_check_ids(task, ids, values, err));
    if (!task->is_storing_rows) {
        mn_task_forfeit_push(task); /* its rows lie where these must go */
        MN_TRY(mn_rows_set(task->rows, (uint32_t)ids.table, ids.count, ids.ids, values, with_state,
                           err));
        task->custody.has_stored_rows = true;
        if (!mn_task_is_loading(task)) mn_task_note_change(task);
        mn_rows_store(task->rows, (task->next_map ? task->next_map : task->map)->term);
    }
    task->is_storing_rows = !mn_rows_is_acknowledged(task->rows);
    return task->is_storing_rows ? MN_ETIMEOUT : MN_OK;
}

static void end_page(struct mn_task *task) {
    if (task->scan_pull) mn_rows_end_pull(task->rows, task->scan_pull);
    task->scan_pull = NULL;
    task->is_page_out = false;
}

void mn_task_stop_reading(struct mn_task *task) {
    end_page(task);
    task->is_scanning = false;
}

int mn_task_read_rows(struct mn_task *task, size_t table, bool with_state, struct mn_segment *page,
                      struct mn_error *err) {
    MN_TRY(mn_task_check_reading(task, "reading a table", err));
    if (!mn_task_table(task, table, err)) return MN_EINVAL;
    MN_TRY(check_cut(task, err));
    if (task->phase == MN_FINISHING) return MN_ETIMEOUT;
    struct mn_row_scan *scan = &task->scan;
    if (!task->is_scanning || scan->table != table || scan->with_state != with_state) {
        end_page(task);
        task->is_scanning = true;
        *scan = (struct mn_row_scan){.cut = mn_task_is_in_cut(task) ? task->work.number : MN_LATEST,
                                     .table = (uint32_t)table,
                                     .with_state = with_state};
    }
    while (scan->slice < MN_ROW_CHUNKS) {
        if (task->is_page_out) end_page(task);
        if (!task->scan_pull) task->scan_pull = mn_rows_scan(task->rows, scan);
        enum mn_rows_progress progress = mn_row_pull_progress(task->scan_pull);
        if (progress == MN_ROWS_WAITING) return MN_ETIMEOUT;
        if (progress == MN_ROWS_OBSOLETE) {
            mn_task_stop_reading(task);
            task->is_withdrawn |= mn_task_is_in_cut(task);
            return mn_fail(err, MN_EWITHDRAWN, "the job moved on or rolled back while %s was read",
                           task->layout->model->tables[table]->name);
        }
        *page = mn_row_pull_segment(task->scan_pull, &scan->cursor);
        scan->slice += scan->cursor == 0;
        task->is_page_out = true;
        if (page->count > 0) return MN_OK;
    }
    mn_task_stop_reading(task);
    *page = (struct mn_segment){.table = (uint32_t)table};
    return MN_OK;
}
