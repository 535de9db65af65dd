#include "client/task/row_requests.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

static int begin_pull(struct mn_rows *rows, struct mn_row_request *request, Mn__Pull moment,
                      struct mn_error *err) {
    mn_rows_end_pull(rows, request->pull);
    struct mn_row_pull *pull = NULL;
    int code = mn_rows_pull(rows, &moment, request->table, request->count, request->ids,
                            request->values, &pull, err);
    request->pull = pull;
    request->moment = moment;
    return code;
}

static void end_request(struct mn_rows *rows, const struct mn_row_request *request) {
    mn_rows_end_pull(rows, request->pull);
    free(request->ids);
}

static int add(struct mn_row_requests *requests, struct mn_row_request request, const uint64_t *ids,
               const Mn__Pull *moment, struct mn_error *err) {
    request.ids = malloc(request.count * sizeof *ids + 1);
    if (!request.ids) return mn_fail(err, MN_ENOMEM, "out of memory for %zu ids", request.count);
    if (request.count) memcpy(request.ids, ids, request.count * sizeof *ids);
    if (moment && begin_pull(requests->rows, &request, *moment, err) != MN_OK) {
        free(request.ids);
        return err->code;
    }
    MN_APPEND(requests->list, requests->count, request);
    return MN_OK;
}

int mn_row_requests_add(struct mn_row_requests *requests, uint64_t number,
                        const struct monsoon_lookup *lookups, size_t count, const Mn__Pull *moment,
                        struct mn_error *err) {
    size_t earlier = requests->count;
    for (size_t i = 0; i < count; i++) {
        struct mn_row_request request = {number, (uint32_t)lookups[i].table, lookups[i].count,
                                         .values = lookups[i].values};
        if (add(requests, request, lookups[i].ids, moment, err) == MN_OK) continue;
        while (requests->count > earlier)
            end_request(requests->rows, &requests->list[--requests->count]);
        return err->code;
    }
    return MN_OK;
}

void mn_row_requests_forget(struct mn_row_requests *requests) {
    while (requests->count > 0) end_request(requests->rows, &requests->list[--requests->count]);
    free(requests->list);
    requests->list = NULL;
}

const struct mn_row_request *mn_row_requests_find(const struct mn_row_requests *requests,
                                                  uint64_t number) {
    for (size_t i = 0; i < requests->count; i++)
        if (requests->list[i].number == number) return &requests->list[i];
    return NULL;
}

void mn_row_requests_drop(struct mn_row_requests *requests, const struct mn_row_request *request) {
    size_t at = (size_t)(request - requests->list);
    end_request(requests->rows, request);
    memmove(&requests->list[at], &requests->list[at + 1],
            (--requests->count - at) * sizeof *request);
}

int mn_row_requests_advance(struct mn_row_requests *requests, const Mn__Pull *moment,
                            uint64_t held_round, struct mn_error *err) {
    for (size_t i = 0; i < requests->count; i++) {
        struct mn_row_request *request = &requests->list[i];
        if (!request->pull) {
            if (moment) MN_TRY(begin_pull(requests->rows, request, *moment, err));
        } else if (!request->moment.is_cut) {
            enum mn_rows_progress progress = mn_row_pull_progress(request->pull);
            uint64_t round = request->moment.iteration;
            bool waits_for_us = round != MN_LATEST && held_round < round;
            if (progress == MN_ROWS_OBSOLETE || (progress == MN_ROWS_WAITING && waits_for_us))
                MN_TRY(begin_pull(requests->rows, request,
                                  (Mn__Pull){MN_MESSAGE(pull), .iteration = MN_LATEST}, err));
        }
    }
    return MN_OK;
}

int mn_row_requests_collect(struct mn_row_requests *requests, uint64_t number, bool is_working,
                            struct mn_error *err) {
    bool is_waiting = false, is_withdrawn = false, needs_finish = false;
    size_t kept = 0;
    for (size_t i = 0; i < requests->count; i++) {
        struct mn_row_request request = requests->list[i];
        bool is_meant = number == MONSOON_EVERYTHING || number == request.number;
        enum mn_rows_progress progress =
            request.pull ? mn_row_pull_progress(request.pull) : MN_ROWS_WAITING;
        if (is_meant && progress != MN_ROWS_WAITING) {
            is_withdrawn |= progress == MN_ROWS_OBSOLETE;
            end_request(requests->rows, &request);
            continue;
        }
        is_waiting |= is_meant;
        needs_finish |= is_meant && !request.pull && is_working;
        requests->list[kept++] = request;
    }
    requests->count = kept;
    if (is_withdrawn) return MN_EWITHDRAWN;
    if (needs_finish)
        return mn_fail(err, MN_EINVAL, "rows that follow a push come only after monsoon_finish");
    return is_waiting ? MN_ETIMEOUT : MN_OK;
}

void mn_row_requests_stop_reading(struct mn_row_requests *requests) {
    mn_rows_end_pull(requests->rows, requests->scan_pull);
    requests->scan_pull = NULL;
    requests->was_page_given = false;
}

int mn_row_requests_read(struct mn_row_requests *requests, struct mn_row_scan scan,
                         struct mn_segment *page) {
    struct mn_row_scan *at = &requests->scan;
    if (!requests->scan_pull || at->table != scan.table || at->with_state != scan.with_state) {
        mn_row_requests_stop_reading(requests);
        *at = scan;
    }
    while (at->slice < mn_rows_slice_count(requests->rows)) {
        if (requests->was_page_given) mn_row_requests_stop_reading(requests);
        if (!requests->scan_pull) requests->scan_pull = mn_rows_scan(requests->rows, at);
        enum mn_rows_progress progress = mn_row_pull_progress(requests->scan_pull);
        if (progress == MN_ROWS_WAITING) return MN_ETIMEOUT;
        if (progress == MN_ROWS_OBSOLETE) break;
        *page = mn_row_pull_segment(requests->scan_pull, &at->cursor);
        at->slice += at->cursor == 0;
        requests->was_page_given = true;
        if (page->count > 0) return MN_OK;
    }
    mn_row_requests_stop_reading(requests);
    *page = (struct mn_segment){.table = scan.table};
    return at->slice < mn_rows_slice_count(requests->rows) ? MN_EWITHDRAWN : MN_OK;
}
