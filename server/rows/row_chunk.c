#include "server/rows/row_chunk.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/model/row_initializer.h"
#include "server/hyperparameters.h"
#include "server/rows/row_buffer.h"
#include "server/rows/row_eviction.h"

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
    struct mn_row_cache *cache; /* theirs */
    struct mn_row_pool *pool;
    uint32_t slice;
    mn_row_watcher *watcher;
    void *watcher_context;

    /* Sync only. */
    struct mn_row_buffer *round;   /* the payload of each of the open round's tickets */
    struct mn_row_buffer previous; /* segments: the weights that the last round replaced */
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
                                      uint32_t slice, uint64_t iteration) {
    struct mn_row_chunk *chunk = mn_alloc(1, sizeof *chunk);
    *chunk = (struct mn_row_chunk){rules,
                                   rules->layout->model,
                                   mn_tickets_from(rules, iteration),
                                   .records = mn_row_records_new(rules->layout->model, pool),
                                   .pool = pool,
                                   .slice = slice};
    chunk->cache = mn_row_records_cache(chunk->records);
    chunk->round = mn_alloc(chunk->tickets.round_size, sizeof *chunk->round);
    return chunk;
}

static void empty_round(struct mn_row_chunk *chunk) {
    for (size_t place = 0; place < chunk->tickets.round_size; place++)
        mn_row_buffer_release(&chunk->round[place], chunk->pool);
}

void mn_row_chunk_free(struct mn_row_chunk *chunk) {
    if (!chunk) return;
    empty_round(chunk);
    mn_row_records_free(chunk->records);
    mn_tickets_release(&chunk->tickets);
    free(chunk->round);
    mn_row_buffer_release(&chunk->previous, chunk->pool);
    free(chunk);
}

const struct mn_tickets *mn_row_chunk_tickets(const struct mn_row_chunk *chunk) {
    return &chunk->tickets;
}

struct mn_row_records *mn_row_chunk_records(const struct mn_row_chunk *chunk) {
    return chunk->records;
}

struct mn_row_pool *mn_row_chunk_pool(const struct mn_row_chunk *chunk) {
    return chunk->pool;
}

static uint32_t counts_store(const struct mn_row_chunk *chunk) {
    return 2 * (uint32_t)chunk->model->n_tables;
}

/* One round's update: its gradients are summed by id, and each sum is admitted or dropped, and
 * applied. */

static struct mn_row *open_zeroed(struct mn_row_chunk *chunk, uint32_t store, uint64_t id) {
    struct mn_row *found = mn_row_cache_find(chunk->cache, store, id);
    struct mn_row *row =
        mn_row_records_open(chunk->records, store, id, found, chunk->tickets.iteration + 1);
    if (row && !found)
        memset(row->values, 0, mn_row_cache_values(chunk->cache, store) * sizeof(float));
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
    if (!mn_row_buffer_reserve(&chunk->previous, chunk->pool, bytes)) return false;
    struct mn_segment segment = mn_segment_begin(chunk->previous.data + chunk->previous.count,
                                                 table, (uint32_t)sums->count, width);
    memcpy(segment.ids, sums->ids, sums->count * sizeof *sums->ids);
    chunk->previous.count += bytes;
    *weights = segment.values;
    return true;
}

/* Room for one row's values, if they are not stored as they are. Free it. */
static float *scratch_for(const struct mn_row_form *form) {
    return form->is_narrow ? mn_resize(NULL, form->values, sizeof(float)) : NULL;
}

struct update {
    uint32_t table;
    struct mn_row_form form;
    struct mn_row_step step;
    float *scratch;
    float *previous, *returned; /* NULL, or room for each id's weights before and after */
};

