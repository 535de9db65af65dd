/* Threads that share a server's larger updates. Each item is done by one thread, and items do not
 * touch one another's memory, so the results do not depend on how many there are. */
#pragma once

#include <stddef.h>

struct mn_helpers;

/* One for each further core that this process may use, within reason; NULL if that is none. They
 * sleep until they are needed. */
struct mn_helpers *mn_helpers_new(void);
void mn_helpers_free(struct mn_helpers *helpers);

struct mn_errand {
    /* `scratch` is the thread's own, with room for any chunk. */
    void (*run)(void *context, size_t item, float *scratch);
    void *context;
    size_t item_count;
    size_t bytes;   /* of values in all items, which decides how many threads are worth waking */
    float *scratch; /* the caller's */
};

/* Returns when every item is done. The caller takes part, and with NULL does them all, in order. */
void mn_helpers_run(struct mn_helpers *helpers, const struct mn_errand *errand);
