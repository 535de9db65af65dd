/* One iteration of a row chunk: its gradients are summed by id, and each sum is admitted or
 * dropped, and applied. */
#include <stdlib.h>
#include <string.h>

#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"
#include "server/rows/row_chunk_parts.h"
#include "server/rows/row_index.h"
#include "server/rows/row_initializer.h"

enum {
    /* For each table in each chunk: four million candidates a table, in 60 MB. */
    CANDIDATE_SETS = 8192,
    /* For each new row. In the steady state, a quarter of a table at most has expired. */
    SWEPT_ROWS = 4,
};

/* An id that has been pushed too seldom to have a row. A count of 0 is an empty way. */
struct candidate {
    mn_row_id id;
    uint32_t count;
};

_Static_assert(MN_CANDIDATE_WAYS * sizeof(struct candidate) == MN_CANDIDATE_VALUES * sizeof(float),
               "a set is one record");

struct ordered_segment {
    struct mn_segment segment;
    size_t order;
    float *returned; /* NULL, or room for its rows' new weights */
};

/* One table's gradients, with each id once. */
struct sums {
    mn_row_id *ids;
    const float **gradients; /* in a payload, or for a repeated id in `room` */
    uint32_t *pushes;
    size_t count;
    float *room;
};

static struct mn_row *open_zeroed(struct mn_row_chunk *chunk, uint32_t shelf, uint64_t id) {
    struct mn_row *found = mn_row_store_find(&chunk->stores[shelf], id);
    struct mn_row *row = mn_row_chunk_open(chunk, shelf, id, found, chunk->version + 1);
    if (row && !found) memset(row->values, 0, chunk->stores[shelf].row_values * sizeof(float));
    return row;
}

/* A set keeps the ids pushed last, the latest first. An id that drops out starts again from 0, so
 * none is ever admitted early. Returns false if there is no room. */
static bool count_candidate(struct mn_row_chunk *chunk, uint32_t table, uint64_t id,
                            uint32_t pushes, bool *is_admitted) {
    uint32_t needed = chunk->model->tables[table]->admit_count;
    *is_admitted = needed <= 1;
    if (*is_admitted) return true;
    struct mn_row *set = open_zeroed(chunk, (uint32_t)chunk->model->n_tables + table,
                                     mn_row_hash(id) % CANDIDATE_SETS);
    if (!set) return false;
    struct candidate ways[MN_CANDIDATE_WAYS], after[MN_CANDIDATE_WAYS + 1] = {{id, pushes}};
    memcpy(ways, set->values, sizeof ways);
    uint64_t count = pushes;
    for (size_t way = 0, kept = 1; way < MN_CANDIDATE_WAYS && ways[way].count; way++) {
        if (ways[way].id == id)
            count += ways[way].count;
        else
            after[kept++] = ways[way];
    }
    after[0].count = (uint32_t)count;
    *is_admitted = count >= needed;
    memcpy(set->values, after + *is_admitted, sizeof ways);
    return true;
}

static void release_sums(struct sums *sums) {
    free(sums->ids);
    free(sums->gradients);
    free(sums->pushes);
    free(sums->room);
}

static bool sum_by_id(const struct ordered_segment *segments, size_t segment_count,
                      struct sums *sums) {
    size_t total = 0, repeated = 0, width = segments->segment.row_values;
    for (size_t i = 0; i < segment_count; i++) total += segments[i].segment.count;
    struct mn_row_index index = mn_row_index_for(total);
    *sums = (struct sums){malloc((total + 1) * sizeof *sums->ids),
                          malloc((total + 1) * sizeof *sums->gradients),
                          .pushes = malloc((total + 1) * sizeof *sums->pushes)};
    bool has_room = index.slots && sums->ids && sums->gradients && sums->pushes;
    for (size_t s = 0; has_room && s < segment_count; s++) {
        const struct mn_segment *segment = &segments[s].segment;
        for (size_t i = 0; i < segment->count; i++) {
            const float *gradient = segment->values + i * width;
            uint32_t *slot = mn_row_index_slot(index, sums->ids, segment->ids[i]);
            if (!*slot) {
                sums->ids[sums->count] = segment->ids[i];
                sums->gradients[sums->count] = gradient;
                sums->pushes[sums->count] = 1;
                *slot = (uint32_t)++sums->count;
                continue;
            }
            if (!sums->room) sums->room = malloc((total / 2 + 1) * width * sizeof(float));
            has_room = sums->room != NULL;
            if (!has_room) break;
            const float **sum = &sums->gradients[*slot - 1];
            if (sums->pushes[*slot - 1]++ == 1)
                *sum = memcpy(sums->room + repeated++ * width, *sum, width * sizeof(float));
            mn_blend(width, 1, (float *)*sum, 1, gradient);
        }
    }
    free(index.slots);
    return has_room;
}

/* Room for the weights that the rows had, in sync mode. Returns false if there is none. */
static bool keep_previous(struct mn_row_chunk *chunk, uint32_t table, const struct sums *sums,
                          float **weights) {
    *weights = NULL;
    if (!chunk->rules->policy->is_sync) return true;
    uint32_t width = chunk->model->tables[table]->width;
    size_t bytes = mn_segment_bytes(sums->count, width);
    if (!mn_row_bytes_reserve(&chunk->previous, &chunk->previous_room, bytes)) return false;
    struct mn_segment segment = mn_segment_begin(chunk->previous.data + chunk->previous.count,
                                                 table, (uint32_t)sums->count, width);
    memcpy(segment.ids, sums->ids, sums->count * sizeof *sums->ids);
    chunk->previous.count += bytes;
    *weights = segment.values;
    return true;
}

