#include "server/dense/chunk.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/monsoon.h"
#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"

struct mn_chunk {
    const struct mn_job_rules *rules;
    struct mn_chunk_values values;
    size_t piece_count;
    double *squared_norms; /* scratch, one for each piece */

    struct mn_tickets tickets;
    uint64_t stores, stored_at; /* their count, and the iteration of the latest */
    uint64_t base_generation;   /* of the checkpoint or the offer that the weights came from */

    float *copy; /* every plane, as of the latest cut or snapshot */
    bool has_copy;
    uint64_t copy_version, copy_stores;

    /* Async only: the number of each rank's latest addition, in two floats' room. */
    float *additions;

    /* Sync only. */
    float *previous_weights;
    float *round_gradients; /* one for each ticket of the round; the first becomes their sum */
    /* For each of those, whether each piece has come, and last whether the ticket is not void. They
     * are floats so as to reach a follower with the other arrays. */
    float *round_marks;
    float *round_tickets; /* how many were not void in the last round that was closed */
    Mn__Step *round_step;
    bool awaits_total_norm;
    double round_squared_norm; /* of the round that is waiting, or else the last one closed */
};

int mn_chunk_new(const struct mn_job_rules *rules, uint32_t index, uint64_t iteration,
                 struct mn_chunk **out, struct mn_error *err) {
    float *storage =
        mn_pages_new(mn_chunk_storage_values(rules, index) * sizeof(float), "a chunk", err);
    if (!storage) return MN_ENOMEM;
    size_t count = mn_layout_chunk_values(rules->layout, index);
    uint32_t pieces = mn_chunk_pieces(rules->layout, index);

    struct mn_chunk *chunk = *out = mn_alloc(1, sizeof *chunk);
    chunk->piece_count = pieces;
    chunk->round_step = mn_message_copy(&(Mn__Step){MN_MESSAGE(step)});
    chunk->rules = rules;
    chunk->values = (struct mn_chunk_values){
        .chunk = index,
        .count = count,
        .version = iteration,
        .first_version = iteration,
        .weights = storage,
        .state = storage + count,
        .norms = mn_alloc(pieces, sizeof *chunk->values.norms),
        .steps = mn_alloc(pieces, sizeof *chunk->values.steps),
    };
    chunk->squared_norms = mn_alloc(pieces, sizeof *chunk->squared_norms);
    chunk->tickets = mn_tickets_from(rules, iteration);
    chunk->copy = chunk->values.state + mn_update_state_arrays(rules) * count;
    if (rules->policy->is_sync) {
        chunk->previous_weights = chunk->copy + mn_layout_planes(rules->layout) * count;
        chunk->round_gradients = chunk->previous_weights + count;
        chunk->round_marks = chunk->round_gradients + rules->policy->workers * count;
        chunk->round_tickets = chunk->round_marks + (size_t)rules->policy->workers * (pieces + 1);
    } else {
        chunk->values.damping = chunk->copy + mn_layout_planes(rules->layout) * count;
        chunk->additions = chunk->values.damping + mn_update_damping_values(rules, index);
    }
    return MN_OK;
}

void mn_chunk_free(struct mn_chunk *chunk) {
    if (!chunk) return;
    mn_pages_free(chunk->values.weights,
                  mn_chunk_storage_values(chunk->rules, chunk->values.chunk) * sizeof(float));
    free(chunk->values.norms);
    free(chunk->values.steps);
    free(chunk->squared_norms);
    mn_message_free(chunk->round_step);
    free(chunk);
}

void mn_chunk_store(struct mn_chunk *chunk, uint32_t plane, const float *values,
                    Mn__ChunkReply *reply) {
    if (chunk->tickets.has_begun ||
        chunk->values.version > chunk->rules->layout->model->first_iteration)
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    else
        mn_chunk_overwrite(chunk, plane, values, reply);
}

