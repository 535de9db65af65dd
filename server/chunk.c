#include "server/chunk.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "client/monsoon.h"
#include "kernels/optimizer.h"

struct mn_chunk {
    const struct mn_job_rules *rules;
    struct mn_chunk_values values;
    size_t piece_count;
    double *squared_norms; /* scratch, one for each piece */

    bool has_begun;
    uint64_t taken_below;
    uint64_t taken[MN_TICKET_WINDOW / 64]; /* a ring over the tickets from taken_below up */

    float *copy; /* every plane, as of the latest cut */
    bool has_copy;
    uint64_t copy_version;

    /* Sync only. */
    float *previous_weights;
    float *round_gradients; /* one for each ticket of the round; the first becomes their sum */
    Mn__Step round_step;
    bool awaits_total_norm;
    double round_squared_norm; /* of the round that is waiting, or else the last one closed */
};

static uint64_t tickets_per_iteration(const struct mn_job_rules *rules) {
    return rules->policy->is_sync ? rules->policy->workers : 1;
}

size_t mn_chunk_storage_values(const struct mn_job_rules *rules, uint32_t index) {
    size_t arrays = 1 + mn_update_state_arrays(rules) + mn_layout_planes(rules->layout);
    if (rules->policy->is_sync) arrays += 1 + rules->policy->workers;
    return arrays * mn_layout_chunk_values(rules->layout, index);
}

int mn_chunk_new(const struct mn_job_rules *rules, uint32_t index, uint64_t iteration,
                 struct mn_chunk **out, struct mn_error *err) {
    float *storage =
        mn_pages_new(mn_chunk_storage_values(rules, index) * sizeof(float), "a chunk", err);
    if (!storage) return MN_ENOMEM;
    size_t count = mn_layout_chunk_values(rules->layout, index);
    uint32_t pieces = 0;
    for (struct mn_piece piece; mn_layout_piece(rules->layout, index, pieces, &piece);) pieces++;

    struct mn_chunk *chunk = *out = mn_alloc(1, sizeof *chunk);
    chunk->piece_count = pieces;
    mn__step__init(&chunk->round_step);
    chunk->rules = rules;
    chunk->values = (struct mn_chunk_values){
        .chunk = index,
        .count = count,
        .version = iteration,
        .first_version = iteration,
        .weights = storage,
        .state = storage + count,
        .norms = mn_alloc(pieces, sizeof *chunk->values.norms),
    };
    chunk->squared_norms = mn_alloc(pieces, sizeof *chunk->squared_norms);
    chunk->taken_below = chunk->values.version * tickets_per_iteration(rules);
    chunk->copy = chunk->values.state + mn_update_state_arrays(rules) * count;
    if (rules->policy->is_sync) {
        chunk->previous_weights = chunk->copy + mn_layout_planes(rules->layout) * count;
        chunk->round_gradients = chunk->previous_weights + count;
    }
    return MN_OK;
}

void mn_chunk_free(struct mn_chunk *chunk) {
    if (!chunk) return;
    mn_pages_free(chunk->values.weights,
                  mn_chunk_storage_values(chunk->rules, chunk->values.chunk) * sizeof(float));
    free(chunk->values.norms);
    free(chunk->squared_norms);
    free(chunk);
}

void mn_chunk_store(struct mn_chunk *chunk, uint32_t plane, const float *values,
                    Mn__ChunkReply *reply) {
    if (chunk->has_begun) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    } else if (!mn_update_measure(chunk->rules->layout, chunk->values.chunk, values,
                                  chunk->squared_norms, &reply->bad_tensor)) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__NOT_FINITE;
        reply->has_bad_tensor = true;
    } else {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
        if (plane == 0)
            memcpy(chunk->values.weights, values, chunk->values.count * sizeof *values);
        else
            mn_update_write_state(chunk->rules, &chunk->values, plane - 1, values);
    }
}

static bool has_taken(const struct mn_chunk *chunk, uint64_t ticket) {
    return ticket < chunk->taken_below ||
           chunk->taken[ticket % MN_TICKET_WINDOW / 64] >> (ticket % 64) & 1;
}

static void flip(struct mn_chunk *chunk, uint64_t ticket) {
    chunk->taken[ticket % MN_TICKET_WINDOW / 64] ^= UINT64_C(1) << (ticket % 64);
}

static void take(struct mn_chunk *chunk, uint64_t ticket) {
    chunk->has_begun = true;
    flip(chunk, ticket);
    while (has_taken(chunk, chunk->taken_below)) flip(chunk, chunk->taken_below++);
}

