#include "server/rows/row_store.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

enum {
    MAX_LINK = (1 << MN_ROW_LINK_BITS) - 1,
    /* Every table has a block in the making in each chunk, so blocks are small. */
    MAX_BLOCK_BYTES = 40 << 10,
    MAX_BLOCK_SHIFT = 8,
    BLOCK_BUCKETS = 1024,
    FIRST_BUCKETS = 16,
    LINE_BYTES = 64,
    MAX_PREFETCH_BYTES = 1024, /* the processor follows a longer row by itself */
    ROWS_AHEAD = 6,
    SCANNED_AT_ONCE = 64,
};

struct mn_row_store mn_row_store_empty(struct mn_row_pool *pool, uint32_t row_values) {
    uint32_t row_bytes = (uint32_t)(sizeof(struct mn_row) + row_values * sizeof(float)), shift = 0;
    while (shift < MAX_BLOCK_SHIFT && row_bytes << (shift + 1) <= MAX_BLOCK_BYTES) shift++;
    return (struct mn_row_store){pool, row_values, row_bytes, .block_shift = shift};
}

static size_t block_bytes(const struct mn_row_store *store) {
    return (size_t)store->row_bytes << store->block_shift;
}

void mn_row_store_clear(struct mn_row_store *store) {
    for (uint32_t i = 0; i < store->block_count; i++)
        mn_row_pool_give(store->pool, store->blocks[i], block_bytes(store));
    for (uint32_t i = 0; i < store->bucket_block_count; i++)
        mn_row_pool_give(store->pool, store->bucket_blocks[i], BLOCK_BUCKETS * sizeof(uint32_t));
    free(store->blocks);
    free(store->bucket_blocks);
    *store = mn_row_store_empty(store->pool, store->row_values);
}

static struct mn_row *row_at(const struct mn_row_store *store, uint32_t link) {
    size_t place = (link - 1) & ((1U << store->block_shift) - 1);
    return (struct mn_row *)(store->blocks[(link - 1) >> store->block_shift] +
                             place * store->row_bytes);
}

static uint32_t link_of(const struct mn_row *row) {
    return row->stamp_and_link & MAX_LINK;
}

static void set_link(struct mn_row *row, uint32_t link) {
    row->stamp_and_link = (row->stamp_and_link & ~(uint64_t)MAX_LINK) | link;
}

static uint32_t *bucket_at(const struct mn_row_store *store, uint32_t index) {
    return &store->bucket_blocks[index / BLOCK_BUCKETS][index % BLOCK_BUCKETS];
}

static uint32_t index_for(const struct mn_row_store *store, uint64_t hash) {
    uint32_t index = (uint32_t)hash & store->bucket_mask;
    return index < store->bucket_count ? index : index & store->bucket_mask >> 1;
}

static inline uint32_t *bucket_for(const struct mn_row_store *store, uint64_t id) {
    return bucket_at(store, index_for(store, mn_row_hash(id)));
}

struct mn_row *mn_row_store_find(const struct mn_row_store *store, uint64_t id) {
    for (uint32_t link = store->count ? *bucket_for(store, id) : 0; link;) {
        struct mn_row *row = row_at(store, link);
        if (row->id == id) return row;
        link = link_of(row);
    }
    return NULL;
}

static struct mn_row *prefetch(const struct mn_row_store *store, uint32_t link) {
    if (!link) return NULL;
    struct mn_row *row = row_at(store, link);
    __builtin_prefetch(row);
    return row;
}

static void find_many(const struct mn_row_store *store, const mn_row_id *ids, size_t count,
                      struct mn_row **rows) {
    if (store->count == 0) {
        for (size_t i = 0; i < count; i++) rows[i] = NULL;
        return;
    }
    const uint32_t *buckets[MN_ROWS_AT_ONCE];
    uint32_t open[MN_ROWS_AT_ONCE] = {0}, links[MN_ROWS_AT_ONCE] = {0};
    size_t open_count = 0;
    for (size_t i = 0; i < count; i++) __builtin_prefetch(buckets[i] = bucket_for(store, ids[i]));
    for (uint32_t i = 0; i < count; i++) {
        rows[i] = prefetch(store, *buckets[i]);
        open[open_count] = i;
        open_count += rows[i] != NULL;
    }
    /* Each pass goes one row down every chain that is still open. */
    while (open_count > 0) {
        size_t kept = 0;
        for (size_t j = 0; j < open_count; j++) {
            uint32_t i = open[kept] = open[j];
            /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): an open chain has a row */
            struct mn_row head = *rows[i];
            links[kept] = link_of(&head);
            kept += head.id != ids[i];
        }
        open_count = 0;
        for (size_t j = 0; j < kept; j++) {
            uint32_t i = open[open_count] = open[j];
            rows[i] = prefetch(store, links[j]);
            open_count += rows[i] != NULL;
        }
    }
}

