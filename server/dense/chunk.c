#include "server/dense/chunk.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "server/rounds/round.h"

struct mn_chunk {
    const struct mn_job_rules *rules;
    struct mn_backlog *backlog;
    struct mn_chunk_values values;
    size_t piece_count;
    double *squared_norms; /* scratch, one for each piece */

    struct mn_tickets tickets;
    uint64_t stores, stored_at; /* their count, and the iteration of the latest */
    uint64_t base_generation;   /* of the checkpoint or the offer that the weights came from */

    float *copy; /* the weights and the optimizer's arrays, as of the latest cut or snapshot */
    uint64_t *copy_steps; /* and each piece's count of steps */
    enum { NO_COPY, CUT_COPY, SNAPSHOT_COPY } copy_kind;
    uint64_t copy_iteration, copy_stores;

    /* Async only: the number of each rank's latest addition, in two floats' room. */
    float *additions;

    /* Sync only. */
    float *previous_weights;
    float *round_sum; /* of the round's tickets up to the first that has not come */
    struct mn_backlog_entry *
        *early; /* for each place in the round, a later ticket's gradient or NULL */
    /* For each piece, how many gradients the sum has; and for each place, whether its gradient has
     * the piece. They are floats so as to reach a follower with the other arrays. */
    float *round_counts, *round_marks;
    bool awaits_total_norm;    /* the round is full and summed, but not closed */
    double round_squared_norm; /* of the round that is waiting, or else the last one closed */
};

static float *take_values(float **storage, size_t count) {
    *storage += count;
    return *storage - count;
}

static void lay_out(struct mn_chunk *chunk, float *storage) {
    const struct mn_job_rules *rules = chunk->rules;
    struct mn_chunk_values *values = &chunk->values;
    size_t count = values->count, pieces = chunk->piece_count, workers = rules->policy->workers;
    values->weights = take_values(&storage, count);
    values->state = take_values(&storage, mn_update_state_arrays(rules, values->chunk) * count);
    chunk->copy = take_values(&storage, (1 + values->optimizer_arrays) * count);
    if (rules->policy->is_sync) {
        chunk->previous_weights = take_values(&storage, count);
        chunk->round_sum = take_values(&storage, count);
    } else {
        values->damping = take_values(&storage, mn_update_damping_values(rules, values->chunk));
        chunk->additions = take_values(&storage, 2 * workers);
    }
    chunk->copy_steps = (void *)take_values(&storage, 2 * pieces);
    if (rules->policy->is_sync) {
        chunk->round_counts = take_values(&storage, pieces);
        chunk->round_marks = take_values(&storage, workers * pieces);
    }
    /* With local steps, the round's arrays follow. */
    const float *end = values->weights + mn_chunk_storage_values(rules, values->chunk);
    assert(rules->layout->model->has_rounds ? storage < end : storage == end);
}

int mn_chunk_new(const struct mn_job_rules *rules, struct mn_backlog *backlog, uint32_t index,
                 uint64_t iteration, struct mn_chunk **out, struct mn_error *err) {
    float *storage =
        mn_pages_new(mn_chunk_storage_values(rules, index) * sizeof(float), "a chunk", err);
    if (!storage) return MN_ENOMEM;
    uint32_t pieces = mn_chunk_pieces(rules->layout, index);

    struct mn_chunk *chunk = *out = mn_alloc(1, sizeof *chunk);
    chunk->piece_count = pieces;
    chunk->rules = rules;
    chunk->backlog = backlog;
    chunk->values = (struct mn_chunk_values){
        .chunk = index,
        .count = mn_layout_chunk_values(rules->layout, index),
        .first_iteration = iteration,
        .optimizer_arrays = mn_optimizer_arrays(rules->layout, index),
        .histories = mn_alloc(pieces, sizeof *chunk->values.histories),
        .steps = mn_alloc(pieces, sizeof *chunk->values.steps),
    };
    chunk->squared_norms = mn_alloc(pieces, sizeof *chunk->squared_norms);
    chunk->tickets = mn_tickets_from(rules, iteration);
    chunk->early = mn_alloc(chunk->tickets.round_size, sizeof *chunk->early);
    lay_out(chunk, storage);
    return MN_OK;
}

