/* How a shard waits for the disk without holding up the server. The core queues copies of its
 * messages, and lends it to the shell for a turn: another thread gives it the messages, and the
 * core gets back what it has sent. Meanwhile the core leaves the shard alone, and reports what it
 * last knew. To the shard and its peers this is only a network that is a little slower. */
#pragma once

#include "server/shard.h"

struct mn_queued_event;

/* First in, first out. Starts zeroed. */
struct mn_event_queue {
    struct mn_queued_event *first, *last;
    size_t bytes;
};

/* Drops the event if that would make more than `most_bytes`. Its sender will send it again. */
void mn_event_queue_push(struct mn_event_queue *queue, const struct mn_event *event,
                         size_t most_bytes);
void mn_event_queue_release(struct mn_event_queue *queue);

struct mn_turn {
    struct mn_turn *next; /* for the shell's queues */
    struct mn_shard *shard;
    int64_t now_ms;
    struct mn_event_queue events;
    struct mn_outbox outbox;
};

/* Takes the first few events, so that replies and orders never wait behind many. */
struct mn_turn *mn_turn_new(struct mn_shard *shard, struct mn_event_queue *queue, int64_t now_ms);

/* On any thread that flushes subnormal numbers, as all do that update weights. */
void mn_turn_run(struct mn_turn *turn);

/* Moves what the shard has sent and logged to `outbox`, unless that is NULL, and frees the turn. */
void mn_turn_end(struct mn_turn *turn, struct mn_outbox *outbox);

/* Gives a shard one message, at home or in a turn: a Fetch of a cut's copy, or any that it
 * receives. `shard` may be NULL. */
void mn_deliver(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox);
