/* Finds repeats among the ids of one batch. */
#pragma once

#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/model/row_format.h"

struct mn_row_index {
    uint32_t *slots; /* 1 + a place in the caller's array of ids, or 0 */
    size_t mask;
};

/* For up to `count` ids. Free `slots`, which is NULL if there is no room. */
static inline struct mn_row_index mn_row_index_for(size_t count) {
    size_t room = mn_room_for(2 * count);
    return (struct mn_row_index){count < UINT32_MAX ? calloc(room, sizeof(uint32_t)) : NULL,
                                 room - 1};
}

/* The slot that has this id, or the empty one where it belongs. */
static inline uint32_t *mn_row_index_slot(struct mn_row_index index, const mn_row_id *ids,
                                          uint64_t id) {
    size_t at = mn_row_hash(id) & index.mask;
    while (index.slots[at] && ids[index.slots[at] - 1] != id) at = (at + 1) & index.mask;
    return &index.slots[at];
}
