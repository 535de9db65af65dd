#include "client/exchange/exchange.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/model/held_weights.h"
#include "lib/model/pull_format.h"

/* Changed only by `begin`. An operation stays after it is complete, until the next. */
enum operation { NOTHING, PULL, PUSH, PUSH_AND_PULL, REPEATED_PUSH, STORE, OFFER };

/* Changed only by `move_chunk`. A new operation or map empties the queues, and all begin idle. */
enum chunk_state {
    IDLE,   /* it is done, or its gradient is not complete yet */
    QUEUED, /* until its server has room */
    SENT,   /* an answer to `request` is awaited */
};

/* How a push goes. */
enum phase {
    DIRECT,
    AT_ONCE, /* likewise, but only when every chunk can go in the same message */
    STAGING,
    COMMITTING,
};

struct chunk {
    enum chunk_state state;
    uint64_t request;
    uint64_t version; /* of the weights held */
    size_t in_flight_bytes;
    bool needs_acknowledgement, needs_values; /* what the operation still lacks of it */
    bool has_norm;
    double squared_norm;
};

/* The chunks on their way to one peer. */
struct queue {
    uint32_t *heap; /* with room for all of the peer's chunks */
    size_t queued, sent, in_flight_bytes;
};

struct mn_exchange {
    struct mn_peers peers;
    const struct mn_layout *layout;
    struct mn_region *region;
    struct chunk *chunks;
    struct queue *queues; /* for each peer */

    enum phase phase;
    enum operation operation;
    struct mn_exchange_progress progress;
    uint32_t plane;
    float *values;
    bool overwrites;    /* of a store */
    bool is_for_ticket; /* of a pull: its weights only serve to compute a gradient */
    uint64_t ticket;
    Mn__Step *step;
    Mn__Pull pull;
    uint32_t norm_count;
};

static bool pushes(const struct mn_exchange *exchange) {
    return exchange->operation == PUSH || exchange->operation == PUSH_AND_PULL ||
           exchange->operation == REPEATED_PUSH;
}

static bool pulls(const struct mn_exchange *exchange) {
    return exchange->operation == PULL || exchange->operation == PUSH_AND_PULL;
}

static bool stores(const struct mn_exchange *exchange) {
    return exchange->operation == STORE || exchange->operation == OFFER;
}

/* Queues */

/* The lowest chunk goes first: the next step needs the first layers first, and the backward pass
 * completes them last. */
static void heap_add(struct queue *queue, uint32_t index) {
    size_t at = queue->queued++;
    for (; at > 0 && queue->heap[(at - 1) / 2] > index; at = (at - 1) / 2)
        queue->heap[at] = queue->heap[(at - 1) / 2];
    queue->heap[at] = index;
}

