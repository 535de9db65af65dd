#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"
#include "server/rows/row_chunk_parts.h"
#include "server/rows/row_initializer.h"

struct mn_row_chunk *mn_row_chunk_new(const struct mn_job_rules *rules, struct mn_row_pool *pool,
                                      uint64_t iteration) {
    const Mn__Model *model = rules->layout->model;
    struct mn_row_chunk *chunk = mn_alloc(1, sizeof *chunk);
    *chunk = (struct mn_row_chunk){rules,
                                   model,
                                   pool,
                                   iteration,
                                   mn_tickets_from(rules, iteration),
                                   .shelf_count = 2 * (uint32_t)model->n_tables + 1};
    chunk->stores = mn_alloc(2 * (size_t)chunk->shelf_count, sizeof *chunk->stores);
    for (uint32_t shelf = 0; shelf < chunk->shelf_count; shelf++) {
        uint32_t values = shelf < 2 * model->n_tables ? MN_CANDIDATE_VALUES : MN_COUNT_VALUES;
        if (shelf < model->n_tables) values = mn_table_row_values(model->tables[shelf]);
        chunk->stores[shelf] = chunk->stores[chunk->shelf_count + shelf] =
            mn_row_store_empty(pool, values);
    }
    chunk->round = mn_alloc(mn_tickets_per_iteration(rules), sizeof *chunk->round);
    return chunk;
}

void mn_row_chunk_end_round(struct mn_row_chunk *chunk) {
    for (size_t place = 0; place < mn_tickets_per_iteration(chunk->rules); place++) {
        free(chunk->round[place].data);
        chunk->round[place] = (struct mn_row_bytes){0};
    }
    mn_message_free(chunk->step);
    chunk->step = NULL;
    chunk->contributors = chunk->step_place = 0;
}

void mn_row_chunk_free(struct mn_row_chunk *chunk) {
    if (!chunk) return;
    for (uint32_t i = 0; i < 2 * chunk->shelf_count; i++) mn_row_store_clear(&chunk->stores[i]);
    mn_row_chunk_end_round(chunk);
    free(chunk->stores);
    free(chunk->round);
    free(chunk->previous.data);
    free(chunk->backlog.data);
    free(chunk->journal);
    free(chunk);
}

int mn_row_chunk_no_room(const struct mn_row_chunk *chunk, struct mn_error *err) {
    return mn_fail(err, MN_ENOMEM,
                   "the tables' rows have outgrown this server's memory, at %.1f MB; use more "
                   "servers, give them more --memory, or hold the rows back by admission or expiry",
                   (double)mn_row_pool_bytes(chunk->pool) / 1e6);
}

static void note_change(struct mn_row_chunk *chunk, uint32_t store, const struct mn_row *row) {
    if (chunk->keeps_journal)
        MN_APPEND(chunk->journal, chunk->journal_count, (struct mn_changed_row){store, row});
}

bool mn_row_bytes_reserve(struct mn_row_bytes *bytes, size_t *room, size_t more) {
    size_t end = bytes->count + more;
    if (end <= *room) return true;
    char *data = realloc(bytes->data, end + end / 4);
    if (!data) return false;
    bytes->data = data;
    *room = end + end / 4;
    return true;
}

static bool set_aside(struct mn_row_chunk *chunk, uint32_t shelf, const struct mn_row *row) {
    if (chunk->is_saving_alone) return mn_row_chunk_add_to_backlog(chunk, shelf, row);
    struct mn_row_store *aside = &chunk->stores[chunk->shelf_count + shelf];
    struct mn_row *old = mn_row_store_add(aside, row->id);
    if (!old) return false;
    mn_row_set_stamp(old, mn_row_stamp(row));
    memcpy(old->values, row->values, aside->row_values * sizeof(float));
    note_change(chunk, chunk->shelf_count + shelf, old);
    return true;
}

