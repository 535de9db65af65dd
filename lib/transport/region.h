/* Memory that a task shares with the servers on its host: a sealed memfd, so nothing has a name
 * and nothing outlives the processes. A server reaches it through /proc, and knows it for the
 * right one by a random token; on another host, or as another user, that fails and TCP is used.
 *
 * A task has one for all its servers, so that a tensor is one array however its chunks are spread,
 * and nothing is copied. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

enum { MN_REGION_TOKEN_BYTES = 16 };

struct mn_region {
    float *gradients; /* written by the task */
    float *weights;   /* written by the servers */
    size_t count;     /* of each */
    int fd;           /* in the task; -1 elsewhere */
    uint8_t *token;
    /* If set, called now and then during a renewal, which takes seconds for a large model. */
    void (*pulse)(void *context);
    void *pulse_context;
    /* If these bytes change during a renewal, a server was still writing, and it begins again. */
    const void *watched;
    size_t watched_bytes;
    size_t own_count; /* of the first gradients, which no server writes */
    size_t sharers;   /* see mn_region_share */
};

int mn_region_new(size_t count, struct mn_region **out, struct mn_error *err);

/* Puts new memory with the same contents at the same address, which cuts off every server that has
 * the old: one that was given up for dead may yet wake and finish a write. A failure may lose
 * the contents. The old gradients are freed as they are copied, unless it `keeps_gradients` for a
 * server that may yet need them. */
int mn_region_renew(struct mn_region *region, bool keeps_gradients, struct mn_error *err);

/* NULL unless that descriptor of that process is a region of this size with this token. */
struct mn_region *mn_region_open(uint32_t pid, uint32_t descriptor, const uint8_t *token,
                                 size_t count);

/* Returns the region, which then takes one more mn_region_free. */
struct mn_region *mn_region_share(struct mn_region *region);
void mn_region_free(struct mn_region *region);
