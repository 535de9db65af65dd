#include "server/rows/row_store.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

enum {
    /* A large table has a block in the making in each chunk, so blocks are small. */
    MAX_BLOCK_BYTES = 40 << 10,
    MAX_BLOCK_SHIFT = 8,
    BLOCK_BUCKETS = 1024,
    FIRST_BUCKETS = 16,
    SCANNED_AT_ONCE = 64,
    WARM_ALONE = 32, /* ids of one store, whose own cache misses overlap well enough */
};

struct mn_row_store mn_row_store_empty(struct mn_row_pool *pool, uint32_t row_values) {
    uint32_t row_bytes = mn_row_bytes_for(row_values), shift = 0;
    while (shift < MAX_BLOCK_SHIFT && row_bytes << (shift + 1) <= MAX_BLOCK_BYTES) shift++;
    return (struct mn_row_store){pool, .row_values = row_values, .row_bytes = row_bytes,
                                 .block_shift = shift};
}

static void *take(struct mn_row_store *store, size_t bytes) {
    void *block = mn_row_pool_take(store->pool, bytes);
    if (block) store->bytes += bytes;
    return block;
}

static void give(struct mn_row_store *store, void *block, size_t bytes) {
    mn_row_pool_give(store->pool, block, bytes);
    store->bytes -= bytes;
}

/* Blocks have 1, 1, 2, 4 rows and so on, up to the full size. */
struct place {
    uint32_t block, row;
};

static inline struct place place_of(const struct mn_row_store *store, uint32_t index) {
    uint32_t shift = store->block_shift;
    if (__builtin_expect(index >> shift != 0, true))
        return (struct place){(index >> shift) + shift, index & ((1U << shift) - 1)};
    uint32_t block = 31 - (uint32_t)__builtin_clz(2 * index + 1);
    return (struct place){block, index - (1U << block >> 1)};
}

static size_t block_bytes(const struct mn_row_store *store, uint32_t block) {
    return (size_t)store->row_bytes << MN_MIN(block - (block > 0), store->block_shift);
}

void mn_row_store_clear(struct mn_row_store *store) {
    for (uint32_t i = store->count ? place_of(store, store->count - 1).block + 1 : 0; i-- > 0;)
        give(store, store->blocks[i], block_bytes(store, i));
    for (uint32_t at = 0; at < store->bucket_room; at += BLOCK_BUCKETS)
        give(store, store->bucket_blocks[at / BLOCK_BUCKETS],
             MN_MIN(store->bucket_room, BLOCK_BUCKETS) * sizeof(uint32_t));
    assert(store->bytes == 0);
    free(store->blocks);
    free(store->bucket_blocks);
    *store = mn_row_store_empty(store->pool, store->row_values);
}

static inline struct mn_row *row_at(const struct mn_row_store *store, uint32_t link) {
    struct place place = place_of(store, link - 1);
    return (struct mn_row *)(store->blocks[place.block] + (size_t)place.row * store->row_bytes);
}

struct mn_row *mn_row_store_at(const struct mn_row_store *store, uint32_t index) {
    return row_at(store, index + 1);
}

static uint32_t link_of(const struct mn_row *row) {
    return row->stamp_and_link & MN_MAX_ROW_LINK;
}

