#include "lib/model/footprint.h"

#include "kernels/optimizers/damping.h"
#include "kernels/optimizers/recipe.h"
#include "lib/base/memory.h"
#include "lib/model/round_storage.h"

enum {
    SLIGHT_DAMPING_BYTES = 32 << 20, /* which any model may take */
    SCANT_HEADROOM_BYTES = 3 << 20,  /* one more block for each row chunk */
    AMPLE_HEADROOM_BYTES = 256 << 20,
};

size_t mn_optimizer_arrays(const struct mn_layout *layout, uint32_t chunk) {
    size_t arrays = mn_optimizer_of(layout->model->method)->state_arrays;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, chunk, i, &piece); i++)
        arrays = MN_MAX(arrays, mn_tensor_optimizer(layout->model, piece.tensor)->state_arrays);
    return arrays;
}

size_t mn_update_state_arrays(const struct mn_job_rules *rules, uint32_t chunk) {
    size_t arrays = mn_optimizer_arrays(rules->layout, chunk);
    if (!rules->policy->slot_momentum) return arrays;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, chunk, i, &piece); i++)
        if (!mn_velocity_comes_first(mn_tensor_optimizer(rules->layout->model, piece.tensor)))
            return arrays + 1;
    return MN_MAX(arrays, 1);
}

size_t mn_piece_row_length(const struct mn_piece *piece) {
    const Mn__Tensor *tensor = piece->tensor;
    size_t length = tensor->n_shape > 1 && tensor->shape[0] ? tensor->count / tensor->shape[0] : 0;
    return length > 1 && length <= piece->count / 2 ? length : piece->count;
}

uint32_t mn_chunk_pieces(const struct mn_layout *layout, uint32_t chunk) {
    uint32_t pieces = 0;
    for (struct mn_piece piece; mn_layout_piece(layout, chunk, pieces, &piece);) pieces++;
    return pieces;
}

void mn_limit_damping(const struct mn_layout *layout, Mn__Policy *policy) {
    size_t most_values = MN_MAX(layout->count / 2, SLIGHT_DAMPING_BYTES / sizeof(float));
    for (uint32_t longest = MN_BATCH_BYTES / sizeof(float); longest > 0; longest /= 2) {
        size_t values = 0;
        for (uint32_t chunk = 0; chunk < layout->dense_chunk_count; chunk++)
            values += mn_update_damping_values(&(struct mn_job_rules){layout, policy}, chunk);
        if (values <= most_values) return;
        policy->has_longest_damped_row = true;
        policy->longest_damped_row = longest;
    }
}

uint32_t mn_damped_directions(const Mn__Policy *policy) {
    return mn_recipe_damped_directions(policy->has_longest_damped_row ? 1 : policy->workers);
}

size_t mn_piece_damping_values(const Mn__Policy *policy, const struct mn_piece *piece) {
    if (!policy->damps || piece->tensor->rule != MONSOON_LEARNED) return 0;
    size_t length = mn_piece_row_length(piece);
    bool is_too_long = policy->has_longest_damped_row && length > policy->longest_damped_row;
    return is_too_long ? 0 : mn_damping_values(length, mn_damped_directions(policy));
}

size_t mn_update_damping_values(const struct mn_job_rules *rules, uint32_t chunk) {
    size_t count = 0;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, chunk, i, &piece); i++)
        count += mn_piece_damping_values(rules->policy, &piece);
    return count;
}

/* As server/dense/chunk.c lays them out. */
static size_t values_for_pushes(const struct mn_job_rules *rules, uint32_t chunk) {
    size_t count = mn_layout_chunk_values(rules->layout, chunk), workers = rules->policy->workers;
    size_t pieces = mn_chunk_pieces(rules->layout, chunk);
    size_t arrays = 1 + mn_update_state_arrays(rules, chunk);
    size_t copied = 1 + mn_optimizer_arrays(rules->layout, chunk);
    size_t values = (arrays + copied) * count + 2 * pieces;
    if (rules->policy->is_sync) return values + 2 * count + (1 + workers) * pieces;
    return values + mn_update_damping_values(rules, chunk) + 2 * workers;
}

size_t mn_chunk_storage_values(const struct mn_job_rules *rules, uint32_t chunk) {
    size_t values = values_for_pushes(rules, chunk);
    if (!rules->layout->model->has_rounds) return values;
    return mn_round_up(values, MN_CODEC_BLOCK) +
           mn_round_storage_of(rules->layout, rules->policy->workers, chunk).bytes / sizeof(float);
}

/* In sync mode all but the first of a round's tickets may be early. A staged push may be any
 * worker's, and may have rows. */
size_t mn_backlog_bytes(const Mn__Policy *policy, size_t weight_bytes) {
    size_t waiting = policy->stages_pushes ? policy->workers
                     : policy->is_sync     ? policy->workers - 1
                                           : 0;
    size_t share = policy->is_sync ? 2 * weight_bytes : weight_bytes / (policy->damps ? 2 : 1);
    size_t each = policy->stages_pushes ? MN_IN_FLIGHT_BYTES : MN_BATCH_BYTES;
    size_t all = weight_bytes + weight_bytes / 4; /* the backlog rounds sizes up */
    if (!policy->stages_pushes) return MN_MIN(share + waiting * each, waiting * all);
    return MN_MIN(share, waiting * all) + waiting * each;
}

/* For each task: messages read ahead; its replies, and in sync mode those that a round's close
 * sends unasked; and its pushes on their way to a follower. */
size_t mn_queue_bytes(const Mn__Policy *policy, size_t weight_bytes, bool has_followers) {
    size_t incoming = (MN_QUEUED_MESSAGES + 1) * MN_MIN(weight_bytes, MN_BATCH_BYTES);
    size_t replies = MN_MIN(weight_bytes, (policy->is_sync ? 2 : 1) * (size_t)MN_IN_FLIGHT_BYTES);
    size_t forwarded = has_followers ? MN_MIN(weight_bytes, MN_IN_FLIGHT_BYTES) : 0;
    return policy->workers * (incoming + replies + forwarded);
}

size_t mn_row_headroom_bytes(size_t row_bytes, size_t server_bytes) {
    size_t least = MN_MAX(MN_MIN(server_bytes / 16, AMPLE_HEADROOM_BYTES), SCANT_HEADROOM_BYTES);
    return MN_MIN(MN_MAX(least, row_bytes), server_bytes / 8);
}
