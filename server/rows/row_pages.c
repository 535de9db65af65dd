#include "server/rows/row_pages.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "server/rows/row_chunk_parts.h"

enum {
    STAMP_VALUES = 2,
    SEGMENT_ROWS = 1024,
    SEGMENTS_IN_PAGE = 8,
    /* A keeper takes the chunks in turn, so small pages bring it back soon to each one's backlog.
     */
    SAVED_PAGE_BYTES = 96 << 10,
};

struct head {
    uint32_t version, store;
    uint64_t position, backlog;
};

_Static_assert(sizeof(struct head) == 24, "no padding");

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

static size_t write_segment(const struct mn_row_chunk *chunk, uint32_t store,
                            const struct mn_row *const *rows, uint32_t count, void *at) {
    uint32_t values = chunk->stores[store].row_values;
    struct mn_segment segment = mn_segment_begin(at, store, count, STAMP_VALUES + values);
    for (size_t i = 0; i < count; i++) {
        float *record = segment.values + i * segment.row_values;
        segment.ids[i] = rows[i]->id;
        *(mn_row_id *)record = mn_row_stamp(rows[i]);
        memcpy(record + STAMP_VALUES, rows[i]->values, values * sizeof(float));
    }
    return mn_segment_bytes(count, segment.row_values);
}

/* Goes on with a page that has `bytes` so far, up to about `wanted_bytes`: with the cut's records
 * that have `first_stamp` or more, or else with all that the stores have. */
static size_t scan_into(const struct mn_row_chunk *chunk, bool is_cut, uint64_t first_stamp,
                        struct mn_row_cursor *cursor, char *page, size_t bytes,
                        size_t wanted_bytes) {
    uint32_t store_count = is_cut ? chunk->shelf_count : 2 * chunk->shelf_count;
    for (size_t scans = 0;
         cursor->store < store_count && scans < SEGMENTS_IN_PAGE && bytes < wanted_bytes;) {
        const struct mn_row_store *store = &chunk->stores[cursor->store];
        size_t room = MN_BATCH_BYTES - MN_MIN(bytes + MN_SEGMENT_HEAD_BYTES, MN_BATCH_BYTES);
        size_t limit = MN_MIN(room, wanted_bytes + store->row_bytes) / store->row_bytes;
        if (limit == 0) break;
        struct mn_row *found[SEGMENT_ROWS];
        const struct mn_row *rows[SEGMENT_ROWS];
        size_t found_count =
            mn_row_store_scan(store, &cursor->position, MN_MIN(limit, SEGMENT_ROWS), found);
        uint32_t count = 0;
        for (size_t i = 0; i < found_count; i++) {
            rows[count] = is_cut ? mn_row_chunk_at_cut(chunk, cursor->store, found[i]) : found[i];
            count += rows[count] && mn_row_stamp(rows[count]) >= first_stamp;
        }
        if (count) bytes += write_segment(chunk, cursor->store, rows, count, page + bytes);
        scans += store->count > 0;
        cursor->store += cursor->position == 0;
    }
    return bytes;
}

size_t mn_row_chunk_fill_page(const struct mn_row_chunk *chunk, struct mn_row_cursor *cursor,
                              void *page) {
    size_t bytes = scan_into(chunk, false, 0, cursor, page, sizeof(struct head), MN_BATCH_BYTES);
    if (cursor->store == 2 * chunk->shelf_count) cursor->store = MN_NO_MORE_PAGES;
    write_head(page, *cursor);
    return bytes;
}

static uint64_t first_stamp_after(const struct mn_row_chunk *chunk, const uint64_t *since) {
    return since && *since >= chunk->model->first_iteration ? mn_stamp_of(chunk, *since) + 1 : 0;
}

bool mn_row_chunk_is_saved_by(const struct mn_row_chunk *chunk, struct mn_row_cursor cursor) {
    return cursor.store >= chunk->shelf_count;
}

static bool has_cut_of(const struct mn_row_chunk *chunk, uint64_t iteration) {
    return chunk->has_cut && (iteration == MN_ANY_COPY || chunk->cut_version == iteration);
}

size_t mn_row_chunk_save_page(const struct mn_row_chunk *chunk, uint64_t iteration,
                              const uint64_t *since, struct mn_row_cursor cursor, void *page) {
    if (mn_row_chunk_is_saved_by(chunk, cursor)) {
        write_head(page, (struct mn_row_cursor){.store = MN_NO_MORE_PAGES});
        return sizeof(struct head);
    }
    const struct mn_row_bytes *backlog = &chunk->backlog;
    size_t start = cursor.backlog - (chunk->is_saving_alone ? chunk->saved.backlog : 0),
           end = start;
    if (!has_cut_of(chunk, iteration) || start > backlog->count) return 0;

    struct mn_segment segment;
    for (size_t next = start; mn_segment_next(backlog->data, backlog->count, &next, &segment) &&
                              sizeof(struct head) + next - start <= MN_BATCH_BYTES;)
        end = next;
    if (end > start) memcpy((char *)page + sizeof(struct head), backlog->data + start, end - start);
    cursor.backlog += end - start;
    size_t bytes = sizeof(struct head) + end - start;
    /* The scan skips the rows that have changed, so it may not pass one that is left behind. */
    if (end == backlog->count)
        bytes = scan_into(chunk, true, first_stamp_after(chunk, since), &cursor, page, bytes,
                          bytes + SAVED_PAGE_BYTES);
    write_head(page, cursor);
    return bytes;
}

