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

/* SGD's only state is its momentum, which the workers' own may replace. */
bool mn_has_only_slots(const struct mn_job_rules *rules, uint32_t method);

/* The optimizer's state: the solver's shared arrays, then each worker's momentum if the policy asks
 * for that. */
size_t mn_shared_state_arrays(const struct mn_job_rules *rules);
size_t mn_slot_state_arrays(const struct mn_job_rules *rules);
size_t mn_update_state_arrays(const struct mn_job_rules *rules);

/* A row has the weights into one unit. A piece without two such rows counts as one row. */
size_t mn_piece_row_length(const struct mn_piece *piece);
uint32_t mn_chunk_pieces(const struct mn_layout *layout, uint32_t chunk);

/* Room for a damped gradient, then for each learned piece's directions; or 0. */
size_t mn_update_damping_values(const struct mn_job_rules *rules, uint32_t chunk);

/* All of a dense chunk's arrays. */
size_t mn_chunk_storage_values(const struct mn_job_rules *rules, uint32_t chunk);

/* The most that can wait in the queues of a server which is the primary of so many weights. */
size_t mn_queue_bytes(const Mn__Policy *policy, size_t weight_bytes, bool has_followers);

/* What a server keeps free for a job with tables, so that a neighbour's rows cannot crowd it out:
 * room for its own to double, within bounds. */
size_t mn_row_headroom_bytes(size_t row_bytes, size_t server_bytes);