static void drop_early(struct mn_chunk *chunk, size_t place) {
    mn_backlog_drop(chunk->backlog, chunk->early[place]);
    chunk->early[place] = NULL;
}

static void drop_all_early(struct mn_chunk *chunk) {
    for (size_t place = 0; place < chunk->tickets.round_size; place++) drop_early(chunk, place);
}

void mn_chunk_free(struct mn_chunk *chunk) {
    if (!chunk) return;
    drop_all_early(chunk);
    mn_pages_free(chunk->values.weights,
                  mn_chunk_storage_values(chunk->rules, chunk->values.chunk) * sizeof(float));
    free(chunk->early);
    free(chunk->values.histories);
    free(chunk->values.steps);
    free(chunk->squared_norms);
    mn_tickets_release(&chunk->tickets);
    free(chunk);
}

void mn_chunk_store(struct mn_chunk *chunk, uint32_t plane, const float *values,
                    Mn__ChunkReply *reply) {
    reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    if (mn_tickets_allow_store(&chunk->tickets)) mn_chunk_overwrite(chunk, plane, values, reply);
}

/* Fills in the pieces' squared norms, and the reply's outcome: accepted, or not finite. */
static bool accept_values(struct mn_chunk *chunk, const Mn__Step *step, const float *values,
                          Mn__ChunkReply *reply) {
    reply->has_bad_tensor =
        values && !mn_update_measure(chunk->rules->layout, chunk->values.chunk, step, values,
                                     chunk->squared_norms, &reply->bad_tensor);
    reply->outcome = reply->has_bad_tensor ? MN__CHUNK_REPLY__OUTCOME__NOT_FINITE
                                           : MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
    return !reply->has_bad_tensor;
}

void mn_chunk_overwrite(struct mn_chunk *chunk, uint32_t plane, const float *values,
                        Mn__ChunkReply *reply) {
    assert(plane < mn_layout_planes(chunk->rules->layout));
    if (!accept_values(chunk, NULL, values, reply)) return;
    if (plane == 0 && chunk->rules->layout->model->has_rounds && chunk->tickets.has_begun)
        mn_round_forget_way(chunk, values);
    chunk->stores++;
    chunk->stored_at = chunk->tickets.iteration;
    if (plane == 0)
        memcpy(chunk->values.weights, values, chunk->values.count * sizeof *values);
    else
        mn_update_write_state(chunk->rules, &chunk->values, plane - 1, values);
}

const struct mn_tickets *mn_chunk_tickets(const struct mn_chunk *chunk) {
    return &chunk->tickets;
}

static float *marks_of(const struct mn_chunk *chunk, size_t place) {
    return chunk->round_marks + place * chunk->piece_count;
}

static void empty_round(struct mn_chunk *chunk) {
    memset(chunk->round_counts, 0, chunk->piece_count * sizeof(float));
    chunk->awaits_total_norm = false;
}

static void close_round(struct mn_chunk *chunk, float clip_scale) {
    struct mn_tickets *tickets = &chunk->tickets;
    for (size_t i = 0; i < chunk->piece_count; i++)
        chunk->squared_norms[i] = chunk->round_counts[i] > 0 ? 0 : MN_ABSENT;
    struct mn_gradient sum = {chunk->round_sum, chunk->squared_norms,
                              .scale = clip_scale / (float)MN_MAX(tickets->contributors, 1),
                              .iteration = tickets->iteration};
    mn_update_learned(chunk->rules, &chunk->values, tickets->step, &sum);
    mn_tickets_close_round(tickets);
    empty_round(chunk);
}

static bool is_frozen(const struct mn_chunk *chunk) {
    return chunk->rules->layout->frozen_chunks[chunk->values.chunk];
}

/* Pieces that are not learned change here, ahead of the close. Until then pulls get the previous
 * weights. */
