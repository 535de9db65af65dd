#include "server/rows/row_records.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "server/rows/row_form.h"
#include "server/tickets.h"

enum {
    STAMP_VALUES = 2,
    SEGMENT_ROWS = 1024,
    ROWS_SEEN_FOR_PAGE = 8 * SEGMENT_ROWS,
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
    uint64_t id;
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
    struct mn_row_cache *cache;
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
    uint32_t *values = mn_alloc(2 * (size_t)count, sizeof *values);
    for (uint32_t i = 0; i < count; i++) {
        values[i] = i < 2 * model->n_tables ? MN_CANDIDATE_VALUES : MN_COUNT_VALUES;
        if (i < model->n_tables) values[i] = mn_row_form_of(model->tables[i]).stored_values;
        values[count + i] = values[i];
    }
    *records = (struct mn_row_records){model, pool, mn_row_cache_new(pool, values, 2 * count),
                                       .store_count = count};
    return records;
}

void mn_row_records_free(struct mn_row_records *records) {
    if (!records) return;
    mn_row_cache_free(records->cache);
    free(records->backlog.data);
    free(records->journal);
    free(records);
}

int mn_row_records_no_room(const struct mn_row_records *records, struct mn_error *err) {
    if (mn_row_pool_disk(records->pool))
        return mn_fail(err, MN_ENOMEM,
                       "this server's host has no memory left, with %.1f MB of rows; give the "
                       "server a lower --row-memory, so that more rows go to its disk",
                       (double)mn_row_pool_bytes(records->pool) / 1e6);
    return mn_fail(err, MN_ENOMEM,
                   "the tables' rows have outgrown this server's memory, at %.1f MB; start it with "
                   "--state, so that cold rows go to its disk, use more servers or --memory, or "
                   "hold the rows back by admission, expiry or max_rows",
                   (double)mn_row_pool_bytes(records->pool) / 1e6);
}

static bool reserve(struct mn_row_bytes *bytes, size_t more) {
    size_t end = bytes->count + more;
    if (end <= bytes->room) return true;
    char *data = realloc(bytes->data, end + end / 4);
    if (!data) return false;
    bytes->data = data;
    bytes->room = end + end / 4;
    return true;
}

struct mn_row_cache *mn_row_records_cache(const struct mn_row_records *records) {
    return records->cache;
}

static uint64_t stamp_of(const struct mn_row_records *records, uint64_t iteration) {
    return iteration - records->model->first_iteration;
}

uint64_t mn_row_records_stamp(const struct mn_row_records *records, uint64_t iteration) {
    return stamp_of(records, iteration);
}

static uint32_t row_bytes_of(const struct mn_row_records *records, uint32_t store) {
    return mn_row_bytes_for(mn_row_cache_values(records->cache, store));
}

static bool is_capped(const struct mn_row_records *records, uint32_t store) {
    return store < records->model->n_tables && records->model->tables[store]->max_rows > 0;
}

uint64_t mn_row_records_oldest_stamp(const struct mn_row_records *records, uint32_t store,
                                     uint64_t iteration) {
    uint64_t now = stamp_of(records, iteration);
    uint64_t expiry =
        store < records->model->n_tables ? records->model->tables[store]->expiry_iterations : 0;
    return expiry && now >= expiry ? now - expiry + 1 : 0;
}

/* At that iteration, the store's records with a lower stamp need not be kept. */
static uint64_t oldest_kept_stamp(const struct mn_row_records *records, uint32_t store,
                                  uint64_t iteration) {
    return is_capped(records, store) ? 0 : mn_row_records_oldest_stamp(records, store, iteration);
}

static size_t write_segment(const struct mn_row_records *records, uint32_t store,
                            const struct mn_row *const *rows, uint32_t count, void *at) {
    uint32_t values = mn_row_cache_values(records->cache, store);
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
    if ((mn_row_stamp(row) < records->first_saved_stamp && !is_capped(records, store)) ||
        mn_row_cursor_is_before(place, records->saved))
        return true;
    struct mn_row_bytes *backlog = &records->backlog;
    if (!reserve(backlog, MN_SEGMENT_HEAD_BYTES + row_bytes_of(records, store))) return false;
    backlog->count += write_segment(records, store, &row, 1, backlog->data + backlog->count);
    return true;
}

static void note_change(struct mn_row_records *records, uint32_t store, uint64_t id) {
    if (records->keeps_journal)
        MN_APPEND(records->journal, records->journal_count, (struct changed_row){store, id});
}

