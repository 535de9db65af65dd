#include "server/helpers.h"

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>

#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"
#include "proto/message.h"

enum {
    MOST_HELPERS = 7, /* by then the memory is the limit */
    BYTES_PER_THREAD = 2 << 20,
};

struct mn_helpers {
    pthread_mutex_t lock;
    pthread_cond_t has_items, is_done;
    pthread_t threads[MOST_HELPERS];
    size_t count;
    const struct mn_errand *errand; /* NULL between errands */
    size_t taken, running;
    bool is_closing;
};

static bool has_items(const struct mn_helpers *helpers) {
    return helpers->errand && helpers->taken < helpers->errand->item_count;
}

/* Called with the lock. */
static void work(struct mn_helpers *helpers, float *scratch) {
    while (has_items(helpers)) {
        const struct mn_errand *errand = helpers->errand;
        size_t item = helpers->taken++;
        helpers->running++;
        pthread_mutex_unlock(&helpers->lock);
        errand->run(errand->context, item, scratch);
        pthread_mutex_lock(&helpers->lock);
        helpers->running--;
    }
    if (helpers->running == 0) pthread_cond_signal(&helpers->is_done);
}

static void *help(void *context) {
    struct mn_helpers *helpers = context;
    float *scratch = mn_alloc(MN_BATCH_BYTES, 1);
    mn_flush_subnormals();
    pthread_mutex_lock(&helpers->lock);
    while (!helpers->is_closing) {
        work(helpers, scratch);
        if (!helpers->is_closing) pthread_cond_wait(&helpers->has_items, &helpers->lock);
    }
    pthread_mutex_unlock(&helpers->lock);
    free(scratch);
    return NULL;
}

struct mn_helpers *mn_helpers_new(void) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) < 2) return NULL;
    struct mn_helpers *helpers = mn_alloc(1, sizeof *helpers);
    pthread_mutex_init(&helpers->lock, NULL);
    pthread_cond_init(&helpers->has_items, NULL);
    pthread_cond_init(&helpers->is_done, NULL);
    size_t wanted = MN_MIN((size_t)CPU_COUNT(&cores) - 1, MOST_HELPERS);
    while (helpers->count < wanted &&
           pthread_create(&helpers->threads[helpers->count], NULL, help, helpers) == 0)
        helpers->count++;
    return helpers;
}

void mn_helpers_free(struct mn_helpers *helpers) {
    if (!helpers) return;
    pthread_mutex_lock(&helpers->lock);
    helpers->is_closing = true;
    pthread_cond_broadcast(&helpers->has_items);
    pthread_mutex_unlock(&helpers->lock);
    for (size_t i = 0; i < helpers->count; i++) pthread_join(helpers->threads[i], NULL);
    pthread_cond_destroy(&helpers->has_items);
    pthread_cond_destroy(&helpers->is_done);
    pthread_mutex_destroy(&helpers->lock);
    free(helpers);
}

void mn_helpers_run(struct mn_helpers *helpers, const struct mn_errand *errand) {
    size_t threads = MN_MIN(errand->bytes / BYTES_PER_THREAD, errand->item_count);
    if (!helpers || threads < 2) {
        for (size_t item = 0; item < errand->item_count; item++)
            errand->run(errand->context, item, errand->scratch);
        return;
    }
    pthread_mutex_lock(&helpers->lock);
    helpers->errand = errand;
    helpers->taken = 0;
    for (size_t i = 0; i < MN_MIN(threads - 1, helpers->count); i++)
        pthread_cond_signal(&helpers->has_items);
    work(helpers, errand->scratch);
    while (helpers->running > 0) pthread_cond_wait(&helpers->is_done, &helpers->lock);
    helpers->errand = NULL;
    pthread_mutex_unlock(&helpers->lock);
}