void mn_chunk_overwrite(struct mn_chunk *chunk, uint32_t plane, const float *values,
                        Mn__ChunkReply *reply) {
    if (!mn_update_measure(chunk->rules->layout, chunk->values.chunk, NULL, values,
                           chunk->squared_norms, &reply->bad_tensor)) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__NOT_FINITE;
        reply->has_bad_tensor = true;
    } else {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
        chunk->stores++;
        chunk->stored_at = chunk->values.version;
        if (plane == 0)
            memcpy(chunk->values.weights, values, chunk->values.count * sizeof *values);
        else
            mn_update_write_state(chunk->rules, &chunk->values, plane - 1, values);
    }
}

bool mn_chunk_expects(const struct mn_chunk *chunk, uint64_t ticket) {
    return mn_tickets_expect(&chunk->tickets, chunk->rules, chunk->values.version, ticket);
}

static float *marks_of(const struct mn_chunk *chunk, size_t place) {
    return chunk->round_marks + place * (chunk->piece_count + 1);
}

/* Of the round's first `places` tickets, how many have set mark number `index`. */
static size_t count_marks(const struct mn_chunk *chunk, size_t index, size_t places) {
    size_t count = 0;
    for (size_t place = 0; place < places; place++) count += marks_of(chunk, place)[index] != 0;
    return count;
}

static void close_round(struct mn_chunk *chunk, float clip_scale) {
    size_t workers = chunk->rules->policy->workers;
    size_t tickets = count_marks(chunk, chunk->piece_count, workers);
    for (size_t i = 0; i < chunk->piece_count; i++)
        chunk->squared_norms[i] = count_marks(chunk, i, workers) ? 0 : MN_ABSENT;
    struct mn_gradient sum = {chunk->round_gradients, chunk->squared_norms,
                              .scale = clip_scale / (float)MN_MAX(tickets, 1)};
    mn_update_learned(chunk->rules, &chunk->values, chunk->round_step, &sum);
    memset(chunk->round_marks, 0, workers * (chunk->piece_count + 1) * sizeof(float));
    *chunk->round_tickets = (float)tickets;
    chunk->values.version++;
    chunk->awaits_total_norm = false;
}

/* Returns whether there is a sum. */
static bool sum_piece(struct mn_chunk *chunk, uint32_t index, const struct mn_piece *piece) {
    bool is_learned = piece->tensor->rule == MONSOON_LEARNED;
    float *sum = chunk->round_gradients + piece->offset;
    size_t earlier = 0;
    for (size_t place = 0; place < chunk->rules->policy->workers; place++) {
        if (marks_of(chunk, place)[index] == 0) continue;
        const float *gradient = chunk->round_gradients + place * chunk->values.count;
        if (!is_learned)
            mn_update_unlearned(piece, &chunk->values, gradient, earlier);
        else if (earlier > 0)
            mn_blend(piece->count, 1, sum, 1, gradient + piece->offset);
        else if (place > 0)
            memcpy(sum, gradient + piece->offset, piece->count * sizeof *sum);
        earlier++;
    }
    return is_learned && earlier > 0;
}

static bool is_frozen(const struct mn_chunk *chunk) {
    return chunk->rules->layout->frozen_chunks[chunk->values.chunk];
}

/* Pieces that are not learned change here, ahead of the close. Until then pulls get the previous
 * weights. */
static void sum_round(struct mn_chunk *chunk) {
    struct mn_chunk_values *values = &chunk->values;
    if (!is_frozen(chunk))
        memcpy(chunk->previous_weights, values->weights, values->count * sizeof(float));
    chunk->awaits_total_norm = chunk->round_step->clip_norm > 0;
    chunk->round_squared_norm = 0;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(chunk->rules->layout, values->chunk, i, &piece); i++)
        if (sum_piece(chunk, i, &piece) && chunk->awaits_total_norm)
            chunk->round_squared_norm +=
                mn_squared_norm(piece.count, chunk->round_gradients + piece.offset);
    if (!chunk->awaits_total_norm) close_round(chunk, 1);
}

static void keep_step(struct mn_chunk *chunk, const Mn__Step *step) {
    mn_message_free(chunk->round_step);
    chunk->round_step = mn_message_copy(step);
}

