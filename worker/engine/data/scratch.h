/* Scratch memory that is reused from record to record, and only ever grows. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

#include "lib/base/error.h"

/* Starts zeroed; free `data`. */
struct mn_scratch {
    uint8_t *data;
    size_t capacity;
};

/* Keeps the contents. */
static inline int mn_scratch_reserve(struct mn_scratch *scratch, size_t bytes,
                                     struct mn_error *err) {
    if (scratch->data && bytes <= scratch->capacity) return MN_OK;
    uint8_t *grown = realloc(scratch->data, bytes + 1);
    if (!grown) return mn_fail(err, MN_ENOMEM, "out of memory: %zu bytes for a record", bytes);
    *scratch = (struct mn_scratch){grown, bytes};
    return MN_OK;
}
