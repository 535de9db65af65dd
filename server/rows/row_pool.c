#include "server/rows/row_pool.h"

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "server/rows/prefaulter.h"
#include "server/rows/row_disk.h"

enum {
    FIRST_REGION_BYTES = 1 << 20,
    MAX_REGION_BYTES = 1 << 30,
    PREFAULTED_REGION_BYTES = 32 << 20, /* a smaller table is not worth a thread */
    LINE_BYTES = 64,
    KEPT_SPARE_BYTES = 8 << 20, /* with their pages, since the next cut will want them */
    LIMIT_FOR_SPARE_BYTE = 64,
    LIMIT_FOR_BUFFER_BYTE = 8,
    LEAST_BUFFER_BYTES = 2 << 20,
    TRIMMED_AT_ONCE = 64,
};

struct region {
    char *start;
    size_t bytes;
};

/* The blocks of one size that were given back. The first `trimmed` have no pages. */
struct spares {
    size_t block_bytes;
    void **blocks;
    size_t count, trimmed;
};

struct mn_row_pool {
    pthread_mutex_t lock;
    struct region *regions;
    size_t region_count, used_bytes; /* of the last */
    struct mn_prefaulter *prefaulter;
    struct spares *spares;
    size_t size_count;
    _Atomic size_t bytes;
    size_t limit_bytes;

    struct mn_row_disk *disk;
    const char *folder;
    size_t held_bytes, most_held_bytes;
    bool has_refused_buffer;
    size_t cache_count, share_bytes;
    _Atomic size_t most_used_bytes; /* by one cache, ever */
};

struct mn_row_pool *mn_row_pool_new(void) {
    struct mn_row_pool *pool = mn_alloc(1, sizeof *pool);
    pthread_mutex_init(&pool->lock, NULL);
    pool->limit_bytes = pool->share_bytes = SIZE_MAX;
    return pool;
}

