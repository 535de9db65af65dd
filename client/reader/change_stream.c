#include "client/reader/change_stream.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/model/reading.h"
#include "lib/transport/digest.h"

enum { CHUNKS_IN_PAGE = 16, CURSOR_BYTES = 128 };

/* What a copy of the table is known to have. */
struct point {
    uint64_t history;      /* of the job; 0 if the copy has yet to be reset and filled */
    uint64_t first_stamp;  /* it has every change below this */
    uint64_t latest_stamp; /* and none above this */
    uint64_t is_final;     /* it has all that the ended job has */
};

struct id_list {
    uint64_t *ids;
    size_t count;
};

/* One row chunk's progress in a pass. */
struct slice {
    uint64_t first_stamp, position, next_stamp;
    bool is_done;
    struct id_list known,
        seen; /* if it can lose rows: those of the last pass, sorted; this one's */
};

struct mn_change_stream {
    const struct mn_locator *locator;
    const Mn__Table *table;
    uint32_t table_index;
    uint64_t identity;

    struct point point;
    bool knows_ids;     /* the copy has no rows but the slices' `known` and `seen` */
    uint64_t page_mark; /* differs for each page that changes the copy */
    char cursor[CURSOR_BYTES];

    /* The pass under way, if `history` is not 0. */
    uint64_t history;
    bool is_final, is_reset_due;
    struct slice *slices;

    struct id_list ids, removed;
    float *values;
};

struct mn_change_stream *mn_change_stream_new(const struct mn_locator *locator, uint32_t table,
                                              const char *cluster, uint64_t seed) {
    struct mn_change_stream *stream = mn_alloc(1, sizeof *stream);
    *stream = (struct mn_change_stream){locator, locator->layout->model->tables[table], table,
                                        .page_mark = seed};
    stream->slices = mn_alloc(locator->layout->row_chunk_count, sizeof *stream->slices);
    char name[128];
    int length =
        snprintf(name, sizeof name, "%.40s %" PRIu64 " %" PRIu32, cluster, locator->job, table);
    memcpy(&stream->identity, mn_digest_of(name, (size_t)length).bytes, sizeof stream->identity);
    return stream;
}

static void empty(struct id_list *list) {
    free(list->ids);
    *list = (struct id_list){0};
}

static void forget_ids(struct mn_change_stream *stream) {
    for (uint32_t i = 0; i < stream->locator->layout->row_chunk_count; i++) {
        empty(&stream->slices[i].known);
        empty(&stream->slices[i].seen);
    }
    stream->knows_ids = false;
}

void mn_change_stream_free(struct mn_change_stream *stream) {
    if (!stream) return;
    forget_ids(stream);
    empty(&stream->ids);
    empty(&stream->removed);
    free(stream->values);
    free(stream->slices);
    free(stream);
}

/* Cursors */

static void write_cursor(struct mn_change_stream *stream) {
    const struct point *point = &stream->point;
    snprintf(stream->cursor, sizeof stream->cursor,
             "1-%" PRIx64 "-%" PRIx64 "-%" PRIx64 "-%" PRIx64 "-%" PRIx64 "-%" PRIx64,
             stream->identity, point->history, point->first_stamp, point->latest_stamp,
             point->is_final, stream->page_mark);
}

static bool read_numbers(const char *text, uint64_t *numbers, size_t count) {
    for (size_t i = 0; i < count; i++) {
        size_t digits = strspn(text, "0123456789abcdef");
        if (digits == 0 || digits > 16 || text[digits] != (i + 1 < count ? '-' : '\0'))
            return false;
        numbers[i] = strtoull(text, NULL, 16);
        text += digits + 1;
    }
    return true;
}

