/* Fills a few numbered slots with batches ahead of need. Only one fill runs at a time, on a thread
 * that starts with the first hint, or on the caller's. One thread makes all the calls. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

enum { MN_PREFETCH_SLOTS = 4 };

struct mn_prefetcher;

typedef int mn_prefetch_fill(void *context, size_t slot, uint64_t batch, struct mn_error *err);

struct mn_prefetcher *mn_prefetcher_new(mn_prefetch_fill *fill, void *context);
void mn_prefetcher_free(struct mn_prefetcher *prefetcher); /* waits for the fill under way */

/* Ignored when every slot is in use. */
void mn_prefetcher_hint(struct mn_prefetcher *prefetcher, uint64_t batch);

/* The slot stays as it is until the next take. Hints older than the batch's own are dropped. */
int mn_prefetcher_take(struct mn_prefetcher *prefetcher, uint64_t batch, size_t *slot_index,
                       struct mn_error *err);

/* No fill runs between the two, so the caller may use what fills use. */
void mn_prefetcher_pause(struct mn_prefetcher *prefetcher);
void mn_prefetcher_resume(struct mn_prefetcher *prefetcher);
