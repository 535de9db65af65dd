/* How much of a server's memory a job takes. The servers lay their arrays out by this, and the
 * scheduler places shards by it. */
#pragma once

#include "client/monsoon.h"
#include "lib/model/layout.h"

/* What all chunks of a job share. */
struct mn_job_rules {
    const struct mn_layout *layout;
    const Mn__Policy *policy;
};

/* The arrays of the optimizers' own state in a chunk. A plane beyond them only shows a count. */
size_t mn_optimizer_arrays(const struct mn_layout *layout, uint32_t chunk);

/* Whether the recipe's momentum takes the first of those, as SGD's and Adam's does. */
static inline bool mn_velocity_comes_first(const struct mn_optimizer *optimizer) {
    return !optimizer->is_adaptive || optimizer->has_first_moment;
}

/* Those, and one more if that momentum needs it. */
size_t mn_update_state_arrays(const struct mn_job_rules *rules, uint32_t chunk);

/* A row has the weights into one unit. A piece without two such rows counts as one row. */
size_t mn_piece_row_length(const struct mn_piece *piece);
uint32_t mn_chunk_pieces(const struct mn_layout *layout, uint32_t chunk);

/* Damping keeps two rows for each direction of each piece. If those would take more than half as
 * much as the weights, this has it keep the fewest directions, and then leave out the longest rows,
 * such as those of large tensors with no shape. */
void mn_limit_damping(const struct mn_layout *layout, Mn__Policy *policy);
uint32_t mn_damped_directions(const Mn__Policy *policy);

/* For the directions of one piece, which is not damped if that is 0; and of all a chunk's. */
size_t mn_piece_damping_values(const Mn__Policy *policy, const struct mn_piece *piece);
size_t mn_update_damping_values(const struct mn_job_rules *rules, uint32_t chunk);

/* All of a dense chunk's arrays. */
size_t mn_chunk_storage_values(const struct mn_job_rules *rules, uint32_t chunk);

/* The memory for the gradients that wait at a server which holds so many weights: see
 * server/backlog.h. */
size_t mn_backlog_bytes(const Mn__Policy *policy, size_t weight_bytes);

/* The most that can wait in the queues of a server which is the primary of so many weights. */
size_t mn_queue_bytes(const Mn__Policy *policy, size_t weight_bytes, bool has_followers);

/* What a server keeps free for a job with tables, so that a neighbour's rows cannot crowd it out:
 * room for its own to double, within bounds. */
size_t mn_row_headroom_bytes(size_t row_bytes, size_t server_bytes);
