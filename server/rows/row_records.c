#include "server/rows/row_records.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "server/tickets.h"

enum {
    STAMP_VALUES = 2,
    SEGMENT_ROWS = 1024,
    SEGMENTS_IN_PAGE = 8,
    /* A writer takes the chunks in turn, so small pages bring it back soon to each backlog. */
    SAVED_PAGE_BYTES = 96 << 10,
};

struct head {
    uint32_t version, store;
    uint64_t position, backlog;
};

_Static_assert(sizeof(struct head) == 24, "no padding");

struct changed_row {
    uint32_t store;
    const struct mn_row *row;
};

enum cut_state {
    NO_CUT,
    CUT_READABLE, /* by tasks and checkpoints: a record that changes is set aside */
    CUT_SAVING,   /* for a checkpoint alone: it goes to the backlog, if that still lacks it */
};

struct mn_row_records {
    const Mn__Model *model;
    struct mn_row_pool *pool;

    /* The stores, and then for each the records as the cut had them, where they have changed. */
    struct mn_row_store *stores;
    uint32_t store_count;
    enum cut_state cut;
    uint64_t cut_iteration;
    bool is_snapshot;

    /* With CUT_SAVING. */
    uint64_t first_saved_stamp;
    struct mn_row_cursor saved;  /* by every writer; its `backlog` is where ours begins */
    struct mn_row_bytes backlog; /* segments of a page */

    bool is_filling; /* a follower that has yet to get its image */
    bool keeps_journal;
    struct changed_row *journal;
    size_t journal_count;
};

struct mn_row_records *mn_row_records_new(const Mn__Model *model, struct mn_row_pool *pool) {
    struct mn_row_records *records = mn_alloc(1, sizeof *records);
    uint32_t count = 2 * (uint32_t)model->n_tables + 1;
    *records = (struct mn_row_records){
        model, pool, mn_alloc(2 * (size_t)count, sizeof *records->stores), .store_count = count};
    for (uint32_t i = 0; i < count; i++) {
        uint32_t values = i < 2 * model->n_tables ? MN_CANDIDATE_VALUES : MN_COUNT_VALUES;
        if (i < model->n_tables) values = mn_table_row_values(model->tables[i]);
        records->stores[i] = records->stores[count + i] = mn_row_store_empty(pool, values);
    }
    return records;
}

void mn_row_records_free(struct mn_row_records *records) {
    if (!records) return;
    for (uint32_t i = 0; i < 2 * records->store_count; i++) mn_row_store_clear(&records->stores[i]);
    free(records->stores);
    free(records->backlog.data);
    free(records->journal);
    free(records);
}

int mn_row_records_no_room(const struct mn_row_records *records, struct mn_error *err) {
    return mn_fail(err, MN_ENOMEM,
                   "the tables' rows have outgrown this server's memory, at %.1f MB; use more "
                   "servers, give them more --memory, or hold the rows back by admission or expiry",
                   (double)mn_row_pool_bytes(records->pool) / 1e6);
}

bool mn_row_bytes_reserve(struct mn_row_bytes *bytes, size_t more) {
    size_t end = bytes->count + more;
    if (end <= bytes->room) return true;
    char *data = realloc(bytes->data, end + end / 4);
    if (!data) return false;
    bytes->data = data;
    bytes->room = end + end / 4;
    return true;
}

const struct mn_row_store *mn_row_records_store(const struct mn_row_records *records,
                                                uint32_t store) {
    return &records->stores[store];
}

static uint64_t stamp_of(const struct mn_row_records *records, uint64_t iteration) {
    return iteration - records->model->first_iteration;
}

uint64_t mn_row_records_oldest_stamp(const struct mn_row_records *records, uint32_t store,
                                     uint64_t iteration) {
    uint64_t now = stamp_of(records, iteration);
    uint64_t expiry =
        store < records->model->n_tables ? records->model->tables[store]->expiry_iterations : 0;
    return expiry && now >= expiry ? now - expiry + 1 : 0;
}

static size_t write_segment(const struct mn_row_records *records, uint32_t store,
                            const struct mn_row *const *rows, uint32_t count, void *at) {
    uint32_t values = records->stores[store].row_values;
    struct mn_segment segment = mn_segment_begin(at, store, count, STAMP_VALUES + values);
    for (size_t i = 0; i < count; i++) {
        float *record = segment.values + i * segment.row_values;
        segment.ids[i] = rows[i]->id;
        *(mn_row_id *)record = mn_row_stamp(rows[i]);
        memcpy(record + STAMP_VALUES, rows[i]->values, values * sizeof(float));
    }
    return mn_segment_bytes(count, segment.row_values);
}

