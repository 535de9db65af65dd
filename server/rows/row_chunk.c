#include "server/rows/row_chunk.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/model/row_initializer.h"
#include "server/hyperparameters.h"

enum {
    /* For each table in each chunk: four million candidates a table, in 60 MB. */
    CANDIDATE_SETS = 8192,
    /* For each new row. In the steady state, a quarter of a table at most has expired. */
    SWEPT_ROWS = 4,
};

struct mn_row_chunk {
    const struct mn_job_rules *rules;
    const Mn__Model *model;
    struct mn_tickets tickets;
    struct mn_row_records *records;
    mn_row_watcher *watcher;
    void *watcher_context;

    /* Sync only. */
    struct mn_row_bytes *round;   /* the payload of each of the open round's tickets */
    struct mn_row_bytes previous; /* segments: the weights that the last round replaced */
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

/* Finds repeats among the ids of one batch. */
struct id_index {
    uint32_t *slots; /* 1 + a place in the caller's array of ids, or 0 */
    size_t mask;
};

/* For up to `count` ids. Free `slots`, which is NULL if there is no room. */
static struct id_index id_index_for(size_t count) {
    size_t room = mn_room_for(2 * count);
    return (struct id_index){count < UINT32_MAX ? calloc(room, sizeof(uint32_t)) : NULL, room - 1};
}

/* The slot that has this id, or the empty one where it belongs. */
static inline uint32_t *id_index_slot(struct id_index index, const mn_row_id *ids, uint64_t id) {
    size_t at = mn_row_hash(id) & index.mask;
    while (index.slots[at] && ids[index.slots[at] - 1] != id) at = (at + 1) & index.mask;
    return &index.slots[at];
}

struct mn_row_chunk *mn_row_chunk_new(const struct mn_job_rules *rules, struct mn_row_pool *pool,
                                      uint64_t iteration) {
    struct mn_row_chunk *chunk = mn_alloc(1, sizeof *chunk);
    *chunk = (struct mn_row_chunk){rules, rules->layout->model, mn_tickets_from(rules, iteration),
                                   .records = mn_row_records_new(rules->layout->model, pool)};
    chunk->round = mn_alloc(chunk->tickets.round_size, sizeof *chunk->round);
    return chunk;
}

static void empty_round(struct mn_row_chunk *chunk) {
    for (size_t place = 0; place < chunk->tickets.round_size; place++) {
        free(chunk->round[place].data);
        chunk->round[place] = (struct mn_row_bytes){0};
    }
}

void mn_row_chunk_free(struct mn_row_chunk *chunk) {
    if (!chunk) return;
    empty_round(chunk);
    mn_row_records_free(chunk->records);
    mn_tickets_release(&chunk->tickets);
    free(chunk->round);
    free(chunk->previous.data);
    free(chunk);
}

const struct mn_tickets *mn_row_chunk_tickets(const struct mn_row_chunk *chunk) {
    return &chunk->tickets;
}

struct mn_row_records *mn_row_chunk_records(const struct mn_row_chunk *chunk) {
    return chunk->records;
}

static const struct mn_row_store *store_of(const struct mn_row_chunk *chunk, uint32_t store) {
    return mn_row_records_store(chunk->records, store);
}

/* One round's update: its gradients are summed by id, and each sum is admitted or dropped, and
 * applied. */

static struct mn_row *open_zeroed(struct mn_row_chunk *chunk, uint32_t store, uint64_t id) {
    struct mn_row *found = mn_row_store_find(store_of(chunk, store), id);
    struct mn_row *row =
        mn_row_records_open(chunk->records, store, id, found, chunk->tickets.iteration + 1);
    if (row && !found) memset(row->values, 0, store_of(chunk, store)->row_values * sizeof(float));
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
    struct id_index index = id_index_for(total);
    *sums = (struct sums){malloc((total + 1) * sizeof *sums->ids),
                          malloc((total + 1) * sizeof *sums->gradients),
                          .pushes = malloc((total + 1) * sizeof *sums->pushes)};
    bool has_room = index.slots && sums->ids && sums->gradients && sums->pushes;
    for (size_t s = 0; has_room && s < segment_count; s++) {
        const struct mn_segment *segment = &segments[s].segment;
        for (size_t i = 0; i < segment->count; i++) {
            const float *gradient = segment->values + i * width;
            uint32_t *slot = id_index_slot(index, sums->ids, segment->ids[i]);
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
    if (!mn_row_bytes_reserve(&chunk->previous, bytes)) return false;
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
    const struct mn_row_store *store = store_of(chunk, index);
    uint64_t oldest = mn_row_records_oldest_stamp(chunk->records, index, chunk->tickets.iteration);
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
        row = mn_row_records_open(chunk->records, index, id, row, chunk->tickets.iteration + 1);
        if (!row) return false;
        if (chunk->watcher) chunk->watcher(chunk->watcher_context, index, id, mn_row_stamp(row));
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

static void return_rows(struct mn_row_chunk *chunk, const struct mn_segment *segment,
                        float *returned) {
    const Mn__Pull latest = {MN_MESSAGE(pull), .iteration = MN_ROWS_LATEST};
    mn_row_chunk_pull(chunk, &latest, segment->table, segment->ids, segment->count, returned);
}

static bool update_table(struct mn_row_chunk *chunk, const struct ordered_segment *segments,
                         size_t segment_count, const Mn__Step *step, double scale) {
    uint32_t index = segments->segment.table;
    const Mn__Table *table = chunk->model->tables[index];
    struct mn_row *counter = open_zeroed(chunk, 2 * (uint32_t)chunk->model->n_tables, index);
    if (!counter) return false;
    /* A job that resumes takes the table to have had a gradient in every earlier iteration. */
    uint64_t count = chunk->model->first_iteration + ++*(mn_row_id *)counter->values;
    struct monsoon_group numbers = mn_hyperparameters_of_group(step, table->group);
    struct mn_row_step row_step =
        mn_optimizer_row_step(mn_optimizer_of(table->method), &numbers, table->width,
                              scale * step->gradient_scale, count);

    const struct mn_row_store *store = store_of(chunk, index);
    size_t rows_before = store->count;
    struct sums sums;
    bool has_room = sum_by_id(segments, segment_count, &sums);
    /* As a task sends them: then each row is returned while it is at hand. */
    bool are_distinct = segment_count == 1 && sums.count == segments->segment.count;
    has_room = has_room && update_rows(chunk, index, &sums, &row_step,
                                       are_distinct ? segments->returned : NULL);
    for (size_t i = 0; has_room && !are_distinct && segments->returned && i < segment_count; i++)
        return_rows(chunk, &segments[i].segment, segments[i].returned);
    release_sums(&sums);
    /* A pull may still ask for the iteration that ends here. */
    mn_row_records_sweep(chunk->records, index, SWEPT_ROWS * (store->count - rows_before),
                         chunk->tickets.iteration);
    return has_room;
}

static int compare_segments(const void *first, const void *second) {
    const struct ordered_segment *a = first, *b = second;
    if (a->segment.table != b->segment.table) return a->segment.table < b->segment.table ? -1 : 1;
    return a->order < b->order ? -1 : 1;
}

/* Applies one round: the payloads' sum, in their order, times `scale`. `returned` is NULL, or room
 * for the new weights of each row in the payloads. Returns false if there is no room. */
static bool apply_round(struct mn_row_chunk *chunk, const struct mn_row_bytes *payloads,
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
    mn_tickets_close_round(&chunk->tickets);
    return has_room;
}

void mn_row_chunk_watch(struct mn_row_chunk *chunk, mn_row_watcher *watcher, void *context) {
    chunk->watcher = watcher;
    chunk->watcher_context = context;
}

static struct mn_row *find_counter(const struct mn_row_chunk *chunk, uint32_t table) {
    return mn_row_store_find(store_of(chunk, 2 * (uint32_t)chunk->model->n_tables), table);
}

uint64_t mn_row_chunk_updates(struct mn_row_chunk *chunk, uint32_t table) {
    const struct mn_row *counter = find_counter(chunk, table);
    return counter ? *(const mn_row_id *)counter->values : 0;
}

int mn_row_chunk_set_updates(struct mn_row_chunk *chunk, uint32_t table, uint64_t count,
                             struct mn_error *err) {
    struct mn_row *counter =
        mn_row_records_open(chunk->records, 2 * (uint32_t)chunk->model->n_tables, table,
                            find_counter(chunk, table), chunk->tickets.iteration);
    if (!counter) return mn_row_records_no_room(chunk->records, err);
    *(mn_row_id *)counter->values = count;
    return MN_OK;
}

/* Pushes and stores */

static int check_segments(const struct mn_row_chunk *chunk, const void *payload, size_t bytes,
                          bool allows_state, struct mn_error *err) {
    size_t offset = 0;
    for (struct mn_segment segment; mn_segment_next(payload, bytes, &offset, &segment);) {
        if (segment.table >= chunk->model->n_tables)
            return mn_fail(err, MN_EINVAL, "the model has no table %" PRIu32, segment.table);
        const Mn__Table *table = chunk->model->tables[segment.table];
        if (segment.row_values != table->width &&
            !(allows_state && segment.row_values == mn_table_row_values(table)))
            return mn_fail(err, MN_EINVAL, "rows of %" PRIu32 " values do not fit table %s",
                           segment.row_values, table->name);
    }
    return offset == bytes ? MN_OK : mn_fail(err, MN_EINVAL, "a payload of rows is cut short");
}

int mn_row_chunk_check_push(const struct mn_row_chunk *chunk, const struct mn_row_push *push,
                            struct mn_error *err) {
    if (!push->step) return check_segments(chunk, push->payload, push->bytes, true, err);
    MN_TRY(mn_tickets_check(&chunk->tickets, push->ticket, err));
    if (chunk->tickets.iteration - chunk->model->first_iteration + 1 >= MN_NO_STAMP)
        return mn_fail(err, MN_EINVAL, "a job with tables cannot run past 2^%d iterations",
                       MN_ROW_STAMP_BITS);
    if (push->step->has_addition || !mn_hyperparameters_are_sound(chunk->rules, push->step))
        return mn_fail(err, MN_EINVAL,
                       "ticket %" PRIu64 " lacks a table's group, or has numbers that would make "
                       "its rows infinite",
                       push->ticket);
    return check_segments(chunk, push->payload, push->bytes, false, err);
}

static bool is_sound(const Mn__Table *table, const struct mn_segment *segment) {
    size_t values = segment->row_values;
    for (size_t i = 0; values > table->width && i < segment->count; i++)
        if (!mn_row_state_is_sound(table, segment->values + i * values)) return false;
    return isfinite(mn_squared_norm(segment->count * values, segment->values));
}

static bool accept_values(const struct mn_row_chunk *chunk, const void *payload, size_t bytes,
                          Mn__ChunkReply *reply) {
    size_t offset = 0;
    for (struct mn_segment segment; mn_segment_next(payload, bytes, &offset, &segment);) {
        if (is_sound(chunk->model->tables[segment.table], &segment)) continue;
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__NOT_FINITE;
        reply->has_bad_tensor = true;
        reply->bad_tensor = segment.table;
        return false;
    }
    return true;
}

static bool add_to_round(struct mn_row_chunk *chunk, const struct mn_row_push *push) {
    const struct mn_tickets *tickets = &chunk->tickets;
    struct mn_row_bytes *payload = &chunk->round[push->ticket % tickets->round_size];
    size_t bytes = push->step->is_noop ? 0 : push->bytes;
    free(payload->data);
    if (!mn_tickets_fill_round(tickets)) {
        *payload = (struct mn_row_bytes){malloc(bytes + 1), .count = bytes};
        if (payload->data && bytes) memcpy(payload->data, push->payload, bytes);
        return payload->data != NULL;
    }
    /* The last to come is used where it lies. */
    *payload = (struct mn_row_bytes){(char *)push->payload, .count = bytes};
    bool has_room = apply_round(chunk, chunk->round, tickets->round_size, tickets->step,
                                1.0 / MN_MAX(tickets->contributors, 1), NULL);
    payload->data = NULL;
    empty_round(chunk);
    return has_room;
}

static bool store_segment(struct mn_row_chunk *chunk, const struct mn_segment *segment) {
    const Mn__Table *table = chunk->model->tables[segment->table];
    if (find_counter(chunk, segment->table)) return true;
    for (size_t i = 0; i < segment->count; i++) {
        struct mn_row *row = mn_row_store_find(store_of(chunk, segment->table), segment->ids[i]);
        row = mn_row_records_open(chunk->records, segment->table, segment->ids[i], row,
                                  chunk->tickets.iteration);
        if (!row) return false;
        memcpy(row->values, segment->values + i * segment->row_values,
               segment->row_values * sizeof(float));
        if (segment->row_values == table->width) mn_row_initialize_state(table, row->values);
    }
    return true;
}

static int store_rows(struct mn_row_chunk *chunk, const void *payload, size_t bytes,
                      Mn__ChunkReply *reply, struct mn_error *err) {
    if (!mn_tickets_allow_store(&chunk->tickets)) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
        return MN_OK;
    }
    if (!accept_values(chunk, payload, bytes, reply)) return MN_OK;
    size_t offset = 0;
    for (struct mn_segment segment; mn_segment_next(payload, bytes, &offset, &segment);)
        if (!store_segment(chunk, &segment)) return mn_row_records_no_room(chunk->records, err);
    reply->outcome = MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
    return MN_OK;
}

int mn_row_chunk_push(struct mn_row_chunk *chunk, const struct mn_row_push *push,
                      Mn__ChunkReply *reply, struct mn_error *err) {
    if (!push->step) return store_rows(chunk, push->payload, push->bytes, reply, err);
    struct mn_row_bytes payload = {(char *)push->payload,
                                   .count = push->step->is_noop ? 0 : push->bytes};
    bool is_sync = chunk->rules->policy->is_sync, has_returned = false;
    if (mn_tickets_have(&chunk->tickets, push->ticket)) {
        /* Here a push of rows is deduplicated, as in mn_chunk_push. */
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    } else if (accept_values(chunk, payload.data, payload.count, reply)) {
        mn_tickets_take(&chunk->tickets, push->ticket, push->step);
        if (!(is_sync ? add_to_round(chunk, push)
                      : apply_round(chunk, &payload, 1, push->step, 1, push->returned)))
            return mn_row_records_no_room(chunk->records, err);
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
        has_returned = !is_sync && !push->step->is_noop;
    }
    float *returned = has_returned ? NULL : push->returned;
    struct mn_segment segment;
    for (size_t at = 0; returned && mn_segment_next(push->payload, push->bytes, &at, &segment);) {
        return_rows(chunk, &segment, returned);
        returned += (size_t)segment.count * segment.row_values;
    }
    return MN_OK;
}

/* Pulls and scans */

static uint64_t iteration_of(const struct mn_row_chunk *chunk, const Mn__Pull *pull) {
    bool is_latest = !chunk->rules->policy->is_sync || pull->iteration == MN_ROWS_LATEST;
    return is_latest && !pull->is_cut ? chunk->tickets.iteration : pull->iteration;
}

bool mn_row_chunk_has(const struct mn_row_chunk *chunk, const Mn__Pull *pull,
                      Mn__ChunkReply *reply) {
    uint64_t iteration = iteration_of(chunk, pull);
    reply->version = MN_MIN(iteration, chunk->tickets.iteration);
    if (iteration > chunk->tickets.iteration) return false;
    if (!pull->is_cut && !chunk->rules->policy->is_sync && pull->iteration != MN_ROWS_LATEST)
        return pull->iteration <= chunk->tickets.taken_below;
    const uint64_t *cut = mn_row_records_readable_cut(chunk->records);
    bool has = pull->is_cut
                   ? cut && *cut == iteration
                   : iteration == chunk->tickets.iteration ||
                         (iteration + 1 == chunk->tickets.iteration && chunk->tickets.has_begun);
    if (!has) reply->delivery = MN__CHUNK_REPLY__DELIVERY__OBSOLETE;
    return has;
}

/* Only a replacement asks for the round before, so its index is made when it does. */
static void restore_previous(const struct mn_row_chunk *chunk, uint32_t table, const mn_row_id *ids,
                             size_t count, float *values) {
    struct mn_segment old;
    for (size_t at = 0; mn_segment_next(chunk->previous.data, chunk->previous.count, &at, &old);) {
        if (old.table != table) continue;
        struct id_index index = id_index_for(old.count);
        if (!index.slots) abort(); /* a small part of what the round took, and has freed */
        for (uint32_t i = 0; i < old.count; i++) *id_index_slot(index, old.ids, old.ids[i]) = i + 1;
        for (size_t i = 0, width = old.row_values; i < count; i++) {
            uint32_t place = *id_index_slot(index, old.ids, ids[i]);
            if (place)
                memcpy(values + i * width, old.values + (place - 1) * width, width * sizeof(float));
        }
        free(index.slots);
    }
}

/* What a row was at the cut, or else the row itself; NULL if it is absent or has expired. */
static const struct mn_row *visible(const struct mn_row_chunk *chunk, bool is_cut, uint32_t table,
                                    uint64_t oldest_stamp, const struct mn_row *row) {
    if (is_cut) return mn_row_records_at_cut(chunk->records, table, row);
    return row && mn_row_stamp(row) >= oldest_stamp ? row : NULL;
}

void mn_row_chunk_pull(struct mn_row_chunk *chunk, const Mn__Pull *pull, uint32_t table,
                       const mn_row_id *ids, size_t count, float *values) {
    const Mn__Table *declared = chunk->model->tables[table];
    size_t width = declared->width;
    uint64_t iteration = iteration_of(chunk, pull),
             oldest = mn_row_records_oldest_stamp(chunk->records, table, iteration);
    struct mn_row_finder finder;
    mn_row_finder_start(&finder, store_of(chunk, table), ids, count, width);
    for (size_t i = 0; i < count; i++) {
        const struct mn_row *row =
            visible(chunk, pull->is_cut, table, oldest, mn_row_finder_next(&finder));
        if (row)
            memcpy(values + i * width, row->values, width * sizeof(float));
        else
            mn_row_initialize(declared, ids[i], values + i * width);
    }
    if (!pull->is_cut && iteration < chunk->tickets.iteration)
        restore_previous(chunk, table, ids, count, values);
}

static size_t scan(struct mn_row_chunk *chunk, bool is_cut, uint32_t table, bool with_state,
                   uint64_t *cursor, void *segment, uint64_t *stamps) {
    const struct mn_row_store *store = store_of(chunk, table);
    uint32_t values = with_state ? store->row_values : chunk->model->tables[table]->width;
    size_t room =
        (MN_BATCH_BYTES - MN_SEGMENT_HEAD_BYTES) / (sizeof(uint64_t) + values * sizeof(float));
    struct mn_row *found[MN_SCANNED_ROWS];
    const struct mn_row *rows[MN_SCANNED_ROWS];
    uint64_t oldest = mn_row_records_oldest_stamp(chunk->records, table, chunk->tickets.iteration);
    uint32_t count = 0;
    for (size_t i = 0, end = mn_row_store_scan(store, cursor, MN_MIN(room, MN_SCANNED_ROWS), found);
         i < end; i++)
        if ((rows[count] = visible(chunk, is_cut, table, oldest, found[i]))) count++;

    struct mn_segment out = mn_segment_begin(segment, table, count, values);
    for (size_t i = 0; i < count; i++) {
        out.ids[i] = rows[i]->id;
        memcpy(out.values + i * values, rows[i]->values, values * sizeof(float));
        if (stamps) stamps[i] = mn_row_stamp(rows[i]);
    }
    return mn_segment_bytes(count, values);
}

size_t mn_row_chunk_scan(struct mn_row_chunk *chunk, bool is_cut, uint32_t table, bool with_state,
                         uint64_t *cursor, void *segment) {
    return scan(chunk, is_cut, table, with_state, cursor, segment, NULL);
}

size_t mn_row_chunk_scan_stamped(struct mn_row_chunk *chunk, uint32_t table, bool with_state,
                                 uint64_t *cursor, void *segment,
                                 uint64_t stamps[MN_SCANNED_ROWS]) {
    return scan(chunk, false, table, with_state, cursor, segment, stamps);
}

/* Cuts, checkpoints and new followers */

bool mn_row_chunk_copy(struct mn_row_chunk *chunk, uint64_t iteration) {
    return (iteration == chunk->tickets.iteration || mn_row_records_is_filling(chunk->records)) &&
           mn_row_records_begin_cut(chunk->records, iteration);
}

void mn_row_chunk_snapshot(struct mn_row_chunk *chunk) {
    mn_row_records_snapshot(chunk->records, chunk->tickets.iteration);
    mn_tickets_begin(&chunk->tickets);
}

bool mn_row_chunk_begin_restore(struct mn_row_chunk *chunk, const Mn__ChunkVersion *version) {
    mn_tickets_begin(&chunk->tickets);
    return !version || mn_tickets_from_version(&chunk->tickets, version);
}

int mn_row_chunk_load_page(struct mn_row_chunk *chunk, const void *page, size_t bytes,
                           struct mn_error *err) {
    return mn_row_records_load_page(chunk->records, chunk->tickets.iteration, page, bytes, err);
}

/* An image's payload is the size (u64) and bytes of each of these: the round's payloads, and last
 * the previous weights. */
static struct mn_row_bytes *image_part(struct mn_row_chunk *chunk, size_t index) {
    if (index > chunk->tickets.round_size) return NULL;
    return index < chunk->tickets.round_size ? &chunk->round[index] : &chunk->previous;
}

void *mn_row_chunk_image(struct mn_row_chunk *chunk, Mn__ChunkImage *image, size_t *bytes) {
    const uint64_t *cut = mn_row_records_readable_cut(chunk->records);
    *image = mn_tickets_image(&chunk->tickets);
    image->has_copy_iteration = cut != NULL;
    image->copy_iteration = cut ? *cut : 0;
    const struct mn_row_bytes *part;
    *bytes = 0;
    for (size_t i = 0; (part = image_part(chunk, i)); i++) *bytes += sizeof(uint64_t) + part->count;
    char *payload = mn_resize(NULL, *bytes, 1), *at = payload;
    for (size_t i = 0; (part = image_part(chunk, i)); i++) {
        at = mempcpy(at, &(uint64_t){part->count}, sizeof(uint64_t));
        if (part->count) at = mempcpy(at, part->data, part->count);
    }
    return payload;
}

int mn_row_chunk_set_image(struct mn_row_chunk *chunk, const Mn__ChunkImage *image,
                           const void *payload, size_t bytes, struct mn_error *err) {
    const uint64_t *cut = image->has_copy_iteration ? &image->copy_iteration : NULL;
    if (!mn_row_records_is_filling(chunk->records) || bytes == 0 ||
        (cut && (*cut < chunk->model->first_iteration || *cut > image->iteration)) ||
        !mn_tickets_from_image(&chunk->tickets, image))
        return mn_fail(err, MN_EINVAL, "an image that does not fit its row chunk");

    const char *at = payload, *end = at + bytes;
    struct mn_row_bytes *part;
    for (size_t i = 0; (part = image_part(chunk, i)); i++) {
        uint64_t count = (size_t)(end - at) < sizeof count ? UINT64_MAX : *(const mn_row_id *)at;
        if (count == UINT64_MAX || count > (size_t)(end - at) - sizeof count ||
            (count && !image->contributors && part != &chunk->previous))
            return mn_fail(err, MN_EINVAL, "an image whose round is cut short");
        at += sizeof count;
        MN_TRY(check_segments(chunk, at, count, false, err));
        free(part->data);
        *part = (struct mn_row_bytes){count ? mn_copy_bytes(at, count) : NULL, count, count};
        at += count;
    }
    mn_row_records_end_filling(chunk->records, cut);
    return MN_OK;
}