static void end_round(struct mn_chunk *chunk) {
    struct mn_chunk_values *values = &chunk->values;
    if (!is_frozen(chunk))
        memcpy(chunk->previous_weights, values->weights, values->count * sizeof(float));
    chunk->awaits_total_norm = chunk->tickets.step->clip_norm > 0;
    chunk->round_squared_norm = 0;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(chunk->rules->layout, values->chunk, i, &piece); i++) {
        if (chunk->round_counts[i] == 0) continue;
        mn_update_unlearned(&piece, values, chunk->round_sum, (size_t)chunk->round_counts[i]);
        if (piece.tensor->rule == MONSOON_LEARNED && chunk->awaits_total_norm)
            chunk->round_squared_norm +=
                mn_squared_norm(piece.count, chunk->round_sum + piece.offset);
    }
    if (!chunk->awaits_total_norm) close_round(chunk, 1);
}

static void add_to_sum(struct mn_chunk *chunk, size_t place, const float *gradient) {
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(chunk->rules->layout, chunk->values.chunk, i, &piece); i++)
        if (marks_of(chunk, place)[i] != 0)
            mn_update_join(&piece, chunk->round_sum, gradient, (size_t)chunk->round_counts[i]++);
}

/* How many of the open round's tickets have come without a gap. */
static size_t leading_places(const struct mn_tickets *tickets) {
    return tickets->taken_below - tickets->iteration * tickets->round_size;
}

/* Once the ticket has been taken. The sum goes on through the early ones that follow it. */
static void add_to_round(struct mn_chunk *chunk, const struct mn_push *push) {
    assert(!chunk->awaits_total_norm);
    size_t place = push->ticket % chunk->tickets.round_size, end = leading_places(&chunk->tickets);
    for (size_t i = 0; i < chunk->piece_count; i++)
        marks_of(chunk, place)[i] = push->gradient && chunk->squared_norms[i] >= 0;
    if (push->gradient && place < end)
        add_to_sum(chunk, place, push->gradient);
    else if (push->gradient)
        mn_chunk_set_early_gradient(chunk, place, push->gradient);
    while (++place < end) {
        void *buffer;
        const float *gradient = mn_chunk_early_gradient(chunk, (uint32_t)place, &buffer);
        if (gradient) add_to_sum(chunk, place, gradient);
        free(buffer);
        drop_early(chunk, place);
    }
    if (mn_tickets_fill_round(&chunk->tickets)) end_round(chunk);
}

static void apply_on_arrival(struct mn_chunk *chunk, const struct mn_push *push) {
    struct mn_chunk_values *values = &chunk->values;
    if (push->gradient) {
        struct mn_gradient gradient = {push->gradient, chunk->squared_norms, 1,
                                       chunk->tickets.iteration};
        mn_update_learned(chunk->rules, values, push->step, &gradient);
        struct mn_piece piece;
        for (uint32_t i = 0; mn_layout_piece(chunk->rules->layout, values->chunk, i, &piece); i++)
            if (chunk->squared_norms[i] >= 0)
                mn_update_unlearned(&piece, values, push->gradient, 1);
    }
    mn_tickets_close_round(&chunk->tickets);
}

static bool is_addition(const struct mn_chunk *chunk, const struct mn_push *push) {
    return push->step->has_addition && !chunk->rules->policy->is_sync;
}

static void *latest_addition(const struct mn_chunk *chunk, uint32_t rank) {
    return chunk->additions + 2 * (size_t)rank;
}

static void add(struct mn_chunk *chunk, const struct mn_push *push) {
    memcpy(latest_addition(chunk, push->rank), &push->step->addition, sizeof(uint64_t));
    chunk->stores++;
    chunk->stored_at = chunk->tickets.iteration;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(chunk->rules->layout, chunk->values.chunk, i, &piece); i++)
        if (chunk->squared_norms[i] >= 0)
            mn_blend(piece.count, 1, chunk->values.weights + piece.offset, 1,
                     push->gradient + piece.offset);
}

/* A task has one addition under way at a time, so only its latest can be repeated. */
bool mn_chunk_has_push(const struct mn_chunk *chunk, const struct mn_push *push) {
    if (!is_addition(chunk, push)) return mn_tickets_have(&chunk->tickets, push->ticket);
    return is_frozen(chunk) || push->step->is_noop ||
           memcmp(latest_addition(chunk, push->rank), &push->step->addition, sizeof(uint64_t)) == 0;
}

static uint64_t staleness_of(const struct mn_chunk *chunk, const struct mn_push *push) {
    return chunk->tickets.iteration - MN_MIN(push->pulled_version, chunk->tickets.iteration);
}