/* A round of voids alone leaves the step as it was, and so clips if the other chunks do. */
static void add_to_round(struct mn_chunk *chunk, const struct mn_push *push) {
    uint64_t workers = chunk->rules->policy->workers, place = push->ticket % workers;
    size_t count = chunk->values.count;
    float *marks = marks_of(chunk, place);
    if (push->gradient) {
        memcpy(chunk->round_gradients + place * count, push->gradient, count * sizeof(float));
        for (size_t i = 0; i < chunk->piece_count; i++) marks[i] = chunk->squared_norms[i] >= 0;
    }
    if (!push->step->is_void) {
        if (count_marks(chunk, chunk->piece_count, place) == 0) keep_step(chunk, push->step);
        marks[chunk->piece_count] = 1;
    }
    if (chunk->tickets.taken_below == (chunk->values.version + 1) * workers) sum_round(chunk);
}

static void apply_on_arrival(struct mn_chunk *chunk, const struct mn_push *push) {
    struct mn_chunk_values *values = &chunk->values;
    if (push->gradient) {
        struct mn_gradient gradient = {push->gradient, chunk->squared_norms, 1, push->rank};
        mn_update_learned(chunk->rules, values, push->step, &gradient);
        struct mn_piece piece;
        for (uint32_t i = 0; mn_layout_piece(chunk->rules->layout, values->chunk, i, &piece); i++)
            if (chunk->squared_norms[i] >= 0)
                mn_update_unlearned(&piece, values, push->gradient, 0);
    }
    values->version++;
}

/* A task has one addition under way at a time, so only its latest can be repeated. */
static void add(struct mn_chunk *chunk, const struct mn_push *push, Mn__ChunkReply *reply) {
    const struct mn_layout *layout = chunk->rules->layout;
    void *latest = chunk->additions + 2 * (size_t)push->rank;
    reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    if (!push->gradient || memcmp(latest, &push->step->addition, sizeof(uint64_t)) == 0) return;
    reply->has_bad_tensor =
        !mn_update_measure(layout, chunk->values.chunk, push->step, push->gradient,
                           chunk->squared_norms, &reply->bad_tensor);
    reply->outcome = reply->has_bad_tensor ? MN__CHUNK_REPLY__OUTCOME__NOT_FINITE
                                           : MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
    if (reply->has_bad_tensor) return;
    memcpy(latest, &push->step->addition, sizeof(uint64_t));
    chunk->stores++;
    chunk->stored_at = chunk->values.version;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, chunk->values.chunk, i, &piece); i++)
        if (chunk->squared_norms[i] >= 0)
            mn_blend(piece.count, 1, chunk->values.weights + piece.offset, 1,
                     push->gradient + piece.offset);
}

void mn_chunk_push(struct mn_chunk *chunk, const struct mn_push *push, Mn__ChunkReply *reply) {
    const Mn__Policy *policy = chunk->rules->policy;
    uint64_t version = chunk->values.version;
    uint64_t staleness = version - MN_MIN(push->pulled_version, version);
    if (push->step->has_addition && !policy->is_sync) {
        add(chunk, push, reply);
    } else if (mn_tickets_have(&chunk->tickets, push->ticket)) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    } else if (push->gradient && !policy->is_sync && staleness > policy->staleness_bound) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__TOO_STALE;
    } else if (push->gradient &&
               !mn_update_measure(chunk->rules->layout, chunk->values.chunk, push->step,
                                  push->gradient, chunk->squared_norms, &reply->bad_tensor)) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__NOT_FINITE;
        reply->has_bad_tensor = true;
    } else {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
        reply->has_staleness = push->gradient != NULL;
        reply->staleness = staleness;
        mn_tickets_take(&chunk->tickets, push->ticket, push->step);
        if (policy->is_sync)
            add_to_round(chunk, push);
        else
            apply_on_arrival(chunk, push);
    }
}

bool mn_chunk_clip(struct mn_chunk *chunk, uint64_t iteration, double total_squared_norm) {
    if (!chunk->awaits_total_norm || iteration != chunk->values.version + 1) return false;
    double norm = sqrt(total_squared_norm), limit = chunk->round_step->clip_norm;
    close_round(chunk, norm > limit ? (float)(limit / norm) : 1);
    return true;
}

