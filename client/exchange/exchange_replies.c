/* What an exchange makes of the servers' answers. */
#include <inttypes.h>
#include <string.h>

#include "client/exchange/exchange_parts.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/model/held_weights.h"

static int take_acknowledgement(struct mn_exchange *exchange, const Mn__ChunkReply *reply,
                                struct mn_error *err) {
    const Mn__Model *model = exchange->config.layout->model;
    if (reply->outcome == MN__CHUNK_REPLY__OUTCOME__NOT_FINITE) {
        const char *name = model->tensors[MN_MIN(reply->bad_tensor, model->n_tensors - 1)]->name;
        const Mn__Policy *policy = exchange->map->policy;
        if (exchange->is_store)
            return mn_fail(err, MN_ECLUSTER, "the first values of %s hold NaN or infinity", name);
        return mn_fail(err, MN_ECLUSTER,
                       "training diverged at iteration %" PRIu64
                       ": the gradient of %s is NaN or infinite; try a lower learning rate",
                       exchange->ticket / (policy->is_sync ? policy->workers : 1), name);
    }
    struct mn_exchange_state *state = &exchange->state;
    exchange->chunks[reply->chunk].needs_acknowledgement = false;
    state->unacknowledged--;
    state->was_too_stale |= reply->outcome == MN__CHUNK_REPLY__OUTCOME__TOO_STALE;
    if (reply->has_staleness) {
        state->totals.updates++;
        state->totals.staleness_sum += reply->staleness;
        state->totals.staleness_max = MN_MAX(state->totals.staleness_max, reply->staleness);
    }
    return MN_OK;
}

/* With every chunk's norm in, the pulls that still wait are sent again with the total. It is summed
 * in chunk order, so that every task sends the same bits. */
static void share_total_norm(struct mn_exchange *exchange) {
    uint32_t count = exchange->config.layout->dense_chunk_count;
    if (count == 0 || exchange->norm_count < count || exchange->pull.has_total_squared_norm) return;
    exchange->pull.has_total_squared_norm = true;
    for (uint32_t index = 0; index < count; index++)
        exchange->pull.total_squared_norm += exchange->chunks[index].squared_norm;
    requeue_awaited(exchange, NULL);
}

static int take_entry(struct mn_exchange *exchange, const Mn__ChunkReply *reply, const void *values,
                      struct mn_error *err) {
    const struct mn_layout *layout = exchange->config.layout;
    struct chunk *chunk = &exchange->chunks[reply->chunk];
    leave_window(exchange, reply->chunk);
    /* A later answer to the pull serves too: its round could not have filled without the push. */
    if (chunk->needs_acknowledgement) MN_TRY(take_acknowledgement(exchange, reply, err));
    if (reply->has_squared_norm && !chunk->has_norm) {
        chunk->has_norm = true;
        chunk->squared_norm = reply->squared_norm;
        exchange->norm_count++;
    }
    if (chunk->needs_values && reply->delivery != MN__CHUNK_REPLY__DELIVERY__PENDING) {
        float *place = exchange->values + mn_layout_chunk_offset(layout, reply->chunk);
        if (reply->delivery == MN__CHUNK_REPLY__DELIVERY__ENCODED)
            mn_layout_decode(layout, reply->chunk, values, place);
        else if (reply->delivery == MN__CHUNK_REPLY__DELIVERY__INLINE)
            memcpy(place, values, mn_layout_chunk_values(layout, reply->chunk) * sizeof(float));
        struct mn_chunk_version held;
        if (reply->held && exchange->map->is_rebuildable &&
            mn_chunk_version_read(reply->held, &held))
            mn_held_weights_label(exchange->config.window, layout, reply->chunk, &held);
        chunk->version = reply->version;
        chunk->needs_values = false;
        bool is_first = exchange->state.undelivered-- == layout->dense_chunk_count;
        bool agrees = is_first || exchange->state.round_tickets == reply->round_tickets;
        exchange->state.round_tickets = agrees ? reply->round_tickets : 0;
        exchange->state.is_obsolete |= reply->delivery == MN__CHUNK_REPLY__DELIVERY__OBSOLETE;
    }
    if (!chunk->needs_values) stop_awaiting(exchange, reply->chunk);
    return MN_OK;
}

static size_t delivered_bytes(const struct mn_layout *layout, const Mn__ChunkReply *reply) {
    if (reply->delivery == MN__CHUNK_REPLY__DELIVERY__ENCODED)
        return mn_layout_push_bytes(layout, reply->chunk);
    bool is_inline = reply->delivery == MN__CHUNK_REPLY__DELIVERY__INLINE;
    return is_inline ? mn_layout_chunk_values(layout, reply->chunk) * sizeof(float) : 0;
}

static int take_reply(struct mn_exchange *exchange, struct server *server,
                      const struct mn_event *event, struct mn_error *err) {
    const Mn__TransferReply *reply = event->message->transfer_reply;
    const struct mn_layout *layout = exchange->config.layout;
    size_t offset = 0;
    for (size_t i = 0; i < reply->n_chunks; i++) {
        const Mn__ChunkReply *entry = reply->chunks[i];
        bool is_known = entry->chunk < layout->dense_chunk_count && entry->request != 0;
        size_t bytes = is_known ? delivered_bytes(layout, entry) : 0;
        if (!is_known || offset + bytes > event->payload_bytes)
            return mn_fail(err, MN_ECLUSTER, "a malformed reply from %s", server->address->address);
        if (entry->request == exchange->chunks[entry->chunk].request) {
            server->patience_ms = MN_RESEND_MS;
            server->resend_at_ms = MN_NEVER;
            MN_TRY(take_entry(exchange, entry, bytes ? (const char *)event->payload + offset : "",
                              err));
        }
        offset += bytes;
    }
    share_total_norm(exchange);
    return MN_OK;
}

int mn_exchange_receive(struct mn_exchange *exchange, const struct mn_event *event,
                        struct mn_error *err) {
    struct server *server = NULL;
    for (size_t i = 0; i < exchange->map->n_servers && !server; i++)
        if (exchange->servers[i].address->node == event->from) server = &exchange->servers[i];
    if (!server) return MN_OK;

    switch (event->message->body_case) {
    case MN__ENVELOPE__BODY_TRANSFER_REPLY: return take_reply(exchange, server, event, err);
    case MN__ENVELOPE__BODY_ATTACHED:
        if (event->message->attached->is_for_rows) return MN_OK;
        if (event->message->attached->generation != exchange->map->generation) return MN_OK;
        if (!server->is_attached) server->is_shared = event->message->attached->is_shared;
        server->is_attached = true;
        return MN_OK;
    case MN__ENVELOPE__BODY_REFUSAL:
        return mn_fail(err, MN_ECLUSTER, "the server at %s refused a transfer: %s",
                       server->address->address, event->message->refusal->reason);
    default: return MN_OK;
    }
}
