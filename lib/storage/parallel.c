#include "lib/storage/parallel.h"

#include <stdatomic.h>

#include "lib/base/memory.h"
#include "lib/base/thread_pool.h"

enum { MOST_THREADS = 8 };

struct transfers {
    mn_parallel_work *work;
    void *context;
    atomic_int code;
    struct mn_error *err;
};

static void transfer(void *context, size_t index, int thread) {
    struct transfers *all = context;
    struct mn_error err;
    (void)thread;
    if (all->code != MN_OK) return;
    int code = all->work(all->context, index, &err), none = MN_OK;
    if (code != MN_OK && atomic_compare_exchange_strong(&all->code, &none, code)) *all->err = err;
}

int mn_parallel_each(size_t count, mn_parallel_work *work, void *context, struct mn_error *err) {
    struct transfers all = {.work = work, .context = context, .err = err};
    int threads = (int)MN_MIN(MN_MAX(count, 1), MOST_THREADS);
    struct mn_thread_pool *pool = mn_thread_pool_new(threads, MN_IDLE_SLEEPS, NULL);
    mn_thread_pool_each(pool, count, threads, transfer, &all);
    mn_thread_pool_free(pool);
    return all.code;
}