/* For a record that is about to change or go, while there is a cut. */
static bool set_aside(struct mn_row_records *records, uint32_t store, const struct mn_row *row) {
    if (mn_row_stamp(row) > stamp_of(records, records->cut_iteration)) return true;
    if (records->cut == CUT_SAVING) return add_to_backlog(records, store, row);
    struct mn_row *old = mn_row_cache_add(records->cache, records->store_count + store, row->id);
    if (!old) return false;
    mn_row_set_stamp(old, mn_row_stamp(row));
    memcpy(old->values, row->values, mn_row_cache_values(records->cache, store) * sizeof(float));
    note_change(records, records->store_count + store, row->id);
    return true;
}

struct mn_row *mn_row_records_open(struct mn_row_records *records, uint32_t store, uint64_t id,
                                   struct mn_row *row, uint64_t iteration) {
    if (row && records->cut != NO_CUT && iteration > records->cut_iteration &&
        !set_aside(records, store, row))
        return NULL;
    if (!row) row = mn_row_cache_add(records->cache, store, id);
    if (!row) return NULL;
    mn_row_set_stamp(row, stamp_of(records, iteration));
    note_change(records, store, id);
    return row;
}

bool mn_row_records_evict(struct mn_row_records *records, uint32_t table, uint64_t id) {
    if (records->cut != NO_CUT) {
        const struct mn_row *row = mn_row_cache_find(records->cache, table, id);
        if (!row || !set_aside(records, table, row)) return false;
    }
    mn_row_cache_remove(records->cache, table, id);
    note_change(records, table, id);
    mn_row_cache_make_room(records->cache);
    return true;
}

const struct mn_row *mn_row_records_at_cut(const struct mn_row_records *records, uint32_t table,
                                           uint64_t id, const struct mn_row *row) {
    assert(records->cut != NO_CUT);
    if (row && mn_row_stamp(row) <= stamp_of(records, records->cut_iteration)) return row;
    return mn_row_cache_find(records->cache, records->store_count + table, id);
}

/* Gives the records with that stamp or a later one. Those of the cut are the unchanged, and those
 * that were set aside. */
static void scan_store(const struct mn_row_records *records, uint32_t store, bool is_cut,
                       uint64_t first_stamp, struct mn_row_run *run) {
    mn_row_cache_scan(records->cache, store, first_stamp, run);
    if (!is_cut) return;
    assert(records->cut != NO_CUT);
    mn_row_run_filter(run, 0, stamp_of(records, records->cut_iteration));
    struct mn_row_run aside;
    mn_row_run_start(&aside, run->first, run->last, run->limit);
    mn_row_cache_scan(records->cache, records->store_count + store, first_stamp, &aside);
    mn_row_run_merge(run, &aside);
}

void mn_row_records_scan(const struct mn_row_records *records, uint32_t table, bool is_cut,
                         uint64_t iteration, uint64_t first_stamp, struct mn_row_run *run) {
    if (is_cut) iteration = records->cut_iteration;
    uint64_t oldest = mn_row_records_oldest_stamp(records, table, iteration);
    scan_store(records, table, is_cut, MN_MAX(oldest, first_stamp), run);
}

void mn_row_records_sweep(struct mn_row_records *records, uint32_t table, size_t count,
                          uint64_t iteration) {
    if (records->cut != NO_CUT) iteration = records->cut_iteration;
    mn_row_cache_sweep(records->cache, table, count, oldest_kept_stamp(records, table, iteration));
}

