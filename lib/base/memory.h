/* Allocation. Bookkeeping (structs, names, short lists) uses the calls that cannot fail: they
 * abort, since a process that cannot get a few bytes cannot report it either. Anything whose size
 * follows from a model, a batch or a peer's message uses mn_pages_new or a checked malloc. */
#pragma once

#include <setjmp.h>
#include <stddef.h>

#include "lib/base/error.h"

#define MN_COUNT(array) (sizeof(array) / sizeof *(array))
#define MN_MIN(a, b) ((a) < (b) ? (a) : (b))
#define MN_MAX(a, b) ((a) > (b) ? (a) : (b))

/* While a thread has a trap, those calls jump to it instead. Returns the one before; NULL is none.
 */
jmp_buf *mn_set_memory_trap(jmp_buf *trap);
_Noreturn void mn_out_of_memory(void);

/* Zeroed. Release with free. */
void *mn_alloc(size_t count, size_t item_bytes) __attribute__((returns_nonnull, malloc));
void *mn_resize(void *items, size_t count, size_t item_bytes) __attribute__((returns_nonnull));

void *mn_copy_bytes(const void *bytes, size_t count) __attribute__((returns_nonnull));

/* A power of two, so that a growing array seldom moves. */
static inline size_t mn_room_for(size_t count) {
    size_t room = 4;
    while (room < count) room *= 2;
    return room;
}

/* Appends to an array from mn_resize (or NULL), whose length is `count`. */
#define MN_APPEND(items, count, ...)                                                               \
    ((items) = mn_resize(items, mn_room_for((count) + 1), sizeof *(items)),                        \
     (items)[(count)++] = (__VA_ARGS__))

/* Zeroed, page-aligned, on huge pages where the system offers them; untouched pages cost nothing.
 * Returns NULL and names `purpose` and the size in `err` on failure. */
void *mn_pages_new(size_t bytes, const char *purpose, struct mn_error *err);
void mn_pages_free(void *pages, size_t bytes);

static inline size_t mn_round_up(size_t value, size_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}