const float *mn_chunk_copied_plane(const struct mn_chunk *chunk, uint64_t iteration,
                                   uint32_t plane) {
    bool is_there = chunk->has_copy &&
                    (iteration == MN_ANY_COPY || chunk->copy_version == iteration) &&
                    plane < mn_layout_planes(chunk->rules->layout);
    return is_there ? chunk->copy + plane * chunk->values.count : NULL;
}

static bool is_copy_current(const struct mn_chunk *chunk) {
    return chunk->has_copy && chunk->copy_version == chunk->values.version &&
           chunk->copy_stores == chunk->stores;
}

/* While a round waits for its norm, the running statistics have moved ahead of the rest. */
static void make_copy(struct mn_chunk *chunk) {
    const struct mn_chunk_values *values = &chunk->values;
    bool is_ahead = chunk->awaits_total_norm && !is_frozen(chunk);
    memcpy(chunk->copy, is_ahead ? chunk->previous_weights : values->weights,
           values->count * sizeof(float));
    for (size_t plane = 1; plane < mn_layout_planes(chunk->rules->layout); plane++)
        mn_update_read_state(chunk->rules, values, plane - 1, chunk->copy + plane * values->count);
    chunk->has_copy = true;
    chunk->copy_version = values->version;
    chunk->copy_stores = chunk->stores;
}

bool mn_chunk_copy(struct mn_chunk *chunk, uint64_t iteration) {
    if (chunk->values.version != iteration || chunk->awaits_total_norm || is_copy_current(chunk))
        return false;
    make_copy(chunk);
    return true;
}

void mn_chunk_snapshot(struct mn_chunk *chunk) {
    if (!is_copy_current(chunk)) make_copy(chunk);
    chunk->tickets.has_begun = true;
}

static const float *read_round(const struct mn_chunk *chunk, uint64_t iteration) {
    uint64_t summed = chunk->values.version + chunk->awaits_total_norm;
    if (iteration == summed) return chunk->values.weights;
    if (iteration + 1 != summed) return NULL;
    return is_frozen(chunk) ? chunk->values.weights : chunk->previous_weights;
}

const float *mn_chunk_pull(const struct mn_chunk *chunk, const Mn__Pull *pull, float *scratch,
                           Mn__ChunkReply *reply) {
    uint64_t version = reply->version = chunk->values.version;
    bool wants_latest = !chunk->rules->policy->is_sync || pull->iteration == UINT64_MAX;
    if (!pull->is_cut && pull->plane > 0 && (wants_latest || pull->iteration <= version)) {
        mn_update_read_state(chunk->rules, &chunk->values, pull->plane - 1, scratch);
        return scratch;
    }
    if (!pull->is_cut && wants_latest) return chunk->values.weights;

    /* A closed chunk still gives its norm, since the task that closed it may have died before it
     * reached the others. So does one that did not clip: a ticket that was void here may have
     * reached others, which now wait for every chunk's norm. */
    reply->has_squared_norm = pull->iteration == version + chunk->awaits_total_norm;
    reply->squared_norm = chunk->round_squared_norm;
    if (pull->iteration > version) return NULL;

    const float *values = pull->is_cut ? mn_chunk_copied_plane(chunk, pull->iteration, pull->plane)
                                       : read_round(chunk, pull->iteration);
    if (!values) reply->delivery = MN__CHUNK_REPLY__DELIVERY__OBSOLETE;
    reply->version = pull->iteration;
    reply->has_round_tickets = !pull->is_cut && pull->iteration == version;
    if (reply->has_round_tickets) reply->round_tickets = (uint32_t)*chunk->round_tickets;
    return values;
}

uint64_t mn_chunk_progress(const struct mn_chunk *chunk) {
    return 2 * chunk->values.version + chunk->awaits_total_norm;
}