void mn_row_chunk_save_alone(struct mn_row_chunk *chunk, uint64_t iteration,
                             const uint64_t *since) {
    if (!has_cut_of(chunk, iteration) || chunk->is_saving_alone) return;
    chunk->is_saving_alone = true;
    chunk->first_saved_stamp = first_stamp_after(chunk, since);
    chunk->saved = (struct mn_row_cursor){0};
}

void mn_row_chunk_stop_saving(struct mn_row_chunk *chunk) {
    if (chunk->is_saving_alone) mn_row_chunk_end_cut(chunk);
}

bool mn_row_chunk_add_to_backlog(struct mn_row_chunk *chunk, uint32_t shelf,
                                 const struct mn_row *row) {
    struct mn_row_cursor place = {shelf, .position = mn_row_position(row->id)};
    if (mn_row_stamp(row) < chunk->first_saved_stamp ||
        mn_row_cursor_is_before(place, chunk->saved))
        return true;
    struct mn_row_bytes *backlog = &chunk->backlog;
    if (!mn_row_bytes_reserve(backlog, &chunk->backlog_room,
                              MN_SEGMENT_HEAD_BYTES + chunk->stores[shelf].row_bytes))
        return false;
    backlog->count += write_segment(chunk, shelf, &row, 1, backlog->data + backlog->count);
    return true;
}

bool mn_row_chunk_saved_up_to(struct mn_row_chunk *chunk, struct mn_row_cursor cursor) {
    struct mn_row_bytes *backlog = &chunk->backlog;
    if (!chunk->is_saving_alone || cursor.backlog < chunk->saved.backlog) return false;
    size_t taken = MN_MIN(cursor.backlog - chunk->saved.backlog, backlog->count);
    cursor.backlog = chunk->saved.backlog + taken;
    chunk->saved = cursor;
    backlog->count -= taken;
    if (taken) memmove(backlog->data, backlog->data + taken, backlog->count);
    if (mn_row_chunk_is_saved_by(chunk, cursor)) mn_row_chunk_end_cut(chunk);
    return taken > 0;
}

size_t mn_row_chunk_backlog_bytes(const struct mn_row_chunk *chunk) {
    return chunk->backlog.count;
}

static int load_segment(struct mn_row_chunk *chunk, const struct mn_segment *segment,
                        struct mn_error *err) {
    struct mn_row_store *store = &chunk->stores[segment->table];
    bool restores = !chunk->is_filling;
    uint64_t oldest = restores ? mn_oldest_stamp(chunk, segment->table, chunk->version) : 0;
    uint64_t newest = restores ? mn_stamp_of(chunk, chunk->version) : MN_NO_STAMP - 1;
    for (size_t i = 0; i < segment->count; i++) {
        const float *record = segment->values + i * segment->row_values;
        uint64_t stamp = *(const mn_row_id *)record;
        if (stamp > newest)
            return mn_fail(err, MN_EINVAL, "a page has a row from a later iteration than its own");
        struct mn_row *row = mn_row_store_find(store, segment->ids[i]);
        if (stamp < oldest || (row && restores && mn_row_stamp(row) > stamp)) continue;
        if (!row) row = mn_row_store_add(store, segment->ids[i]);
        if (!row) return mn_row_chunk_no_room(chunk, err);
        mn_row_set_stamp(row, stamp);
        memcpy(row->values, record + STAMP_VALUES, store->row_values * sizeof(float));
    }
    return MN_OK;
}

int mn_row_chunk_load_page(struct mn_row_chunk *chunk, const void *page, size_t bytes,
                           struct mn_error *err) {
    struct mn_row_cursor next;
    MN_TRY(mn_row_page_next(page, bytes, &next, err));
    size_t offset = sizeof(struct head);
    for (struct mn_segment segment; mn_segment_next(page, bytes, &offset, &segment);) {
        if (segment.table >= (chunk->is_filling ? 2 : 1) * chunk->shelf_count ||
            segment.row_values != STAMP_VALUES + chunk->stores[segment.table].row_values)
            return mn_fail(err, MN_EINVAL, "a page has rows that fit none of the model's tables");
        MN_TRY(load_segment(chunk, &segment, err));
    }
    return offset == bytes ? MN_OK : mn_fail(err, MN_EINVAL, "a page of rows is cut short");
}

void mn_row_chunk_begin_filling(struct mn_row_chunk *chunk) {
    for (uint32_t shelf = 0; shelf < chunk->shelf_count; shelf++)
        mn_row_store_clear(&chunk->stores[shelf]);
    mn_row_chunk_end_cut(chunk);
    mn_row_chunk_end_round(chunk);
    chunk->is_filling = true;
}

