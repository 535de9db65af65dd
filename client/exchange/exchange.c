#include "client/exchange/exchange.h"

#include <stdlib.h>
#include <string.h>

#include "client/exchange/exchange_parts.h"
#include "client/monsoon.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/model/held_weights.h"

struct mn_exchange *mn_exchange_new(const struct mn_exchange_config *config) {
    struct mn_exchange *exchange = mn_alloc(1, sizeof *exchange);
    exchange->config = *config;
    exchange->latest_request = config->first_request;
    exchange->chunks = mn_alloc(config->layout->dense_chunk_count, sizeof *exchange->chunks);
    return exchange;
}

static void forget_map(struct mn_exchange *exchange) {
    for (size_t i = 0; exchange->map && i < exchange->map->n_servers; i++)
        free(exchange->servers[i].queue);
    mn_message_free(exchange->map);
    free(exchange->servers);
}

void mn_exchange_free(struct mn_exchange *exchange) {
    if (!exchange) return;
    forget_map(exchange);
    mn_message_free(exchange->step);
    free(exchange->chunks);
    free(exchange);
}

/* The lowest chunk goes first: the next step needs the first layers first, and the backward pass
 * releases them last. */
static void enqueue(struct server *server, uint32_t index) {
    size_t at = server->queued++;
    for (; at > 0 && server->queue[(at - 1) / 2] > index; at = (at - 1) / 2)
        server->queue[at] = server->queue[(at - 1) / 2];
    server->queue[at] = index;
}

static void dequeue(struct server *server) {
    uint32_t *queue = server->queue, last = queue[--server->queued];
    size_t at = 0;
    for (size_t child = 1; child < server->queued; child = 2 * at + 1) {
        child += child + 1 < server->queued && queue[child + 1] < queue[child];
        if (last < queue[child]) break;
        queue[at] = queue[child];
        at = child;
    }
    queue[at] = last;
}

void mn_exchange_release(struct mn_exchange *exchange, uint32_t index) {
    struct server *server = owner_of(exchange, index);
    if (exchange->chunks[index].is_queued) return;
    stop_awaiting(exchange, index);
    exchange->chunks[index].is_queued = true;
    enqueue(server, index);
}

/* A server in the new map has adopted it, and serves nothing older. Of any other we cannot know. */
static bool has_lost_a_sharer(const struct mn_exchange *exchange, const Mn__ShardMap *map) {
    for (size_t i = 0; exchange->map && i < exchange->map->n_servers; i++) {
        bool is_harmless = !exchange->servers[i].is_shared;
        for (size_t j = 0; j < map->n_servers && !is_harmless; j++)
            is_harmless = map->servers[j]->node == exchange->map->servers[i]->node;
        if (!is_harmless && !MN_PLANTED(no_fresh_window)) return true;
    }
    return false;
}

int mn_exchange_adopt(struct mn_exchange *exchange, const Mn__ShardMap *map, bool *was_renewed,
                      struct mn_error *err) {
    uint32_t count = exchange->config.layout->dense_chunk_count;
    MN_TRY(mn_layout_check_map(exchange->config.layout, map, err));
    if (has_lost_a_sharer(exchange, map)) {
        MN_TRY(mn_window_renew(exchange->config.window, err));
        if (exchange->config.layout->model->has_own_data)
            mn_held_weights_repair(exchange->config.window, exchange->config.layout);
        *was_renewed = true;
    }
    forget_map(exchange);
    exchange->map = mn_message_copy(map);
    exchange->config.sender.generation = map->generation;
    exchange->servers = mn_alloc(map->n_servers, sizeof *exchange->servers);
    for (uint32_t index = 0; index < count; index++) owner_of(exchange, index)->capacity++;
    for (size_t i = 0; i < map->n_servers; i++) {
        struct server *server = &exchange->servers[i];
        server->address = exchange->map->servers[i];
        server->is_attached = !map->allow_shared_memory || server->capacity == 0;
        server->queue = mn_alloc(server->capacity, sizeof *server->queue);
        server->resend_at_ms = MN_NEVER;
        server->patience_ms = MN_RESEND_MS;
    }
    for (uint32_t index = 0; index < count; index++) {
        struct chunk *chunk = &exchange->chunks[index];
        bool is_outstanding = chunk->request || chunk->is_queued;
        chunk->request = chunk->in_flight_bytes = 0;
        chunk->is_queued = false;
        if (is_outstanding) mn_exchange_release(exchange, index);
    }
    return MN_OK;
}