static bool add_to_backlog(struct mn_row_records *records, uint32_t store,
                           const struct mn_row *row) {
    struct mn_row_cursor place = {store, .position = mn_row_position(row->id)};
    if (mn_row_stamp(row) < records->first_saved_stamp ||
        mn_row_cursor_is_before(place, records->saved))
        return true;
    struct mn_row_bytes *backlog = &records->backlog;
    if (!mn_row_bytes_reserve(backlog, MN_SEGMENT_HEAD_BYTES + records->stores[store].row_bytes))
        return false;
    backlog->count += write_segment(records, store, &row, 1, backlog->data + backlog->count);
    return true;
}

static void note_change(struct mn_row_records *records, uint32_t store, const struct mn_row *row) {
    if (records->keeps_journal)
        MN_APPEND(records->journal, records->journal_count, (struct changed_row){store, row});
}

static bool set_aside(struct mn_row_records *records, uint32_t store, const struct mn_row *row) {
    if (records->cut == CUT_SAVING) return add_to_backlog(records, store, row);
    struct mn_row_store *aside = &records->stores[records->store_count + store];
    struct mn_row *old = mn_row_store_add(aside, row->id);
    if (!old) return false;
    mn_row_set_stamp(old, mn_row_stamp(row));
    memcpy(old->values, row->values, aside->row_values * sizeof(float));
    note_change(records, records->store_count + store, old);
    return true;
}

struct mn_row *mn_row_records_open(struct mn_row_records *records, uint32_t store, uint64_t id,
                                   struct mn_row *row, uint64_t iteration) {
    if (row && records->cut != NO_CUT && iteration > records->cut_iteration &&
        mn_row_stamp(row) <= stamp_of(records, records->cut_iteration) &&
        !set_aside(records, store, row))
        return NULL;
    if (!row) row = mn_row_store_add(&records->stores[store], id);
    if (!row) return NULL;
    mn_row_set_stamp(row, stamp_of(records, iteration));
    note_change(records, store, row);
    return row;
}

const struct mn_row *mn_row_records_at_cut(const struct mn_row_records *records, uint32_t store,
                                           const struct mn_row *row) {
    assert(records->cut != NO_CUT);
    if (row && mn_row_stamp(row) > stamp_of(records, records->cut_iteration))
        row = mn_row_store_find(&records->stores[records->store_count + store], row->id);
    bool is_there = row && mn_row_stamp(row) >=
                               mn_row_records_oldest_stamp(records, store, records->cut_iteration);
    return is_there ? row : NULL;
}

void mn_row_records_sweep(struct mn_row_records *records, uint32_t table, size_t count,
                          uint64_t iteration) {
    uint64_t oldest = mn_row_records_oldest_stamp(
        records, table, records->cut != NO_CUT ? records->cut_iteration : iteration);
    if (oldest > 0) mn_row_store_sweep(&records->stores[table], count, oldest);
}

static void end_cut(struct mn_row_records *records) {
    for (uint32_t i = 0; i < records->store_count; i++)
        mn_row_store_clear(&records->stores[records->store_count + i]);
    free(records->backlog.data);
    records->backlog = (struct mn_row_bytes){0};
    records->cut = NO_CUT;
    records->is_snapshot = false;
}

bool mn_row_records_begin_cut(struct mn_row_records *records, uint64_t iteration) {
    if (records->cut != NO_CUT && records->cut_iteration == iteration) return false;
    end_cut(records);
    /* A follower that is being filled knows only that what was set aside is of an older cut. */
    if (!records->is_filling) records->cut = CUT_READABLE;
    records->cut_iteration = iteration;
    return true;
}

bool mn_row_records_release_cut(struct mn_row_records *records, uint64_t below) {
    if (records->cut != CUT_READABLE || records->cut_iteration >= below) return false;
    end_cut(records);
    return true;
}

void mn_row_records_snapshot(struct mn_row_records *records, uint64_t iteration) {
    mn_row_records_stop_saving(records);
    mn_row_records_begin_cut(records, iteration);
    records->is_snapshot = records->cut == CUT_READABLE;
}

const uint64_t *mn_row_records_readable_cut(const struct mn_row_records *records) {
    return records->cut == CUT_READABLE ? &records->cut_iteration : NULL;
}

/* Pages */

int mn_row_page_next(const void *page, size_t bytes, struct mn_row_cursor *next,
                     struct mn_error *err) {
    struct head head;
    if (bytes < sizeof head) return mn_fail(err, MN_EINVAL, "a page of rows is cut short");
    memcpy(&head, page, sizeof head);
    if (head.version != MN_ROW_PAGE_VERSION)
        return mn_fail(err, MN_EINVAL,
                       "a page of rows has format version %u, but this monsoon reads version %d",
                       head.version, MN_ROW_PAGE_VERSION);
    *next = (struct mn_row_cursor){head.store, head.position, head.backlog};
    return MN_OK;
}

