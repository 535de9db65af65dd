#include "server/turn.h"

#include <stdlib.h>

#include "lib/base/memory.h"
#include "server/checkpoints/checkpointer.h"

enum { EVENTS_IN_TURN = 16, MESSAGE_BYTES = 2048 /* about */ };

struct mn_queued_event {
    struct mn_queued_event *next;
    struct mn_event event;
};

static void append(struct mn_event_queue *queue, struct mn_queued_event *queued) {
    queued->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = queued;
    queue->last = queued;
    queue->bytes += MESSAGE_BYTES + queued->event.payload_bytes;
}

static struct mn_queued_event *pop(struct mn_event_queue *queue) {
    struct mn_queued_event *queued = queue->first;
    queue->first = queued->next;
    queue->bytes -= MESSAGE_BYTES + queued->event.payload_bytes;
    return queued;
}

static void free_queued(struct mn_queued_event *queued) {
    mn_message_free((void *)queued->event.message);
    free((void *)queued->event.payload);
    free(queued);
}

void mn_event_queue_push(struct mn_event_queue *queue, const struct mn_event *event,
                         size_t most_bytes) {
    if (queue->first && queue->bytes + event->payload_bytes > most_bytes) return;
    struct mn_queued_event *queued = mn_alloc(1, sizeof *queued);
    queued->event = (struct mn_event){
        .message = mn_message_copy(event->message),
        .from = event->from,
        .payload = event->payload ? mn_copy_bytes(event->payload, event->payload_bytes) : NULL,
        .payload_bytes = event->payload_bytes,
        .rights = event->rights,
        .job = event->job};
    append(queue, queued);
}

void mn_event_queue_release(struct mn_event_queue *queue) {
    while (queue->first) free_queued(pop(queue));
}

struct mn_turn *mn_turn_new(struct mn_shard *shard, struct mn_event_queue *queue, int64_t now_ms) {
    struct mn_turn *turn = mn_alloc(1, sizeof *turn);
    turn->shard = shard;
    turn->now_ms = now_ms;
    for (size_t i = 0; i < EVENTS_IN_TURN && queue->first; i++) append(&turn->events, pop(queue));
    return turn;
}

void mn_deliver(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox) {
    struct mn_error err;
    if (event->message->body_case == MN__ENVELOPE__BODY_FETCH) {
        const Mn__Fetch *fetch = event->message->fetch;
        size_t bytes = 0;
        void *data = shard ? mn_shard_fetch(shard, event->from, fetch, &bytes) : NULL;
        mn_send_fetched(outbox, event->from, fetch, data, bytes,
                        "a server no longer has the copy of a chunk");
    } else if (shard && mn_shard_receive(shard, event, outbox, &err) != MN_OK) {
        mn_outbox_refuse(outbox, event->from, err.text);
    }
}

void mn_turn_run(struct mn_turn *turn) {
    do {
        if (turn->events.first) {
            struct mn_queued_event *queued = pop(&turn->events);
            queued->event.now_ms = turn->now_ms;
            mn_deliver(turn->shard, &queued->event, &turn->outbox);
            free_queued(queued);
        }
        mn_shard_flush(turn->shard, turn->now_ms, &turn->outbox);
    } while (turn->events.first);
    /* A row that could not be read has seemed absent, so nothing of this turn may leave. */
    if (mn_shard_check_disk(turn->shard) != MN_OK) mn_outbox_empty(&turn->outbox);
}

void mn_turn_end(struct mn_turn *turn, struct mn_outbox *outbox) {
    struct mn_outbox *own = &turn->outbox;
    for (size_t i = 0; outbox && i < own->packet_count; i++)
        mn_outbox_add(outbox, &own->packets[i]);
    for (size_t i = 0; outbox && i < own->log_line_count; i++)
        mn_outbox_log(outbox, "%s", own->log_lines[i]);
    if (outbox) own->packet_count = 0;
    mn_outbox_release(own);
    mn_event_queue_release(&turn->events);
    free(turn);
}
