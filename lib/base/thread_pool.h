/* Threads that share work with their caller. Work is cut into shares that follow from its size
 * alone, and any thread may take any share. The caller thus never waits for a thread that has not
 * begun, as an OpenMP barrier would whenever another process has that thread's core.
 *
 * A pool has one caller at a time, and its threads take no signals. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct mn_thread_pool;

/* What a thread does when it runs out of work. Spinning for a moment first suits work that comes in
 * bursts microseconds apart. */
enum mn_idling { MN_IDLE_SLEEPS, MN_IDLE_SPINS };

/* The caller is thread 0 of `threads`. Each of the others first calls `prepare`, if it is given. */
struct mn_thread_pool *mn_thread_pool_new(int threads, enum mn_idling idling,
                                          void (*prepare)(void));
void mn_thread_pool_free(struct mn_thread_pool *pool); /* accepts NULL */

struct mn_share {
    int64_t first, end;
    int index;  /* among the shares; partial sums belong to this, for the same bits in every run */
    int thread; /* that runs it; for scratch space only */
};

typedef void mn_share_function(const void *context, struct mn_share share);

/* Cuts `count` items into `shares` even shares, or `count` if that is less, and returns when all
 * have been run. */
void mn_thread_pool_divide(struct mn_thread_pool *pool, int64_t count, int shares,
                           mn_share_function *run, const void *context);

typedef void mn_item_function(void *context, size_t item, int thread);

/* For items of uneven cost: at most `threads` threads take them one by one, in order. */
void mn_thread_pool_each(struct mn_thread_pool *pool, size_t count, int threads,
                         mn_item_function *run, void *context);

/* How many shares suit a light pass over this many floats. */
int mn_shares_for(int threads, int64_t floats);

enum { MN_SHARES_PER_THREAD = 8 };