/* Of the id at `place` among the sums. `row` is the one that the store has, or NULL. */
static inline bool update_row(struct mn_row_chunk *chunk, const struct update *update,
                              const struct sums *sums, size_t place, struct mn_row *row,
                              bool is_new) {
    const struct mn_row_form *form = &update->form;
    uint64_t id = sums->ids[place], iteration = chunk->tickets.iteration + 1;
    size_t at = place * form->width, bytes = form->width * sizeof(float);
    bool is_admitted = true;
    if (is_new && !count_candidate(chunk, update->table, id, sums->pushes[place], &is_admitted))
        return false;
    if (!is_admitted) {
        if (update->previous) mn_row_form_initialize(form, id, update->previous + at);
        if (update->returned) mn_row_form_initialize(form, id, update->returned + at);
        return true;
    }
    row = mn_row_records_open(chunk->records, update->table, id, row, iteration);
    if (!row) return false;
    if (chunk->watcher)
        chunk->watcher(chunk->watcher_context, update->table, id, mn_row_stamp(row));
    float *values = form->is_narrow ? update->scratch : row->values;
    if (is_new) {
        mn_row_form_initialize(form, id, values);
        mn_row_initialize_state(form->table, values);
    } else if (form->is_narrow) {
        mn_row_form_widen(form, row->values, true, values);
    }
    if (update->previous) memcpy(update->previous + at, values, bytes);
    update->step.update(&update->step, sums->gradients[place], values);
    if (form->is_narrow) mn_row_form_narrow_update(form, id, iteration, values, row->values);
    if (form->counts_updates) {
        uint32_t updates = is_new ? 0 : mn_row_form_updates(form, row->values);
        mn_row_form_set_updates(form, row->values, updates + (updates < UINT32_MAX));
    }
    if (update->returned) memcpy(update->returned + at, values, bytes);
    return true;
}

static bool update_rows(struct mn_row_chunk *chunk, struct update *update,
                        const struct sums *sums) {
    uint64_t oldest =
        mn_row_records_oldest_stamp(chunk->records, update->table, chunk->tickets.iteration);
    bool has_room = keep_previous(chunk, update->table, sums, &update->previous);
    update->scratch = scratch_for(&update->form);
    struct mn_row_finder finder;
    mn_row_finder_start(&finder, chunk->cache, update->table, MN_ROWS_UPDATE, sums->ids,
                        sums->count, update->form.stored_values);
    for (size_t i = 0; has_room && i < sums->count; i++) {
        struct mn_row *row = mn_row_finder_next(&finder);
        has_room = update_row(chunk, update, sums, i, row, !row || mn_row_stamp(row) < oldest);
    }
    mn_row_finder_end(&finder);
    free(update->scratch);
    return has_room;
}

static void return_rows(struct mn_row_chunk *chunk, const struct mn_segment *segment,
                        float *returned) {
    const Mn__Pull latest = {MN_MESSAGE(pull), .iteration = MN_ROWS_LATEST};
    mn_row_chunk_pull(chunk, &latest, segment->table, segment->ids, segment->count, returned);
}

/* An evicted row's weights are lost to a pull of the round before, unless they are kept too. */
static bool keep_evicted(void *context, uint32_t table, const struct mn_row_form *form,
                         uint64_t id) {
    struct mn_row_chunk *chunk = context;
    if (!chunk->rules->policy->is_sync) return true;
    const struct mn_row *row = mn_row_cache_find(chunk->cache, table, id);
    if (!row) return false;
    uint64_t stamp = mn_row_stamp(row), iteration = chunk->tickets.iteration;
    if (stamp > mn_row_records_stamp(chunk->records, iteration) ||
        stamp < mn_row_records_oldest_stamp(chunk->records, table, iteration))
        return true;
    float *weights;
    if (!keep_previous(chunk, table, &(struct sums){&(mn_row_id){id}, .count = 1}, &weights))
        return false;
    mn_row_form_read(form, row->values, false, weights);
    return true;
}

static bool hold_to_cap(struct mn_row_chunk *chunk, uint32_t index) {
    const Mn__Table *table = chunk->model->tables[index];
    struct mn_eviction eviction = {
        chunk->records,
        index,
        mn_row_form_of(table),
        mn_row_quota(table->max_rows, chunk->slice, chunk->rules->layout->row_chunk_count),
        chunk->tickets.iteration + 1,
        keep_evicted,
        chunk};
    return mn_rows_evict(&eviction);
}