void mn_row_finder_start(struct mn_row_finder *finder, const struct mn_row_store *store,
                         const mn_row_id *ids, size_t count, size_t wanted_values) {
    finder->store = store;
    finder->ids = ids;
    finder->count = count;
    finder->given = 0;
    finder->wanted_bytes =
        MN_MIN(sizeof(struct mn_row) + wanted_values * sizeof(float), MAX_PREFETCH_BYTES);
}

struct mn_row *mn_row_finder_next(struct mn_row_finder *finder) {
    size_t place = finder->given % MN_ROWS_AT_ONCE, first = finder->given++ - place;
    size_t found = MN_MIN(finder->count - first, MN_ROWS_AT_ONCE), bytes = finder->wanted_bytes;
    if (place == 0) find_many(finder->store, finder->ids + first, found, finder->rows);
    for (size_t i = place ? place + ROWS_AHEAD : 0; i <= place + ROWS_AHEAD && i < found; i++) {
        const char *row = (const char *)finder->rows[i];
        if (!row) continue;
        for (size_t at = LINE_BYTES; at < bytes; at += LINE_BYTES) __builtin_prefetch(row + at);
        __builtin_prefetch(row + bytes - 1);
    }
    return finder->rows[place];
}

static bool add_bucket_block(struct mn_row_store *store) {
    uint32_t *block = mn_row_pool_take(store->pool, BLOCK_BUCKETS * sizeof *block);
    if (!block) return false;
    memset(block, 0, BLOCK_BUCKETS * sizeof *block);
    MN_APPEND(store->bucket_blocks, store->bucket_block_count, block);
    return true;
}

static bool split_bucket(struct mn_row_store *store) {
    if (store->bucket_count % BLOCK_BUCKETS == 0 && !add_bucket_block(store)) return false;
    if (store->bucket_count++ > store->bucket_mask) store->bucket_mask = 2 * store->bucket_mask + 1;
    uint32_t half = store->bucket_mask >> 1, index = (store->bucket_count - 1) & half;
    uint32_t link = *bucket_at(store, index);
    *bucket_at(store, index) = 0;
    while (link) {
        struct mn_row *row = row_at(store, link);
        uint32_t next = link_of(row), *bucket = bucket_for(store, row->id);
        set_link(row, *bucket);
        *bucket = link;
        link = next;
    }
    /* Buckets split in turn, so the rows of those to come can be on their way. */
    prefetch(store, *bucket_at(store, (index + 8) & half));
    uint32_t soon = *bucket_at(store, (index + 4) & half);
    if (soon) prefetch(store, link_of(row_at(store, soon)));
    return true;
}

static uint32_t take_row(struct mn_row_store *store) {
    uint32_t link = store->first_free;
    if (link) {
        store->first_free = link_of(row_at(store, link));
        return link;
    }
    if (store->made_count == MAX_LINK) return 0;
    if (store->made_count >> store->block_shift == store->block_count) {
        char *block = mn_row_pool_take(store->pool, block_bytes(store));
        if (!block) return 0;
        MN_APPEND(store->blocks, store->block_count, block);
    }
    return ++store->made_count;
}

struct mn_row *mn_row_store_add(struct mn_row_store *store, uint64_t id) {
    if (store->bucket_count == 0) {
        if (!add_bucket_block(store)) return NULL;
        store->bucket_count = FIRST_BUCKETS;
        store->bucket_mask = FIRST_BUCKETS - 1;
    }
    if (store->count == store->bucket_count && !split_bucket(store)) return NULL;
    uint32_t link = take_row(store), *bucket = bucket_for(store, id);
    if (!link) return NULL;
    struct mn_row *row = row_at(store, link);
    row->id = id;
    row->stamp_and_link = *bucket;
    *bucket = link;
    store->count++;
    return row;
}

