#include "server/rows/row_cache.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "server/rows/row_disk.h"

enum {
    LINE_BYTES = 64,
    MAX_PREFETCH_BYTES = 1024, /* the processor follows a longer row by itself */
    ROWS_AHEAD = 6,
    FOUND_BYTES = 256 << 10, /* between two chances to make room */
    SWEPT_AT_ONCE = 256,     /* from the disk */
    MOST_SKIPPED_ROWS = 1024,
    SHARE_FOR_RANGE_BYTE = 16,
};

/* A row in memory stands for any copy of it on the disk. */
struct store {
    struct mn_row_store resident;
    struct mn_cold_rows *cold; /* NULL until a row has gone to the disk */
    uint64_t count;            /* of ids in either */
    uint64_t hits, misses, removals;
    uint64_t swept; /* an index into the resident rows; with cold ones, a position */
    size_t unswept;
};

struct mn_row_cache {
    struct mn_row_pool *pool;
    struct mn_row_disk *disk; /* may be NULL */
    uint32_t *row_values, store_count;
    struct store **stores; /* NULL for those that have had no row */
    size_t bytes, range_bytes;
    uint64_t resident_count, cold_bytes;
    uint32_t hand_store, hand_index;
};

struct mn_row_cache *mn_row_cache_new(struct mn_row_pool *pool, uint32_t *row_values,
                                      uint32_t store_count) {
    struct mn_row_cache *cache = mn_alloc(1, sizeof *cache);
    *cache = (struct mn_row_cache){pool, mn_row_pool_disk(pool), row_values, store_count,
                                   .stores = mn_alloc(store_count, sizeof *cache->stores)};
    mn_row_pool_join(pool);
    return cache;
}

void mn_row_cache_free(struct mn_row_cache *cache) {
    if (!cache) return;
    for (uint32_t i = 0; i < cache->store_count; i++) mn_row_cache_clear(cache, i);
    assert(cache->bytes == 0 && cache->resident_count == 0 && cache->cold_bytes == 0);
    mn_row_pool_leave(cache->pool);
    free(cache->stores);
    free(cache->row_values);
    free(cache);
}

uint32_t mn_row_cache_values(const struct mn_row_cache *cache, uint32_t store) {
    return cache->row_values[store];
}

uint64_t mn_row_cache_count(const struct mn_row_cache *cache, uint32_t store) {
    return cache->stores[store] ? cache->stores[store]->count : 0;
}

static uint64_t bytes_for(const struct store *store, uint64_t rows) {
    return rows * (store->resident.row_bytes + sizeof(uint32_t));
}

void mn_row_cache_clear(struct mn_row_cache *cache, uint32_t index) {
    struct store *store = cache->stores[index];
    if (!store) return;
    cache->bytes -= store->resident.bytes;
    cache->resident_count -= store->resident.count;
    cache->cold_bytes -= bytes_for(store, store->count - store->resident.count);
    cache->range_bytes -= store->cold ? mn_cold_rows_memory_bytes(store->cold) : 0;
    mn_row_store_clear(&store->resident);
    mn_cold_rows_free(store->cold);
    free(store);
    cache->stores[index] = NULL;
}

static struct mn_row *add_resident(struct mn_row_cache *cache, struct store *store, uint64_t id) {
    size_t before = store->resident.bytes;
    struct mn_row *row = mn_row_store_add(&store->resident, id);
    cache->resident_count += row != NULL;
    if (store->resident.bytes == before) return row;
    cache->bytes += store->resident.bytes - before;
    mn_row_pool_note_use(cache->pool, cache->bytes);
    return row;
}

static void remove_resident(struct mn_row_cache *cache, struct store *store, struct mn_row *row) {
    cache->bytes -= store->resident.bytes;
    mn_row_store_remove(&store->resident, row);
    cache->bytes += store->resident.bytes;
    cache->resident_count--;
}

struct mn_row *mn_row_cache_add(struct mn_row_cache *cache, uint32_t index, uint64_t id) {
    struct store *store = cache->stores[index];
    if (!store) {
        store = cache->stores[index] = mn_alloc(1, sizeof *store);
        store->resident = mn_row_store_empty(cache->pool, cache->row_values[index]);
    }
    struct mn_row *row = add_resident(cache, store, id);
    if (!row) return NULL;
    row->stamp_and_link |= MN_ROW_IS_DIRTY;
    store->count++;
    return row;
}

