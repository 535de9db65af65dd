#include "server/rows/prefaulter.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#include "lib/base/background.h"
#include "lib/base/memory.h"

enum { PAGE_BYTES = 4096, HUGE_PAGE_BYTES = 2 << 20, LEAD_BYTES = 6 * HUGE_PAGE_BYTES };

struct mn_prefaulter {
    struct mn_background background;
    char *reached, *next, *end;
};

static bool has_work(const struct mn_prefaulter *prefaulter) {
    return prefaulter->next && prefaulter->end - prefaulter->next >= HUGE_PAGE_BYTES &&
           prefaulter->next - prefaulter->reached < LEAD_BYTES;
}

static void *work(void *context) {
    struct mn_prefaulter *prefaulter = context;
    pthread_mutex_lock(&prefaulter->background.lock);
    while (!prefaulter->background.is_closing) {
        if (!has_work(prefaulter)) {
            pthread_cond_wait(&prefaulter->background.wake, &prefaulter->background.lock);
            continue;
        }
        char *page = prefaulter->next;
        prefaulter->next += HUGE_PAGE_BYTES;
        pthread_mutex_unlock(&prefaulter->background.lock);
        /* A write that changes nothing, since the user may have caught up. MADV_POPULATE_WRITE
         * would keep every other thread from mapping memory meanwhile. */
        for (size_t at = 0; at < HUGE_PAGE_BYTES; at += PAGE_BYTES)
            atomic_fetch_or_explicit((volatile atomic_char *)(page + at), 0, memory_order_relaxed);
        pthread_mutex_lock(&prefaulter->background.lock);
    }
    pthread_mutex_unlock(&prefaulter->background.lock);
    return NULL;
}

struct mn_prefaulter *mn_prefaulter_new(void) {
    struct mn_prefaulter *prefaulter = mn_alloc(1, sizeof *prefaulter);
    if (mn_background_start(&prefaulter->background, work, prefaulter)) return prefaulter;
    free(prefaulter);
    return NULL;
}

void mn_prefaulter_free(struct mn_prefaulter *prefaulter) {
    if (prefaulter) mn_background_stop(&prefaulter->background);
    free(prefaulter);
}

void mn_prefaulter_follow(struct mn_prefaulter *prefaulter, char *reached, char *end) {
    if (!prefaulter) return;
    /* Two threads that fault on one page both pay for it, so the very next is left to the user. */
    size_t gap = -(uintptr_t)reached % HUGE_PAGE_BYTES + HUGE_PAGE_BYTES;
    char *first = reached + MN_MIN(gap, (size_t)(end - reached));
    pthread_mutex_lock(&prefaulter->background.lock);
    if (end != prefaulter->end || prefaulter->next < first) prefaulter->next = first;
    prefaulter->reached = reached;
    prefaulter->end = end;
    if (has_work(prefaulter)) pthread_cond_signal(&prefaulter->background.wake);
    pthread_mutex_unlock(&prefaulter->background.lock);
}
