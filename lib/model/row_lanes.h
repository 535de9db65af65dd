/* What a task and a server agree on about the lanes that rows travel in (see transfer.proto), and
 * the region that they share for them. Most of its pages are never touched. */
#pragma once

#include "lib/model/row_format.h"
#include "lib/transport/region.h"

enum {
    /* Between one task and one server: lanes for pushes, for pulls, and one for the moment. */
    MN_PUSH_LANES = 4,
    MN_PULL_LANES = 8,
    MN_MOMENT_LANE = MN_PUSH_LANES + MN_PULL_LANES,
    MN_ROW_LANES,

    MN_LANE_IDS = 16384, /* in one pull, whose values take MN_BATCH_BYTES at most */
    /* Of one row chunk's push; a larger one travels in frames. The odd pages keep the chunks from
     * competing for the same places in a cache. */
    MN_SHARED_PUSH_BYTES = (4 << 20) + 17 * 4096 + 64,
    MN_RETURN_BYTES = MN_BATCH_BYTES + 17 * 4096 + 64, /* likewise, of a push that returns rows */
};

#define MN_SLICE_REGION_VALUES                                                                     \
    ((MN_SHARED_PUSH_BYTES + sizeof(uint64_t) * MN_PULL_LANES * MN_LANE_IDS) / sizeof(float))

static inline size_t mn_row_region_values(uint32_t slice_count) {
    return slice_count * MN_SLICE_REGION_VALUES;
}

static inline uint32_t mn_region_slices(const struct mn_region *region) {
    return (uint32_t)(region->count / MN_SLICE_REGION_VALUES);
}

static inline char *mn_shared_push(const struct mn_region *region, uint32_t slice) {
    return (char *)region->gradients + (size_t)slice * MN_SHARED_PUSH_BYTES;
}

struct mn_shared_pull {
    mn_row_id *ids;
    float *values;
};

/* A server's lanes are told from another's by the first of the slices that it leads. */
static inline struct mn_shared_pull mn_shared_pull(const struct mn_region *region,
                                                   uint32_t first_slice, uint32_t lane) {
    size_t place = (size_t)first_slice * MN_PULL_LANES + lane - MN_PUSH_LANES;
    mn_row_id *ids = (mn_row_id *)mn_shared_push(region, mn_region_slices(region));
    return (struct mn_shared_pull){ids + place * MN_LANE_IDS,
                                   region->weights + place * (MN_BATCH_BYTES / sizeof(float))};
}

/* After the pulls' values. */
static inline float *mn_shared_return(const struct mn_region *region, uint32_t slice) {
    size_t pulls_bytes = (size_t)mn_region_slices(region) * MN_PULL_LANES * MN_BATCH_BYTES;
    return region->weights + (pulls_bytes + (size_t)slice * MN_RETURN_BYTES) / sizeof(float);
}

_Static_assert(MN_SLICE_REGION_VALUES * sizeof(float) >=
                   MN_PULL_LANES * MN_BATCH_BYTES + MN_RETURN_BYTES,
               "the returned rows fit");
