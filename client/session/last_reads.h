/* How a task that has been stopped reads its job's tables, so that it can save them in its grace
 * time. The servers have shut it out by then, so it asks as any reader would.
 *
 * Each call may give MN_ETIMEOUT, and then goes on if it is repeated. */
#pragma once

#include "client/monsoon.h"
#include "client/task/row_requests.h"

/* Starts zeroed, but for the first two. */
struct mn_last_reads {
    char *cluster_path;
    uint64_t job;
    struct monsoon_reader *reader;
    const void *pending; /* stands for the reader's call that has timed out */

    struct monsoon_model model;
    const Mn__Table *scanned; /* NULL unless a table is being read */
    struct monsoon_changes page;
    char *cursor;
};

void mn_last_reads_release(struct mn_last_reads *reads);

int mn_last_reads_pull(struct mn_last_reads *reads, const Mn__Table *table,
                       const struct mn_row_request *request, int timeout_ms, struct mn_error *err);

/* Of a job that is ending: the table's next rows, until the next call, and none at its end. */
int mn_last_reads_scan(struct mn_last_reads *reads, const Mn__Table *table, struct mn_segment *rows,
                       int timeout_ms, struct mn_error *err);
void mn_last_reads_stop_scan(struct mn_last_reads *reads);