static void write_head(void *page, struct mn_row_cursor next) {
    memcpy(page, &(struct head){MN_ROW_PAGE_VERSION, next.store, next.position, next.backlog},
           sizeof(struct head));
}

/* Goes on with a page that has `bytes` so far, up to about `wanted_bytes`: with the cut's records
 * that have `first_stamp` or more, or else with all that the stores have. */
static size_t scan_into(const struct mn_row_records *records, bool is_cut, uint64_t first_stamp,
                        struct mn_row_cursor *cursor, char *page, size_t bytes,
                        size_t wanted_bytes) {
    uint32_t end = (is_cut ? 1 : 2) * records->store_count;
    for (size_t scans = 0;
         cursor->store < end && scans < SEGMENTS_IN_PAGE && bytes < wanted_bytes;) {
        const struct mn_row_store *store = &records->stores[cursor->store];
        size_t room = MN_BATCH_BYTES - MN_MIN(bytes + MN_SEGMENT_HEAD_BYTES, MN_BATCH_BYTES);
        size_t limit = MN_MIN(room, wanted_bytes + store->row_bytes) / store->row_bytes;
        if (limit == 0) break;
        struct mn_row *found[SEGMENT_ROWS];
        const struct mn_row *rows[SEGMENT_ROWS];
        size_t found_count =
            mn_row_store_scan(store, &cursor->position, MN_MIN(limit, SEGMENT_ROWS), found);
        uint32_t count = 0;
        for (size_t i = 0; i < found_count; i++) {
            rows[count] =
                is_cut ? mn_row_records_at_cut(records, cursor->store, found[i]) : found[i];
            count += rows[count] && mn_row_stamp(rows[count]) >= first_stamp;
        }
        if (count) bytes += write_segment(records, cursor->store, rows, count, page + bytes);
        scans += store->count > 0;
        cursor->store += cursor->position == 0;
    }
    return bytes;
}

size_t mn_row_records_fill_page(const struct mn_row_records *records, struct mn_row_cursor *cursor,
                                void *page) {
    size_t bytes = scan_into(records, false, 0, cursor, page, sizeof(struct head), MN_BATCH_BYTES);
    if (cursor->store == 2 * records->store_count) cursor->store = MN_NO_MORE_PAGES;
    write_head(page, *cursor);
    return bytes;
}

static uint64_t first_stamp_after(const struct mn_row_records *records, const uint64_t *since) {
    return since && *since >= records->model->first_iteration ? stamp_of(records, *since) + 1 : 0;
}

bool mn_row_records_is_saved_by(const struct mn_row_records *records, struct mn_row_cursor cursor) {
    return cursor.store >= records->store_count;
}

static bool has_cut_of(const struct mn_row_records *records, uint64_t iteration) {
    return iteration == MN_ANY_COPY ? records->is_snapshot
                                    : records->cut != NO_CUT && records->cut_iteration == iteration;
}

size_t mn_row_records_save_page(const struct mn_row_records *records, uint64_t iteration,
                                const uint64_t *since, struct mn_row_cursor cursor, void *page) {
    if (mn_row_records_is_saved_by(records, cursor)) {
        write_head(page, (struct mn_row_cursor){.store = MN_NO_MORE_PAGES});
        return sizeof(struct head);
    }
    const struct mn_row_bytes *backlog = &records->backlog;
    size_t start = cursor.backlog - (records->cut == CUT_SAVING ? records->saved.backlog : 0),
           end = start;
    if (!has_cut_of(records, iteration) || start > backlog->count) return 0;

    struct mn_segment segment;
    for (size_t next = start; mn_segment_next(backlog->data, backlog->count, &next, &segment) &&
                              sizeof(struct head) + next - start <= MN_BATCH_BYTES;)
        end = next;
    if (end > start) memcpy((char *)page + sizeof(struct head), backlog->data + start, end - start);
    cursor.backlog += end - start;
    size_t bytes = sizeof(struct head) + end - start;
    /* The scan skips the rows that have changed, so it may not pass one that is left behind. */
    if (end == backlog->count)
        bytes = scan_into(records, true, first_stamp_after(records, since), &cursor, page, bytes,
                          bytes + SAVED_PAGE_BYTES);
    write_head(page, cursor);
    return bytes;
}

void mn_row_records_save_alone(struct mn_row_records *records, uint64_t iteration,
                               const uint64_t *since) {
    if (!has_cut_of(records, iteration) || records->cut == CUT_SAVING) return;
    records->cut = CUT_SAVING;
    records->first_saved_stamp = first_stamp_after(records, since);
    records->saved = (struct mn_row_cursor){0};
}

