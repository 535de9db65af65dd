/* The chunks of one job that one server holds, as primary or as follower, within one era. */
#pragma once

#include "lib/transport/region.h"
#include "proto/message.h"
#include "server/update_threads.h"

struct mn_shard;

typedef struct mn_region *mn_region_opener(uint32_t pid, uint32_t descriptor, const uint8_t *token,
                                           size_t count);

struct mn_shard_config {
    uint64_t job;
    uint64_t node;                     /* this server */
    mn_region_opener *open_region;     /* NULL: no shared memory */
    struct mn_update_threads *threads; /* may be NULL */
    const char *spill_folder; /* for cold rows and the backlog; NULL: rows stay in memory */
};

/* It holds nothing until it adopts a map. */
int mn_shard_new(const struct mn_shard_config *config, const Mn__ShardSpec *spec,
                 struct mn_shard **out, struct mn_error *err);
void mn_shard_free(struct mn_shard *shard);

/* Moves to a later generation of the same era. Fails, having changed nothing, if the shard would
 * need more than `available_bytes`; only then is `*needed_bytes` above 0. */
int mn_shard_adopt(struct mn_shard *shard, const Mn__ShardMap *map, size_t available_bytes,
                   size_t *needed_bytes, struct mn_error *err);

/* What admission set aside (the arrays, and the most that can be waiting in queues), and what the
 * tables' rows have taken since. The second leaves out the rows. */
size_t mn_shard_bytes(const struct mn_shard *shard);
size_t mn_shard_fixed_bytes(const struct mn_shard *shard);

/* What should be kept free besides, for its rows to grow into. */
size_t mn_shard_headroom_bytes(const struct mn_shard *shard, size_t server_bytes);
uint64_t mn_shard_era(const struct mn_shard *shard);

/* Rows that would take the shard past this go to the disk, or without one, fail the job. */
void mn_shard_limit(struct mn_shard *shard, size_t available_bytes);

/* Whether it has tables, and a disk for them. */
bool mn_shard_can_spill(const struct mn_shard *shard);

/* Whether receiving, fetching and flushing may now wait for the disk. No other call ever does. */
bool mn_shard_needs_disk(const struct mn_shard *shard);

/* Whether the disk takes no more rows, and why. Until it does, the shard ignores what brings any.
 */
bool mn_shard_is_stalled(const struct mn_shard *shard, struct mn_error *why);

/* Fails, and has the job fail, if a row could not be read. */
int mn_shard_check_disk(struct mn_shard *shard);

/* Gives the state its `tables`, which borrow from the shard until the next call. */
void mn_shard_measure_tables(struct mn_shard *shard, Mn__ShardState *state);

/* Frees the rows that were set aside for cuts of earlier iterations, but for what `saving` (which
 * may be NULL) still needs. */
void mn_shard_release_cuts(struct mn_shard *shard, uint64_t below, const Mn__Saving *saving);

/* Every server has adopted this generation, so followers will take what they are sent. */
void mn_shard_activate(struct mn_shard *shard);

/* Sets `is_ready`, `is_synced`, `row_bytes` and `needed_bytes`; and the snapshot, `damage`,
 * `failure` and `overflow`, which borrow from the shard. */
void mn_shard_describe(const struct mn_shard *shard, Mn__ShardState *state);

/* Commits or drops what is staged (see settlement.h), unless it has begun to in this generation. */
void mn_shard_settle(struct mn_shard *shard, const Mn__Settlement *order);

/* The tickets that the chunks it leads have taken, to be freed with mn_message_free; or NULL while
 * it is settling, or a follower might still lack some of them. */
Mn__ChunkVersions *mn_shard_survey(const struct mn_shard *shard);

/* Copies the chunks that it leads for that checkpoint, unless it has. 0 forgets the latest. */
void mn_shard_snapshot(struct mn_shard *shard, uint64_t checkpoint);

/* One plane or page of the copy that a cut left, or NULL. Free it. */
void *mn_shard_fetch(struct mn_shard *shard, uint64_t writer, const Mn__Fetch *fetch,
                     size_t *bytes);

/* NULL unless it is a message that tasks send. */
const Mn__Sender *mn_sender_of(const Mn__Envelope *message);

/* Takes a task's, a reader's or another server's message for this job. Fails on one that no correct
 * peer would send. */
int mn_shard_receive(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox,
                     struct mn_error *err);

/* Such a push is too small to be worth more than one thread. */
static inline bool mn_event_is_network_push(const struct mn_event *event) {
    return event->message && event->message->body_case == MN__ENVELOPE__BODY_TRANSFER &&
           event->message->transfer->push && !event->message->transfer->is_shared;
}

/* Takes, all at once, those of the events that are this job's tasks' pushes to different chunks,
 * and moves them to the front. Returns their number. If that is 0, take the first by itself. */
size_t mn_shard_receive_together(struct mn_shard *shard, struct mn_event *events, size_t count,
                                 struct mn_outbox *outbox);

/* Sends what can be sent. Call it after anything above, and at the deadline. */
void mn_shard_flush(struct mn_shard *shard, int64_t now_ms, struct mn_outbox *outbox);
int64_t mn_shard_deadline_ms(const struct mn_shard *shard);
