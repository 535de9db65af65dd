/* What the files behind rows.h share. A set of slices has one bit for each row chunk. */
#pragma once

#include "client/exchange/row_batch.h"
#include "client/exchange/row_ids.h"
#include "client/exchange/rows.h"

/* Some of one slice's distinct ids. */
struct mn_id_run {
    uint32_t slice, start, count;
};

struct mn_row_pull {
    Mn__Pull moment;
    uint32_t table, width;
    uint64_t earlier_batch; /* the push that it must not overtake */
    struct mn_row_ids sorted;
    bool rides_push; /* that push has the same ids, so its replies can bring the rows */
    float *values;
    struct mn_id_run *unsent;
    size_t unsent_count, missing_runs;
    bool is_obsolete;

    bool is_scan;
    struct mn_row_scan scan;
    void *segment;
    size_t segment_bytes;
};

struct mn_lane {
    uint64_t request; /* 0 if the lane is free */
    bool is_shared;

    size_t bytes; /* of a push, or of a pull's answer */

    uint64_t slices; /* of a push */
    size_t sent_bytes;
    bool returns_rows;

    struct mn_row_pull *pull;
    struct mn_id_run runs[MN_ROW_CHUNKS];
    size_t run_count;
};

struct mn_row_server {
    const Mn__ServerAddress *address;
    uint64_t slices; /* that it leads */
    bool is_attached, is_shared;
    uint64_t reached; /* a round that all of them have come to */
    bool owes_moment;
    struct mn_lane lanes[MN_ROW_LANES];
    int64_t resend_at_ms, patience_ms;
};

struct mn_rows {
    struct mn_exchange_config config;
    Mn__ShardMap *map;
    struct mn_row_server *servers; /* only those that lead a row chunk */
    size_t server_count;
    uint64_t latest_request;

    struct mn_row_batch batch;
    uint64_t batch_number, ticket;
    Mn__Step *step; /* NULL for a store */
    uint64_t unsent, unacknowledged;

    struct mn_row_pull **pulls; /* oldest first */
    size_t pull_count;

    Mn__Pull moment;
    bool has_moment, is_moment_obsolete;
};

/* Numbers the transfer, and sends it down the lane. */
void mn_rows_send(struct mn_rows *rows, struct mn_row_server *server, struct mn_lane *lane,
                  Mn__RowTransfer transfer, struct mn_outbox *outbox);

/* Puts a lane's runs back among those that its pull has yet to send. */
void mn_rows_vacate(struct mn_lane *lane);

void mn_rows_flush_pulls(struct mn_rows *rows, struct mn_row_server *server,
                         struct mn_outbox *outbox);

/* Whether every row of the push under way is wanted back. */
bool mn_rows_has_riders(const struct mn_rows *rows);

/* Both return false if the reply is malformed. */
bool mn_rows_take_returned(struct mn_rows *rows, const struct mn_lane *lane,
                           const struct mn_event *event);
bool mn_rows_take_pulled(struct mn_rows *rows, const struct mn_row_server *server,
                         struct mn_lane *lane, const struct mn_event *event);