void mn_row_cache_remove(struct mn_row_cache *cache, uint32_t index, uint64_t id) {
    struct store *store = cache->stores[index];
    struct mn_row *row = mn_row_store_find(&store->resident, id);
    assert(store->count > 0 && (row || store->cold));
    if (row)
        remove_resident(cache, store, row);
    else
        cache->cold_bytes -= bytes_for(store, 1);
    if (store->cold) mn_cold_rows_delete(store->cold, id);
    store->count--;
    store->removals++;
}

/* From memory to the disk */

static void write_back(struct mn_row_cache *cache, struct store *store, const struct mn_row *row) {
    size_t others = cache->range_bytes - (store->cold ? mn_cold_rows_memory_bytes(store->cold) : 0);
    size_t allowed = mn_row_pool_share(cache->pool) / SHARE_FOR_RANGE_BYTE;
    if (!store->cold) store->cold = mn_cold_rows_new(cache->disk, store->resident.row_bytes);
    mn_cold_rows_refine(store->cold, store->count, allowed - MN_MIN(allowed, others));
    cache->range_bytes = others + mn_cold_rows_memory_bytes(store->cold);
    mn_cold_rows_put(store->cold, row);
}

/* Returns false if the disk lacks the row, and cannot take it. */
static bool spill(struct mn_row_cache *cache, struct store *store, struct mn_row *row) {
    if (row->stamp_and_link & MN_ROW_IS_DIRTY) {
        if (mn_row_disk_is_stalled(cache->disk, NULL)) return false;
        write_back(cache, store, row);
    }
    remove_resident(cache, store, row);
    cache->cold_bytes += bytes_for(store, 1);
    return true;
}

static bool is_too_large(const struct mn_row_cache *cache) {
    return cache->disk && cache->resident_count > 0 &&
           cache->bytes + cache->range_bytes > mn_row_pool_share(cache->pool);
}

/* The newest row fills the gap behind the hand, and so has a whole turn before it is judged. */
void mn_row_cache_make_room(struct mn_row_cache *cache) {
    for (size_t skipped = 0; is_too_large(cache) && skipped < MOST_SKIPPED_ROWS;) {
        struct store *store = cache->stores[cache->hand_store];
        if (!store || cache->hand_index >= store->resident.count) {
            cache->hand_store = (cache->hand_store + 1) % cache->store_count;
            cache->hand_index = 0;
            continue;
        }
        struct mn_row *row = mn_row_store_at(&store->resident, cache->hand_index++);
        if (cache->hand_index + ROWS_AHEAD < store->resident.count)
            __builtin_prefetch(mn_row_store_at(&store->resident, cache->hand_index + ROWS_AHEAD));
        if (row->stamp_and_link & MN_ROW_WAS_USED)
            row->stamp_and_link -= MN_ROW_WAS_USED;
        else
            skipped += !spill(cache, store, row);
    }
}

/* Pages have their rows in the order of a scan, so the latest would all share a few buckets. */
static void spill_newest(struct mn_row_cache *cache, struct store *store, size_t count) {
    while (count-- > 0 && store && store->resident.count > 0 && is_too_large(cache) &&
           spill(cache, store, mn_row_store_at(&store->resident, store->resident.count - 1)))
        continue;
}

/* From the disk to memory */

struct loading {
    struct mn_row_cache *cache;
    struct store *store;
    struct mn_row **rows;
    uint64_t ids[MN_ROWS_AT_ONCE];
    uint16_t places[MN_ROWS_AT_ONCE]; /* in `rows` */
    size_t loaded;
};

static void take_cold_row(void *context, size_t index, const void *copy) {
    struct loading *loading = context;
    struct store *store = loading->store;
    struct mn_row **row = &loading->rows[loading->places[index]];
    if ((*row = mn_row_store_find(&store->resident, loading->ids[index]))) return; /* a repeat */
    if (!(*row = add_resident(loading->cache, store, loading->ids[index]))) {
        mn_row_disk_fail(loading->cache->disk, "out of memory for rows from the disk");
        return;
    }
    struct mn_row head;
    memcpy(&head, copy, sizeof head);
    (*row)->stamp_and_link |= mn_row_stamp(&head) << MN_ROW_STAMP_SHIFT;
    memcpy((*row)->values, (const char *)copy + sizeof head,
           store->resident.row_values * sizeof(float));
    loading->cache->cold_bytes -= bytes_for(store, 1);
    loading->loaded++;
}

