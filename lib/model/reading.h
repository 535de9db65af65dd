/* What readers, servers and the scheduler agree on. See serving.proto. */
#pragma once

#include "lib/model/row_format.h"

/* No job has so high a number, so a grant's keys open none. */
#define MN_FIRST_GRANT (UINT64_C(1) << 62)

/* The generations of ended jobs' shards are above this, and all others below. */
#define MN_SERVED_GENERATIONS (UINT64_C(1) << 62)

enum { MN_READ_IDS = 16384 }; /* in one Read, whose rows take MN_BATCH_BYTES at most */

static inline bool mn_table_loses_rows(const Mn__Table *table) {
    return table->expiry_iterations > 0 || table->max_rows > 0;
}