static bool update_table(struct mn_row_chunk *chunk, const struct ordered_segment *segments,
                         size_t segment_count, const Mn__Step *step, double scale) {
    uint32_t index = segments->segment.table;
    const Mn__Table *table = chunk->model->tables[index];
    struct mn_row *counter = open_zeroed(chunk, counts_store(chunk), index);
    if (!counter) return false;
    /* A job that resumes takes the table to have had a gradient in every earlier iteration. */
    uint64_t count = chunk->model->first_iteration + ++*(mn_row_id *)counter->values;
    size_t ids = 0;
    for (size_t i = 0; i < segment_count; i++) ids += segments[i].segment.count;
    if (ids == 0) return !table->max_rows || hold_to_cap(chunk, index);

    struct monsoon_group numbers = mn_hyperparameters_of_group(step, table->group);
    uint64_t rows_before = mn_row_cache_count(chunk->cache, index);
    struct sums sums;
    bool has_room = sum_by_id(segments, segment_count, &sums);
    /* As a task sends them: then each row is returned while it is at hand, unless it may go. */
    bool returns_at_once = segment_count == 1 && sums.count == ids && !table->max_rows;
    struct update update = {index, mn_row_form_of(table),
                            mn_optimizer_row_step(mn_optimizer_of(table->method), &numbers,
                                                  table->width, scale * step->gradient_scale,
                                                  count),
                            .returned = returns_at_once ? segments->returned : NULL};
    has_room = has_room && update_rows(chunk, &update, &sums);
    release_sums(&sums);
    /* A pull may still ask for the iteration that ends here. */
    mn_row_records_sweep(chunk->records, index,
                         SWEPT_ROWS * (mn_row_cache_count(chunk->cache, index) - rows_before),
                         chunk->tickets.iteration);
    has_room = has_room && (!table->max_rows || hold_to_cap(chunk, index));
    for (size_t i = 0; has_room && !returns_at_once && segments->returned && i < segment_count; i++)
        return_rows(chunk, &segments[i].segment, segments[i].returned);
    return has_room;
}

static int compare_segments(const void *first, const void *second) {
    const struct ordered_segment *a = first, *b = second;
    if (a->segment.table != b->segment.table) return a->segment.table < b->segment.table ? -1 : 1;
    return a->order < b->order ? -1 : 1;
}

/* For as many of the segments as can be at once. Returns how many that was. */
static size_t warm(const struct mn_row_chunk *chunk, const struct ordered_segment *segments,
                   size_t count) {
    struct mn_row_warmer warmer;
    size_t taken = warmer.count = 0;
    for (; taken < count; taken++) {
        const struct mn_segment *each = &segments[taken].segment;
        if (!mn_row_chunk_warm(chunk, each->table, each->ids, each->count, &warmer)) break;
    }
    mn_row_warmer_run(&warmer);
    return taken;
}

/* Applies one round: the payloads' sum, in their order, times `scale`. `returned` is NULL, or room
 * for the new weights of each row in the payloads. Returns false if there is no room. */
static bool apply_round(struct mn_row_chunk *chunk, const struct mn_row_buffer *payloads,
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
    bool is_sorted = true;
    for (size_t i = 1; i < count; i++)
        is_sorted &= compare_segments(segments + i - 1, segments + i) < 0;
    if (!is_sorted) qsort(segments, count, sizeof *segments, compare_segments);

    /* So that one large round does not keep its room for good. */
    if (chunk->previous.count < chunk->previous.room / 4)
        mn_row_buffer_release(&chunk->previous, chunk->pool);
    chunk->previous.count = 0;
    bool has_room = true;
    for (size_t first = 0, end = 0, warmed = 0; has_room && first < count; first = end) {
        while (end < count && segments[end].segment.table == segments[first].segment.table) end++;
        if (first >= warmed && end < count)
            warmed = first + warm(chunk, segments + first, count - first);
        has_room = update_table(chunk, segments + first, end - first, step, scale);
    }
    free(segments);
    mn_row_buffer_rest(&chunk->previous);
    mn_row_cache_make_room(chunk->cache);
    mn_tickets_close_round(&chunk->tickets);
    return has_room;
}

void mn_row_chunk_watch(struct mn_row_chunk *chunk, mn_row_watcher *watcher, void *context) {
    chunk->watcher = watcher;
    chunk->watcher_context = context;
}

static struct mn_row *find_counter(const struct mn_row_chunk *chunk, uint32_t table) {
    return mn_row_cache_find(chunk->cache, counts_store(chunk), table);
}

uint64_t mn_row_chunk_updates(struct mn_row_chunk *chunk, uint32_t table) {
    const struct mn_row *counter = find_counter(chunk, table);
    return counter ? *(const mn_row_id *)counter->values : 0;
}

