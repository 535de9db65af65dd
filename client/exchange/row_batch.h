/* The rows of one push or store, laid out as each row chunk's payload. They are written straight
 * into the shared region, but for those of a chunk that has outgrown its place there. */
#pragma once

#include "client/exchange/row_ids.h"
#include "lib/model/row_lanes.h"

/* Starts zeroed, and needs a region before any rows. */
struct mn_row_batch {
    struct mn_region *region;
    uint32_t slice_count;
    struct mn_row_payload {
        size_t bytes;
        char *spilled; /* NULL while it is in the region */
    } * payloads;
    bool has_gradient[MN_MAX_TABLES];
    struct mn_row_ids latest_ids; /* for a pull of the same list to take over */
};

/* Moves to a new region, which cuts off every server that has the old. The number of slices
 * is the same each time. */
int mn_row_batch_renew(struct mn_row_batch *batch, uint32_t slice_count, struct mn_error *err);
void mn_row_batch_empty(struct mn_row_batch *batch);
void mn_row_batch_release(struct mn_row_batch *batch);

struct mn_row_list {
    uint32_t table, row_values;
    size_t count;
    const uint64_t *ids;
    const float *values; /* [count][row_values] */
};

/* After a failure the batch has what it had before. */
int mn_row_batch_add(struct mn_row_batch *batch, const struct mn_row_list *gradients,
                     struct mn_error *err);
int mn_row_batch_set(struct mn_row_batch *batch, const struct mn_row_list *values,
                     struct mn_error *err);

/* A copy of all the payloads, for the caller to free, and back into an empty batch. */
void *mn_row_batch_pack(const struct mn_row_batch *batch, size_t *bytes);
void mn_row_batch_unpack(struct mn_row_batch *batch, const void *packed);

/* Whether the table's gradients are for just these ids, in this order. */
bool mn_row_batch_has_ids(const struct mn_row_batch *batch, uint32_t table,
                          const struct mn_row_ids *sorted);

char *mn_row_batch_payload(const struct mn_row_batch *batch, uint32_t slice);
