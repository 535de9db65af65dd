#include "server/rows/row_readahead.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

enum {
    THREADS = 16,
    WAITING_KEYS = 16384,
    FASTEST_DISK_US = 20,
    /* A wait for the disk takes as long as so many look-ups in the page cache. */
    WAIT_IN_LOOKUPS = 64,
    WANTED_CREDIT = 4 * WAIT_IN_LOOKUPS,
    MOST_CREDIT = 8192,
    BLOCKS_IN_PAGE = 8,
};

struct mn_row_readahead {
    struct mn_row_file *file;
    _Atomic long credit; /* what reading ahead would have saved lately, in look-ups */
    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t threads[THREADS];
    size_t thread_count;
    struct mn_row_key *keys; /* a ring; NULL until the threads are started */
    size_t first, count;
    bool is_closing;
};

struct mn_row_readahead *mn_row_readahead_new(struct mn_row_file *file) {
    struct mn_row_readahead *readahead = mn_alloc(1, sizeof *readahead);
    readahead->file = file;
    pthread_mutex_init(&readahead->lock, NULL);
    pthread_cond_init(&readahead->wake, NULL);
    return readahead;
}

void mn_row_readahead_free(struct mn_row_readahead *readahead) {
    if (!readahead) return;
    pthread_mutex_lock(&readahead->lock);
    readahead->is_closing = true;
    pthread_cond_broadcast(&readahead->wake);
    pthread_mutex_unlock(&readahead->lock);
    for (size_t i = 0; i < readahead->thread_count; i++) pthread_join(readahead->threads[i], NULL);
    free(readahead->keys);
    free(readahead);
}

/* A write to a new page of the file is a major fault too, though it reads nothing. */
static long count_waits(bool are_writes) {
    static _Thread_local struct rusage known;
    struct rusage usage;
    if (getrusage(RUSAGE_THREAD, &usage) != 0) return 0;
    long waits = are_writes ? (usage.ru_inblock - known.ru_inblock) / BLOCKS_IN_PAGE
                            : usage.ru_majflt - known.ru_majflt;
    known = usage;
    return waits;
}

/* Threads may undo one another's changes, which is close enough. */
void mn_row_readahead_observe(struct mn_row_readahead *readahead, int64_t started_us, size_t rows,
                              bool are_writes) {
    long waits = mn_now_us() - started_us < FASTEST_DISK_US ? 0 : count_waits(are_writes);
    long before = readahead->credit, after = before + waits * WAIT_IN_LOOKUPS - (long)rows;
    if (before > 0 || after > 0) readahead->credit = MN_MIN(MN_MAX(after, 0), MOST_CREDIT);
}

bool mn_row_readahead_is_wanted(const struct mn_row_readahead *readahead) {
    return readahead->credit >= WANTED_CREDIT;
}

static void *work(void *context) {
    struct mn_row_readahead *readahead = context;
    pthread_mutex_lock(&readahead->lock);
    while (!readahead->is_closing) {
        if (readahead->count == 0) {
            pthread_cond_wait(&readahead->wake, &readahead->lock);
            continue;
        }
        struct mn_row_key key = readahead->keys[readahead->first++ % WAITING_KEYS];
        readahead->count--;
        pthread_mutex_unlock(&readahead->lock);
        int64_t started_us = mn_now_us();
        struct mn_row_reading reading = mn_row_reading_begin(readahead->file);
        const volatile char *row = mn_row_reading_get(&reading, key);
        if (row) (void)*row; /* a wide one has pages of its own */
        struct mn_error err; /* whoever needs the row will meet it too */
        mn_row_reading_end(&reading, &err);
        mn_row_readahead_observe(readahead, started_us, 1, false);
        pthread_mutex_lock(&readahead->lock);
    }
    pthread_mutex_unlock(&readahead->lock);
    return NULL;
}

void mn_row_readahead_ask(struct mn_row_readahead *readahead, const struct mn_row_key *keys,
                          size_t count) {
    pthread_mutex_lock(&readahead->lock);
    if (!readahead->keys) {
        readahead->keys = mn_alloc(WAITING_KEYS, sizeof *keys);
        while (readahead->thread_count < THREADS &&
               pthread_create(&readahead->threads[readahead->thread_count], NULL, work,
                              readahead) == 0)
            readahead->thread_count++;
    }
    for (size_t i = 0; i < count && readahead->count < WAITING_KEYS; i++)
        readahead->keys[(readahead->first + readahead->count++) % WAITING_KEYS] = keys[i];
    pthread_cond_broadcast(&readahead->wake);
    pthread_mutex_unlock(&readahead->lock);
}