int mn_row_chunk_set_updates(struct mn_row_chunk *chunk, uint32_t table, uint64_t count,
                             struct mn_error *err) {
    struct mn_row *counter =
        mn_row_records_open(chunk->records, counts_store(chunk), table, find_counter(chunk, table),
                            chunk->tickets.iteration);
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
    struct mn_row_buffer *payload = &chunk->round[push->ticket % tickets->round_size];
    size_t bytes = push->step->is_noop ? 0 : push->bytes;
    mn_row_buffer_release(payload, chunk->pool);
    if (!mn_tickets_fill_round(tickets))
        return mn_row_buffer_append(payload, chunk->pool, push->payload, bytes);
    /* The last to come is used where it lies. */
    *payload = (struct mn_row_buffer){(char *)push->payload, .count = bytes};
    bool has_room = apply_round(chunk, chunk->round, tickets->round_size, tickets->step,
                                1.0 / MN_MAX(tickets->contributors, 1), NULL);
    payload->data = NULL;
    empty_round(chunk);
    return has_room;
}

static bool store_segment(struct mn_row_chunk *chunk, const struct mn_segment *segment) {
    if (find_counter(chunk, segment->table)) return true;
    struct mn_row_form form = mn_row_form_of(chunk->model->tables[segment->table]);
    float *scratch = scratch_for(&form);
    struct mn_row_finder finder;
    mn_row_finder_start(&finder, chunk->cache, segment->table, MN_ROWS_LOAD, segment->ids,
                        segment->count, 0);
    size_t stored = 0;
    for (; stored < segment->count; stored++) {
        struct mn_row *row =
            mn_row_records_open(chunk->records, segment->table, segment->ids[stored],
                                mn_row_finder_next(&finder), chunk->tickets.iteration);
        if (!row) break;
        float *values = form.is_narrow ? scratch : row->values;
        memcpy(values, segment->values + stored * segment->row_values,
               segment->row_values * sizeof(float));
        if (segment->row_values == form.width) mn_row_initialize_state(form.table, values);
        if (form.is_narrow) mn_row_form_narrow(&form, values, row->values);
        mn_row_form_set_updates(&form, row->values, 0);
    }
    mn_row_finder_end(&finder);
    free(scratch);
    return stored == segment->count;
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
    struct mn_row_buffer payload = {(char *)push->payload,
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
    struct id_index index = id_index_for(count);
    if (!index.slots) abort(); /* a small part of what the pull's values took */
    for (uint32_t i = 0; i < count; i++) *id_index_slot(index, ids, ids[i]) = i + 1;
    size_t width = chunk->model->tables[table]->width, bytes = width * sizeof(float);
    struct mn_segment old;
    for (size_t at = 0; mn_segment_next(chunk->previous.data, chunk->previous.count, &at, &old);)
        for (size_t i = 0; old.table == table && i < old.count; i++) {
            uint32_t place = *id_index_slot(index, ids, old.ids[i]);
            if (place) memcpy(values + (place - 1) * width, old.values + i * width, bytes);
        }
    for (size_t i = 0; i < count; i++) {
        size_t last = *id_index_slot(index, ids, ids[i]) - 1;
        if (last != i) memcpy(values + i * width, values + last * width, bytes);
    }
    free(index.slots);
}

void mn_row_chunk_pull(struct mn_row_chunk *chunk, const Mn__Pull *pull, uint32_t table,
                       const mn_row_id *ids, size_t count, float *values) {
    struct mn_row_form form = mn_row_form_of(chunk->model->tables[table]);
    uint64_t iteration = iteration_of(chunk, pull),
             oldest = mn_row_records_oldest_stamp(chunk->records, table, iteration);
    struct mn_row_finder finder;
    mn_row_finder_start(&finder, chunk->cache, table, MN_ROWS_READ, ids, count,
                        form.stored_weights);
    for (size_t i = 0; i < count; i++) {
        const struct mn_row *row = mn_row_finder_next(&finder);
        if (pull->is_cut) row = mn_row_records_at_cut(chunk->records, table, ids[i], row);
        if (row && mn_row_stamp(row) >= oldest)
            mn_row_form_read(&form, row->values, false, values + i * form.width);
        else
            mn_row_form_initialize(&form, ids[i], values + i * form.width);
    }
    mn_row_finder_end(&finder);
    if (!pull->is_cut && iteration < chunk->tickets.iteration)
        restore_previous(chunk, table, ids, count, values);
}

bool mn_row_chunk_warm(const struct mn_row_chunk *chunk, uint32_t table, const mn_row_id *ids,
                       size_t count, struct mn_row_warmer *warmer) {
    return mn_row_cache_warm(chunk->cache, table, ids, count, warmer);
}

void mn_row_chunk_expect(const struct mn_row_chunk *chunk, uint32_t table, const mn_row_id *ids,
                         size_t count) {
    mn_row_cache_expect(chunk->cache, table, ids, count);
}

static size_t scan(struct mn_row_chunk *chunk, bool is_cut, uint32_t table, bool with_state,
                   uint64_t first_stamp, uint64_t *cursor, void *segment, uint64_t *stamps) {
    struct mn_row_form form = mn_row_form_of(chunk->model->tables[table]);
    uint32_t values = with_state ? form.values : form.width;
    size_t room =
        (MN_BATCH_BYTES - MN_SEGMENT_HEAD_BYTES) / (sizeof(uint64_t) + values * sizeof(float));
    struct mn_row_run run;
    mn_row_run_start(&run, *cursor, UINT64_MAX, room);
    mn_row_records_scan(chunk->records, table, is_cut, chunk->tickets.iteration, first_stamp, &run);
    struct mn_segment out = mn_segment_begin(segment, table, (uint32_t)run.count, values);
    for (size_t i = 0; i < run.count; i++) {
        out.ids[i] = run.rows[i]->id;
        mn_row_form_read(&form, run.rows[i]->values, with_state, out.values + i * values);
        if (stamps) stamps[i] = mn_row_stamp(run.rows[i]);
    }
    mn_row_run_release(&run);
    *cursor = run.last + 1;
    return mn_segment_bytes(out.count, values);
}

size_t mn_row_chunk_scan(struct mn_row_chunk *chunk, bool is_cut, uint32_t table, bool with_state,
                         uint64_t *cursor, void *segment) {
    return scan(chunk, is_cut, table, with_state, 0, cursor, segment, NULL);
}

size_t mn_row_chunk_scan_stamped(struct mn_row_chunk *chunk, uint32_t table, uint64_t first_stamp,
                                 uint64_t *cursor, void *segment,
                                 uint64_t stamps[MN_SCANNED_ROWS]) {
    return scan(chunk, false, table, false, first_stamp, cursor, segment, stamps);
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

int mn_row_chunk_load_page(struct mn_row_chunk *chunk, const void *page, size_t bytes, bool is_base,
                           struct mn_error *err) {
    return mn_row_records_load_page(chunk->records, chunk->tickets.iteration, page, bytes, is_base,
                                    err);
}

/* An image's payload is the size (u64) and bytes of each of these: the round's payloads, and last
 * the previous weights. */
static struct mn_row_buffer *image_part(struct mn_row_chunk *chunk, size_t index) {
    if (index > chunk->tickets.round_size) return NULL;
    return index < chunk->tickets.round_size ? &chunk->round[index] : &chunk->previous;
}

void *mn_row_chunk_image(struct mn_row_chunk *chunk, Mn__ChunkImage *image, size_t *bytes) {
    const uint64_t *cut = mn_row_records_readable_cut(chunk->records);
    *image = mn_tickets_image(&chunk->tickets);
    image->has_copy_iteration = cut != NULL;
    image->copy_iteration = cut ? *cut : 0;
    const struct mn_row_buffer *part;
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
    struct mn_row_buffer *part;
    for (size_t i = 0; (part = image_part(chunk, i)); i++) {
        uint64_t count = (size_t)(end - at) < sizeof count ? UINT64_MAX : *(const mn_row_id *)at;
        if (count == UINT64_MAX || count > (size_t)(end - at) - sizeof count ||
            (count && !image->contributors && part != &chunk->previous))
            return mn_fail(err, MN_EINVAL, "an image whose round is cut short");
        at += sizeof count;
        MN_TRY(check_segments(chunk, at, count, false, err));
        mn_row_buffer_release(part, chunk->pool);
        if (!mn_row_buffer_append(part, chunk->pool, at, count))
            return mn_row_records_no_room(chunk->records, err);
        at += count;
    }
    mn_row_records_end_filling(chunk->records, cut);
    return MN_OK;
}
