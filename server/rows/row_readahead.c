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
    WANTED_US = 100000,
};

struct mn_row_readahead {
    struct mn_row_file *file;
    _Atomic int64_t wanted_until_us;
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

void mn_row_readahead_observe(struct mn_row_readahead *readahead, int64_t started_us) {
    static _Thread_local long known_faults;
    int64_t now_us = mn_now_us();
    struct rusage usage;
    if (now_us - started_us < FASTEST_DISK_US || getrusage(RUSAGE_THREAD, &usage) != 0) return;
    if (usage.ru_majflt != known_faults) readahead->wanted_until_us = now_us + WANTED_US;
    known_faults = usage.ru_majflt;
}

bool mn_row_readahead_is_wanted(const struct mn_row_readahead *readahead) {
    int64_t until_us = readahead->wanted_until_us;
    return until_us && mn_now_us() < until_us;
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
        mn_row_readahead_observe(readahead, started_us);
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
