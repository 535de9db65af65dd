/* A primary's side of replication: the changes that followers have yet to confirm, and the replies
 * that wait for them.
 *
 * No reply leaves until every change made before it is confirmed. So nothing that a task has been
 * told, an acknowledgement or weights, is lost when a complete follower takes over. A new follower
 * is first sent the whole chunk, down the same ordered path; a row chunk a few pages at a time. */
#pragma once

#include "server/held_chunk.h"

struct mn_forwarder;

/* `rules` and `chunks` outlive the forwarder. */
struct mn_forwarder *mn_forwarder_new(uint64_t job, const struct mn_job_rules *rules,
                                      const struct mn_held_chunk *chunks);
void mn_forwarder_free(struct mn_forwarder *forwarder);

/* Once the chunks are as this map has them. Drops the waiting replies, and whatever was meant for
 * former followers. */
void mn_forwarder_adopt(struct mn_forwarder *forwarder, const Mn__ShardMap *map);

/* Lets new followers be filled. */
void mn_forwarder_activate(struct mn_forwarder *forwarder);

/* `change` has been made here. Its tenure and position are filled in. */
void mn_forwarder_record(struct mn_forwarder *forwarder, Mn__Change change, const void *payload);

/* Likewise a push or a store of rows. A follower that is being filled gets the journal instead. */
void mn_forwarder_record_rows(struct mn_forwarder *forwarder, Mn__Change change,
                              const struct mn_row_push *push, struct mn_row_bytes journal);
bool mn_forwarder_is_filling(const struct mn_forwarder *forwarder, uint32_t chunk);

/* The rank's entry in the chunk's staging has been made, dropped or closed here. */
void mn_forwarder_record_staged(struct mn_forwarder *forwarder, uint32_t chunk, uint32_t rank);

/* Moves the packets of `outbox` from number `first` on into waiting, if they must wait. */
void mn_forwarder_hold(struct mn_forwarder *forwarder, struct mn_outbox *outbox, size_t first);

/* Meanwhile they all wait. */
void mn_forwarder_pause_replies(struct mn_forwarder *forwarder, bool is_paused);

void mn_forwarder_confirm(struct mn_forwarder *forwarder, const struct mn_event *event);
void mn_forwarder_flush(struct mn_forwarder *forwarder, int64_t now_ms, struct mn_outbox *outbox);
int64_t mn_forwarder_deadline_ms(const struct mn_forwarder *forwarder);

/* Whether every follower has a whole copy; and whether no change at all is unconfirmed. */
bool mn_forwarder_is_synced(const struct mn_forwarder *forwarder);
bool mn_forwarder_is_drained(const struct mn_forwarder *forwarder);
