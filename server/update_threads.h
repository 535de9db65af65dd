/* Threads that share a server's larger updates. Each item is done by one thread, and items do not
 * touch one another's memory, so the results do not depend on how many there are. */
#pragma once

#include <stddef.h>

struct mn_update_threads;

/* One for each further core that this process may use, within reason; NULL if that is none. They
 * sleep until they are needed. */
struct mn_update_threads *mn_update_threads_new(void);
void mn_update_threads_free(struct mn_update_threads *threads);

struct mn_update_work {
    /* `scratch` is the thread's own, with room for any chunk. */
    void (*run)(void *context, size_t item, float *scratch);
    void *context;
    size_t item_count;
    size_t bytes;   /* of values in all items, which decides how many threads are worth waking */
    float *scratch; /* the caller's */
};

/* Returns when every item is done. The caller takes part, and does them all, in order, with NULL or
 * while another caller has the threads. */
void mn_update_threads_run(struct mn_update_threads *threads, const struct mn_update_work *work);