static void begin(struct mn_exchange *exchange, bool is_store, bool is_push, const Mn__Pull *pull) {
    uint32_t count = exchange->config.layout->dense_chunk_count;
    exchange->is_store = is_store;
    exchange->is_offer = false;
    exchange->is_push = is_push;
    exchange->is_pull = pull != NULL;
    if (pull) exchange->pull = *pull;
    exchange->norm_count = 0;
    exchange->state = (struct mn_exchange_state){.unacknowledged = is_store || is_push ? count : 0,
                                                 .undelivered = pull ? count : 0,
                                                 .totals = {MN_MESSAGE(totals)}};
    for (size_t i = 0; i < exchange->map->n_servers; i++) exchange->servers[i].queued = 0;
    for (uint32_t index = 0; index < count; index++) {
        stop_awaiting(exchange, index);
        struct chunk *chunk = &exchange->chunks[index];
        *chunk = (struct chunk){.version = chunk->version,
                                .needs_acknowledgement = is_store || is_push,
                                .needs_values = pull != NULL};
        if (!is_push && (is_store || pull)) mn_exchange_release(exchange, index);
    }
}

void mn_exchange_abandon(struct mn_exchange *exchange) {
    begin(exchange, false, false, NULL);
}

void mn_exchange_pull(struct mn_exchange *exchange, const Mn__Pull *pull, float *values) {
    exchange->values = values;
    exchange->plane = pull->plane;
    begin(exchange, false, false, pull);
}

void mn_exchange_store(struct mn_exchange *exchange, uint32_t plane, float *values,
                       bool overwrites) {
    exchange->overwrites = overwrites;
    exchange->values = values;
    exchange->plane = plane;
    begin(exchange, true, false, NULL);
}

void mn_exchange_push(struct mn_exchange *exchange, uint64_t ticket, const Mn__Step *step,
                      const Mn__Pull *pull) {
    exchange->values = exchange->config.window->weights;
    exchange->plane = 0;
    exchange->ticket = ticket;
    mn_exchange_restep(exchange, step);
    begin(exchange, false, true, pull);
}

void mn_exchange_offer(struct mn_exchange *exchange) {
    begin(exchange, true, false, NULL);
    exchange->is_offer = true;
}

/* Some chunks took it once, so none may now find it too stale. */
void mn_exchange_repeat_push(struct mn_exchange *exchange, uint64_t ticket, const Mn__Step *step) {
    mn_exchange_push(exchange, ticket, step, NULL);
    for (uint32_t index = 0; index < exchange->config.layout->dense_chunk_count; index++) {
        exchange->chunks[index].version = UINT64_MAX;
        mn_exchange_release(exchange, index);
    }
}

void mn_exchange_restep(struct mn_exchange *exchange, const Mn__Step *step) {
    mn_message_free(exchange->step);
    exchange->step = mn_message_copy(step);
}

const struct mn_exchange_state *mn_exchange_state(const struct mn_exchange *exchange) {
    return &exchange->state;
}

