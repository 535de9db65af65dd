/* The memory for all rows of one shard, in blocks that never move. Its chunks grow side by side on
 * the same huge pages, so only one page is ever partly used, and a push faults in only as much as
 * it adds. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct mn_row_pool;

struct mn_row_pool *mn_row_pool_new(void);
void mn_row_pool_free(struct mn_row_pool *pool);

/* There is no limit at first. */
void mn_row_pool_set_limit(struct mn_row_pool *pool, size_t bytes);
size_t mn_row_pool_limit(const struct mn_row_pool *pool);

/* Of the blocks that are out. */
size_t mn_row_pool_bytes(const struct mn_row_pool *pool);

/* Not zeroed. NULL past the limit, or if the system has no more. Any thread may take and give. */
void *mn_row_pool_take(struct mn_row_pool *pool, size_t bytes);
void mn_row_pool_give(struct mn_row_pool *pool, void *block, size_t bytes);

/* Lets the system have the pages of some blocks that were given back: a millisecond's work.
 * Returns whether there are more. */
bool mn_row_pool_trim(struct mn_row_pool *pool);
