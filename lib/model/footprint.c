#include "lib/model/footprint.h"

#include "kernels/optimizers/damping.h"
#include "lib/base/memory.h"

enum {
    SCANT_HEADROOM_BYTES = 3 << 20, /* one more block for each row chunk */
    AMPLE_HEADROOM_BYTES = 256 << 20,
};

size_t mn_slot_state_arrays(const struct mn_job_rules *rules) {
    return rules->policy->slot_momentum ? rules->policy->workers : 0;
}

bool mn_has_only_slots(const struct mn_job_rules *rules, uint32_t method) {
    return rules->policy->slot_momentum && !mn_optimizer_of(method)->is_adaptive;
}

size_t mn_shared_state_arrays(const struct mn_job_rules *rules) {
    uint32_t method = rules->layout->model->method;
    return mn_has_only_slots(rules, method) ? 0 : monsoon_state_count(method);
}

size_t mn_update_state_arrays(const struct mn_job_rules *rules) {
    return mn_shared_state_arrays(rules) + mn_slot_state_arrays(rules);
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

size_t mn_update_damping_values(const struct mn_job_rules *rules, uint32_t chunk) {
    if (!rules->policy->damps) return 0;
    size_t count = mn_layout_chunk_values(rules->layout, chunk);
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, chunk, i, &piece); i++)
        if (piece.tensor->rule == MONSOON_LEARNED)
            count += mn_damping_values(mn_piece_row_length(&piece));
    return count;
}

size_t mn_chunk_storage_values(const struct mn_job_rules *rules, uint32_t chunk) {
    size_t count = mn_layout_chunk_values(rules->layout, chunk), workers = rules->policy->workers;
    size_t values = (1 + mn_update_state_arrays(rules) + mn_layout_planes(rules->layout)) * count;
    if (!rules->policy->is_sync)
        return values + mn_update_damping_values(rules, chunk) + 2 * workers;
    return values + (1 + workers) * count + workers * mn_chunk_pieces(rules->layout, chunk);
}

/* For each task: messages read ahead, its replies (all at once when a sync round closes), and its
 * pushes on their way to a follower. */
size_t mn_queue_bytes(const Mn__Policy *policy, size_t weight_bytes, bool has_followers) {
    size_t incoming = (MN_QUEUED_MESSAGES + 1) * MN_MIN(weight_bytes, MN_BATCH_BYTES);
    size_t replies = policy->is_sync ? weight_bytes : MN_MIN(weight_bytes, MN_IN_FLIGHT_BYTES);
    return policy->workers * (incoming + replies + (has_followers ? weight_bytes : 0));
}

size_t mn_row_headroom_bytes(size_t row_bytes, size_t server_bytes) {
    size_t least = MN_MAX(MN_MIN(server_bytes / 16, AMPLE_HEADROOM_BYTES), SCANT_HEADROOM_BYTES);
    return MN_MIN(MN_MAX(least, row_bytes), server_bytes / 8);
}
