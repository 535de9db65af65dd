/* monsoon.h: the rows of tables. */
#include <stdlib.h>
#include <string.h>

#include "client/session/session.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

int monsoon_pull_rows(struct monsoon_session *session, size_t table, const uint64_t *ids,
                      size_t count, float *values, uint64_t *request) {
    MN_ENTER(session);
    return mn_session_leave(session, mn_task_pull_rows(session->task,
                                                       (struct mn_task_ids){table, ids, count},
                                                       false, values, request, &session->error));
}

int monsoon_push_rows(struct monsoon_session *session, size_t table, const uint64_t *ids,
                      size_t count, const float *gradients, const struct monsoon_step *step) {
    MN_ENTER(session);
    return mn_session_leave(session, mn_task_push_rows(session->task,
                                                       (struct mn_task_ids){table, ids, count},
                                                       gradients, step, &session->error));
}

int monsoon_push_pull_rows(struct monsoon_session *session, size_t table, const uint64_t *ids,
                           size_t count, const float *gradients, const struct monsoon_step *step,
                           float *values, uint64_t *request) {
    MN_ENTER(session);
    if (count && !values) return mn_session_refuse_null(session, "the place for the rows");
    struct mn_task_ids named = {table, ids, count};
    int code = mn_task_push_rows(session->task, named, gradients, step, &session->error);
    if (code == MN_OK)
        code = mn_task_pull_rows(session->task, named, true, values, request, &session->error);
    return mn_session_leave(session, code);
}

struct store {
    struct mn_task_ids ids;
    const float *values;
    bool with_state;
};

static int attempt_store(struct monsoon_session *session, void *arguments) {
    const struct store *store = arguments;
    return mn_task_store_rows(session->task, store->ids, store->values, store->with_state,
                              &session->error);
}

int monsoon_store_rows(struct monsoon_session *session, size_t table, const uint64_t *ids,
                       size_t count, const float *values, bool with_state, int timeout_ms) {
    MN_ENTER(session);
    struct store store = {{table, ids, count}, values, with_state};
    return mn_session_leave(session, mn_session_await(session, attempt_store, &store, timeout_ms));
}

struct reading {
    size_t table;
    bool with_state;
    struct monsoon_rows *page;
};

static int attempt_read(struct monsoon_session *session, void *arguments) {
    const struct reading *reading = arguments;
    struct mn_segment rows;
    MN_TRY(mn_task_read_rows(session->task, reading->table, reading->with_state, &rows,
                             &session->error));
    /* In a payload, ids are not aligned. */
    session->page_ids = mn_resize(session->page_ids, rows.count, sizeof *session->page_ids);
    for (size_t i = 0; i < rows.count; i++) session->page_ids[i] = rows.ids[i];
    *reading->page =
        (struct monsoon_rows){.count = rows.count, .ids = session->page_ids, .values = rows.values};
    return MN_OK;
}

int monsoon_read_rows(struct monsoon_session *session, size_t table, bool with_state,
                      struct monsoon_rows *page, int timeout_ms) {
    MN_ENTER(session);
    if (!page) return mn_session_refuse_null(session, "the place for the page");
    if (session->transfer.writer) mn_session_end_transfer(session);
    struct reading reading = {table, with_state, page};
    return mn_session_leave(session, mn_session_await(session, attempt_read, &reading, timeout_ms));
}

void mn_session_end_transfer(struct monsoon_session *session) {
    struct mn_table_transfer *transfer = &session->transfer;
    if (!transfer->prefix) return;
    if (transfer->writer) mn_table_writer_free(transfer->writer);
    if (transfer->reader) mn_table_reader_free(transfer->reader);
    mn_task_stop_reading(session->task);
    free(transfer->prefix);
    *transfer = (struct mn_table_transfer){0};
}

/* Goes on with the transfer under way if it is this one, and otherwise begins anew. */
static int open_transfer(struct monsoon_session *session, size_t table, const char *prefix,
                         bool is_export, bool with_state) {
    struct mn_table_transfer *transfer = &session->transfer;
    if (transfer->prefix && strcmp(transfer->prefix, prefix) == 0 && transfer->table == table &&
        transfer->with_state == with_state && (transfer->writer != NULL) == is_export)
        return MN_OK;
    mn_session_end_transfer(session);
    mn_task_stop_reading(session->task);
    const Mn__Table *declared = mn_task_table(session->task, table, &session->error);
    if (!declared) return MN_EINVAL;
    *transfer =
        (struct mn_table_transfer){table, .prefix = mn_copy_text(prefix), .with_state = with_state};
    return is_export ? mn_table_writer_open(prefix, declared, with_state, &transfer->writer,
                                            &session->error)
                     : mn_table_reader_open(prefix, declared, &transfer->reader, &session->error);
}

/* Flushing gigabytes takes long, and the keeper has to send heartbeats meanwhile. */
static int commit(struct monsoon_session *session) {
    pthread_mutex_unlock(&session->lock);
    jmp_buf trap;
    volatile int code = MN_ENOMEM;
    if (setjmp(trap) == 0) {
        mn_set_memory_trap(&trap);
        code = mn_table_writer_commit(session->transfer.writer, &session->error);
    }
    mn_set_memory_trap(&session->trap);
    pthread_mutex_lock(&session->lock);
    if (code == MN_ENOMEM || session->is_broken) mn_out_of_memory();
    return code;
}

static int attempt_export(struct monsoon_session *session, void *nothing) {
    (void)nothing;
    const struct mn_table_transfer *transfer = &session->transfer;
    for (;;) {
        struct mn_segment rows;
        MN_TRY(mn_task_read_rows(session->task, transfer->table, transfer->with_state, &rows,
                                 &session->error));
        if (rows.count == 0) return commit(session);
        MN_TRY(mn_table_writer_append(transfer->writer, &rows, &session->error));
    }
}

static int attempt_import(struct monsoon_session *session, void *nothing) {
    (void)nothing;
    struct mn_table_transfer *transfer = &session->transfer;
    struct mn_segment *page = &transfer->page;
    for (;; page->count = 0) {
        if (page->count == 0) MN_TRY(mn_table_reader_next(transfer->reader, page, &session->error));
        if (page->count == 0) return MN_OK;
        struct mn_task_ids ids = {transfer->table, (const uint64_t *)(const void *)page->ids,
                                  page->count};
        bool with_state = page->row_values > session->model.tables[transfer->table]->width;
        MN_TRY(mn_task_store_rows(session->task, ids, page->values, with_state, &session->error));
    }
}

static int transfer_table(struct monsoon_session *session, size_t table, const char *prefix,
                          bool is_export, bool with_state, int timeout_ms) {
    MN_ENTER(session);
    if (!prefix) return mn_session_refuse_null(session, "the prefix");
    int code = open_transfer(session, table, prefix, is_export, with_state);
    if (code == MN_OK)
        code = mn_session_await(session, is_export ? attempt_export : attempt_import, NULL,
                                timeout_ms);
    if (code != MN_ETIMEOUT) mn_session_end_transfer(session);
    return mn_session_leave(session, code);
}

int monsoon_export_table(struct monsoon_session *session, size_t table, const char *prefix,
                         bool with_state, int timeout_ms) {
    return transfer_table(session, table, prefix, true, with_state, timeout_ms);
}

int monsoon_import_table(struct monsoon_session *session, size_t table, const char *prefix,
                         int timeout_ms) {
    return transfer_table(session, table, prefix, false, false, timeout_ms);
}