/* Fills the gaps in `rows` that the disk can, and returns how many. A step pulls a row and then
 * pushes it, and that is one use: so the first update of a row from the disk does not count. */
static size_t load_missing(struct mn_row_cache *cache, struct store *store, enum mn_row_use use,
                           const mn_row_id *ids, size_t count, struct mn_row **rows) {
    struct loading loading;
    loading.cache = cache;
    loading.store = store;
    loading.rows = rows;
    loading.loaded = 0;
    size_t missing = 0;
    for (size_t i = 0; i < count; i++) {
        if (!rows[i]) {
            loading.ids[missing] = ids[i];
            loading.places[missing++] = (uint16_t)i;
        } else if (use == MN_ROWS_READ || rows[i]->stamp_and_link & MN_ROW_IS_DIRTY) {
            rows[i]->stamp_and_link |= MN_ROW_WAS_USED;
        }
    }
    if (missing) mn_cold_rows_get(store->cold, loading.ids, missing, take_cold_row, &loading);
    return loading.loaded;
}

struct mn_row *mn_row_cache_find(struct mn_row_cache *cache, uint32_t index, uint64_t id) {
    struct store *store = cache->stores[index];
    struct mn_row *row = store ? mn_row_store_find(&store->resident, id) : NULL;
    if (store && store->cold) load_missing(cache, store, MN_ROWS_READ, &(mn_row_id){id}, 1, &row);
    return row;
}

void mn_row_finder_start(struct mn_row_finder *finder, struct mn_row_cache *cache, uint32_t store,
                         enum mn_row_use use, const mn_row_id *ids, size_t count,
                         size_t wanted_values) {
    finder->cache = cache;
    finder->store = store;
    finder->use = use;
    finder->ids = ids;
    finder->left = count;
    finder->found = finder->given = 0;
    finder->wanted_bytes =
        MN_MIN(sizeof(struct mn_row) + wanted_values * sizeof(float), MAX_PREFETCH_BYTES);
}

void mn_row_finder_end(struct mn_row_finder *finder) {
    if (finder->use == MN_ROWS_LOAD)
        spill_newest(finder->cache, finder->cache->stores[finder->store],
                     finder->found + MN_ROWS_AT_ONCE);
    mn_row_cache_make_room(finder->cache);
}

static void find_more(struct mn_row_finder *finder) {
    if (finder->found) mn_row_finder_end(finder);
    struct mn_row_cache *cache = finder->cache;
    struct store *store = cache->stores[finder->store];
    size_t most = MN_MIN(FOUND_BYTES / mn_row_bytes_for(cache->row_values[finder->store]) + 1,
                         MN_ROWS_AT_ONCE);
    finder->ids += finder->found;
    size_t count = finder->found = MN_MIN(finder->left, most), misses = 0;
    finder->left -= count;
    finder->given = 0;
    for (size_t i = 0; !store && i < count; i++) finder->rows[i] = NULL;
    if (!store) return;
    size_t hits = mn_row_store_find_many(&store->resident, finder->ids, count, finder->rows);
    if (store->cold)
        misses = load_missing(cache, store, finder->use, finder->ids, count, finder->rows);
    if (finder->use == MN_ROWS_LOAD) return;
    store->hits += hits;
    store->misses += misses;
}

struct mn_row *mn_row_finder_next(struct mn_row_finder *finder) {
    if (finder->given == finder->found) find_more(finder);
    size_t place = finder->given++, found = finder->found, bytes = finder->wanted_bytes;
    for (size_t i = place ? place + ROWS_AHEAD : 0; i <= place + ROWS_AHEAD && i < found; i++) {
        const char *row = (const char *)finder->rows[i];
        if (!row) continue;
        for (size_t at = LINE_BYTES; at < bytes; at += LINE_BYTES) __builtin_prefetch(row + at);
        __builtin_prefetch(row + bytes - 1);
    }
    if (finder->rows[place] || finder->use != MN_ROWS_LOAD) return finder->rows[place];
    const struct store *store = finder->cache->stores[finder->store];
    return store ? mn_row_store_find(&store->resident, finder->ids[place]) : NULL;
}