static bool update_rows(struct mn_row_chunk *chunk, uint32_t index, const struct sums *sums,
                        const struct mn_row_step *step, float *returned) {
    const Mn__Table *table = chunk->model->tables[index];
    struct mn_row_store *store = &chunk->stores[index];
    uint64_t oldest = mn_oldest_stamp(chunk, index, chunk->version);
    float *previous;
    if (!keep_previous(chunk, index, sums, &previous)) return false;
    struct mn_row_finder finder;
    mn_row_finder_start(&finder, store, sums->ids, sums->count, store->row_values);
    for (size_t i = 0; i < sums->count; i++) {
        uint64_t id = sums->ids[i];
        struct mn_row *row = mn_row_finder_next(&finder);
        bool is_new = !row || mn_row_stamp(row) < oldest, is_admitted = true;
        if (is_new && !count_candidate(chunk, index, id, sums->pushes[i], &is_admitted))
            return false;
        if (!is_admitted) {
            if (previous) mn_row_initialize(table, id, previous + i * table->width);
            if (returned) mn_row_initialize(table, id, returned + i * table->width);
            continue;
        }
        row = mn_row_chunk_open(chunk, index, id, row, chunk->version + 1);
        if (!row) return false;
        if (is_new) {
            mn_row_initialize(table, id, row->values);
            mn_row_initialize_state(table, row->values);
        }
        if (previous)
            memcpy(previous + i * table->width, row->values, table->width * sizeof(float));
        step->update(step, sums->gradients[i], row->values);
        if (returned)
            memcpy(returned + i * table->width, row->values, table->width * sizeof(float));
    }
    return true;
}

static void return_rows(struct mn_row_chunk *chunk, const struct ordered_segment *segments,
                        size_t segment_count) {
    const Mn__Pull latest = {MN_MESSAGE(pull), .iteration = MN_ROWS_LATEST};
    for (size_t i = 0; i < segment_count && segments[i].returned; i++) {
        const struct mn_segment *segment = &segments[i].segment;
        mn_row_chunk_pull(chunk, &latest, segment->table, segment->ids, segment->count,
                          segments[i].returned);
    }
}

static bool update_table(struct mn_row_chunk *chunk, const struct ordered_segment *segments,
                         size_t segment_count, const Mn__Step *step, double scale) {
    uint32_t index = segments->segment.table;
    const Mn__Table *table = chunk->model->tables[index];
    struct mn_row *counter = open_zeroed(chunk, chunk->shelf_count - 1, index);
    if (!counter) return false;
    /* A job that resumes takes the table to have had a gradient in every earlier iteration. */
    uint64_t count = chunk->model->first_iteration + ++*(mn_row_id *)counter->values;
    struct monsoon_group numbers = mn_update_group(step, table->group);
    struct mn_row_step row_step =
        mn_optimizer_row_step(mn_optimizer_of(table->method), &numbers, table->width,
                              scale * step->gradient_scale, count);

    struct mn_row_store *store = &chunk->stores[index];
    size_t rows_before = store->count;
    struct sums sums;
    bool has_room = sum_by_id(segments, segment_count, &sums);
    /* As a task sends them: then each row is returned while it is at hand. */
    bool are_distinct = segment_count == 1 && sums.count == segments->segment.count;
    has_room = has_room && update_rows(chunk, index, &sums, &row_step,
                                       are_distinct ? segments->returned : NULL);
    if (has_room && !are_distinct) return_rows(chunk, segments, segment_count);
    release_sums(&sums);
    /* A pull may still ask for the iteration that ends here, or for the cut. */
    uint64_t oldest =
        mn_oldest_stamp(chunk, index, chunk->has_cut ? chunk->cut_version : chunk->version);
    if (oldest > 0) mn_row_store_sweep(store, SWEPT_ROWS * (store->count - rows_before), oldest);
    return has_room;
}

static int compare_segments(const void *first, const void *second) {
    const struct ordered_segment *a = first, *b = second;
    if (a->segment.table != b->segment.table) return a->segment.table < b->segment.table ? -1 : 1;
    return a->order < b->order ? -1 : 1;
}

bool mn_row_chunk_apply(struct mn_row_chunk *chunk, const struct mn_row_bytes *payloads,
                        size_t payload_count, const Mn__Step *step, double scale, float *returned) {
    struct ordered_segment *segments = NULL;
    size_t count = 0;
    for (size_t i = 0; i < payload_count; i++) {
        struct mn_segment segment;
        for (size_t at = 0; mn_segment_next(payloads[i].data, payloads[i].count, &at, &segment);) {
            struct ordered_segment next = {segment, count, returned};
            if (returned) returned += (size_t)segment.count * segment.row_values;
            MN_APPEND(segments, count, next);
        }
    }
    if (count > 1) qsort(segments, count, sizeof *segments, compare_segments);

    chunk->previous.count = 0;
    bool has_room = true;
    for (size_t first = 0, end = 0; has_room && first < count; first = end) {
        while (end < count && segments[end].segment.table == segments[first].segment.table) end++;
        has_room = update_table(chunk, segments + first, end - first, step, scale);
    }
    free(segments);
    chunk->version++;
    return has_room;
}