void mn_row_records_stop_saving(struct mn_row_records *records) {
    if (records->cut == CUT_SAVING) end_cut(records);
}

bool mn_row_records_saved_up_to(struct mn_row_records *records, struct mn_row_cursor cursor) {
    struct mn_row_bytes *backlog = &records->backlog;
    if (records->cut != CUT_SAVING || cursor.backlog < records->saved.backlog) return false;
    size_t taken = MN_MIN(cursor.backlog - records->saved.backlog, backlog->count);
    cursor.backlog = records->saved.backlog + taken;
    records->saved = cursor;
    backlog->count -= taken;
    if (taken) memmove(backlog->data, backlog->data + taken, backlog->count);
    if (mn_row_records_is_saved_by(records, cursor)) end_cut(records);
    return taken > 0;
}

size_t mn_row_records_backlog_bytes(const struct mn_row_records *records) {
    return records->backlog.count;
}

static int load_segment(struct mn_row_records *records, uint64_t iteration,
                        const struct mn_segment *segment, struct mn_error *err) {
    struct mn_row_store *store = &records->stores[segment->table];
    bool restores = !records->is_filling;
    uint64_t oldest =
        restores ? mn_row_records_oldest_stamp(records, segment->table, iteration) : 0;
    uint64_t newest = restores ? stamp_of(records, iteration) : MN_NO_STAMP - 1;
    for (size_t i = 0; i < segment->count; i++) {
        const float *record = segment->values + i * segment->row_values;
        uint64_t stamp = *(const mn_row_id *)record;
        if (stamp > newest)
            return mn_fail(err, MN_EINVAL, "a page has a row from a later iteration than its own");
        struct mn_row *row = mn_row_store_find(store, segment->ids[i]);
        if (stamp < oldest || (row && restores && mn_row_stamp(row) > stamp)) continue;
        if (!row) row = mn_row_store_add(store, segment->ids[i]);
        if (!row) return mn_row_records_no_room(records, err);
        mn_row_set_stamp(row, stamp);
        memcpy(row->values, record + STAMP_VALUES, store->row_values * sizeof(float));
    }
    return MN_OK;
}

int mn_row_records_load_page(struct mn_row_records *records, uint64_t iteration, const void *page,
                             size_t bytes, struct mn_error *err) {
    struct mn_row_cursor next;
    MN_TRY(mn_row_page_next(page, bytes, &next, err));
    size_t offset = sizeof(struct head);
    for (struct mn_segment segment; mn_segment_next(page, bytes, &offset, &segment);) {
        if (segment.table >= (records->is_filling ? 2 : 1) * records->store_count ||
            segment.row_values != STAMP_VALUES + records->stores[segment.table].row_values)
            return mn_fail(err, MN_EINVAL, "a page has rows that fit none of the model's tables");
        MN_TRY(load_segment(records, iteration, &segment, err));
    }
    return offset == bytes ? MN_OK : mn_fail(err, MN_EINVAL, "a page of rows is cut short");
}

void mn_row_records_begin_filling(struct mn_row_records *records) {
    for (uint32_t store = 0; store < records->store_count; store++)
        mn_row_store_clear(&records->stores[store]);
    end_cut(records);
    records->is_filling = true;
}

void mn_row_records_end_filling(struct mn_row_records *records, const uint64_t *cut_iteration) {
    assert(records->is_filling);
    records->is_filling = false;
    if (!cut_iteration) end_cut(records);
    records->cut = cut_iteration ? CUT_READABLE : NO_CUT;
    records->cut_iteration = cut_iteration ? *cut_iteration : 0;
}

bool mn_row_records_is_filling(const struct mn_row_records *records) {
    return records->is_filling;
}

void mn_row_records_begin_journal(struct mn_row_records *records) {
    assert(!records->keeps_journal);
    records->keeps_journal = true;
}

void *mn_row_records_end_journal(struct mn_row_records *records, size_t *bytes) {
    const struct changed_row *journal = records->journal;
    size_t room = sizeof(struct head);
    for (size_t i = 0; i < records->journal_count; i++)
        room += MN_SEGMENT_HEAD_BYTES + records->stores[journal[i].store].row_bytes;
    char *page = mn_resize(NULL, room, 1);
    write_head(page, (struct mn_row_cursor){.store = MN_NO_MORE_PAGES});
    *bytes = sizeof(struct head);
    for (size_t i = 0; i < records->journal_count; i++)
        *bytes += write_segment(records, journal[i].store, &journal[i].row, 1, page + *bytes);
    free(records->journal);
    records->journal = NULL;
    records->journal_count = 0;
    records->keeps_journal = false;
    return page;
}