bool mn_chunk_expects(const struct mn_chunk *chunk, uint64_t ticket) {
    uint64_t iteration = ticket / tickets_per_iteration(chunk->rules);
    if (iteration >= chunk->rules->layout->model->end_iteration) return false;
    if (chunk->rules->policy->is_sync) return iteration <= chunk->values.version;
    return ticket < chunk->taken_below + MN_TICKET_WINDOW;
}

static void close_round(struct mn_chunk *chunk, float clip_scale) {
    struct mn_chunk_values *values = &chunk->values;
    struct mn_gradient sum = {chunk->round_gradients,
                              .scale = clip_scale / (float)chunk->rules->policy->workers};
    mn_update_learned(chunk->rules, values, &chunk->round_step, &sum);
    values->version++;
    chunk->awaits_total_norm = false;
}

/* Running pieces change here, ahead of the close. Until then pulls get the previous weights. */
static void sum_round(struct mn_chunk *chunk) {
    const struct mn_layout *layout = chunk->rules->layout;
    struct mn_chunk_values *values = &chunk->values;
    size_t count = values->count;
    memcpy(chunk->previous_weights, values->weights, count * sizeof(float));
    for (size_t i = 0; i < chunk->rules->policy->workers; i++) {
        const float *gradient = chunk->round_gradients + i * count;
        mn_update_running(layout, values, gradient);
        if (i > 0) mn_blend(count, 1, chunk->round_gradients, 1, gradient);
    }
    chunk->awaits_total_norm = chunk->round_step.clip_norm > 0;
    if (!chunk->awaits_total_norm) {
        close_round(chunk, 1);
        return;
    }
    chunk->round_squared_norm = 0;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, values->chunk, i, &piece); i++)
        if (piece.tensor->rule == MONSOON_LEARNED)
            chunk->round_squared_norm +=
                mn_squared_norm(piece.count, chunk->round_gradients + piece.offset);
}

/* Without the unknown fields, which belong to the message that it came in. */
static void keep_step(struct mn_chunk *chunk, const Mn__Step *step) {
    chunk->round_step = *step;
    chunk->round_step.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&mn__step__descriptor);
}

static void add_to_round(struct mn_chunk *chunk, const struct mn_push *push) {
    uint64_t workers = chunk->rules->policy->workers, place = push->ticket % workers;
    size_t count = chunk->values.count;
    if (push->gradient)
        memcpy(chunk->round_gradients + place * count, push->gradient, count * sizeof(float));
    if (place == 0) keep_step(chunk, push->step);
    if (chunk->taken_below == (chunk->values.version + 1) * workers) sum_round(chunk);
}

static void apply_on_arrival(struct mn_chunk *chunk, const struct mn_push *push) {
    if (push->gradient) {
        struct mn_gradient gradient = {push->gradient, chunk->squared_norms, 1, push->rank};
        mn_update_learned(chunk->rules, &chunk->values, push->step, &gradient);
        mn_update_running(chunk->rules->layout, &chunk->values, push->gradient);
    }
    chunk->values.version++;
}

void mn_chunk_push(struct mn_chunk *chunk, const struct mn_push *push, Mn__ChunkReply *reply) {
    const Mn__Policy *policy = chunk->rules->policy;
    uint64_t version = chunk->values.version;
    uint64_t staleness = version - MN_MIN(push->pulled_version, version);
    if (has_taken(chunk, push->ticket)) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__REPEATED;
    } else if (push->gradient && !policy->is_sync && staleness > policy->staleness_bound) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__TOO_STALE;
    } else if (push->gradient &&
               !mn_update_measure(chunk->rules->layout, chunk->values.chunk, push->gradient,
                                  chunk->squared_norms, &reply->bad_tensor)) {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__NOT_FINITE;
        reply->has_bad_tensor = true;
    } else {
        reply->outcome = MN__CHUNK_REPLY__OUTCOME__ACCEPTED;
        reply->has_staleness = push->gradient != NULL;
        reply->staleness = staleness;
        take(chunk, push->ticket);
        if (policy->is_sync)
            add_to_round(chunk, push);
        else
            apply_on_arrival(chunk, push);
    }
}

bool mn_chunk_clip(struct mn_chunk *chunk, uint64_t iteration, double total_squared_norm) {
    if (!chunk->awaits_total_norm || iteration != chunk->values.version + 1) return false;
    double norm = sqrt(total_squared_norm), limit = chunk->round_step.clip_norm;
    close_round(chunk, norm > limit ? (float)(limit / norm) : 1);
    return true;
}

const float *mn_chunk_copied_plane(const struct mn_chunk *chunk, uint64_t iteration,
                                   uint32_t plane) {
    bool is_there = chunk->has_copy && chunk->copy_version == iteration &&
                    plane < mn_layout_planes(chunk->rules->layout);
    return is_there ? chunk->copy + plane * chunk->values.count : NULL;
}

