/* A primary's side of a checkpoint of rows: it gives pages to the writers, which are the servers
 * that put its part on their disks, and bounds what the checkpoint costs in memory.
 *
 * Once no task will read the cut, a row that changes is not set aside. If a writer still lacks it,
 * it joins a backlog, which the next pages carry off. While the backlog is large, replies to tasks
 * wait, so that training changes such rows no faster than the disks take them. */
#pragma once

#include "server/rows/row_records.h"

struct mn_saving;

struct mn_saving *mn_saving_new(uint32_t slice_count);
void mn_saving_free(struct mn_saving *saving);

/* In these calls `chunks` are the records of the row chunks, with NULL for those that this
 * server does not lead.
 *
 * Keeps the cut for this checkpoint alone, or with NULL, lets go of one that was kept so. */
void mn_saving_obey(struct mn_saving *saving, struct mn_row_records *const *chunks,
                    const Mn__Saving *order);

/* The page that the writer `node` asks for, or NULL if that cut is gone. Free it. */
void *mn_saving_fetch(struct mn_saving *saving, struct mn_row_records *const *chunks,
                      uint32_t slice, uint64_t node, const Mn__Fetch *fetch, size_t *bytes);

/* Until when replies should wait, unless writers make room first; or 0. */
int64_t mn_saving_pause_until_ms(struct mn_saving *saving, struct mn_row_records *const *chunks,
                                 size_t table_bytes, int64_t now_ms);