static void free_row(struct mn_row_store *store, uint32_t link) {
    struct mn_row *row = row_at(store, link), *before = NULL;
    uint32_t *bucket = bucket_for(store, row->id);
    for (uint32_t at = *bucket; at != link; at = link_of(before)) before = row_at(store, at);
    if (before)
        set_link(before, link_of(row));
    else
        *bucket = link_of(row);
    row->stamp_and_link = MN_NO_STAMP << MN_ROW_LINK_BITS | store->first_free;
    store->first_free = link;
    store->count--;
}

void mn_row_store_sweep(struct mn_row_store *store, size_t count, uint64_t stamp) {
    for (size_t left = MN_MIN(count, store->made_count); left > 0; left--) {
        if (store->swept_count == store->made_count) store->swept_count = 0;
        uint32_t link = ++store->swept_count;
        if (link + 8 <= store->made_count) prefetch(store, link + 8);
        if (mn_row_stamp(row_at(store, link)) < stamp) free_row(store, link);
    }
}

/* A bucket holds the hashes that end alike. With their bits reversed, those are one range, which a
 * split cuts in two: so that is a row's position in a scan. */
static uint64_t reversed(uint64_t bits) {
    bits = __builtin_bswap64(bits);
    bits = (bits & UINT64_C(0x0f0f0f0f0f0f0f0f)) << 4 | (bits >> 4 & UINT64_C(0x0f0f0f0f0f0f0f0f));
    bits = (bits & UINT64_C(0x3333333333333333)) << 2 | (bits >> 2 & UINT64_C(0x3333333333333333));
    return (bits & UINT64_C(0x5555555555555555)) << 1 | (bits >> 1 & UINT64_C(0x5555555555555555));
}

uint64_t mn_row_position(uint64_t id) {
    return reversed(mn_row_hash(id));
}

/* Gives the bucket at `*position`, and moves that to the start of the next, or to 0. */
static const uint32_t *pass_bucket(const struct mn_row_store *store, uint64_t *position) {
    uint32_t index = index_for(store, reversed(*position)), half = store->bucket_mask / 2 + 1;
    bool is_split = (index | half) < store->bucket_count;
    *position = (*position | UINT64_MAX >> (__builtin_ctz(half) + is_split)) + 1;
    return bucket_at(store, index);
}

/* The chain's row with the lowest position from `*position` on, which is set to that. */
static struct mn_row *first_from(const struct mn_row_store *store, uint32_t link,
                                 uint64_t *position) {
    struct mn_row *first = NULL;
    uint64_t from = *position;
    while (link) {
        struct mn_row *row = row_at(store, link);
        uint64_t at = mn_row_position(row->id);
        if (at >= from && (!first || at < *position)) {
            first = row;
            *position = at;
        }
        link = link_of(row);
    }
    return first;
}

static void prefetch_chains(const struct mn_row_store *store, const uint32_t *const *buckets,
                            size_t count) {
    struct mn_row *rows[SCANNED_AT_ONCE];
    for (size_t i = 0; i < count; i++) rows[i] = prefetch(store, *buckets[i]);
    for (int depth = 0; depth < 2; depth++)
        for (size_t i = 0; i < count; i++)
            if (rows[i]) rows[i] = prefetch(store, link_of(rows[i]));
}

size_t mn_row_store_scan(const struct mn_row_store *store, uint64_t *cursor, size_t limit,
                         struct mn_row **rows) {
    size_t count = 0;
    if (store->count == 0) *cursor = 0;
    /* Expiry can leave most buckets empty, so they count towards the limit too. */
    for (size_t passed = 0; store->count && passed < 4 * limit; passed += SCANNED_AT_ONCE) {
        const uint32_t *buckets[SCANNED_AT_ONCE];
        uint64_t from = *cursor;
        size_t bucket_count = 0;
        do __builtin_prefetch(buckets[bucket_count++] = pass_bucket(store, cursor));
        while (*cursor && bucket_count < SCANNED_AT_ONCE);
        prefetch_chains(store, buckets, bucket_count);

        for (size_t i = 0; i < bucket_count; i++) {
            uint64_t position = from;
            for (struct mn_row *row; (row = first_from(store, *buckets[i], &position));) {
                if (count == limit) {
                    *cursor = position;
                    return count;
                }
                rows[count++] = row;
                if (++position == 0) break;
            }
        }
        if (*cursor == 0) break;
    }
    return count;
}
