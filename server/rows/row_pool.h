/* The memory for all rows of one shard, in blocks that never move. Its chunks grow side by side on
 * the same huge pages, so only one page is ever partly used, and a push faults in only as much as
 * it adds.
 *
 * Without a disk, the limit refuses blocks. With one it refuses none: each chunk's cache keeps to
 * an equal share of it, and so needs no lock to make room. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct mn_row_pool;

struct mn_row_pool *mn_row_pool_new(void);
void mn_row_pool_free(struct mn_row_pool *pool);

/* Before any cache joins: lets rows go to a file in that folder, which outlives the pool. Until
 * then, the others give NULL. */
void mn_row_pool_spill_to(struct mn_row_pool *pool, const char *folder);
struct mn_row_disk *mn_row_pool_disk(const struct mn_row_pool *pool);
const char *mn_row_pool_folder(const struct mn_row_pool *pool);

/* There is no limit at first. */
void mn_row_pool_set_limit(struct mn_row_pool *pool, size_t bytes);
size_t mn_row_pool_limit(const struct mn_row_pool *pool);

/* For caches. Each tells how much it has whenever that grows. */
void mn_row_pool_join(struct mn_row_pool *pool);
void mn_row_pool_leave(struct mn_row_pool *pool);
size_t mn_row_pool_share(const struct mn_row_pool *pool);
void mn_row_pool_note_use(struct mn_row_pool *pool, size_t bytes);

/* Whether some cache or buffer has used the disk, or is about to. */
bool mn_row_pool_needs_disk(const struct mn_row_pool *pool);

/* For buffers, which get their memory elsewhere. With a disk they may have an eighth of the limit,
 * unless they insist, and the caches' shares shrink by the most that they have had. */
bool mn_row_pool_hold(struct mn_row_pool *pool, size_t bytes, bool insists);
void mn_row_pool_let_go(struct mn_row_pool *pool, size_t bytes);

/* Of the blocks that are out, and the buffers. */
size_t mn_row_pool_bytes(const struct mn_row_pool *pool);

/* Not zeroed. NULL past the limit, or if the system has no more. Any thread may take and give. */
void *mn_row_pool_take(struct mn_row_pool *pool, size_t bytes);
void mn_row_pool_give(struct mn_row_pool *pool, void *block, size_t bytes);

/* Lets the system have the pages of some blocks that were given back: a millisecond's work.
 * Returns whether there are more. */
bool mn_row_pool_trim(struct mn_row_pool *pool);