static void heap_remove_first(struct queue *queue) {
    uint32_t *heap = queue->heap, last = heap[--queue->queued];
    size_t at = 0;
    for (size_t child = 1; child < queue->queued; child = 2 * at + 1) {
        child += child + 1 < queue->queued && heap[child + 1] < heap[child];
        if (last < heap[child]) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = last;
}

static void set_in_flight(struct mn_exchange *exchange, uint32_t index, size_t bytes) {
    struct queue *queue = &exchange->queues[exchange->peers.primaries[index]];
    assert(queue->in_flight_bytes >= exchange->chunks[index].in_flight_bytes);
    queue->in_flight_bytes += bytes - exchange->chunks[index].in_flight_bytes;
    exchange->chunks[index].in_flight_bytes = bytes;
}

/* A queued chunk can leave only from the head of its queue. */
static void move_chunk(struct mn_exchange *exchange, uint32_t index, enum chunk_state state) {
    struct chunk *chunk = &exchange->chunks[index];
    struct queue *queue = &exchange->queues[exchange->peers.primaries[index]];
    assert(state == IDLE || chunk->needs_acknowledgement || chunk->needs_values);
    assert(state != SENT || chunk->state == QUEUED);
    assert(chunk->state != QUEUED || queue->heap[0] == index);
    if (chunk->state == QUEUED) heap_remove_first(queue);
    if (chunk->state == SENT) queue->sent--;
    set_in_flight(exchange, index, 0);
    mn_peers_wake(&exchange->peers, exchange->peers.primaries[index]);
    chunk->state = state;
    if (state == QUEUED) heap_add(queue, index);
    if (state == SENT) queue->sent++;
}

void mn_exchange_queue(struct mn_exchange *exchange, uint32_t index) {
    if (exchange->chunks[index].state != QUEUED) move_chunk(exchange, index, QUEUED);
}

void mn_exchange_queue_all(struct mn_exchange *exchange) {
    for (uint32_t index = 0; index < exchange->layout->dense_chunk_count; index++)
        mn_exchange_queue(exchange, index);
}

static bool has_requests_out(const void *owner, size_t peer) {
    return ((const struct mn_exchange *)owner)->queues[peer].sent > 0;
}

static bool is_sendable(const struct mn_exchange *exchange, const struct queue *queue) {
    if (exchange->phase == AT_ONCE && exchange->progress.unacknowledged > 0)
        return queue->queued == exchange->layout->dense_chunk_count;
    return queue->queued > 0;
}

static bool is_backed_up(const void *owner, size_t peer) {
    const struct mn_exchange *exchange = owner;
    const struct queue *queue = &exchange->queues[peer];
    return is_sendable(exchange, queue) || queue->in_flight_bytes > MN_UNREAD_BYTES ||
           (exchange->phase == STAGING && queue->sent);
}

static void requeue(void *owner, size_t peer) {
    struct mn_exchange *exchange = owner;
    const struct queue *queue = &exchange->queues[peer];
    for (uint32_t index = 0; queue->sent && index < exchange->layout->dense_chunk_count; index++)
        if (exchange->peers.primaries[index] == peer && exchange->chunks[index].state == SENT)
            move_chunk(exchange, index, QUEUED);
}

/* Operations */

/* Answers to the operation before are ignored from here on, since no chunk awaits their numbers. */
static void begin(struct mn_exchange *exchange, enum operation operation, const Mn__Pull *pull) {
    uint32_t count = exchange->layout->dense_chunk_count;
    exchange->operation = operation;
    exchange->phase = DIRECT;
    assert(exchange->peers.map && pulls(exchange) == (pull != NULL));
    bool gives = pushes(exchange) || stores(exchange);
    if (pull) exchange->pull = *pull;
    exchange->is_for_ticket = pull && operation != PULL;
    exchange->norm_count = 0;
    exchange->progress =
        (struct mn_exchange_progress){.unacknowledged = gives ? count : 0,
                                      .undelivered = pull ? count : 0,
                                      .totals = {MN_MESSAGE(totals)},
                                      .operations = exchange->progress.operations + 1};
    for (size_t i = 0; i < exchange->peers.count; i++)
        exchange->queues[i] = (struct queue){.heap = exchange->queues[i].heap};
    for (struct chunk *chunk = exchange->chunks; chunk < exchange->chunks + count; chunk++)
        *chunk = (struct chunk){.version = chunk->version,
                                .needs_acknowledgement = gives,
                                .needs_values = pull != NULL};
    mn_peers_wake_all(&exchange->peers);
    if (operation == PULL || stores(exchange)) mn_exchange_queue_all(exchange);
}

void mn_exchange_abandon(struct mn_exchange *exchange) {
    begin(exchange, NOTHING, NULL);
}

void mn_exchange_pull(struct mn_exchange *exchange, const Mn__Pull *pull, float *values) {
    exchange->values = values;
    exchange->plane = pull->plane;
    begin(exchange, PULL, pull);
}

void mn_exchange_pull_for_ticket(struct mn_exchange *exchange, const Mn__Pull *pull) {
    mn_exchange_pull(exchange, pull, exchange->region->weights);
    exchange->is_for_ticket = true;
}

void mn_exchange_store(struct mn_exchange *exchange, uint32_t plane, float *values,
                       bool overwrites) {
    exchange->overwrites = overwrites;
    exchange->values = values;
    exchange->plane = plane;
    begin(exchange, STORE, NULL);
}

static void take_gradient(struct mn_exchange *exchange, uint64_t ticket, const Mn__Step *step) {
    exchange->values = exchange->region->weights;
    exchange->plane = 0;
    exchange->ticket = ticket;
    mn_exchange_replace_step(exchange, step);
}

/* The bytes that a chunk takes of a message, and of the window. */
static size_t chunk_bytes_to(const struct mn_exchange *exchange, bool is_shared) {
    return is_shared ? 0 : exchange->layout->chunk_values * sizeof(float);
}

/* With a follower, a part of it could outlast the server and the task. */
static bool fits_one_message(const struct mn_exchange *exchange) {
    size_t count = exchange->layout->chunk_count;
    return exchange->peers.map->n_servers == 1 && count == exchange->layout->dense_chunk_count &&
           count <= MN_BATCH_CHUNKS &&
           count * chunk_bytes_to(exchange, exchange->peers.list[0].state == MN_PEER_BY_MEMORY) <=
               MN_BATCH_BYTES;
}

static void begin_staging(struct mn_exchange *exchange) {
    exchange->phase = STAGING;
    exchange->progress.unstaged = exchange->layout->dense_chunk_count;
}

void mn_exchange_push(struct mn_exchange *exchange, uint64_t ticket, const Mn__Step *step,
                      const Mn__Pull *pull) {
    take_gradient(exchange, ticket, step);
    begin(exchange, pull ? PUSH_AND_PULL : PUSH, pull);
    if (step->has_whole && fits_one_message(exchange))
        exchange->phase = AT_ONCE;
    else if (step->has_whole)
        begin_staging(exchange);
}

bool mn_exchange_is_staging(const struct mn_exchange *exchange) {
    return exchange->phase == STAGING;
}

void mn_exchange_end_staging(struct mn_exchange *exchange, bool commits) {
    assert(exchange->phase == STAGING && exchange->progress.unstaged == 0);
    exchange->phase = COMMITTING;
    if (commits)
        mn_exchange_queue_all(exchange);
    else
        exchange->progress.unacknowledged = 0;
}

void mn_exchange_offer(struct mn_exchange *exchange) {
    begin(exchange, OFFER, NULL);
}

/* Some chunks took it once, so none may now find it too stale. Nor is it staged: if this task is
 * lost as well, the survey finds the chunks' digests unequal. */
void mn_exchange_repeat_push(struct mn_exchange *exchange, uint64_t ticket, const Mn__Step *step) {
    take_gradient(exchange, ticket, step);
    begin(exchange, REPEATED_PUSH, NULL);
    for (uint32_t index = 0; index < exchange->layout->dense_chunk_count; index++)
        exchange->chunks[index].version = UINT64_MAX;
    mn_exchange_queue_all(exchange);
}

bool mn_exchange_is_repeating(const struct mn_exchange *exchange) {
    return exchange->operation == REPEATED_PUSH && exchange->progress.unacknowledged > 0;
}

void mn_exchange_replace_step(struct mn_exchange *exchange, const Mn__Step *step) {
    mn_message_free(exchange->step);
    exchange->step = mn_message_copy(step);
}

const struct mn_exchange_progress *mn_exchange_progress(const struct mn_exchange *exchange) {
    return &exchange->progress;
}

/* The last chunks tend to come last. */
bool mn_exchange_has_tensor(const struct mn_exchange *exchange, size_t tensor) {
    const struct mn_layout *layout = exchange->layout;
    size_t first = layout->offsets[tensor],
           last = first + layout->model->tensors[tensor]->count - 1;
    for (size_t index = last / layout->chunk_values + 1; index-- > first / layout->chunk_values;)
        if (exchange->chunks[index].needs_values) return false;
    return pulls(exchange);
}

/* Sending */

/* The values that go with a chunk in the payload frame. */
static struct iovec outgoing(const struct mn_exchange *exchange, const Mn__Transfer *transfer,
                             uint32_t index) {
    const struct mn_layout *layout = exchange->layout;
    if (transfer->has_store_plane)
        return (struct iovec){exchange->values + mn_layout_chunk_offset(layout, index),
                              mn_layout_chunk_values(layout, index) * sizeof(float)};
    bool is_inline = transfer->push && !transfer->is_shared && !transfer->push->step->is_noop &&
                     exchange->phase != COMMITTING;
    return (struct iovec){(char *)exchange->region->gradients +
                              mn_layout_encoded_offset(layout, index),
                          is_inline ? mn_layout_push_bytes(layout, index) : 0};
}

/* Neighbouring chunks are sent from where they lie. They stay unchanged until their latest request
 * is answered, and by then the server would ignore any earlier one. */
static void attach_payload(const struct mn_exchange *exchange, const Mn__Transfer *transfer,
                           struct mn_packet *packet, struct mn_outbox *outbox) {
    struct iovec spans[MN_BATCH_CHUNKS];
    size_t bytes = 0;
    /* The optimizer's state, which a store may carry, is freed soon after. */
    bool may_lend = outbox->takes_loans && pushes(exchange);
    for (size_t i = 0; i < transfer->n_chunks; bytes += spans[i++].iov_len) {
        spans[i] = outgoing(exchange, transfer, transfer->chunks[i]);
        may_lend &= spans[i].iov_base == (char *)spans[0].iov_base + bytes;
    }
    if (!may_lend || bytes == 0) {
        mn_outbox_gather(outbox, spans, transfer->n_chunks);
        return;
    }
    packet->is_lent = true;
    packet->payload = spans[0].iov_base;
    packet->payload_bytes = bytes;
}

static struct mn_pull_format pull_format(const struct mn_exchange *exchange) {
    return (struct mn_pull_format){exchange->layout, exchange->peers.map->is_rebuildable};
}

/* In sync mode every task must see the same bits, however they have come. */
static bool always_rounds(const struct mn_exchange *exchange) {
    const Mn__Model *model = exchange->layout->model;
    return exchange->is_for_ticket && model->codec != MONSOON_F32 && model->rounds_weights &&
           exchange->peers.map->policy->is_sync;
}

/* In async mode only the answers to a push are rounded, so a barrier is followed by exact weights.
 */
static bool takes_encoded(const struct mn_exchange *exchange) {
    const Mn__Model *model = exchange->layout->model;
    if (exchange->peers.map->policy->is_sync) return always_rounds(exchange);
    return exchange->is_for_ticket && exchange->operation != PULL && model->codec != MONSOON_F32 &&
           (model->rounds_weights || !mn_optimizer_of(model->method)->uses_groups);
}

static void note_sent(struct mn_exchange *exchange, uint32_t index, uint64_t request,
                      size_t bytes) {
    move_chunk(exchange, index, SENT);
    set_in_flight(exchange, index, bytes);
    exchange->chunks[index].request = request;
}

static void send_offer(struct mn_exchange *exchange, const struct mn_server_peer *peer,
                       struct queue *queue, struct mn_outbox *outbox) {
    const struct mn_layout *layout = exchange->layout;
    uint32_t index = queue->heap[0];
    size_t count = mn_layout_chunk_values(layout, index);
    float *values = mn_resize(NULL, count, sizeof *values);
    struct mn_chunk_version version;
    mn_held_weights_read(exchange->region, layout, index, values, &version);
    Mn__ChunkVersion offer = mn_chunk_version_message(&version);
    Mn__Transfer transfer = {MN_MESSAGE(transfer),
                             .sender = &exchange->peers.config.sender,
                             .request = mn_peers_next_request(&exchange->peers),
                             .n_chunks = 1,
                             .chunks = &index,
                             .has_store_plane = true,
                             .offer = &offer};
    note_sent(exchange, index, transfer.request, count * sizeof *values);
    mn_outbox_send_to_server(outbox, peer->address, MN_ENVELOPE(TRANSFER, transfer, &transfer),
                             values, count * sizeof *values)
        ->is_near = peer->state == MN_PEER_BY_MEMORY;
}

/* Sends the chunks at the head of the server's queue that can share a message. One whose push
 * has been acknowledged is only pulled. */
static void send_batch(struct mn_exchange *exchange, const struct mn_server_peer *peer,
                       struct queue *queue, struct mn_outbox *outbox) {
    uint32_t indexes[MN_BATCH_CHUNKS];
    uint64_t versions[MN_BATCH_CHUNKS];
    bool gives = exchange->chunks[queue->heap[0]].needs_acknowledgement;
    Mn__Push push = {MN_MESSAGE(push), .ticket = exchange->ticket, .step = exchange->step,
                     .pulled_versions = versions};
    push.has_phase = exchange->phase >= STAGING;
    if (push.has_phase)
        push.phase = exchange->phase == STAGING ? MN__PHASE__STAGE : MN__PHASE__COMMIT;
    Mn__Transfer transfer = {
        MN_MESSAGE(transfer),
        .sender = &exchange->peers.config.sender,
        .request = mn_peers_next_request(&exchange->peers),
        .chunks = indexes,
        .is_shared = peer->state == MN_PEER_BY_MEMORY && !stores(exchange) && exchange->plane == 0,
        .has_store_plane = stores(exchange),
        .store_plane = exchange->plane,
        .has_overwrites = stores(exchange),
        .overwrites = exchange->overwrites,
        .push = pushes(exchange) && gives ? &push : NULL,
        .pull = pulls(exchange) && exchange->phase != STAGING ? &exchange->pull : NULL};
    transfer.has_takes_ready = transfer.takes_ready = exchange->peers.map->policy->is_sync;
    transfer.has_takes_encoded = transfer.takes_encoded = takes_encoded(exchange);
    size_t chunk_bytes = chunk_bytes_to(exchange, transfer.is_shared);
    size_t limit = MN_MIN(queue->queued, MN_BATCH_CHUNKS);
    if (chunk_bytes) limit = MN_MIN(limit, MN_BATCH_BYTES / chunk_bytes);

    for (; transfer.n_chunks < limit; transfer.n_chunks++) {
        uint32_t index = indexes[transfer.n_chunks] = queue->heap[0];
        struct chunk *chunk = &exchange->chunks[index];
        if (chunk->needs_acknowledgement != gives) break;
        note_sent(exchange, index, transfer.request, chunk_bytes);
        versions[push.n_pulled_versions++] = chunk->version;
    }
    struct mn_packet *packet = mn_outbox_send_to_server(
        outbox, peer->address, MN_ENVELOPE(TRANSFER, transfer, &transfer), NULL, 0);
    packet->is_near = peer->state == MN_PEER_BY_MEMORY;
    attach_payload(exchange, &transfer, packet, outbox);
}

static void send_queued(void *owner, size_t peer, struct mn_outbox *outbox) {
    struct mn_exchange *exchange = owner;
    struct queue *queue = &exchange->queues[peer];
    while (is_sendable(exchange, queue) && queue->in_flight_bytes < MN_IN_FLIGHT_BYTES)
        (exchange->operation == OFFER ? send_offer : send_batch)(
            exchange, &exchange->peers.list[peer], queue, outbox);
}

/* Replies */

/* A chunk that says REPEATED took the ticket earlier, from us or from another task. That is as good
 * as ACCEPTED. */
static int take_acknowledgement(struct mn_exchange *exchange, const Mn__ChunkReply *reply,
                                struct mn_error *err) {
    const Mn__Model *model = exchange->layout->model;
    if (reply->outcome == MN__CHUNK_REPLY__OUTCOME__NOT_FINITE) {
        const char *name = model->tensors[MN_MIN(reply->bad_tensor, model->n_tensors - 1)]->name;
        if (stores(exchange))
            return mn_fail(err, MN_ECLUSTER, "the first values of %s hold NaN or infinity", name);
        return mn_peers_fail_diverged(&exchange->peers, exchange->ticket, name, err);
    }
    struct mn_exchange_progress *progress = &exchange->progress;
    progress->was_too_stale |= reply->outcome == MN__CHUNK_REPLY__OUTCOME__TOO_STALE;
    if (exchange->phase == STAGING) {
        assert(progress->unstaged > 0);
        progress->unstaged--;
        return MN_OK;
    }
    assert(progress->unacknowledged > 0);
    exchange->chunks[reply->chunk].needs_acknowledgement = false;
    progress->unacknowledged--;
    if (reply->has_staleness) {
        progress->totals.updates++;
        progress->totals.staleness_sum += reply->staleness;
        progress->totals.staleness_max = MN_MAX(progress->totals.staleness_max, reply->staleness);
    }
    return MN_OK;
}

/* With every chunk's norm in, the pulls that still wait are sent again with the total. It is summed
 * in chunk order, so that every task sends the same bits. */
static void share_total_norm(struct mn_exchange *exchange) {
    uint32_t count = exchange->layout->dense_chunk_count;
    if (count == 0 || exchange->norm_count < count || exchange->pull.has_total_squared_norm) return;
    exchange->pull.has_total_squared_norm = true;
    for (uint32_t index = 0; index < count; index++)
        exchange->pull.total_squared_norm += exchange->chunks[index].squared_norm;
    for (uint32_t index = 0; index < count; index++)
        if (exchange->chunks[index].state == SENT) move_chunk(exchange, index, QUEUED);
}

static int take_entry(struct mn_exchange *exchange, const Mn__ChunkReply *reply, const void *values,
                      struct mn_error *err) {
    const struct mn_layout *layout = exchange->layout;
    struct chunk *chunk = &exchange->chunks[reply->chunk];
    set_in_flight(exchange, reply->chunk, 0);
    /* A later answer to the pull serves too: its round could not have filled without the push. */
    if (chunk->needs_acknowledgement) MN_TRY(take_acknowledgement(exchange, reply, err));
    if (exchange->phase == STAGING) {
        move_chunk(exchange, reply->chunk, IDLE);
        return MN_OK;
    }
    if (reply->has_squared_norm && !chunk->has_norm) {
        chunk->has_norm = true;
        chunk->squared_norm = reply->squared_norm;
        exchange->norm_count++;
    }
    if (chunk->needs_values && reply->delivery == MN__CHUNK_REPLY__DELIVERY__READY) {
        move_chunk(exchange, reply->chunk, QUEUED);
    } else if (chunk->needs_values && reply->delivery != MN__CHUNK_REPLY__DELIVERY__PENDING) {
        float *place = exchange->values + mn_layout_chunk_offset(layout, reply->chunk);
        if (reply->delivery == MN__CHUNK_REPLY__DELIVERY__ENCODED)
            mn_pull_format_decode(pull_format(exchange), reply->chunk, values, place);
        else if (reply->delivery == MN__CHUNK_REPLY__DELIVERY__INLINE)
            memcpy(place, values, mn_layout_chunk_values(layout, reply->chunk) * sizeof(float));
        if (reply->delivery != MN__CHUNK_REPLY__DELIVERY__ENCODED && always_rounds(exchange))
            mn_pull_format_round(pull_format(exchange), reply->chunk, place);
        struct mn_chunk_version held;
        if (reply->held && exchange->peers.map->is_rebuildable &&
            mn_chunk_version_read(reply->held, &held))
            mn_held_weights_label(exchange->region, layout, reply->chunk, &held);
        chunk->version = reply->version;
        chunk->needs_values = false;
        assert(exchange->progress.undelivered > 0);
        bool is_first = exchange->progress.undelivered-- == layout->dense_chunk_count;
        bool agrees = is_first || exchange->progress.round_tickets == reply->round_tickets;
        exchange->progress.round_tickets = agrees ? reply->round_tickets : 0;
        exchange->progress.is_obsolete |= reply->delivery == MN__CHUNK_REPLY__DELIVERY__OBSOLETE;
    }
    if (!chunk->needs_values) move_chunk(exchange, reply->chunk, IDLE);
    return MN_OK;
}

static size_t delivered_bytes(const struct mn_exchange *exchange, const Mn__ChunkReply *reply) {
    const struct mn_layout *layout = exchange->layout;
    if (reply->delivery == MN__CHUNK_REPLY__DELIVERY__ENCODED)
        return mn_pull_format_bytes(pull_format(exchange), reply->chunk);
    bool is_inline = reply->delivery == MN__CHUNK_REPLY__DELIVERY__INLINE;
    return is_inline ? mn_layout_chunk_values(layout, reply->chunk) * sizeof(float) : 0;
}

/* An answer to any request but the latest is dropped: the latest may be served yet, and write to
 * our memory. One that comes twice finds its chunk idle, or changes nothing. */
static int take_reply(void *owner, size_t peer, const struct mn_event *event,
                      struct mn_error *err) {
    struct mn_exchange *exchange = owner;
    const Mn__TransferReply *reply = event->message->transfer_reply;
    const struct mn_layout *layout = exchange->layout;
    size_t offset = 0;
    for (size_t i = 0; i < reply->n_chunks; i++) {
        const Mn__ChunkReply *entry = reply->chunks[i];
        bool is_known = entry->chunk < layout->dense_chunk_count && entry->request != 0;
        size_t bytes = is_known ? delivered_bytes(exchange, entry) : 0;
        if (!is_known || offset + bytes > event->payload_bytes)
            return mn_peer_fail_malformed(&exchange->peers.list[peer], err);
        const struct chunk *chunk = &exchange->chunks[entry->chunk];
        if (chunk->state == SENT && entry->request == chunk->request) {
            mn_peer_note_answer(&exchange->peers.list[peer]);
            MN_TRY(take_entry(exchange, entry, bytes ? (const char *)event->payload + offset : "",
                              err));
        }
        offset += bytes;
    }
    share_total_norm(exchange);
    return MN_OK;
}

/* The servers */

struct mn_exchange *mn_exchange_new(const struct mn_exchange_config *config) {
    static const struct mn_peer_traffic traffic = {
        false, false, has_requests_out, is_backed_up, requeue, send_queued, take_reply};
    struct mn_exchange *exchange = mn_alloc(1, sizeof *exchange);
    exchange->peers = (struct mn_peers){.config = *config, .traffic = &traffic, .owner = exchange};
    exchange->layout = config->layout;
    exchange->region = config->region;
    exchange->chunks = mn_alloc(config->layout->dense_chunk_count, sizeof *exchange->chunks);
    return exchange;
}

static void free_queues(struct mn_exchange *exchange) {
    for (size_t i = 0; i < exchange->peers.count; i++) free(exchange->queues[i].heap);
    free(exchange->queues);
}

void mn_exchange_free(struct mn_exchange *exchange) {
    if (!exchange) return;
    free_queues(exchange);
    mn_peers_release(&exchange->peers);
    mn_message_free(exchange->step);
    free(exchange->chunks);
    free(exchange);
}

/* A server in the new map has adopted it, and serves nothing older. Of any other we cannot know: it
 * may only be frozen, and wake to write old weights into our memory. */
static bool has_lost_a_sharer(const struct mn_peers *peers, const Mn__ShardMap *map) {
    for (size_t i = 0; i < peers->count; i++) {
        bool is_harmless = peers->list[i].state != MN_PEER_BY_MEMORY;
        for (size_t j = 0; j < map->n_servers && !is_harmless; j++)
            is_harmless = map->servers[j]->node == peers->list[i].address->node;
        if (!is_harmless && !MN_PLANTED(no_fresh_region)) return true;
    }
    return false;
}

/* What was acknowledged need not go again: a primary answers only once its followers have the
 * change. What was not may have been applied too, and the new primary then knows its ticket. */
int mn_exchange_adopt(struct mn_exchange *exchange, const Mn__ShardMap *map, bool *was_renewed,
                      struct mn_error *err) {
    struct mn_peers *peers = &exchange->peers;
    MN_TRY(mn_layout_check_map(exchange->layout, map, err));
    if (has_lost_a_sharer(peers, map)) {
        /* A server that goes on may have our gradient staged where it lies. */
        bool is_staged = exchange->phase >= STAGING && exchange->progress.unacknowledged > 0 &&
                         map->era == peers->map->era;
        MN_TRY(mn_region_renew(exchange->region, is_staged, err));
        if (exchange->layout->model->has_own_data)
            mn_held_weights_repair(exchange->region, exchange->layout);
        *was_renewed = true;
    }
    /* All chunks have taken it or none, and only one that has not will stage it. */
    bool was_at_once = exchange->phase == AT_ONCE;
    if (was_at_once) exchange->phase = DIRECT;
    if (was_at_once && exchange->progress.unacknowledged == exchange->layout->dense_chunk_count)
        begin_staging(exchange);
    free_queues(exchange);
    mn_peers_adopt(peers, map, exchange->region);
    exchange->queues = mn_alloc(peers->count, sizeof *exchange->queues);
    for (size_t i = 0; i < peers->count; i++)
        exchange->queues[i].heap = mn_alloc(peers->list[i].chunk_count, sizeof(uint32_t));
    for (uint32_t index = 0; index < exchange->layout->dense_chunk_count; index++) {
        struct chunk *chunk = &exchange->chunks[index];
        if (chunk->state == IDLE) continue;
        chunk->state = IDLE; /* its place in a queue went with the old map */
        chunk->in_flight_bytes = 0;
        move_chunk(exchange, index, QUEUED);
    }
    return MN_OK;
}

struct mn_peers *mn_exchange_peers(struct mn_exchange *exchange) {
    return exchange ? &exchange->peers : NULL;
}

const char *mn_exchange_awaited_server(const struct mn_exchange *exchange) {
    for (size_t i = 0; i < exchange->peers.count; i++)
        if (exchange->queues[i].queued || exchange->queues[i].sent)
            return exchange->peers.list[i].address->address;
    return NULL;
}

uint32_t mn_exchange_local_servers(const struct mn_exchange *exchange) {
    size_t count = exchange->peers.map->n_servers;
    for (size_t i = 0; i < exchange->peers.count; i++)
        count -= exchange->peers.list[i].state != MN_PEER_BY_MEMORY;
    return (uint32_t)count;
}

bool mn_exchange_is_attached(const struct mn_exchange *exchange) {
    return exchange->peers.attaching_count == 0;
}
