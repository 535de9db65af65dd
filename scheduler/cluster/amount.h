/* So much of each thing that tasks reserve. A difference may be negative. */
#pragma once

#include "proto/message.h"

enum { MN_SLOTS, MN_GPUS, MN_CORES, MN_MEMORY, MN_DIMENSIONS };

/* Keeps sums over all tasks and workers within 64 bits. */
#define MN_MAX_MEMORY_BYTES (INT64_C(1) << 46)

struct mn_amount {
    int64_t of[MN_DIMENSIONS];
};

/* `resources` may be NULL. */
struct mn_amount mn_amount_of(uint32_t slots, const Mn__Resources *resources);
Mn__Resources mn_amount_resources(struct mn_amount amount);

void mn_amount_add(struct mn_amount *sum, int64_t times, struct mn_amount amount);

/* How many tasks of that size fit. */
int64_t mn_amount_fits(struct mn_amount room, struct mn_amount task);

/* The largest part of any of the things in `whole`. */
double mn_amount_part(struct mn_amount amount, struct mn_amount whole);

/* "2 GPUs, 1.5 GiB of memory": all but the slots, of the things that `shown` has any of. */
struct mn_amount_text {
    char text[96];
};
struct mn_amount_text mn_amount_text(struct mn_amount amount, struct mn_amount shown);