struct mn_row *mn_row_chunk_open(struct mn_row_chunk *chunk, uint32_t shelf, uint64_t id,
                                 struct mn_row *row, uint64_t iteration) {
    if (row && chunk->has_cut && iteration > chunk->cut_version &&
        mn_row_stamp(row) <= mn_stamp_of(chunk, chunk->cut_version) &&
        !set_aside(chunk, shelf, row))
        return NULL;
    if (!row) row = mn_row_store_add(&chunk->stores[shelf], id);
    if (!row) return NULL;
    mn_row_set_stamp(row, mn_stamp_of(chunk, iteration));
    note_change(chunk, shelf, row);
    return row;
}

const struct mn_row *mn_row_chunk_at_cut(const struct mn_row_chunk *chunk, uint32_t shelf,
                                         const struct mn_row *row) {
    if (row && mn_row_stamp(row) > mn_stamp_of(chunk, chunk->cut_version))
        row = mn_row_store_find(&chunk->stores[chunk->shelf_count + shelf], row->id);
    bool is_there = row && mn_row_stamp(row) >= mn_oldest_stamp(chunk, shelf, chunk->cut_version);
    return is_there ? row : NULL;
}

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

int mn_row_chunk_check_gradients(const struct mn_row_chunk *chunk, const void *payload,
                                 size_t bytes, struct mn_error *err) {
    return check_segments(chunk, payload, bytes, false, err);
}

int mn_row_chunk_check_push(const struct mn_row_chunk *chunk, const struct mn_row_push *push,
                            struct mn_error *err) {
    if (!mn_tickets_expect(&chunk->tickets, chunk->rules, chunk->version, push->ticket))
        return mn_fail(err, MN_EINVAL, "ticket %" PRIu64 " is too early", push->ticket);
    if (mn_stamp_of(chunk, chunk->version) + 1 >= MN_NO_STAMP)
        return mn_fail(err, MN_EINVAL, "a job with tables cannot run past 2^%d iterations",
                       MN_ROW_STAMP_BITS);
    if (!mn_update_accepts_step(chunk->rules, push->step))
        return mn_fail(err, MN_EINVAL,
                       "ticket %" PRIu64 " lacks a table's group, or has numbers that would make "
                       "its rows infinite",
                       push->ticket);
    return mn_row_chunk_check_gradients(chunk, push->payload, push->bytes, err);
}

int mn_row_chunk_check_store(const struct mn_row_chunk *chunk, const void *payload, size_t bytes,
                             struct mn_error *err) {
    return check_segments(chunk, payload, bytes, true, err);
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
    uint32_t workers = chunk->rules->policy->workers, place = (uint32_t)(push->ticket % workers);
    bool is_last = chunk->tickets.taken_below == (chunk->version + 1) * workers;
    if (!push->step->is_void) {
        if (!chunk->step || place < chunk->step_place) {
            mn_message_free(chunk->step);
            chunk->step = mn_message_copy(push->step);
            chunk->step_place = place;
        }
        chunk->contributors++;
        /* The last to come is used where it lies. */
        char *data = is_last ? (char *)push->payload : malloc(push->bytes + 1);
        if (!data && !is_last) return false;
        if (!is_last && push->bytes) memcpy(data, push->payload, push->bytes);
        chunk->round[place] = (struct mn_row_bytes){data, push->bytes};
    }
    if (!is_last) return true;
    bool has_room = mn_row_chunk_apply(chunk, chunk->round, workers, chunk->step,
                                       1.0 / MN_MAX(chunk->contributors, 1), NULL);
    chunk->round[place].data = NULL;
    mn_row_chunk_end_round(chunk);
    return has_room;
}

static void return_as_they_are(struct mn_row_chunk *chunk, const struct mn_row_push *push) {
    const Mn__Pull latest = {MN_MESSAGE(pull), .iteration = MN_ROWS_LATEST};
    size_t offset = 0, filled = 0;
    for (struct mn_segment segment;
         push->returned && mn_segment_next(push->payload, push->bytes, &offset, &segment);) {
        mn_row_chunk_pull(chunk, &latest, segment.table, segment.ids, segment.count,
                          push->returned + filled);
        filled += (size_t)segment.count * segment.row_values;
    }
}

