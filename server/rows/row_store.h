/* Records of one size under 64-bit ids, in memory, at 20 bytes each beyond their values: the id, a
 * stamp, a link and a bucket.
 *
 * It is a linear hash table. A new row splits one bucket at most, and moves no other, so growing
 * never takes long and never needs more room than it keeps. Its blocks begin small, and the last
 * row takes the place of one that is removed, so a store is never much larger than its rows. */
#pragma once

#include "lib/model/row_format.h"
#include "server/rows/row_pool.h"

enum {
    MN_ROW_STAMP_BITS = 36,
    MN_ROW_STAMP_SHIFT = 64 - MN_ROW_STAMP_BITS,
    MN_ROW_IS_DIRTY = 1 << 27, /* the disk lacks it as it is */
    MN_ROW_WAS_USED = 1 << 26, /* since the cache last looked for rows to drop */
    MN_MAX_ROW_LINK = (1 << 26) - 1,
    MN_ROWS_AT_ONCE = 256,  /* the most that one look-up takes */
    MN_SCANNED_ROWS = 4096, /* and that one scan gives */
};

/* Stamps are below this. */
#define MN_NO_STAMP ((UINT64_C(1) << MN_ROW_STAMP_BITS) - 1)

struct mn_row {
    mn_row_id id;
    mn_row_id stamp_and_link; /* with the flags between them */
    float values[];
};

static inline uint64_t mn_row_stamp(const struct mn_row *row) {
    return row->stamp_and_link >> MN_ROW_STAMP_SHIFT;
}

/* Whoever changes a row's values calls this. */
static inline void mn_row_set_stamp(struct mn_row *row, uint64_t stamp) {
    uint64_t rest = row->stamp_and_link & ((1 << MN_ROW_STAMP_SHIFT) - 1);
    row->stamp_and_link = stamp << MN_ROW_STAMP_SHIFT | rest | MN_ROW_IS_DIRTY;
}

static inline uint32_t mn_row_bytes_for(uint32_t values) {
    return (uint32_t)(sizeof(struct mn_row) + values * sizeof(float));
}

struct mn_row_store {
    struct mn_row_pool *pool;
    size_t bytes; /* that it has of the pool */
    uint32_t row_values, row_bytes, block_shift;
    uint32_t count;

    /* Rows are numbered from 1 to `count`, and a link of 0 ends a chain. */
    char **blocks;
    uint32_t **bucket_blocks;
    uint32_t bucket_count, bucket_mask, bucket_room;
};

/* It takes no memory while it has no row. */
struct mn_row_store mn_row_store_empty(struct mn_row_pool *pool, uint32_t row_values);
void mn_row_store_clear(struct mn_row_store *store);

/* NULL for a row that is absent. The second waits for the memory of all its ids side by side, and
 * returns how many it found. */
struct mn_row *mn_row_store_find(const struct mn_row_store *store, uint64_t id);
size_t mn_row_store_find_many(const struct mn_row_store *store, const mn_row_id *ids, size_t count,
                              struct mn_row **rows);

/* With many tables, a batch has only a few ids in each store, so finding them is one cache miss
 * after another. A warmer takes the misses of many stores at once, just before. It changes nothing,
 * and no store may change between adding to it and running it. */
struct mn_row_warmer {
    size_t count; /* set it to 0 */
    const struct mn_row_store *stores[MN_ROWS_AT_ONCE];
    uint64_t ids[MN_ROWS_AT_ONCE];
};

/* Returns false, having added nothing, if it is too full. An empty one never is. */
bool mn_row_warmer_add(struct mn_row_warmer *warmer, const struct mn_row_store *store,
                       const mn_row_id *ids, size_t count);
void mn_row_warmer_run(struct mn_row_warmer *warmer); /* and empties it */

/* The rows in no order, for an index below the count. A new row is the last. */
struct mn_row *mn_row_store_at(const struct mn_row_store *store, uint32_t index);

/* For an absent id. The row has stamp 0, no flag, and values that are not set. NULL if there is no
 * room. */
struct mn_row *mn_row_store_add(struct mn_row_store *store, uint64_t id);

/* The last row moves to its place. */
void mn_row_store_remove(struct mn_row_store *store, struct mn_row *row);

/* A row's place in a scan, which depends only on its id. No two ids have the same. */
uint64_t mn_row_position(uint64_t id);

/* The rows from position `first` to `last`, in that order. A scan lowers `last` to keep within the
 * limit, or to be brief. So a row that is there throughout is given once by runs that follow one
 * another, however the store changes in between. */
struct mn_row_run {
    uint64_t first, last;
    size_t limit, count;
    void *copies[4]; /* from malloc: those of its rows that were on the disk */
    size_t copy_count;
    const struct mn_row *rows[MN_SCANNED_ROWS];
};

void mn_row_run_start(struct mn_row_run *run, uint64_t first, uint64_t last, size_t limit);
void mn_row_run_release(struct mn_row_run *run);

/* Takes in, and releases, a run that began as `run` now ends. Of an id in both, keeps its own row.
 */
void mn_row_run_merge(struct mn_row_run *run, struct mn_row_run *other);

/* Leaves out the rows whose stamps are not from `lowest` to `highest`. */
void mn_row_run_filter(struct mn_row_run *run, uint64_t lowest, uint64_t highest);

void mn_row_store_scan(const struct mn_row_store *store, struct mn_row_run *run);