void mn_chunk_judge(struct mn_chunk *chunk, const struct mn_push *push, Mn__ChunkReply *reply) {
    const Mn__Policy *policy = chunk->rules->policy;
    assert(push->rank < policy->workers && !(push->step->is_noop && push->gradient));
    bool may_be_stale =
        push->gradient && !policy->is_sync && !push->is_committed && !is_addition(chunk, push);
    if (mn_chunk_has_push(chunk, push)) {
        /* Here a push is deduplicated. Its reply was lost, or its ticket was leased twice; either
         * way the sender need only hear that the ticket is in. */
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    } else if (may_be_stale && staleness_of(chunk, push) > policy->staleness_bound) {
        /* A refusal leaves the ticket untaken, so it can come again with a fresh gradient. */
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__TOO_STALE;
    } else {
        accept_values(chunk, push->step, push->gradient, reply);
    }
}

void mn_chunk_push(struct mn_chunk *chunk, const struct mn_push *push, Mn__ChunkReply *reply) {
    mn_chunk_judge(chunk, push, reply);
    if (reply->outcome != MN__CHUNK_REPLY__OUTCOME__ACCEPTED) return;
    if (is_addition(chunk, push)) {
        add(chunk, push);
        return;
    }
    reply->has_staleness = push->gradient != NULL;
    reply->staleness = staleness_of(chunk, push);
    mn_tickets_take(&chunk->tickets, push->ticket, push->step);
    if (chunk->rules->policy->is_sync)
        add_to_round(chunk, push);
    else
        apply_on_arrival(chunk, push);
}

/* Every task sends the same total. The first closes the round, and the others name a round that is
 * no longer waiting. */
bool mn_chunk_clip(struct mn_chunk *chunk, uint64_t iteration, double total_squared_norm) {
    if (!chunk->awaits_total_norm || iteration != chunk->tickets.iteration + 1) return false;
    double norm = sqrt(total_squared_norm), limit = chunk->tickets.step->clip_norm;
    close_round(chunk, norm > limit ? (float)(limit / norm) : 1);
    return true;
}

const float *mn_chunk_copied_plane(const struct mn_chunk *chunk, uint64_t iteration, uint32_t plane,
                                   float *scratch) {
    bool is_there = iteration == MN_ANY_COPY
                        ? chunk->copy_kind == SNAPSHOT_COPY
                        : chunk->copy_kind != NO_COPY && chunk->copy_iteration == iteration;
    if (!is_there || plane >= mn_layout_planes(chunk->rules->layout)) return NULL;
    if (plane <= chunk->values.optimizer_arrays) return chunk->copy + plane * chunk->values.count;
    struct mn_chunk_values copied = chunk->values;
    copied.steps = chunk->copy_steps;
    mn_update_read_state(chunk->rules, &copied, plane - 1, scratch);
    return scratch;
}

static bool is_copy_current(const struct mn_chunk *chunk) {
    return chunk->copy_kind != NO_COPY && chunk->copy_iteration == chunk->tickets.iteration &&
           chunk->copy_stores == chunk->stores;
}

/* While a round waits for its norm, the running statistics have moved ahead of the rest. */
static void make_copy(struct mn_chunk *chunk) {
    const struct mn_chunk_values *values = &chunk->values;
    bool is_ahead = chunk->awaits_total_norm && !is_frozen(chunk);
    memcpy(chunk->copy, is_ahead ? chunk->previous_weights : values->weights,
           values->count * sizeof(float));
    for (size_t plane = 1; plane <= values->optimizer_arrays; plane++)
        mn_update_read_state(chunk->rules, values, plane - 1, chunk->copy + plane * values->count);
    memcpy(chunk->copy_steps, values->steps, chunk->piece_count * sizeof *values->steps);
    chunk->copy_kind = CUT_COPY;
    chunk->copy_iteration = chunk->tickets.iteration;
    chunk->copy_stores = chunk->stores;
}

bool mn_chunk_copy(struct mn_chunk *chunk, uint64_t iteration) {
    if (chunk->tickets.iteration != iteration || chunk->awaits_total_norm || is_copy_current(chunk))
        return false;
    make_copy(chunk);
    return true;
}