void mn_offer_window(const struct mn_exchange_config *config, const struct mn_window *window,
                     const Mn__ServerAddress *server, struct mn_outbox *outbox) {
    Mn__Sender sender = config->sender;
    bool is_for_rows = window != config->window;
    Mn__Attach attach = {MN_MESSAGE(attach),
                         .sender = &sender,
                         .pid = config->pid,
                         .descriptor = (uint32_t)window->fd,
                         .token = {MN_WINDOW_TOKEN_BYTES, window->token},
                         .has_is_for_rows = is_for_rows,
                         .is_for_rows = is_for_rows};
    mn_outbox_send_to_server(outbox, server, MN_ENVELOPE(ATTACH, attach, &attach), NULL, 0);
}

/* The values that go with a chunk in the payload frame. */
static struct iovec outgoing(const struct mn_exchange *exchange, const Mn__Transfer *transfer,
                             uint32_t index) {
    const struct mn_layout *layout = exchange->config.layout;
    if (transfer->has_store_plane)
        return (struct iovec){exchange->values + mn_layout_chunk_offset(layout, index),
                              mn_layout_chunk_values(layout, index) * sizeof(float)};
    bool is_inline = transfer->push && !transfer->is_shared && !transfer->push->step->is_void;
    return (struct iovec){(char *)exchange->config.window->gradients +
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
    bool may_lend = outbox->takes_loans && exchange->is_push;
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

/* Weights that only serve to compute the next gradient can bear rounding. That is not so in sync
 * mode, where every task must see the same bits, nor with PyTorch's methods, whose users save the
 * task's own copy. */
static bool takes_encoded(const struct mn_exchange *exchange) {
    const Mn__Model *model = exchange->config.layout->model;
    return exchange->is_push && exchange->is_pull && !exchange->map->policy->is_sync &&
           model->codec != MONSOON_F32 && !mn_optimizer_of(model->method)->uses_groups;
}

static void await_first_queued(struct mn_exchange *exchange, struct server *server, size_t bytes) {
    struct chunk *chunk = &exchange->chunks[server->queue[0]];
    dequeue(server);
    server->awaited++;
    server->in_flight_bytes += chunk->in_flight_bytes = bytes;
    chunk->is_queued = false;
    chunk->request = exchange->latest_request;
}

static void send_offer(struct mn_exchange *exchange, struct server *server,
                       struct mn_outbox *outbox) {
    const struct mn_layout *layout = exchange->config.layout;
    uint32_t index = server->queue[0];
    size_t count = mn_layout_chunk_values(layout, index);
    float *values = mn_resize(NULL, count, sizeof *values);
    struct mn_chunk_version version;
    mn_held_weights_read(exchange->config.window, layout, index, values, &version);
    Mn__ChunkVersion offer = mn_chunk_version_message(&version);
    Mn__Transfer transfer = {MN_MESSAGE(transfer),
                             .sender = &exchange->config.sender,
                             .request = ++exchange->latest_request,
                             .n_chunks = 1,
                             .chunks = &index,
                             .has_store_plane = true,
                             .offer = &offer};
    await_first_queued(exchange, server, count * sizeof *values);
    mn_outbox_send_to_server(outbox, server->address, MN_ENVELOPE(TRANSFER, transfer, &transfer),
                             values, count * sizeof *values)
        ->is_near = server->is_shared;
}

/* Sends the chunks at the head of the server's queue that can share a message. */
static void send_batch(struct mn_exchange *exchange, struct server *server,
                       struct mn_outbox *outbox) {
    uint32_t indexes[MN_BATCH_CHUNKS];
    uint64_t versions[MN_BATCH_CHUNKS];
    bool gives = exchange->chunks[server->queue[0]].needs_acknowledgement;
    Mn__Push push = {MN_MESSAGE(push), .ticket = exchange->ticket, .step = exchange->step,
                     .n_pulled_versions = 0, .pulled_versions = versions};
    Mn__Transfer transfer = {MN_MESSAGE(transfer),
                             .sender = &exchange->config.sender,
                             .request = ++exchange->latest_request,
                             .chunks = indexes,
                             .is_shared =
                                 server->is_shared && !exchange->is_store && exchange->plane == 0,
                             .has_store_plane = exchange->is_store,
                             .store_plane = exchange->plane,
                             .has_overwrites = exchange->is_store,
                             .overwrites = exchange->overwrites,
                             .push = exchange->is_push && gives ? &push : NULL,
                             .pull = exchange->is_pull ? &exchange->pull : NULL};
    transfer.has_takes_encoded = transfer.takes_encoded = takes_encoded(exchange);
    size_t chunk_bytes =
        transfer.is_shared ? 0 : exchange->config.layout->chunk_values * sizeof(float);
    size_t limit = MN_MIN(server->queued, MN_BATCH_CHUNKS);
    if (chunk_bytes) limit = MN_MIN(limit, MN_BATCH_BYTES / chunk_bytes);

    for (; transfer.n_chunks < limit; transfer.n_chunks++) {
        uint32_t index = indexes[transfer.n_chunks] = server->queue[0];
        struct chunk *chunk = &exchange->chunks[index];
        if (chunk->needs_acknowledgement != gives) break;
        await_first_queued(exchange, server, chunk_bytes);
        versions[push.n_pulled_versions++] = chunk->version;
    }
    struct mn_packet *packet = mn_outbox_send_to_server(
        outbox, server->address, MN_ENVELOPE(TRANSFER, transfer, &transfer), NULL, 0);
    packet->is_near = server->is_shared;
    attach_payload(exchange, &transfer, packet, outbox);
}

void mn_exchange_flush(struct mn_exchange *exchange, int64_t now_ms, struct mn_outbox *outbox) {
    for (size_t i = 0; i < exchange->map->n_servers; i++) {
        struct server *server = &exchange->servers[i];
        if (server->is_attached && server->awaited == 0) server->resend_at_ms = MN_NEVER;
        if (now_ms >= server->resend_at_ms) {
            requeue_awaited(exchange, server);
            server->patience_ms = MN_MIN(2 * server->patience_ms, MN_MAX_RESEND_MS);
            server->resend_at_ms = MN_NEVER;
        }
        if (!server->is_attached && server->resend_at_ms == MN_NEVER)
            mn_offer_window(&exchange->config, exchange->config.window, server->address, outbox);
        while (server->is_attached && server->queued &&
               server->in_flight_bytes < MN_IN_FLIGHT_BYTES)
            (exchange->is_offer ? send_offer : send_batch)(exchange, server, outbox);
        if (server->resend_at_ms == MN_NEVER && (!server->is_attached || server->awaited))
            server->resend_at_ms = now_ms + server->patience_ms;
    }
}

int64_t mn_exchange_deadline_ms(const struct mn_exchange *exchange) {
    int64_t deadline_ms = MN_NEVER;
    for (size_t i = 0; i < exchange->map->n_servers; i++)
        deadline_ms = MN_MIN(deadline_ms, exchange->servers[i].resend_at_ms);
    return deadline_ms;
}

bool mn_exchange_is_backed_up(const struct mn_exchange *exchange) {
    for (size_t i = 0; i < exchange->map->n_servers; i++)
        if (exchange->servers[i].queued || exchange->servers[i].in_flight_bytes > MN_UNREAD_BYTES)
            return true;
    return false;
}

const char *mn_exchange_awaited_server(const struct mn_exchange *exchange) {
    for (size_t i = 0; i < exchange->map->n_servers; i++)
        if (exchange->servers[i].queued || exchange->servers[i].awaited)
            return exchange->servers[i].address->address;
    return NULL;
}

uint32_t mn_exchange_local_servers(const struct mn_exchange *exchange) {
    uint32_t count = 0;
    for (size_t i = 0; i < exchange->map->n_servers; i++)
        count += exchange->servers[i].is_shared || exchange->servers[i].capacity == 0;
    return count;
}

bool mn_exchange_is_attached(const struct mn_exchange *exchange) {
    for (size_t i = 0; i < exchange->map->n_servers; i++)
        if (!exchange->servers[i].is_attached) return false;
    return true;
}
