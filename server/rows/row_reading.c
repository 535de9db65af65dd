/* A row chunk's answers to pulls and scans. */
#include <string.h>

#include "lib/base/memory.h"
#include "server/rows/row_chunk_parts.h"
#include "server/rows/row_index.h"
#include "server/rows/row_initializer.h"

enum { SCANNED_ROWS = 4096 };

static uint64_t iteration_of(const struct mn_row_chunk *chunk, const Mn__Pull *pull) {
    bool is_latest = !chunk->rules->policy->is_sync || pull->iteration == MN_ROWS_LATEST;
    return is_latest && !pull->is_cut ? chunk->version : pull->iteration;
}

bool mn_row_chunk_has(const struct mn_row_chunk *chunk, const Mn__Pull *pull,
                      Mn__ChunkReply *reply) {
    uint64_t iteration = iteration_of(chunk, pull);
    reply->version = MN_MIN(iteration, chunk->version);
    if (iteration > chunk->version) return false;
    if (!pull->is_cut && !chunk->rules->policy->is_sync && pull->iteration != MN_ROWS_LATEST)
        return pull->iteration <= chunk->tickets.taken_below;
    bool has = pull->is_cut
                   ? chunk->has_cut && !chunk->is_saving_alone && chunk->cut_version == iteration
                   : iteration == chunk->version ||
                         (iteration + 1 == chunk->version && chunk->tickets.has_begun);
    if (!has) reply->delivery = MN__CHUNK_REPLY__DELIVERY__OBSOLETE;
    return has;
}

/* Only a replacement asks for the round before, so its index is made when it does. */
static void restore_previous(const struct mn_row_chunk *chunk, uint32_t table, const mn_row_id *ids,
                             size_t count, float *values) {
    struct mn_segment old;
    for (size_t at = 0; mn_segment_next(chunk->previous.data, chunk->previous.count, &at, &old);) {
        if (old.table != table) continue;
        struct mn_row_index index = mn_row_index_for(old.count);
        if (!index.slots) abort(); /* a small part of what the round took, and has freed */
        for (uint32_t i = 0; i < old.count; i++)
            *mn_row_index_slot(index, old.ids, old.ids[i]) = i + 1;
        for (size_t i = 0, width = old.row_values; i < count; i++) {
            uint32_t place = *mn_row_index_slot(index, old.ids, ids[i]);
            if (place)
                memcpy(values + i * width, old.values + (place - 1) * width, width * sizeof(float));
        }
        free(index.slots);
    }
}

/* What a row was at the cut, or else the row itself; NULL if it is absent or has expired. */
static const struct mn_row *visible(const struct mn_row_chunk *chunk, bool is_cut, uint32_t table,
                                    uint64_t oldest_stamp, const struct mn_row *row) {
    if (is_cut) return mn_row_chunk_at_cut(chunk, table, row);
    return row && mn_row_stamp(row) >= oldest_stamp ? row : NULL;
}

void mn_row_chunk_pull(struct mn_row_chunk *chunk, const Mn__Pull *pull, uint32_t table,
                       const mn_row_id *ids, size_t count, float *values) {
    const Mn__Table *declared = chunk->model->tables[table];
    size_t width = declared->width;
    uint64_t iteration = iteration_of(chunk, pull),
             oldest = mn_oldest_stamp(chunk, table, iteration);
    struct mn_row_finder finder;
    mn_row_finder_start(&finder, &chunk->stores[table], ids, count, width);
    for (size_t i = 0; i < count; i++) {
        const struct mn_row *row =
            visible(chunk, pull->is_cut, table, oldest, mn_row_finder_next(&finder));
        if (row)
            memcpy(values + i * width, row->values, width * sizeof(float));
        else
            mn_row_initialize(declared, ids[i], values + i * width);
    }
    if (!pull->is_cut && iteration < chunk->version)
        restore_previous(chunk, table, ids, count, values);
}

size_t mn_row_chunk_scan(struct mn_row_chunk *chunk, bool is_cut, uint32_t table, bool with_state,
                         uint64_t *cursor, void *segment) {
    const struct mn_row_store *store = &chunk->stores[table];
    uint32_t values = with_state ? store->row_values : chunk->model->tables[table]->width;
    size_t room =
        (MN_BATCH_BYTES - MN_SEGMENT_HEAD_BYTES) / (sizeof(uint64_t) + values * sizeof(float));
    struct mn_row *found[SCANNED_ROWS];
    const struct mn_row *rows[SCANNED_ROWS];
    uint64_t oldest = mn_oldest_stamp(chunk, table, chunk->version);
    uint32_t count = 0;
    for (size_t i = 0, end = mn_row_store_scan(store, cursor, MN_MIN(room, SCANNED_ROWS), found);
         i < end; i++)
        if ((rows[count] = visible(chunk, is_cut, table, oldest, found[i]))) count++;

    struct mn_segment out = mn_segment_begin(segment, table, count, values);
    for (size_t i = 0; i < count; i++) {
        out.ids[i] = rows[i]->id;
        memcpy(out.values + i * values, rows[i]->values, values * sizeof(float));
    }
    return mn_segment_bytes(count, values);
}
