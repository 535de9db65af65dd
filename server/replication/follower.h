/* A follower's side of replication: it makes the primary's changes in the primary's order, and so
 * stays the same to the bit.
 *
 * A tenure is the time for which this server follows one primary for one chunk. The shard map names
 * it, and its changes are numbered from 1. */
#pragma once

#include "server/held_chunk.h"
#include "server/shard.h"

struct mn_follower;

/* `rules` and `chunks` outlive the follower. With no `open_region` it shares no memory. */
struct mn_follower *mn_follower_new(const struct mn_job_rules *rules,
                                    const struct mn_held_chunk *chunks,
                                    mn_region_opener *open_region);
void mn_follower_free(struct mn_follower *follower);

/* For every chunk of a new map. The tenure is 0 unless we follow it. */
void mn_follower_assign(struct mn_follower *follower, uint32_t chunk, uint64_t tenure);

/* Takes a Forward, and confirms how far each of its chunks has come. Fails on what no correct
 * primary would send; or with MN_ENOMEM if rows have no room, and then `*was_filling` says whether
 * their copy was still incomplete. */
int mn_follower_receive(struct mn_follower *follower, const struct mn_event *event,
                        struct mn_outbox *outbox, bool *was_filling, struct mn_error *err);
