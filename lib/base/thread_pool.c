#include "lib/base/thread_pool.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

enum {
    LEAST_SHARE_FLOATS = 1 << 14,
    /* Waking a sleeper takes tens of microseconds, so an idle helper first looks for work for this
     * long, yielding its core to anything else that wants it. */
    HELPER_PATIENCE_US = 400,
    /* The caller does not yield, since it could lose the core for a whole time slice. */
    CALLER_PATIENCE_US = 150,
    LINE_BYTES = 64,
};

/* A thread takes its own shares from the front, so that it tends to find in its cache what it wrote
 * in the op before, and then others' from the back. */
struct member {
    _Atomic uint64_t shares; /* the first in the high half, and the end in the low */
    struct mn_thread_pool *pool;
    pthread_t thread;
    bool is_started;
    char padding[LINE_BYTES];
};

struct mn_thread_pool {
    int size;
    enum mn_idling idling;
    void (*prepare)(void);
    struct member *members;

    /* Read only by a thread that holds a share, and so cannot change under it. */
    mn_share_function *run;
    const void *context;
    int64_t count;
    int share_count;

    char padding[LINE_BYTES];
    atomic_int round, sleeping_helpers;
    atomic_bool is_closing;
    char more_padding[LINE_BYTES];
    atomic_int unfinished;
    atomic_bool caller_sleeps;
};

static void sleep_while(atomic_int *word, int value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

static void wake(atomic_int *word, int threads) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, threads, NULL, NULL, 0);
}

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

/* Returns -1 if the member has none left. */
static int take_share(struct member *member, bool from_front) {
    uint64_t shares = member->shares, rest;
    uint32_t first, end;
    do {
        first = (uint32_t)(shares >> 32), end = (uint32_t)shares;
        if (first == end) return -1;
        rest = from_front ? shares + (UINT64_C(1) << 32) : shares - 1;
    } while (!atomic_compare_exchange_weak(&member->shares, &shares, rest));
    return (int)(from_front ? first : end - 1);
}

static struct mn_share share_at(int64_t count, int shares, int index, int thread) {
    return (struct mn_share){count * index / shares, count * (index + 1) / shares, index, thread};
}

static void work(struct mn_thread_pool *pool, int thread) {
    for (int i = 0; i < pool->size; i++) {
        struct member *owner = &pool->members[(thread + i) % pool->size];
        for (int index; (index = take_share(owner, i == 0)) >= 0;) {
            pool->run(pool->context, share_at(pool->count, pool->share_count, index, thread));
            if (--pool->unfinished == 0 && pool->caller_sleeps) wake(&pool->unfinished, 1);
        }
    }
}

static void await_round(struct mn_thread_pool *pool, int seen) {
    int64_t end_us = mn_now_us() + HELPER_PATIENCE_US;
    for (; pool->idling == MN_IDLE_SPINS && mn_now_us() < end_us; sched_yield())
        if (pool->round != seen) return;
    pool->sleeping_helpers++;
    sleep_while(&pool->round, seen);
    pool->sleeping_helpers--;
}

static void *help(void *context) {
    struct member *member = context;
    struct mn_thread_pool *pool = member->pool;
    if (pool->prepare) pool->prepare();
    for (;;) {
        int round = pool->round;
        if (pool->is_closing) return NULL;
        work(pool, (int)(member - pool->members));
        await_round(pool, round);
    }
}

static void await_shares(struct mn_thread_pool *pool) {
    if (pool->unfinished == 0) return;
    int64_t end_us = mn_now_us() + CALLER_PATIENCE_US;
    for (; pool->idling == MN_IDLE_SPINS && mn_now_us() < end_us; relax())
        if (pool->unfinished == 0) return;
    pool->caller_sleeps = true;
    for (int left; (left = pool->unfinished) != 0;) sleep_while(&pool->unfinished, left);
    pool->caller_sleeps = false;
}

void mn_thread_pool_divide(struct mn_thread_pool *pool, int64_t count, int shares,
                           mn_share_function *run, const void *context) {
    shares = (int)MN_MIN(shares, count);
    if (shares <= 1 || pool->size == 1) {
        for (int i = 0; i < shares; i++) run(context, share_at(count, shares, i, 0));
        return;
    }
    pool->run = run;
    pool->context = context;
    pool->count = count;
    pool->unfinished = pool->share_count = shares;
    for (int i = 0; i < pool->size; i++) {
        struct mn_share own = share_at(shares, pool->size, i, i);
        pool->members[i].shares = (uint64_t)own.first << 32 | (uint64_t)own.end;
    }
    pool->round++;
    if (pool->sleeping_helpers) wake(&pool->round, shares - 1);
    work(pool, 0);
    await_shares(pool);
}

struct items {
    mn_item_function *run;
    void *context;
    size_t count;
    atomic_size_t *next;
};

static void take_items(const void *context, struct mn_share share) {
    const struct items *items = context;
    for (size_t item; (item = (*items->next)++) < items->count;)
        items->run(items->context, item, share.thread);
}

void mn_thread_pool_each(struct mn_thread_pool *pool, size_t count, int threads,
                         mn_item_function *run, void *context) {
    atomic_size_t next = 0;
    mn_thread_pool_divide(pool, (int64_t)count, MN_MAX(MN_MIN(threads, pool->size), 1), take_items,
                          &(struct items){run, context, count, &next});
}

int mn_shares_for(int threads, int64_t floats) {
    int64_t most = threads == 1 ? 1 : (int64_t)threads * MN_SHARES_PER_THREAD;
    return (int)MN_MAX(MN_MIN(floats / LEAST_SHARE_FLOATS, most), 1);
}

/* A helper that cannot start only leaves its shares to the others. */
struct mn_thread_pool *mn_thread_pool_new(int threads, enum mn_idling idling,
                                          void (*prepare)(void)) {
    struct mn_thread_pool *pool = mn_alloc(1, sizeof *pool);
    pool->size = threads;
    pool->idling = idling;
    pool->prepare = prepare;
    pool->members = mn_alloc((size_t)threads, sizeof *pool->members);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (int i = 1; i < threads; i++) {
        struct member *member = &pool->members[i];
        member->pool = pool;
        member->is_started = pthread_create(&member->thread, NULL, help, member) == 0;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool;
}

void mn_thread_pool_free(struct mn_thread_pool *pool) {
    if (!pool) return;
    pool->is_closing = true;
    pool->round++;
    wake(&pool->round, INT_MAX);
    for (int i = 1; i < pool->size; i++)
        if (pool->members[i].is_started) pthread_join(pool->members[i].thread, NULL);
    free(pool->members);
    free(pool);
}
