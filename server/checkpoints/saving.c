#include "server/checkpoints/saving.h"

#include <stdlib.h>

#include "lib/base/memory.h"

enum {
    MAX_WRITERS = 8, /* two writers, and those of checkpoints that were given up */
    MIN_BACKLOG_BYTES = 8 << 20,
    TABLE_BYTES_FOR_BACKLOG_BYTE = 1024,
    /* A writer that takes nothing for so long may be dead, and training goes on without it. */
    PATIENCE_MS = 500,
};

/* A writer has all that comes before the pages that it has asked for. */
struct writer {
    uint64_t checkpoint, node;
    bool is_awaited;
    uint32_t *pages; /* both for each slice */
    struct mn_row_cursor *cursors;
};

struct mn_saving {
    uint32_t slice_count;
    struct writer writers[MAX_WRITERS];
    bool is_alone; /* the cut is kept only for the writers that are awaited */
    uint64_t checkpoint;
    bool has_shrunk;
    int64_t pause_until_ms;
};

struct mn_saving *mn_saving_new(uint32_t slice_count) {
    struct mn_saving *saving = mn_alloc(1, sizeof *saving);
    saving->slice_count = slice_count;
    return saving;
}

static void release_writer(struct writer *writer) {
    free(writer->pages);
    free(writer->cursors);
}

void mn_saving_free(struct mn_saving *saving) {
    for (size_t i = 0; saving && i < MAX_WRITERS; i++) release_writer(&saving->writers[i]);
    free(saving);
}

/* Checkpoints' ids rise, so a new writer takes the place of the oldest. NULL if there is none. */
static struct writer *writer_for(struct mn_saving *saving, uint64_t checkpoint, uint64_t node) {
    struct writer *oldest = saving->writers;
    for (struct writer *writer = oldest; writer < saving->writers + MAX_WRITERS; writer++) {
        if (writer->pages && writer->checkpoint == checkpoint && writer->node == node)
            return writer;
        if (writer->checkpoint < oldest->checkpoint) oldest = writer;
    }
    if (oldest->checkpoint >= checkpoint || oldest->is_awaited) return NULL;
    release_writer(oldest);
    *oldest = (struct writer){checkpoint, node,
                              .pages = mn_alloc(saving->slice_count, sizeof *oldest->pages),
                              .cursors = mn_alloc(saving->slice_count, sizeof *oldest->cursors)};
    return oldest;
}

static void pass_on_progress(struct mn_saving *saving, struct mn_row_records *chunk,
                             uint32_t slice) {
    struct mn_row_cursor slowest = {MN_NO_MORE_PAGES, 0, UINT64_MAX};
    for (const struct writer *writer = saving->writers; writer < saving->writers + MAX_WRITERS;
         writer++) {
        if (!writer->is_awaited) continue;
        struct mn_row_cursor cursor = writer->cursors[slice];
        if (mn_row_records_is_saved_by(chunk, cursor)) continue;
        cursor.backlog = slowest.backlog = MN_MIN(slowest.backlog, cursor.backlog);
        if (mn_row_cursor_is_before(cursor, slowest)) slowest = cursor;
    }
    saving->has_shrunk |= mn_row_records_saved_up_to(chunk, slowest);
}

static void stop(struct mn_saving *saving, struct mn_row_records *const *chunks) {
    for (uint32_t slice = 0; saving->is_alone && slice < saving->slice_count; slice++)
        if (chunks[slice]) mn_row_records_stop_saving(chunks[slice]);
    for (size_t i = 0; i < MAX_WRITERS; i++) saving->writers[i].is_awaited = false;
    saving->is_alone = false;
}

static bool names(const Mn__Saving *order, uint64_t node) {
    for (size_t i = 0; i < order->n_writers; i++)
        if (order->writers[i] == node) return true;
    return false;
}

void mn_saving_obey(struct mn_saving *saving, struct mn_row_records *const *chunks,
                    const Mn__Saving *order) {
    if (!order || order->checkpoint != saving->checkpoint) stop(saving, chunks);
    if (!order) return;
    /* A writer that has once been left out may have missed rows, so it is never taken back. */
    for (size_t i = 0; order->checkpoint != saving->checkpoint && i < order->n_writers; i++) {
        struct writer *writer = writer_for(saving, order->checkpoint, order->writers[i]);
        if (writer) writer->is_awaited = true;
    }
    for (size_t i = 0; i < MAX_WRITERS; i++)
        saving->writers[i].is_awaited &= names(order, saving->writers[i].node);
    saving->is_alone = true;
    saving->checkpoint = order->checkpoint;
    for (uint32_t slice = 0; slice < saving->slice_count; slice++) {
        if (!chunks[slice]) continue;
        mn_row_records_save_alone(chunks[slice], order->iteration,
                                  order->has_rows_since ? &order->rows_since : NULL);
        pass_on_progress(saving, chunks[slice], slice);
    }
}

void *mn_saving_fetch(struct mn_saving *saving, struct mn_row_records *const *chunks,
                      uint32_t slice, uint64_t node, const Mn__Fetch *fetch, size_t *bytes) {
    struct writer *writer = writer_for(saving, fetch->key->checkpoint, node);
    bool is_alone = saving->is_alone && fetch->key->checkpoint == saving->checkpoint;
    /* A repeated request gets its page again. An older one gets none, since its backlog may be
     * gone; its writer has moved on, and ignores the refusal. */
    if (!writer || (is_alone && !writer->is_awaited) || fetch->plane < writer->pages[slice])
        return NULL;
    struct mn_row_cursor cursor = {fetch->store, fetch->position, fetch->backlog};
    void *page = mn_resize(NULL, MN_BATCH_BYTES, 1);
    *bytes =
        mn_row_records_save_page(chunks[slice], fetch->iteration,
                                 fetch->has_rows_since ? &fetch->rows_since : NULL, cursor, page);
    if (*bytes == 0) {
        free(page);
        return NULL;
    }
    writer->pages[slice] = fetch->plane;
    writer->cursors[slice] = cursor;
    if (is_alone) pass_on_progress(saving, chunks[slice], slice);
    return page;
}

int64_t mn_saving_pause_until_ms(struct mn_saving *saving, struct mn_row_records *const *chunks,
                                 size_t table_bytes, int64_t now_ms) {
    size_t bytes = 0;
    for (uint32_t slice = 0; saving->is_alone && slice < saving->slice_count; slice++)
        if (chunks[slice]) bytes += mn_row_records_backlog_bytes(chunks[slice]);
    if (bytes <= MN_MAX(MIN_BACKLOG_BYTES, table_bytes / TABLE_BYTES_FOR_BACKLOG_BYTE))
        saving->pause_until_ms = 0;
    else if (saving->has_shrunk || saving->pause_until_ms == 0)
        saving->pause_until_ms = now_ms + PATIENCE_MS;
    saving->has_shrunk = false;
    return now_ms < saving->pause_until_ms ? saving->pause_until_ms : 0;
}
