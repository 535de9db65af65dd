#include "server/row_pages.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/row_chunk_parts.h"

enum { STAMP_VALUES = 2, SEGMENT_ROWS = 1024, SEGMENTS_IN_PAGE = 16 };

struct head {
    uint32_t version, store;
    uint64_t position;
};

_Static_assert(sizeof(struct head) == 16, "no padding");

int mn_row_page_next(const void *page, size_t bytes, struct mn_row_cursor *next,
                     struct mn_error *err) {
    struct head head;
    if (bytes < sizeof head) return mn_fail(err, MN_EINVAL, "a page of rows is cut short");
    memcpy(&head, page, sizeof head);
    if (head.version != MN_ROW_PAGE_VERSION)
        return mn_fail(err, MN_EINVAL,
                       "a page of rows has format version %u, but this monsoon reads version %d",
                       head.version, MN_ROW_PAGE_VERSION);
    *next = (struct mn_row_cursor){head.store, head.position};
    return MN_OK;
}

static void write_head(void *page, struct mn_row_cursor next) {
    memcpy(page, &(struct head){MN_ROW_PAGE_VERSION, next.store, next.position},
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

/* Of the cut's records, those with `first_stamp` or more; or else all that the stores have. */
static size_t write_page(const struct mn_row_chunk *chunk, bool is_cut, uint64_t first_stamp,
                         struct mn_row_cursor *cursor, char *page) {
    uint32_t store_count = is_cut ? chunk->shelf_count : 2 * chunk->shelf_count;
    size_t bytes = sizeof(struct head);
    for (size_t scans = 0; cursor->store < store_count && scans < SEGMENTS_IN_PAGE;) {
        const struct mn_row_store *store = &chunk->stores[cursor->store];
        size_t room = MN_BATCH_BYTES - MN_MIN(bytes + MN_SEGMENT_HEAD_BYTES, MN_BATCH_BYTES);
        size_t limit = MN_MIN(room / store->row_bytes, SEGMENT_ROWS);
        if (limit == 0) break;
        struct mn_row *found[SEGMENT_ROWS];
        const struct mn_row *rows[SEGMENT_ROWS];
        size_t found_count = mn_row_store_scan(store, &cursor->position, limit, found);
        uint32_t count = 0;
        for (size_t i = 0; i < found_count; i++) {
            rows[count] = is_cut ? mn_row_chunk_at_cut(chunk, cursor->store, found[i]) : found[i];
            count += rows[count] && mn_row_stamp(rows[count]) >= first_stamp;
        }
        if (count) bytes += write_segment(chunk, cursor->store, rows, count, page + bytes);
        scans += store->count > 0;
        cursor->store += cursor->position == 0;
    }
    if (cursor->store >= store_count) *cursor = (struct mn_row_cursor){MN_NO_MORE_PAGES, 0};
    write_head(page, *cursor);
    return bytes;
}

size_t mn_row_chunk_save_page(const struct mn_row_chunk *chunk, const uint64_t *since,
                              struct mn_row_cursor cursor, void *page) {
    return write_page(chunk, true, since ? mn_stamp_of(chunk, *since) + 1 : 0, &cursor, page);
}

size_t mn_row_chunk_fill_page(const struct mn_row_chunk *chunk, struct mn_row_cursor *cursor,
                              void *page) {
    return write_page(chunk, false, 0, cursor, page);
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
    write_head(page, (struct mn_row_cursor){MN_NO_MORE_PAGES, 0});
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
    *image =
        (Mn__ChunkImage){MN_MESSAGE(chunk_image), .version = chunk->version,
                         .has_copy_version = chunk->has_cut, .copy_version = chunk->cut_version,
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
