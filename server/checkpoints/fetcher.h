/* Collects all of some chunks from other servers (or this one), a few planes or pages at a time:
 * from the copies of a cut to write a checkpoint, or from their disks to restore or copy one. A
 * source that is silent, or says that it cannot help, is passed over for the next. No I/O. */
#pragma once

#include "proto/message.h"

struct mn_fetcher;

struct mn_fetcher_config {
    uint64_t job;
    uint64_t checkpoint; /* that of the sources which name none */
    uint64_t era;        /* 0: from the disk */
    uint32_t planes;
    const uint64_t *rows_since;     /* from a cut: only the rows that have changed since, or NULL */
    Mn__PartSource *const *sources; /* these, and that, outlive the fetcher */
    size_t source_count;
    uint64_t for_job; /* see Fetch; or 0 */
    /* All of one part from one source, which says how many planes that has. Want just one chunk. */
    bool is_copy;
};

struct mn_wanted_chunk {
    uint64_t checkpoint, iteration;
    uint32_t chunk, part;
    bool has_rows; /* it comes in pages; some rows may come twice */
};

struct mn_fetcher *mn_fetcher_new(const struct mn_fetcher_config *config);
void mn_fetcher_free(struct mn_fetcher *fetcher);

/* Only before the first flush. */
void mn_fetcher_want(struct mn_fetcher *fetcher, struct mn_wanted_chunk wanted);

/* Takes a Fetched message. `*is_wanted` says that its payload is a plane or a page that was still
 * missing. Fails when no source can give one. */
int mn_fetcher_receive(struct mn_fetcher *fetcher, const struct mn_event *event, bool *is_wanted,
                       struct mn_error *err);

void mn_fetcher_flush(struct mn_fetcher *fetcher, int64_t now_ms, struct mn_outbox *outbox);
int64_t mn_fetcher_deadline_ms(const struct mn_fetcher *fetcher);
bool mn_fetcher_is_done(const struct mn_fetcher *fetcher);
