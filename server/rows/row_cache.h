/* The stores of one row chunk, as if all their rows were in memory. If its pool has a disk, then
 * only those that fit the chunk's share are, and the rest are read when they are asked for. Where a
 * row is changes no result.
 *
 * Rows leave memory by the clock rule, and only when the cache makes room. That, and a removal,
 * ends all pointers to rows; finding and adding end none. */
#pragma once

#include "server/rows/row_store.h"

struct mn_row_cache;

/* Takes over `row_values`, from malloc, which has the size of each store's rows. The other
 * calls name a store by its index there. */
struct mn_row_cache *mn_row_cache_new(struct mn_row_pool *pool, uint32_t *row_values,
                                      uint32_t store_count);
void mn_row_cache_free(struct mn_row_cache *cache);

uint32_t mn_row_cache_values(const struct mn_row_cache *cache, uint32_t store);
uint64_t mn_row_cache_count(const struct mn_row_cache *cache, uint32_t store);
void mn_row_cache_clear(struct mn_row_cache *cache, uint32_t index);

/* Brings it within its share, unless the disk is stalled. Call it after anything that finds or
 * adds rows. */
void mn_row_cache_make_room(struct mn_row_cache *cache);

/* As for a store. */
struct mn_row *mn_row_cache_find(struct mn_row_cache *cache, uint32_t index, uint64_t id);
struct mn_row *mn_row_cache_add(struct mn_row_cache *cache, uint32_t index, uint64_t id);

/* For an id that it has. */
void mn_row_cache_remove(struct mn_row_cache *cache, uint32_t index, uint64_t id);

enum mn_row_use {
    MN_ROWS_READ,
    MN_ROWS_UPDATE, /* rows may be added, but none for an id that is yet to come */
    MN_ROWS_LOAD,   /* any may be added; they do not displace those that are in memory */
};

/* Finds the rows of many ids, in turn. It waits for their memory or pages side by side, and has
 * each row's first `wanted_values` on their way into the processor's cache while earlier rows are
 * worked on. It makes room as it goes, and when it ends, so a row lasts only until the next call.
 */
struct mn_row_finder {
    struct mn_row_cache *cache;
    uint32_t store;
    enum mn_row_use use;
    const mn_row_id *ids; /* from those of `rows` on */
    size_t left, found, given, wanted_bytes;
    struct mn_row *rows[MN_ROWS_AT_ONCE];
};
void mn_row_finder_start(struct mn_row_finder *finder, struct mn_row_cache *cache, uint32_t store,
                         enum mn_row_use use, const mn_row_id *ids, size_t count,
                         size_t wanted_values);
struct mn_row *mn_row_finder_next(struct mn_row_finder *finder);
void mn_row_finder_end(struct mn_row_finder *finder);

/* As mn_row_warmer_add, for the rows that are in memory. */
bool mn_row_cache_warm(const struct mn_row_cache *cache, uint32_t store, const mn_row_id *ids,
                       size_t count, struct mn_row_warmer *warmer);

/* These rows will soon be asked for. If reads have to wait for the disk, they begin now. */
void mn_row_cache_expect(const struct mn_row_cache *cache, uint32_t index, const mn_row_id *ids,
                         size_t count);

/* Gives the rows with that stamp or a later one, and brings none into memory. */
void mn_row_cache_scan(const struct mn_row_cache *cache, uint32_t index, uint64_t first_stamp,
                       struct mn_row_run *run);

/* Looks at about the next `count` rows in turn, and removes those with a stamp below `stamp`. */
void mn_row_cache_sweep(struct mn_row_cache *cache, uint32_t index, size_t count, uint64_t stamp);

/* Adds a store's figures to those that are there. Its removals count as evictions. */
void mn_row_cache_measure(const struct mn_row_cache *cache, uint32_t index, Mn__TableState *state);

/* What the rows that are only on the disk would take in memory. */
uint64_t mn_row_cache_cold_bytes(const struct mn_row_cache *cache);