static void end_cut(struct mn_row_records *records) {
    for (uint32_t i = 0; i < records->store_count; i++)
        mn_row_cache_clear(records->cache, records->store_count + i);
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
    for (size_t seen = 0;
         cursor->store < end && seen < ROWS_SEEN_FOR_PAGE && bytes < wanted_bytes;) {
        uint32_t store = cursor->store, row_bytes = row_bytes_of(records, store);
        size_t room = MN_BATCH_BYTES - MN_MIN(bytes + MN_SEGMENT_HEAD_BYTES, MN_BATCH_BYTES);
        size_t limit = MN_MIN(room, wanted_bytes + row_bytes) / row_bytes;
        if (limit == 0) break;
        uint64_t stamp = 0;
        if (is_cut && !is_capped(records, store))
            stamp = MN_MAX(first_stamp, oldest_kept_stamp(records, store, records->cut_iteration));
        struct mn_row_run run;
        mn_row_run_start(&run, cursor->position, UINT64_MAX, MN_MIN(limit, SEGMENT_ROWS));
        scan_store(records, store, is_cut, stamp, &run);
        if (run.count)
            bytes += write_segment(records, store, run.rows, (uint32_t)run.count, page + bytes);
        mn_row_run_release(&run);
        seen += MN_MIN(mn_row_cache_count(records->cache, store), SEGMENT_ROWS);
        cursor->position = run.last + 1;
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
    uint32_t store = segment->table, values = segment->row_values - STAMP_VALUES;
    bool restores = !records->is_filling;
    uint64_t oldest = restores ? oldest_kept_stamp(records, store, iteration) : 0;
    uint64_t newest = restores ? stamp_of(records, iteration) : MN_NO_STAMP - 1;
    struct mn_row_finder finder;
    mn_row_finder_start(&finder, records->cache, store, MN_ROWS_LOAD, segment->ids, segment->count,
                        0);
    for (size_t i = 0; i < segment->count; i++) {
        const float *record = segment->values + i * segment->row_values;
        uint64_t stamp = *(const mn_row_id *)record;
        if (stamp > newest)
            return mn_fail(err, MN_EINVAL, "a page has a row from a later iteration than its own");
        struct mn_row *row = mn_row_finder_next(&finder);
        if (stamp < oldest || (row && restores && mn_row_stamp(row) > stamp)) continue;
        if (!row) row = mn_row_cache_add(records->cache, store, segment->ids[i]);
        if (!row) return mn_row_records_no_room(records, err);
        mn_row_set_stamp(row, stamp);
        memcpy(row->values, record + STAMP_VALUES, values * sizeof(float));
    }
    mn_row_finder_end(&finder);
    return MN_OK;
}

/* The pages may not have reached these rows yet. */
static void load_evictions(struct mn_row_records *records, const struct mn_segment *segment) {
    for (size_t i = 0; i < segment->count; i++)
        if (mn_row_cache_find(records->cache, segment->table, segment->ids[i]))
            mn_row_cache_remove(records->cache, segment->table, segment->ids[i]);
}

int mn_row_records_load_page(struct mn_row_records *records, uint64_t iteration, const void *page,
                             size_t bytes, bool is_base, struct mn_error *err) {
    struct mn_row_cursor next;
    MN_TRY(mn_row_page_next(page, bytes, &next, err));
    size_t offset = sizeof(struct head);
    for (struct mn_segment segment; mn_segment_next(page, bytes, &offset, &segment);) {
        bool evicts = records->is_filling && segment.row_values == 0;
        if (segment.table >= (records->is_filling ? 2 : 1) * records->store_count ||
            (!evicts && segment.row_values !=
                            STAMP_VALUES + mn_row_cache_values(records->cache, segment.table)))
            return mn_fail(err, MN_EINVAL, "a page has rows that fit none of the model's tables");
        if (evicts)
            load_evictions(records, &segment);
        else if (!is_base || !is_capped(records, segment.table))
            MN_TRY(load_segment(records, iteration, &segment, err));
    }
    return offset == bytes ? MN_OK : mn_fail(err, MN_EINVAL, "a page of rows is cut short");
}

void mn_row_records_begin_filling(struct mn_row_records *records) {
    for (uint32_t store = 0; store < records->store_count; store++)
        mn_row_cache_clear(records->cache, store);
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
        room += MN_SEGMENT_HEAD_BYTES + row_bytes_of(records, journal[i].store);
    char *page = mn_resize(NULL, room, 1);
    write_head(page, (struct mn_row_cursor){.store = MN_NO_MORE_PAGES});
    *bytes = sizeof(struct head);
    for (size_t i = 0; i < records->journal_count; i++) {
        const struct mn_row *row =
            mn_row_cache_find(records->cache, journal[i].store, journal[i].id);
        if (row) {
            *bytes += write_segment(records, journal[i].store, &row, 1, page + *bytes);
        } else {
            mn_segment_begin(page + *bytes, journal[i].store, 1, 0).ids[0] = journal[i].id;
            *bytes += mn_segment_bytes(1, 0);
        }
        mn_row_cache_make_room(records->cache);
    }
    free(records->journal);
    records->journal = NULL;
    records->journal_count = 0;
    records->keeps_journal = false;
    return page;
}
