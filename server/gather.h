/* Collects every plane of some chunks from other servers (or this one), a few at a time: from the
 * copies of a cut to write a checkpoint, or from their disks to restore one. A source that is
 * silent, or says that it cannot help, is passed over for the next. No I/O. */
#pragma once

#include "proto/message.h"

struct mn_gather;

struct mn_gather_config {
    uint64_t job, checkpoint, iteration;
    uint64_t era; /* 0: from the disk */
    uint32_t planes;
    Mn__PartSource *const *sources; /* these outlive the gather */
    size_t source_count;
};

struct mn_gather *mn_gather_new(const struct mn_gather_config *config);
void mn_gather_free(struct mn_gather *gather);
void mn_gather_want(struct mn_gather *gather, uint32_t chunk, uint32_t part);

/* Takes a Fetched message. `*is_wanted` says that its payload is a plane that was still missing.
 * Fails when no source can give one. */
int mn_gather_receive(struct mn_gather *gather, const struct mn_event *event, bool *is_wanted,
                      struct mn_error *err);

void mn_gather_flush(struct mn_gather *gather, int64_t now_ms, struct mn_outbox *outbox);
int64_t mn_gather_deadline_ms(const struct mn_gather *gather);
bool mn_gather_is_done(const struct mn_gather *gather);
