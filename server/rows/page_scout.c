#include "server/rows/page_scout.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include "lib/base/memory.h"

enum { PAGE_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20, LEAD_BYTES = 6 * HUGE_PAGE_BYTES };

struct mn_page_scout {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    char *reached, *next, *end;
    bool is_closing;
};

static bool has_work(const struct mn_page_scout *scout) {
    return scout->next && scout->end - scout->next >= HUGE_PAGE_BYTES &&
           scout->next - scout->reached < LEAD_BYTES;
}

static void *work(void *context) {
    struct mn_page_scout *scout = context;
    pthread_mutex_lock(&scout->lock);
    while (!scout->is_closing) {
        if (!has_work(scout)) {
            pthread_cond_wait(&scout->wake, &scout->lock);
            continue;
        }
        char *page = scout->next;
        scout->next += HUGE_PAGE_BYTES;
        pthread_mutex_unlock(&scout->lock);
        /* A write that changes nothing, since the user may have caught up. MADV_POPULATE_WRITE
         * would keep every other thread from mapping memory meanwhile. */
        for (size_t at = 0; at < HUGE_PAGE_BYTES; at += PAGE_BYTES)
            atomic_fetch_or_explicit((volatile atomic_char *)(page + at), 0, memory_order_relaxed);
        pthread_mutex_lock(&scout->lock);
    }
    pthread_mutex_unlock(&scout->lock);
    return NULL;
}

struct mn_page_scout *mn_page_scout_new(void) {
    struct mn_page_scout *scout = mn_alloc(1, sizeof *scout);
    *scout =
        (struct mn_page_scout){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    if (pthread_create(&scout->thread, NULL, work, scout) == 0) return scout;
    free(scout);
    return NULL;
}

void mn_page_scout_free(struct mn_page_scout *scout) {
    if (!scout) return;
    pthread_mutex_lock(&scout->lock);
    scout->is_closing = true;
    pthread_cond_signal(&scout->wake);
    pthread_mutex_unlock(&scout->lock);
    pthread_join(scout->thread, NULL);
    free(scout);
}

void mn_page_scout_follow(struct mn_page_scout *scout, char *reached, char *end) {
    if (!scout) return;
    /* Two threads that fault on one page both pay for it, so the very next is left to the user. */
    size_t gap = -(uintptr_t)reached % HUGE_PAGE_BYTES + HUGE_PAGE_BYTES;
    char *first = reached + MN_MIN(gap, (size_t)(end - reached));
    pthread_mutex_lock(&scout->lock);
    if (end != scout->end || scout->next < first) scout->next = first;
    scout->reached = reached;
    scout->end = end;
    if (has_work(scout)) pthread_cond_signal(&scout->wake);
    pthread_mutex_unlock(&scout->lock);
}
