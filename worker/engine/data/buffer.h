/* Scratch memory that is reused from record to record, and only ever grows. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

#include "lib/base/error.h"

/* Starts zeroed; free `data`. */
struct mn_buffer {
    uint8_t *data;
    size_t capacity;
};

/* Keeps the contents. */
static inline int mn_buffer_reserve(struct mn_buffer *buffer, size_t bytes, struct mn_error *err) {
    if (buffer->data && bytes <= buffer->capacity) return MN_OK;
    uint8_t *grown = realloc(buffer->data, bytes + 1);
    if (!grown) return mn_fail(err, MN_ENOMEM, "out of memory: %zu bytes for a record", bytes);
    *buffer = (struct mn_buffer){grown, bytes};
    return MN_OK;
}
