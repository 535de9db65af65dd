/* The Reads that one call makes of servers, all in one generation. They are sent a few megabytes at
 * a time, and again until each is answered. No I/O. */
#pragma once

#include "client/reader/locator.h"

struct mn_read_item {
    Mn__Read read;
    uint32_t server;

    /* Where the answer goes. With neither `ids` nor `target`, it is kept in the last three. */
    const uint64_t *ids;
    const size_t *places; /* of those ids' rows in `target` */
    size_t id_count;
    char *target;
    size_t bytes; /* of the answer; for one that is kept, about the most until it has come */
    Mn__ChangedRows changes;
    void *payload;

    bool is_answered;
};

/* Starts zeroed. */
struct mn_read_set {
    struct mn_read_item *items;
    size_t count, answered_count;
    uint64_t first_serial;
    size_t sent_count, in_flight_bytes;
    int64_t quiet_since_ms, resend_ms, patience_ms;
    uint64_t *sorted_ids;
    size_t *places;
};

/* Forgets the Reads, so that their late answers match nothing. */
void mn_read_set_clear(struct mn_read_set *set);

/* Each adds to a set that has been cleared. The arrays are borrowed until it is cleared again. */
int mn_read_set_add_rows(struct mn_read_set *set, const struct mn_locator *locator, uint32_t table,
                         const uint64_t *ids, size_t count, float *values, struct mn_error *err);
void mn_read_set_add_range(struct mn_read_set *set, const struct mn_locator *locator,
                           uint64_t start, size_t bytes, void *target);
void mn_read_set_add_changes(struct mn_read_set *set, const struct mn_locator *locator,
                             Mn__Read read);

/* Sends what is due, and returns when to call again. */
int64_t mn_read_set_flush(struct mn_read_set *set, const struct mn_locator *locator, int64_t now_ms,
                          struct mn_outbox *outbox);

/* Takes a server's message. Fails on a refusal, or an answer that does not fit. */
int mn_read_set_hear(struct mn_read_set *set, const struct mn_event *event, struct mn_error *err);

static inline bool mn_read_set_is_done(const struct mn_read_set *set) {
    return set->answered_count == set->count;
}

/* For a set that is not done: a server that has yet to answer. */
uint32_t mn_read_set_awaited_server(const struct mn_read_set *set);
