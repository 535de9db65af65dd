/* Holds a table to its `max_rows`. Each row chunk has an equal part of that, and evicts by itself.
 * What goes depends only on the rows' ids, stamps and counts, and on the iteration: so followers
 * and replays evict the same rows, whichever of them are in memory. */
#pragma once

#include "server/rows/row_form.h"
#include "server/rows/row_records.h"

/* The parts of all of a job's row chunks add up to `max_rows`. */
static inline uint64_t mn_row_quota(uint64_t max_rows, uint32_t slice, uint32_t slice_count) {
    return max_rows / slice_count + (slice < max_rows % slice_count);
}

struct mn_eviction {
    struct mn_row_records *records;
    uint32_t table;
    struct mn_row_form form;
    uint64_t quota;
    uint64_t iteration; /* those that are done, with the update that has just been made */
    /* Is told of each row before it goes. Returns false if there is no room. */
    bool (*notify)(void *context, uint32_t table, const struct mn_row_form *form, uint64_t id);
    void *context;
};

/* Returns false if there is no room to keep a row for the cut, or for whoever is told. */
bool mn_rows_evict(const struct mn_eviction *eviction);
