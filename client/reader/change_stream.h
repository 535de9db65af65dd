/* One table's changes, for a reader that keeps a copy of it. No I/O.
 *
 * A pass asks every row chunk for the rows from some stamp on. Stamps are the same on all replicas
 * and in checkpoints, so a pass goes on through a failover and after the job's end. Nothing lists
 * the rows that a rollback has undone, so a new history resets the copy, and gives every row.
 *
 * Servers keep no record of a row that has expired or was evicted. For a table that can lose rows
 * they list every id, and the stream compares those with the ids of the pass before. A stream that
 * did not make that pass has to reset the copy.
 *
 * A cursor is "1-IDENTITY-HISTORY-FIRST-LATEST-FINAL-PAGE", in hexadecimal: see struct point. */
#pragma once

#include "client/monsoon.h"
#include "client/reader/read_set.h"

struct mn_change_stream;

/* `locator` outlives the stream. `seed` is random, and `cluster` differs between clusters. */
struct mn_change_stream *mn_change_stream_new(const struct mn_locator *locator, uint32_t table,
                                              const char *cluster, uint64_t seed);
void mn_change_stream_free(struct mn_change_stream *stream);

/* `cursor` may be NULL. Fails unless it came from this table. */
int mn_change_stream_seek(struct mn_change_stream *stream, const char *cursor,
                          struct mn_error *err);

/* Adds the Reads for the next page. The locator must be sure, here and in the next call. */
void mn_change_stream_plan(struct mn_change_stream *stream, struct mn_read_set *set);

/* Takes their answers. Sets `*has_page` unless there is nothing to tell yet; the page borrows from
 * the stream until its next call. */
int mn_change_stream_take(struct mn_change_stream *stream, const struct mn_read_set *set,
                          struct monsoon_changes *page, bool *has_page, struct mn_error *err);