int mn_change_stream_seek(struct mn_change_stream *stream, const char *cursor,
                          struct mn_error *err) {
    enum { VERSION, IDENTITY, HISTORY, FIRST, LATEST, FINAL, PAGE, FIELDS };
    uint64_t field[FIELDS] = {[VERSION] = 1, [IDENTITY] = stream->identity};
    if ((cursor && !read_numbers(cursor, field, FIELDS)) || field[VERSION] != 1)
        return mn_fail(err, MN_EINVAL, "\"%.130s\" is not a cursor from a page of changes", cursor);
    if (field[IDENTITY] != stream->identity)
        return mn_fail(err, MN_EINVAL,
                       "that cursor is not of table \"%.200s\" of job %" PRIu64
                       " in this cluster; begin with none",
                       stream->table->name, stream->locator->job);
    /* The copy is as our latest page left it, so we go on from there. */
    if (cursor && field[PAGE] == stream->page_mark) return MN_OK;
    stream->page_mark++;
    stream->point = (struct point){field[HISTORY], field[FIRST], field[LATEST], field[FINAL]};
    stream->history = 0;
    forget_ids(stream);
    return MN_OK;
}

/* Passes */

/* Whether the job's rows are still those that the copy has, but for later changes. */
static bool holds(const struct mn_change_stream *stream) {
    const Mn__ModelView *view = stream->locator->view;
    const struct point *point = &stream->point;
    if (point->history != view->history) return false;
    if (point->is_final) return view->has_final_stamp;
    return (!view->has_final_stamp || point->latest_stamp <= view->final_stamp) &&
           (stream->knows_ids || !mn_table_loses_rows(stream->table));
}

static void begin_pass(struct mn_change_stream *stream) {
    stream->is_reset_due = !holds(stream);
    if (stream->is_reset_due) {
        forget_ids(stream);
        stream->knows_ids = true;
        stream->point = (struct point){0};
    }
    stream->history = stream->locator->view->history;
    stream->is_final = stream->locator->view->has_final_stamp;
    for (uint32_t i = 0; i < stream->locator->layout->row_chunk_count; i++) {
        struct slice *slice = &stream->slices[i];
        *slice = (struct slice){stream->point.first_stamp, .is_done = stream->point.is_final,
                                .known = slice->known};
    }
}

/* A job that ends within a pass keeps its stamps and positions, unless it has gone back. */
static bool can_go_on(const struct mn_change_stream *stream) {
    const Mn__ModelView *view = stream->locator->view;
    return stream->history == view->history && (stream->is_final || !view->has_final_stamp ||
                                                stream->point.latest_stamp <= view->final_stamp);
}

static void give_up_copy(struct mn_change_stream *stream) {
    stream->point = (struct point){0};
    stream->history = 0;
}

void mn_change_stream_plan(struct mn_change_stream *stream, struct mn_read_set *set) {
    const struct mn_layout *layout = stream->locator->layout;
    if (stream->history && !can_go_on(stream)) give_up_copy(stream);
    if (!stream->history) begin_pass(stream);
    for (uint32_t i = 0; i < layout->row_chunk_count && set->count < CHUNKS_IN_PAGE; i++) {
        const struct slice *slice = &stream->slices[i];
        if (slice->is_done) continue;
        mn_read_set_add_changes(
            set, stream->locator,
            (Mn__Read){MN_MESSAGE(read), .has_table = true, .table = stream->table_index,
                       .has_chunk = true, .chunk = layout->dense_chunk_count + i,
                       .has_first_stamp = true, .first_stamp = slice->first_stamp,
                       .has_position = true, .position = slice->position});
    }
}

static void extend(struct id_list *list, const mn_row_id *ids, size_t count) {
    if (count == 0) return;
    list->ids = mn_resize(list->ids, mn_room_for(list->count + count), sizeof *list->ids);
    memcpy(list->ids + list->count, ids, count * sizeof *list->ids);
    list->count += count;
}