static void set_link(struct mn_row *row, uint32_t link) {
    row->stamp_and_link = (row->stamp_and_link & ~(uint64_t)MN_MAX_ROW_LINK) | link;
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

static inline struct mn_row *prefetch(const struct mn_row_store *store, uint32_t link) {
    if (!link) return NULL;
    struct mn_row *row = row_at(store, link);
    __builtin_prefetch(row);
    return row;
}

/* Id `i` is sought in `stores[i * stride]`, which is not empty. */
__attribute__((always_inline)) static inline size_t
find_in(const struct mn_row_store *const *stores, size_t stride, const mn_row_id *ids, size_t count,
        struct mn_row **rows) {
    const uint32_t *buckets[MN_ROWS_AT_ONCE];
    uint32_t open[MN_ROWS_AT_ONCE], links[MN_ROWS_AT_ONCE];
    memset(open, 0, count * sizeof *open);
    memset(links, 0, count * sizeof *links);
    size_t open_count = 0, found = 0;
    for (size_t i = 0; i < count; i++)
        __builtin_prefetch(buckets[i] = bucket_for(stores[i * stride], ids[i]));
    for (uint32_t i = 0; i < count; i++) {
        rows[i] = prefetch(stores[i * stride], *buckets[i]);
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
        found += open_count - kept;
        open_count = 0;
        for (size_t j = 0; j < kept; j++) {
            uint32_t i = open[open_count] = open[j];
            rows[i] = prefetch(stores[i * stride], links[j]);
            open_count += rows[i] != NULL;
        }
    }
    return found;
}

size_t mn_row_store_find_many(const struct mn_row_store *store, const mn_row_id *ids, size_t count,
                              struct mn_row **rows) {
    if (store->count > 0) return find_in(&store, 0, ids, count, rows);
    for (size_t i = 0; i < count; i++) rows[i] = NULL;
    return 0;
}

bool mn_row_warmer_add(struct mn_row_warmer *warmer, const struct mn_row_store *store,
                       const mn_row_id *ids, size_t count) {
    if (count >= WARM_ALONE || store->count == 0) return true;
    if (warmer->count + count > MN_ROWS_AT_ONCE) return false;
    for (size_t i = 0; i < count; i++) {
        warmer->stores[warmer->count] = store;
        warmer->ids[warmer->count++] = ids[i];
    }
    return true;
}

void mn_row_warmer_run(struct mn_row_warmer *warmer) {
    struct mn_row *rows[MN_ROWS_AT_ONCE];
    find_in(warmer->stores, 1, warmer->ids, warmer->count, rows);
    for (size_t i = 0; i < warmer->count; i++)
        if (rows[i]) __builtin_prefetch((const char *)rows[i] + warmer->stores[i]->row_bytes - 1);
    warmer->count = 0;
}

/* The first block of buckets doubles until it has the full size. */
static bool add_buckets(struct mn_row_store *store) {
    uint32_t room = store->bucket_room, full_blocks = room / BLOCK_BUCKETS;
    uint32_t count = MN_MIN(MN_MAX(2 * room, FIRST_BUCKETS), BLOCK_BUCKETS);
    uint32_t *block = take(store, count * sizeof *block);
    if (!block) return false;
    memset(block, 0, count * sizeof *block);
    if (room > 0 && full_blocks == 0) {
        memcpy(block, store->bucket_blocks[0], room * sizeof *block);
        give(store, store->bucket_blocks[0], room * sizeof *block);
    }
    store->bucket_room = full_blocks * BLOCK_BUCKETS + count;
    MN_APPEND(store->bucket_blocks, full_blocks, block);
    return true;
}

static bool split_bucket(struct mn_row_store *store) {
    if (store->bucket_count == store->bucket_room && !add_buckets(store)) return false;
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

/* Undoes the latest split. */
static void join_buckets(struct mn_row_store *store) {
    uint32_t half = store->bucket_mask >> 1, last = --store->bucket_count;
    uint32_t link = *bucket_at(store, last), *bucket = bucket_at(store, last & half);
    *bucket_at(store, last) = 0;
    while (link) {
        struct mn_row *row = row_at(store, link);
        uint32_t next = link_of(row);
        set_link(row, *bucket);
        *bucket = link;
        link = next;
    }
    if (last == half + 1) store->bucket_mask = half;
    if (last + BLOCK_BUCKETS > store->bucket_room) return;
    store->bucket_room -= BLOCK_BUCKETS;
    give(store, store->bucket_blocks[store->bucket_room / BLOCK_BUCKETS],
         BLOCK_BUCKETS * sizeof(uint32_t));
}

struct mn_row *mn_row_store_add(struct mn_row_store *store, uint64_t id) {
    if (store->bucket_count == 0) {
        if (!add_buckets(store)) return NULL;
        store->bucket_count = FIRST_BUCKETS;
        store->bucket_mask = FIRST_BUCKETS - 1;
    }
    if (store->count == MN_MAX_ROW_LINK) return NULL;
    if (store->count == store->bucket_count && !split_bucket(store)) return NULL;
    struct place place = place_of(store, store->count);
    if (place.row == 0) {
        char *block = take(store, block_bytes(store, place.block));
        if (!block) return NULL;
        MN_APPEND(store->blocks, place.block, block);
    }
    uint32_t *bucket = bucket_for(store, id);
    struct mn_row *row = row_at(store, ++store->count);
    row->id = id;
    row->stamp_and_link = *bucket;
    *bucket = store->count;
    return row;
}

/* Makes what links to the row link to `next` instead, and returns the row's own number. */
static uint32_t relink(struct mn_row_store *store, const struct mn_row *row, uint32_t next) {
    uint32_t *bucket = bucket_for(store, row->id), link = *bucket;
    struct mn_row *before = NULL;
    for (; row_at(store, link) != row; link = link_of(before)) before = row_at(store, link);
    if (before)
        set_link(before, next);
    else
        *bucket = next;
    return link;
}

void mn_row_store_remove(struct mn_row_store *store, struct mn_row *row) {
    if (store->count == 1) {
        mn_row_store_clear(store);
        return;
    }
    const struct mn_row *last = row_at(store, store->count);
    __builtin_prefetch(bucket_for(store, last->id));
    uint32_t link = relink(store, row, link_of(row));
    if (row != last) {
        relink(store, last, link);
        memcpy(row, last, store->row_bytes);
    }
    struct place place = place_of(store, --store->count);
    if (place.row == 0) give(store, store->blocks[place.block], block_bytes(store, place.block));
    while (store->bucket_count > MN_MAX(2 * store->count, FIRST_BUCKETS)) join_buckets(store);
}

/* Scans */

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

void mn_row_store_scan(const struct mn_row_store *store, struct mn_row_run *run) {
    uint64_t next = run->first;
    for (size_t passed = SCANNED_AT_ONCE; store->count; passed += SCANNED_AT_ONCE) {
        const uint32_t *buckets[SCANNED_AT_ONCE];
        uint64_t from = next;
        size_t bucket_count = 0;
        do __builtin_prefetch(buckets[bucket_count++] = pass_bucket(store, &next));
        while (next - 1 < run->last && bucket_count < SCANNED_AT_ONCE);
        prefetch_chains(store, buckets, bucket_count);

        for (size_t i = 0; i < bucket_count; i++) {
            uint64_t position = from;
            for (struct mn_row *row; (row = first_from(store, *buckets[i], &position));) {
                if (position > run->last) return;
                if (run->count == run->limit) {
                    run->last = position - 1;
                    return;
                }
                run->rows[run->count++] = row;
                if (++position == 0) break;
            }
        }
        if (next - 1 >= run->last) return;
        /* Rows that came in the order of a scan leave most buckets empty, so those count too. */
        if (passed < 4 * run->limit) continue;
        run->last = next - 1;
        return;
    }
}

void mn_row_run_start(struct mn_row_run *run, uint64_t first, uint64_t last, size_t limit) {
    assert(first <= last && limit > 0);
    run->first = first;
    run->last = last;
    run->limit = MN_MIN(limit, MN_SCANNED_ROWS);
    run->count = run->copy_count = 0;
}

void mn_row_run_release(struct mn_row_run *run) {
    while (run->copy_count > 0) free(run->copies[--run->copy_count]);
}

void mn_row_run_merge(struct mn_row_run *run, struct mn_row_run *other) {
    assert(other->first == run->first && other->last <= run->last &&
           run->copy_count + other->copy_count <= MN_COUNT(run->copies));
    while (other->copy_count > 0)
        run->copies[run->copy_count++] = other->copies[--other->copy_count];
    if (other->count == 0 && other->last == run->last) return;
    const struct mn_row *own[MN_SCANNED_ROWS];
    size_t own_count = run->count;
    memcpy(own, run->rows, own_count * sizeof *own);
    run->count = 0;
    run->last = other->last;
    for (size_t i = 0, j = 0; i < own_count || j < other->count;) {
        uint64_t ours = i < own_count ? mn_row_position(own[i]->id) : UINT64_MAX;
        uint64_t theirs = j < other->count ? mn_row_position(other->rows[j]->id) : UINT64_MAX;
        uint64_t position = MN_MIN(ours, theirs);
        if (position <= run->last && run->count == run->limit) run->last = position - 1;
        if (position > run->last) return;
        bool is_ours = i < own_count && ours == position;
        run->rows[run->count++] = is_ours ? own[i++] : other->rows[j];
        j += theirs == position;
    }
}

void mn_row_run_filter(struct mn_row_run *run, uint64_t lowest, uint64_t highest) {
    size_t kept = 0;
    for (size_t i = 0; i < run->count; i++) {
        uint64_t stamp = mn_row_stamp(run->rows[kept] = run->rows[i]);
        kept += stamp >= lowest && stamp <= highest;
    }
    run->count = kept;
}
