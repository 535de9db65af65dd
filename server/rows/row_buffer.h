/* Room for rows that are passing through: a large push as it arrives, a sync round's pushes, and
 * the weights that the round replaced. Their size is up to the tasks, so they count against the
 * pool's limit. If the pool has a disk, what it has no memory for is mapped from an unnamed file
 * there. */
#pragma once

#include "server/rows/row_pool.h"

/* Starts zeroed. */
struct mn_row_buffer {
    char *data;
    size_t count, room;
    bool is_mapped;
};

/* Makes room for `more` bytes after those that are there, or returns false. */
bool mn_row_buffer_reserve(struct mn_row_buffer *buffer, struct mn_row_pool *pool, size_t more);
bool mn_row_buffer_append(struct mn_row_buffer *buffer, struct mn_row_pool *pool, const void *data,
                          size_t bytes);
void mn_row_buffer_release(struct mn_row_buffer *buffer, struct mn_row_pool *pool);

/* It will not be used for a while. The contents stay. */
void mn_row_buffer_rest(const struct mn_row_buffer *buffer);

/* Takes the pages within a shared mapping out of this process. The contents stay. */
void mn_shared_pages_rest(const void *start, size_t bytes);