void mn_chunk_snapshot(struct mn_chunk *chunk) {
    if (!is_copy_current(chunk)) make_copy(chunk);
    chunk->copy_kind = SNAPSHOT_COPY;
    mn_tickets_begin(&chunk->tickets);
}

static const float *read_round(const struct mn_chunk *chunk, uint64_t iteration) {
    uint64_t summed = chunk->tickets.iteration + chunk->awaits_total_norm;
    if (iteration == summed) return chunk->values.weights;
    if (iteration + 1 != summed) return NULL;
    return is_frozen(chunk) ? chunk->values.weights : chunk->previous_weights;
}

const float *mn_chunk_pull(const struct mn_chunk *chunk, const Mn__Pull *pull, float *scratch,
                           Mn__ChunkReply *reply) {
    uint64_t version = reply->version = chunk->tickets.iteration;
    bool wants_latest = !chunk->rules->policy->is_sync || pull->iteration == UINT64_MAX;
    if (!pull->is_cut && pull->plane > 0 && (wants_latest || pull->iteration <= version)) {
        mn_update_read_state(chunk->rules, &chunk->values, pull->plane - 1, scratch);
        return scratch;
    }
    if (!pull->is_cut && wants_latest) return chunk->values.weights;

    /* A closed chunk still gives its norm, since the task that closed it may have died before it
     * reached the others. So does one that did not clip: a ticket that was a no-op here may have
     * reached others, which now wait for every chunk's norm. */
    reply->has_squared_norm = pull->iteration == version + chunk->awaits_total_norm;
    reply->squared_norm = chunk->round_squared_norm;
    if (pull->iteration > version) return NULL;

    const float *values = pull->is_cut
                              ? mn_chunk_copied_plane(chunk, pull->iteration, pull->plane, scratch)
                              : read_round(chunk, pull->iteration);
    if (!values) reply->delivery = MN__CHUNK_REPLY__DELIVERY__OBSOLETE;
    reply->version = pull->iteration;
    reply->has_round_tickets = !pull->is_cut && pull->iteration == version;
    if (reply->has_round_tickets) reply->round_tickets = chunk->tickets.last_contributors;
    return values;
}

uint64_t mn_chunk_progress(const struct mn_chunk *chunk) {
    return 2 * chunk->tickets.iteration + chunk->awaits_total_norm;
}

void mn_chunk_describe(const struct mn_chunk *chunk, enum mn_ticket_set set,
                       struct mn_chunk_version *version) {
    mn_tickets_to_version(&chunk->tickets, set, version);
    version->stores = chunk->stores;
}

bool mn_chunk_gives_latest(const struct mn_chunk *chunk, const Mn__Pull *pull) {
    if (pull->is_cut) return is_copy_current(chunk);
    if (!chunk->rules->policy->is_sync) return true;
    return pull->iteration == UINT64_MAX ? !chunk->awaits_total_norm
                                         : pull->iteration == chunk->tickets.iteration;
}

bool mn_chunk_was_stored_since(const struct mn_chunk *chunk, uint64_t iteration) {
    return chunk->stored_at >= iteration;
}

static bool take_version(struct mn_chunk *chunk, const Mn__ChunkVersion *version) {
    if (!mn_tickets_from_version(&chunk->tickets, version)) return false;
    drop_all_early(chunk);
    if (chunk->round_sum) empty_round(chunk);
    chunk->stored_at = version->iteration;
    chunk->stores = version->stores;
    chunk->base_generation = version->generation;
    return true;
}

/* A chunk that is a round ahead of others is asked for the weights before. These are the nearest.
 */
static void fill_previous_weights(struct mn_chunk *chunk) {
    if (chunk->previous_weights)
        memcpy(chunk->previous_weights, chunk->values.weights, chunk->values.count * sizeof(float));
}

bool mn_chunk_end_restore(struct mn_chunk *chunk, const Mn__ChunkVersion *version) {
    mn_tickets_begin(&chunk->tickets);
    if (version && version->iteration > chunk->tickets.iteration) fill_previous_weights(chunk);
    return !version || take_version(chunk, version);
}

/* Within a generation a chunk has one history. A later generation has all that an earlier one
 * acknowledged, and the task that pushed anything else is about to push it again. */