int mn_row_chunk_push(struct mn_row_chunk *chunk, const struct mn_row_push *push,
                      Mn__ChunkReply *reply, struct mn_error *err) {
    struct mn_row_bytes payload = {(char *)push->payload, push->step->is_void ? 0 : push->bytes};
    bool is_sync = chunk->rules->policy->is_sync, has_returned = false;
    if (mn_tickets_have(&chunk->tickets, push->ticket)) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    } else if (accept_values(chunk, payload.data, payload.count, reply)) {
        mn_tickets_take(&chunk->tickets, push->ticket, push->step);
        if (!(is_sync ? add_to_round(chunk, push)
                      : mn_row_chunk_apply(chunk, &payload, 1, push->step, 1, push->returned)))
            return mn_row_chunk_no_room(chunk, err);
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
        has_returned = !is_sync && !push->step->is_void;
    }
    if (!has_returned) return_as_they_are(chunk, push);
    return MN_OK;
}

static bool store_segment(struct mn_row_chunk *chunk, const struct mn_segment *segment) {
    const Mn__Table *table = chunk->model->tables[segment->table];
    for (size_t i = 0; i < segment->count; i++) {
        struct mn_row *row = mn_row_store_find(&chunk->stores[segment->table], segment->ids[i]);
        row = mn_row_chunk_open(chunk, segment->table, segment->ids[i], row, chunk->version);
        if (!row) return false;
        memcpy(row->values, segment->values + i * segment->row_values,
               segment->row_values * sizeof(float));
        if (segment->row_values == table->width) mn_row_initialize_state(table, row->values);
    }
    return true;
}

int mn_row_chunk_store(struct mn_row_chunk *chunk, const void *payload, size_t bytes,
                       Mn__ChunkReply *reply, struct mn_error *err) {
    if (chunk->tickets.has_begun || chunk->version > chunk->model->first_iteration) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
        return MN_OK;
    }
    if (!accept_values(chunk, payload, bytes, reply)) return MN_OK;
    size_t offset = 0;
    for (struct mn_segment segment; mn_segment_next(payload, bytes, &offset, &segment);)
        if (!store_segment(chunk, &segment)) return mn_row_chunk_no_room(chunk, err);
    reply->outcome = MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
    return MN_OK;
}

void mn_row_chunk_end_cut(struct mn_row_chunk *chunk) {
    for (uint32_t shelf = 0; shelf < chunk->shelf_count; shelf++)
        mn_row_store_clear(&chunk->stores[chunk->shelf_count + shelf]);
    free(chunk->backlog.data);
    chunk->backlog = (struct mn_row_bytes){0};
    chunk->backlog_room = 0;
    chunk->has_cut = chunk->is_saving_alone = false;
}

bool mn_row_chunk_copy(struct mn_row_chunk *chunk, uint64_t iteration) {
    /* A follower that is being filled knows only that what was set aside is of an older cut. */
    if (chunk->is_filling) {
        mn_row_chunk_end_cut(chunk);
        return true;
    }
    if (chunk->version != iteration || (chunk->has_cut && chunk->cut_version == iteration))
        return false;
    mn_row_chunk_end_cut(chunk);
    chunk->has_cut = true;
    chunk->cut_version = iteration;
    return true;
}

bool mn_row_chunk_release(struct mn_row_chunk *chunk, uint64_t below) {
    if (!chunk->has_cut || chunk->is_saving_alone || chunk->cut_version >= below) return false;
    mn_row_chunk_end_cut(chunk);
    return true;
}

uint64_t mn_row_chunk_progress(const struct mn_row_chunk *chunk) {
    return chunk->version;
}

void mn_row_chunk_snapshot(struct mn_row_chunk *chunk) {
    mn_row_chunk_stop_saving(chunk);
    mn_row_chunk_copy(chunk, chunk->version);
    chunk->tickets.has_begun = true;
}

void mn_row_chunk_describe(const struct mn_row_chunk *chunk, enum mn_ticket_set set,
                           struct mn_chunk_version *version) {
    mn_tickets_to_version(&chunk->tickets, chunk->rules, chunk->version, set, version);
}

bool mn_row_chunk_begin_restore(struct mn_row_chunk *chunk, const Mn__ChunkVersion *version) {
    chunk->tickets.has_begun = true;
    if (!version) return true;
    if (!mn_tickets_from_version(&chunk->tickets, chunk->rules, version)) return false;
    chunk->version = version->iteration;
    return true;
}
