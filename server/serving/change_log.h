/* The ids that one row chunk has updated lately. With it, a reader that asks for changes often
 * costs only as much as has changed. It is an aid alone: what it no longer has, a scan finds. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct mn_change_log;

/* It has room for about `bytes`, and is to be told of every change from `first_stamp` on. */
struct mn_change_log *mn_change_log_new(size_t bytes, uint64_t first_stamp);
void mn_change_log_free(struct mn_change_log *log);

/* An mn_row_watcher, whose context is the log. Stamps never fall. */
void mn_change_log_add(void *context, uint32_t table, uint64_t id, uint64_t stamp);

struct mn_change_list {
    uint64_t *ids; /* the caller's, with `room` */
    size_t room, count;
    uint64_t cut_stamp; /* the first that is left out for lack of room; or 0 */
};

/* Lists each of the table's ids that has changed from that stamp on, once. Returns false if the log
 * does not reach back so far, or the first stamp's ids alone are too many. */
bool mn_change_log_list(const struct mn_change_log *log, uint32_t table, uint64_t first_stamp,
                        struct mn_change_list *list);