bool mn_row_chunk_is_filling(const struct mn_row_chunk *chunk) {
    return chunk->is_filling;
}

void mn_row_chunk_begin_journal(struct mn_row_chunk *chunk) {
    chunk->keeps_journal = true;
}

void *mn_row_chunk_end_journal(struct mn_row_chunk *chunk, size_t *bytes) {
    const struct mn_changed_row *journal = chunk->journal;
    size_t room = sizeof(struct head);
    for (size_t i = 0; i < chunk->journal_count; i++)
        room += MN_SEGMENT_HEAD_BYTES + chunk->stores[journal[i].store].row_bytes;
    char *page = mn_resize(NULL, room, 1);
    write_head(page, (struct mn_row_cursor){.store = MN_NO_MORE_PAGES});
    *bytes = sizeof(struct head);
    for (size_t i = 0; i < chunk->journal_count; i++)
        *bytes += write_segment(chunk, journal[i].store, &journal[i].row, 1, page + *bytes);
    free(chunk->journal);
    chunk->journal = NULL;
    chunk->journal_count = 0;
    chunk->keeps_journal = false;
    return page;
}

/* An image's payload is two numbers (u64), and then the size (u64) and bytes of each of these: the
 * round's payloads, and last the previous weights. */
static struct mn_row_bytes *image_part(struct mn_row_chunk *chunk, size_t index) {
    size_t places = mn_tickets_per_iteration(chunk->rules);
    if (index > places) return NULL;
    return index < places ? &chunk->round[index] : &chunk->previous;
}

void *mn_row_chunk_image(struct mn_row_chunk *chunk, Mn__ChunkImage *image, size_t *bytes) {
    static const Mn__Step no_step = MN__STEP__INIT;
    *image = (Mn__ChunkImage){MN_MESSAGE(chunk_image), .version = chunk->version,
                              .has_copy_version = chunk->has_cut && !chunk->is_saving_alone,
                              .copy_version = chunk->cut_version,
                              .round_step = chunk->step ? chunk->step : (Mn__Step *)&no_step};
    mn_tickets_write_image(&chunk->tickets, image);
    const uint64_t numbers[] = {chunk->contributors, chunk->step_place};
    const struct mn_row_bytes *part;
    *bytes = sizeof numbers;
    for (size_t i = 0; (part = image_part(chunk, i)); i++) *bytes += sizeof(uint64_t) + part->count;
    char *payload = mn_resize(NULL, *bytes, 1), *at = mempcpy(payload, numbers, sizeof numbers);
    for (size_t i = 0; (part = image_part(chunk, i)); i++) {
        at = mempcpy(at, &(uint64_t){part->count}, sizeof(uint64_t));
        if (part->count) at = mempcpy(at, part->data, part->count);
    }
    return payload;
}

int mn_row_chunk_set_image(struct mn_row_chunk *chunk, const Mn__ChunkImage *image,
                           const void *payload, size_t bytes, struct mn_error *err) {
    uint64_t numbers[2], first = chunk->model->first_iteration;
    if (!chunk->is_filling || bytes < sizeof numbers || image->version < first ||
        (image->has_copy_version &&
         (image->copy_version < first || image->copy_version > image->version)) ||
        !mn_tickets_read_image(&chunk->tickets, chunk->rules, image))
        return mn_fail(err, MN_EINVAL, "an image that does not fit its row chunk");
    memcpy(numbers, payload, sizeof numbers);
    if (numbers[0] &&
        (image->round_step->is_void || !mn_update_accepts_step(chunk->rules, image->round_step)))
        return mn_fail(err, MN_EINVAL, "an image with a step that does not fit the model");

    const char *at = (const char *)payload + sizeof numbers, *end = (const char *)payload + bytes;
    struct mn_row_bytes *part;
    for (size_t i = 0; (part = image_part(chunk, i)); i++) {
        uint64_t count = (size_t)(end - at) < sizeof count ? UINT64_MAX : *(const mn_row_id *)at;
        if (count == UINT64_MAX || count > (size_t)(end - at) - sizeof count ||
            (count && !numbers[0] && part != &chunk->previous))
            return mn_fail(err, MN_EINVAL, "an image whose round is cut short");
        at += sizeof count;
        MN_TRY(mn_row_chunk_check_gradients(chunk, at, count, err));
        free(part->data);
        *part = (struct mn_row_bytes){count ? mn_copy_bytes(at, count) : NULL, count};
        if (part == &chunk->previous) chunk->previous_room = count;
        at += count;
    }
    chunk->contributors = (uint32_t)numbers[0];
    chunk->step_place = (uint32_t)numbers[1];
    chunk->step = chunk->contributors ? mn_message_copy(image->round_step) : NULL;
    chunk->version = image->version;
    if (!image->has_copy_version) mn_row_chunk_end_cut(chunk);
    chunk->has_cut = image->has_copy_version;
    chunk->cut_version = image->copy_version;
    chunk->is_filling = false;
    return MN_OK;
}
