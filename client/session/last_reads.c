#include "client/session/last_reads.h"

#include <stdlib.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/text.h"

enum { LOOK_MS = 10 };

void mn_last_reads_release(struct mn_last_reads *reads) {
    monsoon_reader_close(reads->reader);
    free(reads->cluster_path);
    free(reads->cursor);
}

/* Takes the result of the reader's call for `purpose`. */
static int conclude(struct mn_last_reads *reads, const void *purpose, int code,
                    struct mn_error *err) {
    reads->pending = code == MN_ETIMEOUT ? purpose : NULL;
    if (code == MN_OK) return MN_OK;
    return mn_fail(err, code, "this task has been stopped, and is reading its job's rows: %s",
                   monsoon_reader_error(reads->reader));
}

static int open_reader(struct mn_last_reads *reads, struct mn_error *err) {
    if (reads->reader) return MN_OK;
    return conclude(reads, NULL,
                    monsoon_reader_open(reads->cluster_path, reads->job, &reads->reader), err);
}

int mn_last_reads_pull(struct mn_last_reads *reads, const Mn__Table *table,
                       const struct mn_row_request *request, int timeout_ms, struct mn_error *err) {
    MN_TRY(open_reader(reads, err));
    int code = reads->pending == request->ids
                   ? monsoon_reader_wait(reads->reader, timeout_ms)
                   : monsoon_reader_rows(reads->reader, table->name, request->ids, request->count,
                                         request->values, table->width, timeout_ms);
    return conclude(reads, request->ids, code, err);
}

void mn_last_reads_stop_scan(struct mn_last_reads *reads) {
    if (reads->pending == &reads->page) reads->pending = NULL;
    reads->scanned = NULL;
    reads->page = (struct monsoon_changes){0};
    mn_replace_text(&reads->cursor, NULL);
}

static int left_ms(int64_t deadline_ms) {
    if (deadline_ms == MN_NEVER) return MONSOON_FOREVER;
    return deadline_ms > mn_now_ms() ? (int)(deadline_ms - mn_now_ms() + 1) : 0;
}

/* Only a model that no longer changes gives each row once. */
static int await_end(struct mn_last_reads *reads, int64_t deadline_ms, struct mn_error *err) {
    while (!reads->model.has_ended) {
        int code = reads->pending == &reads->model
                       ? monsoon_reader_wait(reads->reader, left_ms(deadline_ms))
                       : monsoon_reader_model(reads->reader, &reads->model, left_ms(deadline_ms));
        MN_TRY(conclude(reads, &reads->model, code, err));
        if (reads->model.has_ended) break;
        if (left_ms(deadline_ms) == 0)
            return mn_fail(err, MN_ETIMEOUT, "waiting for the job to write its last weights");
        usleep(1000 * LOOK_MS);
    }
    return MN_OK;
}

int mn_last_reads_scan(struct mn_last_reads *reads, const Mn__Table *table, struct mn_segment *rows,
                       int timeout_ms, struct mn_error *err) {
    int64_t deadline_ms = timeout_ms < 0 ? MN_NEVER : mn_now_ms() + timeout_ms;
    MN_TRY(open_reader(reads, err));
    MN_TRY(await_end(reads, deadline_ms, err));
    if (reads->scanned != table) mn_last_reads_stop_scan(reads);
    reads->scanned = table;
    *rows = (struct mn_segment){.row_values = table->width};
    struct monsoon_changes *page = &reads->page;
    while (!page->is_complete) {
        int code = reads->pending == page
                       ? monsoon_reader_wait(reads->reader, left_ms(deadline_ms))
                       : monsoon_reader_changes(reads->reader, table->name, reads->cursor, page,
                                                left_ms(deadline_ms));
        MN_TRY(conclude(reads, page, code, err));
        if (page->is_reset && reads->cursor) {
            mn_last_reads_stop_scan(reads);
            return mn_fail(err, MN_EWITHDRAWN, "a server was lost while %s was read", table->name);
        }
        mn_replace_text(&reads->cursor, mn_copy_text(page->cursor));
        rows->count = (uint32_t)page->count;
        rows->ids = (mn_row_id *)page->ids;
        rows->values = (float *)page->values;
        if (rows->count > 0) return MN_OK;
    }
    mn_last_reads_stop_scan(reads);
    return MN_OK;
}