static int compare_ids(const void *first, const void *second) {
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

static void find_removed(struct mn_change_stream *stream, struct slice *slice) {
    struct id_list seen = slice->seen;
    if (seen.count > 1) qsort(seen.ids, seen.count, sizeof *seen.ids, compare_ids);
    for (size_t i = 0, j = 0; i < slice->known.count; i++) {
        uint64_t id = slice->known.ids[i];
        while (j < seen.count && seen.ids[j] < id) j++;
        if (j == seen.count || seen.ids[j] != id) extend(&stream->removed, &id, 1);
    }
    empty(&slice->known);
    slice->known = seen;
    slice->seen = (struct id_list){0};
}

static int take_item(struct mn_change_stream *stream, const struct mn_read_item *item,
                     struct mn_error *err) {
    struct slice *slice =
        &stream->slices[item->read.chunk - stream->locator->layout->dense_chunk_count];
    size_t offset = 0, width = stream->table->width;
    struct mn_segment changed, others;
    if (!mn_segment_next(item->payload, item->bytes, &offset, &changed) ||
        !mn_segment_next(item->payload, item->bytes, &offset, &others) ||
        changed.row_values != width)
        return mn_fail(err, MN_ECLUSTER, "a server's page of changes is malformed");
    memcpy(stream->values + stream->ids.count * width, changed.values,
           changed.count * width * sizeof(float));
    extend(&stream->ids, changed.ids, changed.count);

    const Mn__ChangedRows *news = &item->changes;
    stream->point.latest_stamp = MN_MAX(stream->point.latest_stamp, news->latest_stamp);
    if (slice->position == 0) slice->next_stamp = news->next_stamp;
    if (news->is_partial) slice->first_stamp = news->next_stamp;
    slice->position = news->position;
    slice->is_done = news->position == 0 && !news->is_partial;
    /* A chunk that has not moved lists nothing. */
    bool has_moved = slice->first_stamp == 0 || slice->next_stamp > slice->first_stamp;
    if (!mn_table_loses_rows(stream->table) || !has_moved) return MN_OK;
    extend(&slice->seen, changed.ids, changed.count);
    extend(&slice->seen, others.ids, others.count);
    if (slice->is_done) find_removed(stream, slice);
    return MN_OK;
}

/* The next pass begins at the lowest of the chunks' stamps. It may give a row again, which does no
 * harm, and keeps the cursor short. */
static bool end_pass_if_done(struct mn_change_stream *stream) {
    uint64_t first_stamp = UINT64_MAX;
    for (uint32_t i = 0; i < stream->locator->layout->row_chunk_count; i++) {
        if (!stream->slices[i].is_done) return false;
        first_stamp = MN_MIN(first_stamp, stream->slices[i].next_stamp);
    }
    if (!stream->point.is_final)
        stream->point = (struct point){stream->history, first_stamp, stream->point.latest_stamp,
                                       stream->is_final};
    stream->history = 0;
    return true;
}

int mn_change_stream_take(struct mn_change_stream *stream, const struct mn_read_set *set,
                          struct monsoon_changes *page, bool *has_page, struct mn_error *err) {
    assert(stream->history && mn_read_set_is_done(set));
    size_t bytes = sizeof(float);
    for (size_t i = 0; i < set->count; i++) bytes += set->items[i].bytes;
    stream->values = mn_resize(stream->values, bytes, 1);
    stream->ids.count = stream->removed.count = 0;
    for (size_t i = 0; i < set->count; i++) {
        if (take_item(stream, &set->items[i], err) == MN_OK) continue;
        give_up_copy(stream);
        return err->code;
    }
    bool is_complete = end_pass_if_done(stream);
    bool changes_copy = stream->ids.count || stream->removed.count || stream->is_reset_due;
    *has_page = is_complete || stream->ids.count || stream->removed.count;
    if (!*has_page) return MN_OK;
    stream->page_mark += changes_copy;
    write_cursor(stream);
    *page = (struct monsoon_changes){.is_reset = stream->is_reset_due,
                                     .count = stream->ids.count,
                                     .ids = stream->ids.ids,
                                     .values = stream->values,
                                     .removed_count = stream->removed.count,
                                     .removed_ids = stream->removed.ids,
                                     .cursor = stream->cursor,
                                     .is_complete = is_complete,
                                     .is_last = is_complete && stream->point.is_final};
    stream->is_reset_due = false;
    return MN_OK;
}