static bool is_newer(const struct mn_chunk *chunk, const Mn__ChunkVersion *version) {
    if (version->generation != chunk->base_generation)
        return version->generation > chunk->base_generation;
    if (version->iteration != chunk->tickets.iteration)
        return version->iteration > chunk->tickets.iteration;
    return version->stores > chunk->stores;
}

void mn_chunk_offer(struct mn_chunk *chunk, const Mn__ChunkVersion *version, const float *weights,
                    Mn__ChunkReply *reply) {
    reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    if (version->generation == 0 || !is_newer(chunk, version) || !take_version(chunk, version))
        return;
    memcpy(chunk->values.weights, weights, chunk->values.count * sizeof *weights);
    fill_previous_weights(chunk);
    reply->outcome = MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
}

enum { FLOATS_PER_HISTORY = sizeof(struct mn_piece_history) / sizeof(float) };

Mn__ChunkImage mn_chunk_image(struct mn_chunk *chunk) {
    Mn__ChunkImage image = mn_tickets_image(&chunk->tickets);
    image.first_iteration = chunk->values.first_iteration;
    image.has_copy_iteration = chunk->copy_kind != NO_COPY;
    image.copy_iteration = chunk->copy_iteration;
    image.copy_stores = chunk->copy_stores;
    image.stores = chunk->stores;
    image.stored_at = chunk->stored_at;
    image.base_generation = chunk->base_generation;
    image.awaits_total_norm = chunk->awaits_total_norm;
    image.round_squared_norm = chunk->round_squared_norm;
    image.n_norm_histories = chunk->piece_count * FLOATS_PER_HISTORY;
    image.norm_histories = (float *)chunk->values.histories;
    image.n_optimizer_steps = chunk->piece_count;
    image.optimizer_steps = chunk->values.steps;
    return image;
}

bool mn_chunk_set_image(struct mn_chunk *chunk, const Mn__ChunkImage *image) {
    bool is_full = chunk->rules->policy->is_sync &&
                   image->taken_below == (image->iteration + 1) * chunk->tickets.round_size;
    if (image->n_norm_histories != chunk->piece_count * FLOATS_PER_HISTORY ||
        image->n_optimizer_steps != chunk->piece_count || !image->awaits_total_norm != !is_full ||
        !mn_tickets_from_image(&chunk->tickets, image))
        return false;
    drop_all_early(chunk);
    chunk->values.first_iteration = image->first_iteration;
    chunk->copy_kind = image->has_copy_iteration ? CUT_COPY : NO_COPY;
    chunk->copy_iteration = image->copy_iteration;
    chunk->copy_stores = image->copy_stores;
    chunk->stores = image->stores;
    chunk->stored_at = image->stored_at;
    chunk->base_generation = image->base_generation;
    chunk->awaits_total_norm = image->awaits_total_norm;
    chunk->round_squared_norm = image->round_squared_norm;
    memcpy(chunk->values.histories, image->norm_histories, image->n_norm_histories * sizeof(float));
    memcpy(chunk->values.steps, image->optimizer_steps, chunk->piece_count * sizeof(uint64_t));
    return true;
}

float *mn_chunk_storage(struct mn_chunk *chunk) {
    return chunk->values.weights;
}

const float *mn_chunk_early_gradient(const struct mn_chunk *chunk, uint32_t place, void **buffer) {
    *buffer = NULL;
    if (place >= chunk->tickets.round_size || !chunk->early[place]) return NULL;
    return mn_backlog_read(chunk->backlog, chunk->early[place], buffer);
}

bool mn_chunk_set_early_gradient(struct mn_chunk *chunk, uint64_t place, const float *gradient) {
    if (!chunk->round_sum || place >= chunk->tickets.round_size ||
        place <= leading_places(&chunk->tickets) || chunk->early[place])
        return false;
    chunk->early[place] =
        mn_backlog_put(chunk->backlog, gradient, chunk->values.count * sizeof(float));
    return true;
}

struct mn_chunk_parts mn_chunk_parts(struct mn_chunk *chunk) {
    return (struct mn_chunk_parts){&chunk->values, &chunk->tickets, &chunk->stores};
}