void mn_row_pool_free(struct mn_row_pool *pool) {
    if (!pool) return;
    mn_row_disk_free(pool->disk);
    mn_prefaulter_free(pool->prefaulter);
    for (size_t i = 0; i < pool->region_count; i++)
        mn_pages_free(pool->regions[i].start, pool->regions[i].bytes);
    for (size_t i = 0; i < pool->size_count; i++) free(pool->spares[i].blocks);
    free(pool->regions);
    free(pool->spares);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void mn_row_pool_spill_to(struct mn_row_pool *pool, const char *folder) {
    assert(!pool->disk && pool->cache_count == 0);
    pool->disk = mn_row_disk_new(folder);
    pool->folder = folder;
}

const char *mn_row_pool_folder(const struct mn_row_pool *pool) {
    return pool->folder;
}

struct mn_row_disk *mn_row_pool_disk(const struct mn_row_pool *pool) {
    return pool->disk;
}

static void divide(struct mn_row_pool *pool) {
    size_t for_buffers = MN_MIN(pool->most_held_bytes, pool->limit_bytes / LIMIT_FOR_BUFFER_BYTE);
    pool->share_bytes = (pool->limit_bytes - for_buffers) / MN_MAX(pool->cache_count, 1);
}

void mn_row_pool_set_limit(struct mn_row_pool *pool, size_t bytes) {
    pool->limit_bytes = bytes;
    divide(pool);
}

void mn_row_pool_join(struct mn_row_pool *pool) {
    pool->cache_count++;
    divide(pool);
}

void mn_row_pool_leave(struct mn_row_pool *pool) {
    pool->cache_count--;
    divide(pool);
}

size_t mn_row_pool_share(const struct mn_row_pool *pool) {
    return pool->share_bytes;
}

void mn_row_pool_note_use(struct mn_row_pool *pool, size_t bytes) {
    size_t most = pool->most_used_bytes;
    while (most < bytes && !atomic_compare_exchange_weak(&pool->most_used_bytes, &most, bytes))
        continue;
}

bool mn_row_pool_needs_disk(const struct mn_row_pool *pool) {
    return pool->disk && (mn_row_disk_is_used(pool->disk) || pool->has_refused_buffer ||
                          pool->most_used_bytes > pool->share_bytes - pool->share_bytes / 16);
}

bool mn_row_pool_hold(struct mn_row_pool *pool, size_t bytes, bool insists) {
    pthread_mutex_lock(&pool->lock);
    size_t allowed = MN_MAX(pool->limit_bytes / LIMIT_FOR_BUFFER_BYTE, LEAST_BUFFER_BYTES);
    bool fits = pool->disk ? insists || pool->held_bytes + bytes <= allowed
                           : pool->bytes + bytes <= pool->limit_bytes;
    pool->has_refused_buffer |= !fits;
    if (fits) {
        pool->bytes += bytes;
        pool->held_bytes += bytes;
        pool->most_held_bytes = MN_MAX(pool->most_held_bytes, pool->held_bytes);
    }
    pthread_mutex_unlock(&pool->lock);
    return fits;
}

void mn_row_pool_let_go(struct mn_row_pool *pool, size_t bytes) {
    pthread_mutex_lock(&pool->lock);
    pool->bytes -= bytes;
    pool->held_bytes -= bytes;
    pthread_mutex_unlock(&pool->lock);
}

size_t mn_row_pool_limit(const struct mn_row_pool *pool) {
    return pool->limit_bytes;
}

size_t mn_row_pool_bytes(const struct mn_row_pool *pool) {
    return pool->bytes;
}

static struct spares *spares_of(struct mn_row_pool *pool, size_t bytes) {
    for (size_t i = 0; i < pool->size_count; i++)
        if (pool->spares[i].block_bytes == bytes) return &pool->spares[i];
    MN_APPEND(pool->spares, pool->size_count, (struct spares){.block_bytes = bytes});
    return &pool->spares[pool->size_count - 1];
}

static void *cut_block(struct mn_row_pool *pool, size_t bytes) {
    size_t last_bytes = pool->region_count ? pool->regions[pool->region_count - 1].bytes : 0;
    if (pool->used_bytes + bytes > last_bytes) {
        size_t size = MN_MIN(MN_MAX(2 * last_bytes, FIRST_REGION_BYTES), MAX_REGION_BYTES);
        struct region region = {.bytes = MN_MAX(size, bytes)};
        struct mn_error err;
        region.start = mn_pages_new(region.bytes, "rows", &err);
        if (!region.start) return NULL;
        MN_APPEND(pool->regions, pool->region_count, region);
        pool->used_bytes = 0;
        if (!pool->prefaulter && region.bytes >= PREFAULTED_REGION_BYTES)
            pool->prefaulter = mn_prefaulter_new();
    }
    struct region last = pool->regions[pool->region_count - 1];
    char *block = last.start + pool->used_bytes;
    size_t allowed = pool->limit_bytes - MN_MIN(pool->limit_bytes, pool->bytes);
    if (allowed > bytes)
        mn_prefaulter_follow(pool->prefaulter, block + bytes,
                             block + MN_MIN(last.bytes - pool->used_bytes, allowed));
    pool->used_bytes += mn_round_up(bytes, LINE_BYTES);
    return block;
}

static void *take(struct mn_row_pool *pool, size_t bytes) {
    if (!pool->disk && pool->bytes + bytes > pool->limit_bytes) return NULL;
    struct spares *spares = spares_of(pool, bytes);
    void *block = spares->count ? spares->blocks[--spares->count] : cut_block(pool, bytes);
    spares->trimmed = MN_MIN(spares->trimmed, spares->count);
    if (block) pool->bytes += bytes;
    return block;
}

void *mn_row_pool_take(struct mn_row_pool *pool, size_t bytes) {
    pthread_mutex_lock(&pool->lock);
    void *block = take(pool, bytes);
    pthread_mutex_unlock(&pool->lock);
    return block;
}

void mn_row_pool_give(struct mn_row_pool *pool, void *block, size_t bytes) {
    pthread_mutex_lock(&pool->lock);
    struct spares *spares = spares_of(pool, bytes);
    if (spares->count == 0 || spares->count == mn_room_for(spares->count))
        spares->blocks =
            mn_resize(spares->blocks, mn_room_for(spares->count + 1), sizeof *spares->blocks);
    spares->blocks[spares->count++] = block;
    pool->bytes -= bytes;
    pthread_mutex_unlock(&pool->lock);
}

bool mn_row_pool_trim(struct mn_row_pool *pool) {
    size_t done = 0, kept = MN_MIN(KEPT_SPARE_BYTES, pool->limit_bytes / LIMIT_FOR_SPARE_BYTE);
    for (size_t i = 0; i < pool->size_count; i++) {
        struct spares *spares = &pool->spares[i];
        while ((spares->count - spares->trimmed) * spares->block_bytes > kept) {
            if (done++ == TRIMMED_AT_ONCE) return true;
            char *block = spares->blocks[spares->trimmed++];
            size_t page = (size_t)sysconf(_SC_PAGESIZE), lead = -(uintptr_t)block % page;
            if (lead + page <= spares->block_bytes)
                madvise(block + lead, (spares->block_bytes - lead) / page * page, MADV_DONTNEED);
        }
    }
    return false;
}
