/* The weights in a task's region, each chunk with its version, as a rebuild needs them.
 *
 * A server on this host writes them in place, and may be killed or frozen half-way through a chunk.
 * So it writes the values to a staging slot first, then marks the new version as staged, and only
 * then touches the weights. Wherever it stops, one whole version can be read. A slot stays in the
 * cache, which makes the second copy cheap. */
#pragma once

#include "lib/model/chunk_version.h"
#include "lib/model/layout.h"
#include "lib/transport/region.h"

/* The `count` of a region for this model. With own data it has room for the slots and versions. */
size_t mn_region_values(const struct mn_layout *layout);

/* Has a renewal of the region wait for any write that is under way. */
void mn_held_weights_watch(struct mn_region *region, const struct mn_layout *layout);

/* For a server. `slot` is the number of a chunk that it leads, and that no other of its threads is
 * using as one. */
void mn_held_weights_write(struct mn_region *region, const struct mn_layout *layout, uint32_t chunk,
                           const float *values, const struct mn_chunk_version *version,
                           uint32_t slot);

/* Says of what version the chunk's weights are, as they lie. */
void mn_held_weights_label(struct mn_region *region, const struct mn_layout *layout, uint32_t chunk,
                           const struct mn_chunk_version *version);

/* Copies one whole version, even while a server that was given up goes on writing. */
void mn_held_weights_read(const struct mn_region *region, const struct mn_layout *layout,
                          uint32_t chunk, float *values, struct mn_chunk_version *version);

/* After a renewal: completes the writes that were cut short, before others use their slots. */
void mn_held_weights_repair(struct mn_region *region, const struct mn_layout *layout);