void mn_chunk_describe(const struct mn_chunk *chunk, enum mn_ticket_set set,
                       struct mn_chunk_version *version) {
    mn_tickets_to_version(&chunk->tickets, chunk->rules, chunk->values.version, set, version);
    version->stores = chunk->stores;
}

bool mn_chunk_gives_latest(const struct mn_chunk *chunk, const Mn__Pull *pull) {
    if (pull->is_cut) return is_copy_current(chunk);
    if (!chunk->rules->policy->is_sync) return true;
    return pull->iteration == UINT64_MAX ? !chunk->awaits_total_norm
                                         : pull->iteration == chunk->values.version;
}

bool mn_chunk_was_stored_since(const struct mn_chunk *chunk, uint64_t iteration) {
    return chunk->stored_at >= iteration;
}

static bool take_version(struct mn_chunk *chunk, const Mn__ChunkVersion *version) {
    if (!mn_tickets_from_version(&chunk->tickets, chunk->rules, version)) return false;
    chunk->values.version = chunk->stored_at = version->iteration;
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
    chunk->tickets.has_begun = true;
    if (version && version->iteration > chunk->values.version) fill_previous_weights(chunk);
    return !version || take_version(chunk, version);
}

/* Within a generation a chunk has one history. A later generation has all that an earlier one
 * acknowledged, and the task that pushed anything else is about to push it again. */
static bool is_newer(const struct mn_chunk *chunk, const Mn__ChunkVersion *version) {
    if (version->generation != chunk->base_generation)
        return version->generation > chunk->base_generation;
    if (version->iteration != chunk->values.version)
        return version->iteration > chunk->values.version;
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

enum { FLOATS_PER_HISTORY = sizeof(struct mn_norm_history) / sizeof(float) };

Mn__ChunkImage mn_chunk_image(struct mn_chunk *chunk) {
    Mn__ChunkImage image = {MN_MESSAGE(chunk_image),
                            .version = chunk->values.version,
                            .first_version = chunk->values.first_version,
                            .has_copy_version = chunk->has_copy,
                            .copy_version = chunk->copy_version,
                            .round_step = chunk->round_step,
                            .awaits_total_norm = chunk->awaits_total_norm,
                            .round_squared_norm = chunk->round_squared_norm,
                            .n_norm_histories = chunk->piece_count * FLOATS_PER_HISTORY,
                            .norm_histories = (float *)chunk->values.norms,
                            .n_optimizer_steps = chunk->piece_count,
                            .optimizer_steps = chunk->values.steps,
                            .stores = chunk->stores,
                            .stored_at = chunk->stored_at,
                            .base_generation = chunk->base_generation,
                            .copy_stores = chunk->copy_stores};
    image.has_stores = image.has_stored_at = image.has_base_generation = image.has_copy_stores =
        true;
    mn_tickets_write_image(&chunk->tickets, &image);
    return image;
}

bool mn_chunk_set_image(struct mn_chunk *chunk, const Mn__ChunkImage *image) {
    if (image->n_norm_histories != chunk->piece_count * FLOATS_PER_HISTORY ||
        image->n_optimizer_steps != chunk->piece_count ||
        (image->awaits_total_norm && !chunk->rules->policy->is_sync) ||
        !mn_tickets_read_image(&chunk->tickets, chunk->rules, image))
        return false;
    chunk->values.version = image->version;
    chunk->values.first_version = image->first_version;
    chunk->has_copy = image->has_copy_version;
    chunk->copy_version = image->copy_version;
    chunk->copy_stores = image->copy_stores;
    chunk->stores = image->stores;
    chunk->stored_at = image->stored_at;
    chunk->base_generation = image->base_generation;
    keep_step(chunk, image->round_step);
    chunk->awaits_total_norm = image->awaits_total_norm;
    chunk->round_squared_norm = image->round_squared_norm;
    memcpy(chunk->values.norms, image->norm_histories, image->n_norm_histories * sizeof(float));
    memcpy(chunk->values.steps, image->optimizer_steps, chunk->piece_count * sizeof(uint64_t));
    return true;
}

float *mn_chunk_storage(struct mn_chunk *chunk) {
    return chunk->values.weights;
}
