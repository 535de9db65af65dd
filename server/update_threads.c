#include "server/update_threads.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/thread_pool.h"
#include "proto/message.h"

enum {
    MOST_THREADS = 8, /* by then the memory is the limit */
    BYTES_PER_THREAD = 2 << 20,
};

struct mn_update_threads {
    struct mn_thread_pool *pool;
    float *scratch[MOST_THREADS]; /* but for thread 0, whose scratch comes with the work */
    const struct mn_update_work *work;
    atomic_bool is_taken;
};

struct mn_update_threads *mn_update_threads_new(void) {
    int count = MN_MIN(mn_core_count(), MOST_THREADS);
    if (count < 2) return NULL;
    struct mn_update_threads *threads = mn_alloc(1, sizeof *threads);
    for (int i = 1; i < count; i++) threads->scratch[i] = mn_alloc(MN_BATCH_BYTES, 1);
    threads->pool = mn_thread_pool_new(count, MN_IDLE_SLEEPS, mn_flush_subnormals);
    return threads;
}

void mn_update_threads_free(struct mn_update_threads *threads) {
    if (!threads) return;
    mn_thread_pool_free(threads->pool);
    for (int i = 1; i < MOST_THREADS; i++) free(threads->scratch[i]);
    free(threads);
}

static void run_item(void *context, size_t item, int thread) {
    const struct mn_update_threads *threads = context;
    const struct mn_update_work *work = threads->work;
    work->run(work->context, item, thread ? threads->scratch[thread] : work->scratch);
}

void mn_update_threads_run(struct mn_update_threads *threads, const struct mn_update_work *work) {
    int count = (int)MN_MIN(work->bytes / BYTES_PER_THREAD, MOST_THREADS);
    if (!threads || count < 2 || atomic_exchange(&threads->is_taken, true)) {
        for (size_t item = 0; item < work->item_count; item++)
            work->run(work->context, item, work->scratch);
        return;
    }
    threads->work = work;
    mn_thread_pool_each(threads->pool, work->item_count, count, run_item, threads);
    threads->is_taken = false;
}
