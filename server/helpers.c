#include "server/helpers.h"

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

struct mn_helpers {
    struct mn_thread_pool *pool;
    float *scratch[MOST_THREADS]; /* but for thread 0, whose scratch comes with the errand */
    const struct mn_errand *errand;
};

struct mn_helpers *mn_helpers_new(void) {
    int threads = MN_MIN(mn_core_count(), MOST_THREADS);
    if (threads < 2) return NULL;
    struct mn_helpers *helpers = mn_alloc(1, sizeof *helpers);
    for (int i = 1; i < threads; i++) helpers->scratch[i] = mn_alloc(MN_BATCH_BYTES, 1);
    helpers->pool = mn_thread_pool_new(threads, MN_IDLE_SLEEPS, mn_flush_subnormals);
    return helpers;
}

void mn_helpers_free(struct mn_helpers *helpers) {
    if (!helpers) return;
    mn_thread_pool_free(helpers->pool);
    for (int i = 1; i < MOST_THREADS; i++) free(helpers->scratch[i]);
    free(helpers);
}

static void run_item(void *context, size_t item, int thread) {
    const struct mn_helpers *helpers = context;
    const struct mn_errand *errand = helpers->errand;
    errand->run(errand->context, item, thread ? helpers->scratch[thread] : errand->scratch);
}

void mn_helpers_run(struct mn_helpers *helpers, const struct mn_errand *errand) {
    int threads = (int)MN_MIN(errand->bytes / BYTES_PER_THREAD, MOST_THREADS);
    if (!helpers || threads < 2) {
        for (size_t item = 0; item < errand->item_count; item++)
            errand->run(errand->context, item, errand->scratch);
        return;
    }
    helpers->errand = errand;
    mn_thread_pool_each(helpers->pool, errand->item_count, threads, run_item, helpers);
}