bool mn_row_cache_warm(const struct mn_row_cache *cache, uint32_t index, const mn_row_id *ids,
                       size_t count, struct mn_row_warmer *warmer) {
    const struct store *store = cache->stores[index];
    return !store || mn_row_warmer_add(warmer, &store->resident, ids, count);
}

void mn_row_cache_expect(const struct mn_row_cache *cache, uint32_t index, const mn_row_id *ids,
                         size_t count) {
    const struct store *store = cache->stores[index];
    if (!store || !store->cold || !mn_cold_rows_want_notice(store->cold)) return;
    for (size_t first = 0; first < count; first += MN_ROWS_AT_ONCE) {
        struct mn_row *rows[MN_ROWS_AT_ONCE];
        uint64_t missing[MN_ROWS_AT_ONCE];
        size_t some = MN_MIN(count - first, MN_ROWS_AT_ONCE), missing_count = 0;
        mn_row_store_find_many(&store->resident, ids + first, some, rows);
        for (size_t i = 0; i < some; i++)
            if (!rows[i]) missing[missing_count++] = ids[first + i];
        mn_cold_rows_expect(store->cold, missing, missing_count);
    }
}

/* Scans */

void mn_row_cache_scan(const struct mn_row_cache *cache, uint32_t index, uint64_t first_stamp,
                       struct mn_row_run *run) {
    const struct store *store = cache->stores[index];
    if (!store || store->count == 0) return;
    size_t limit = run->limit;
    /* As far in memory as the limit is likely to allow for both. */
    if (store->cold) run->limit = MN_MAX(limit * store->resident.count / store->count, 1);
    mn_row_store_scan(&store->resident, run);
    run->limit = limit;
    if (store->cold) {
        struct mn_row_run cold;
        mn_row_run_start(&cold, run->first, run->last, limit);
        mn_cold_rows_scan(store->cold, first_stamp, &cold);
        mn_row_run_merge(run, &cold);
    }
    if (first_stamp) mn_row_run_filter(run, first_stamp, MN_NO_STAMP);
}

static void sweep_both(struct mn_row_cache *cache, uint32_t index, uint64_t stamp) {
    struct store *store = cache->stores[index];
    size_t limit = MN_MIN(SWEPT_AT_ONCE, FOUND_BYTES / store->resident.row_bytes + 1);
    while (store->unswept >= limit) {
        struct mn_row_run run;
        mn_row_run_start(&run, store->swept, UINT64_MAX, limit);
        mn_row_cache_scan(cache, index, 0, &run);
        store->swept = run.last + 1;
        store->unswept -= MN_MAX(run.count, 1);
        mn_row_run_filter(&run, 0, stamp - 1);
        uint64_t ids[SWEPT_AT_ONCE];
        for (size_t i = 0; i < run.count; i++) ids[i] = run.rows[i]->id;
        for (size_t i = 0; i < run.count; i++) mn_row_cache_remove(cache, index, ids[i]);
        mn_row_run_release(&run);
    }
}

void mn_row_cache_sweep(struct mn_row_cache *cache, uint32_t index, size_t count, uint64_t stamp) {
    struct store *store = cache->stores[index];
    if (!store || stamp == 0) return;
    count = MN_MIN(count, store->count);
    if (store->cold) {
        store->unswept += count;
        sweep_both(cache, index, stamp);
        return;
    }
    /* It steps over the new row that fills a gap. */
    for (; count > 0 && store->count > 0; count--) {
        if (store->swept >= store->count) store->swept = 0;
        const struct mn_row *row = mn_row_store_at(&store->resident, (uint32_t)store->swept++);
        if (store->swept + ROWS_AHEAD < store->count)
            __builtin_prefetch(
                mn_row_store_at(&store->resident, (uint32_t)store->swept + ROWS_AHEAD));
        if (mn_row_stamp(row) < stamp) mn_row_cache_remove(cache, index, row->id);
    }
}

void mn_row_cache_measure(const struct mn_row_cache *cache, uint32_t index, Mn__TableState *state) {
    const struct store *store = cache->stores[index];
    if (!store) return;
    state->rows += store->count;
    state->memory_bytes += store->resident.bytes;
    state->bytes += store->resident.bytes + bytes_for(store, store->count - store->resident.count);
    state->hits += store->hits;
    state->misses += store->misses;
    state->evictions += store->removals;
}

uint64_t mn_row_cache_cold_bytes(const struct mn_row_cache *cache) {
    return cache->cold_bytes;
}