bool mn_chunk_copy(struct mn_chunk *chunk, uint64_t iteration) {
    const struct mn_chunk_values *values = &chunk->values;
    bool is_copied = chunk->has_copy && chunk->copy_version == iteration;
    if (values->version != iteration || chunk->awaits_total_norm || is_copied) return false;
    memcpy(chunk->copy, values->weights, values->count * sizeof(float));
    for (size_t plane = 1; plane < mn_layout_planes(chunk->rules->layout); plane++)
        mn_update_read_state(chunk->rules, values, plane - 1, chunk->copy + plane * values->count);
    chunk->has_copy = true;
    chunk->copy_version = iteration;
    return true;
}

static const float *read_round(const struct mn_chunk *chunk, uint64_t iteration) {
    uint64_t summed = chunk->values.version + chunk->awaits_total_norm;
    if (iteration == summed) return chunk->values.weights;
    return iteration + 1 == summed ? chunk->previous_weights : NULL;
}

const float *mn_chunk_pull(const struct mn_chunk *chunk, const Mn__Pull *pull,
                           Mn__ChunkReply *reply) {
    uint64_t version = reply->version = chunk->values.version;
    if (!chunk->rules->policy->is_sync && !pull->is_cut) return chunk->values.weights;

    /* A closed chunk still gives its norm, since the task that closed it may have died before it
     * reached the others. */
    reply->has_squared_norm =
        chunk->round_step.clip_norm > 0 && pull->iteration == version + chunk->awaits_total_norm;
    reply->squared_norm = chunk->round_squared_norm;
    if (pull->iteration > version) return NULL;

    const float *values = pull->is_cut ? mn_chunk_copied_plane(chunk, pull->iteration, pull->plane)
                                       : read_round(chunk, pull->iteration);
    if (!values) reply->delivery = MN__CHUNK_REPLY__DELIVERY__OBSOLETE;
    reply->version = pull->iteration;
    return values;
}

uint64_t mn_chunk_progress(const struct mn_chunk *chunk) {
    return 2 * chunk->values.version + chunk->awaits_total_norm;
}

void mn_chunk_survey_tickets(const struct mn_chunk *chunk, Mn__TicketRange *range) {
    uint64_t end = chunk->taken_below + MN_TICKET_WINDOW;
    while (end > chunk->taken_below && !has_taken(chunk, end - 1)) end--;
    range->all_taken_below = MN_MIN(range->all_taken_below, chunk->taken_below);
    range->none_taken_from = MN_MAX(range->none_taken_from, end);
}

enum { FLOATS_PER_HISTORY = sizeof(struct mn_norm_history) / sizeof(float) };

Mn__ChunkImage mn_chunk_image(struct mn_chunk *chunk) {
    return (Mn__ChunkImage){MN_MESSAGE(chunk_image),
                            .version = chunk->values.version,
                            .first_version = chunk->values.first_version,
                            .has_begun = chunk->has_begun,
                            .taken_below = chunk->taken_below,
                            .n_taken = MN_COUNT(chunk->taken),
                            .taken = chunk->taken,
                            .has_copy_version = chunk->has_copy,
                            .copy_version = chunk->copy_version,
                            .round_step = &chunk->round_step,
                            .awaits_total_norm = chunk->awaits_total_norm,
                            .round_squared_norm = chunk->round_squared_norm,
                            .n_norm_histories = chunk->piece_count * FLOATS_PER_HISTORY,
                            .norm_histories = (float *)chunk->values.norms};
}

bool mn_chunk_set_image(struct mn_chunk *chunk, const Mn__ChunkImage *image) {
    uint64_t end_ticket =
        chunk->rules->layout->model->end_iteration * tickets_per_iteration(chunk->rules);
    if (image->n_taken != MN_COUNT(chunk->taken) || image->taken_below > end_ticket ||
        image->n_norm_histories != chunk->piece_count * FLOATS_PER_HISTORY ||
        (image->awaits_total_norm && !chunk->rules->policy->is_sync))
        return false;
    chunk->values.version = image->version;
    chunk->values.first_version = image->first_version;
    chunk->has_begun = image->has_begun;
    chunk->taken_below = image->taken_below;
    memcpy(chunk->taken, image->taken, sizeof chunk->taken);
    chunk->has_copy = image->has_copy_version;
    chunk->copy_version = image->copy_version;
    keep_step(chunk, image->round_step);
    chunk->awaits_total_norm = image->awaits_total_norm;
    chunk->round_squared_norm = image->round_squared_norm;
    memcpy(chunk->values.norms, image->norm_histories, image->n_norm_histories * sizeof(float));
    return true;
}

float *mn_chunk_storage(struct mn_chunk *chunk) {
    return chunk->values.weights;
}
