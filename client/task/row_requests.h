/* The pulls of rows that the application has asked for, and its reading of a whole table. No I/O.
 *
 * A pull changes nothing, so one that a rollback has made obsolete is asked again, for the rows as
 * they now are. Only that of a cut cannot be: it must see exactly the cut's iteration. */
#pragma once

#include "client/task/view.h"

struct mn_row_request {
    uint64_t number;
    uint32_t table;
    size_t count;
    float *values;
    uint64_t *ids;
    Mn__Pull moment;
    struct mn_row_pull *pull; /* NULL while it waits for our own push */
};

/* Starts zeroed but for `rows`. Only row_requests.c changes the rest. */
struct mn_row_requests {
    struct mn_rows *rows;
    struct mn_row_request *list;
    size_t count;
    struct mn_row_scan scan;
    struct mn_row_pull *scan_pull; /* NULL unless a table is being read */
    bool was_page_given;
};

/* Adds one for each lookup, or after a failure none, and copies the ids. With no moment, they wait
 * for our own push. */
int mn_row_requests_add(struct mn_row_requests *requests, uint64_t number,
                        const struct monsoon_lookup *lookups, size_t count, const Mn__Pull *moment,
                        struct mn_error *err);
void mn_row_requests_forget(struct mn_row_requests *requests);

/* The first with that number, or NULL; and forgetting it once it has been answered elsewhere. */
const struct mn_row_request *mn_row_requests_find(const struct mn_row_requests *requests,
                                                  uint64_t number);
void mn_row_requests_drop(struct mn_row_requests *requests, const struct mn_row_request *request);

/* Those that waited for our push begin at `moment`, unless that is NULL. No round after
 * `held_round` can come, since we hold one of its tickets; it may be MN_LATEST. */
int mn_row_requests_advance(struct mn_row_requests *requests, const Mn__Pull *moment,
                            uint64_t held_round, struct mn_error *err);

/* Forgets those that are over, of the requests that `number` means. Gives MN_EWITHDRAWN if the cut
 * of one has gone and MN_ETIMEOUT while any is left, both without touching `err`. */
int mn_row_requests_collect(struct mn_row_requests *requests, uint64_t number, bool is_working,
                            struct mn_error *err);

/* Gives a table's next page, until the next call. It begins again if `scan` differs in its table or
 * state from the one under way. Returns MN_OK, MN_ETIMEOUT or MN_EWITHDRAWN. */
int mn_row_requests_read(struct mn_row_requests *requests, struct mn_row_scan scan,
                         struct mn_segment *page);
void mn_row_requests_stop_reading(struct mn_row_requests *requests);
