/* Threads that bring rows' pages into the page cache ahead of their use. A reader of a mapped file
 * waits for one page at a time, where a disk can fetch dozens. While the page cache has nearly all
 * that is asked for, they would only cost time, and are not used. Any thread may call. */
#pragma once

#include "server/rows/row_file.h"

struct mn_row_readahead;

/* `file` outlives it. */
struct mn_row_readahead *mn_row_readahead_new(struct mn_row_file *file);
void mn_row_readahead_free(struct mn_row_readahead *readahead);

/* After so many rows were read or written, from `started_us` on: notes how many waited for the
 * disk. */
void mn_row_readahead_observe(struct mn_row_readahead *readahead, int64_t started_us, size_t rows,
                              bool are_writes);

/* Whether enough have done so lately. */
bool mn_row_readahead_is_wanted(const struct mn_row_readahead *readahead);

/* Returns at once. It is only a hint, and is dropped if too many are waiting. */
void mn_row_readahead_ask(struct mn_row_readahead *readahead, const struct mn_row_key *keys,
                          size_t count);
