/* Records of one size under 64-bit ids, at 20 bytes each beyond their values: the id, a stamp, a
 * link and a bucket.
 *
 * It is a linear hash table. A new row splits one bucket at most, and rows never move, so growing
 * never takes long and never needs more room than it keeps. */
#pragma once

#include "lib/model/row_format.h"
#include "server/rows/row_pool.h"

enum {
    MN_ROW_STAMP_BITS = 36,
    MN_ROW_LINK_BITS = 64 - MN_ROW_STAMP_BITS,
    MN_ROWS_AT_ONCE = 256, /* the most that one look-up takes */
};

/* Stamps are below this, which marks a row that is free. */
#define MN_NO_STAMP ((UINT64_C(1) << MN_ROW_STAMP_BITS) - 1)

struct mn_row {
    mn_row_id id;
    mn_row_id stamp_and_link;
    float values[];
};

static inline uint64_t mn_row_stamp(const struct mn_row *row) {
    return row->stamp_and_link >> MN_ROW_LINK_BITS;
}

static inline void mn_row_set_stamp(struct mn_row *row, uint64_t stamp) {
    row->stamp_and_link += (stamp - mn_row_stamp(row)) << MN_ROW_LINK_BITS;
}

struct mn_row_store {
    struct mn_row_pool *pool;
    uint32_t row_values, row_bytes, block_shift;
    uint32_t count;

    /* Rows are numbered from 1, and a link of 0 ends a chain. */
    char **blocks;
    uint32_t **bucket_blocks;
    uint32_t block_count, bucket_block_count;
    uint32_t made_count, first_free, swept_count;
    uint32_t bucket_count, bucket_mask;
};

/* It takes no memory until it has a row, nor once it is cleared. */
struct mn_row_store mn_row_store_empty(struct mn_row_pool *pool, uint32_t row_values);
void mn_row_store_clear(struct mn_row_store *store);

/* NULL for a row that is absent. */
struct mn_row *mn_row_store_find(const struct mn_row_store *store, uint64_t id);

/* Finds the rows of many ids, in turn. It waits for their memory side by side, and has each row's
 * first `wanted_values` on their way into the cache while earlier rows are worked on. Rows may be
 * added meanwhile, but none for an id that is yet to come. */
struct mn_row_finder {
    const struct mn_row_store *store;
    const mn_row_id *ids;
    size_t count, given, wanted_bytes;
    struct mn_row *rows[MN_ROWS_AT_ONCE];
};
void mn_row_finder_start(struct mn_row_finder *finder, const struct mn_row_store *store,
                         const mn_row_id *ids, size_t count, size_t wanted_values);
struct mn_row *mn_row_finder_next(struct mn_row_finder *finder);

/* For an absent id. The row has stamp 0, and values that are not set. NULL if there is no room. */
struct mn_row *mn_row_store_add(struct mn_row_store *store, uint64_t id);

/* Looks at the next `count` rows in turn, and frees those with a stamp below `stamp`. */
void mn_row_store_sweep(struct mn_row_store *store, size_t count, uint64_t stamp);

/* A row's place in a scan. */
uint64_t mn_row_position(uint64_t id);

/* Gives up to `limit` rows, in an order that depends only on their ids. `*cursor` is 0 at first,
 * and again at the end. A row that is there throughout is given once, however the store changes. */
size_t mn_row_store_scan(const struct mn_row_store *store, uint64_t *cursor, size_t limit,
                         struct mn_row **rows);
