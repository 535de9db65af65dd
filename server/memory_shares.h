/* How a server divides its memory among the jobs whose rows can go to its disk. They borrow what
 * nobody has reserved: each gets all that it wants, up to a level that is the same for all. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct mn_memory_claim {
    size_t fixed_bytes;  /* that cannot be given back */
    size_t least_bytes;  /* that are reserved besides, for rows that can */
    size_t wanted_bytes; /* for all those rows, and some growth; 0 if it can have none */
    size_t used_bytes;   /* by them now */
};

struct mn_memory_claims {
    size_t memory_bytes;
    size_t row_memory_bytes; /* the most for such rows; or 0 */
    size_t count;
    const struct mn_memory_claim *(*at)(const void *context, size_t index);
    const void *context;
};

/* What rows leave free for the program itself, messages, and rows on their way to the disk. */
size_t mn_server_overhead_bytes(size_t memory_bytes);

/* For the rows of one of the claims. */
size_t mn_memory_share(const struct mn_memory_claims *claims, const struct mn_memory_claim *claim);

/* Whether other claims' rows still have memory that this one has just reserved. */
bool mn_memory_is_owed(const struct mn_memory_claims *claims, const struct mn_memory_claim *claim);
