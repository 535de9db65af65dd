#include "server/core.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"

struct holding {
    Mn__ShardState state;
    struct mn_shard *shard; /* NULL if it could not be made */
};

struct mn_server {
    struct mn_server_config config;
    struct holding *holdings;
    size_t holding_count;
};

struct mn_server *mn_server_new(const struct mn_server_config *config) {
    struct mn_server *server = mn_alloc(1, sizeof *server);
    server->config = *config;
    return server;
}

static void drop(struct mn_server *server, size_t index) {
    mn_shard_free(server->holdings[index].shard);
    free(server->holdings[index].state.failure);
    server->holdings[index] = server->holdings[--server->holding_count];
}

void mn_server_free(struct mn_server *server) {
    if (!server) return;
    while (server->holding_count > 0) drop(server, server->holding_count - 1);
    free(server->holdings);
    free(server);
}

int64_t mn_server_deadline_ms(const struct mn_server *server) {
    return server->config.membership.next_report_ms;
}

static struct holding *find(struct mn_server *server, uint64_t job, uint64_t generation) {
    for (size_t i = 0; i < server->holding_count; i++) {
        struct holding *holding = &server->holdings[i];
        if (holding->state.job == job && holding->state.generation == generation) return holding;
    }
    return NULL;
}

static bool is_ordered(const Mn__ServerOrders *orders, const Mn__ShardState *state) {
    for (size_t i = 0; i < orders->n_shards; i++)
        if (orders->shards[i]->job == state->job &&
            orders->shards[i]->generation == state->generation)
            return true;
    return false;
}

static void add(struct mn_server *server, const Mn__ShardOrder *order, struct mn_outbox *outbox) {
    size_t available_bytes = server->config.memory_bytes;
    for (size_t i = 0; i < server->holding_count; i++)
        if (server->holdings[i].shard) available_bytes -= mn_shard_bytes(server->holdings[i].shard);

    struct holding holding = {{MN_MESSAGE(shard_state), order->job, order->generation, NULL}, NULL};
    struct mn_error err;
    if (mn_shard_new(order->spec, available_bytes, &holding.shard, &err) == MN_OK) {
        mn_outbox_log(outbox, "job %" PRIu64 ": holding %zu chunks in %.1f MB", order->job,
                      order->spec->n_chunks, (double)mn_shard_bytes(holding.shard) / 1e6);
    } else {
        mn_outbox_log(outbox, "job %" PRIu64 ": %s", order->job, err.text);
        holding.state.failure = mn_copy_text(err.text);
    }
    server->holdings = mn_resize(server->holdings, server->holding_count + 1, sizeof holding);
    server->holdings[server->holding_count++] = holding;
    mn_membership_hurry(&server->config.membership);
}

static void obey(struct mn_server *server, const struct mn_event *event, struct mn_outbox *outbox) {
    const Mn__ServerOrders *orders = event->message->server_orders;
    if (!mn_membership_accept(&server->config.membership, event, orders->sequence, outbox)) return;
    for (size_t i = server->holding_count; i-- > 0;) {
        if (is_ordered(orders, &server->holdings[i].state)) continue;
        mn_outbox_log(outbox, "job %" PRIu64 ": released", server->holdings[i].state.job);
        drop(server, i);
    }
    for (size_t i = 0; i < orders->n_shards; i++) {
        const Mn__ShardOrder *order = orders->shards[i];
        if (order->spec && !find(server, order->job, order->generation)) add(server, order, outbox);
    }
}

/* A task of another generation gets no answer here: the scheduler tells it what has happened. */
static struct mn_shard *shard_for(struct mn_server *server, const Mn__Sender *sender) {
    struct holding *holding = find(server, sender->job, sender->generation);
    return holding ? holding->shard : NULL;
}

static int handle(struct mn_server *server, const struct mn_event *event, struct mn_outbox *outbox,
                  struct mn_error *err) {
    const Mn__Envelope *message = event->message;
    struct mn_shard *shard;
    switch (message->body_case) {
    case MN__ENVELOPE__BODY_TRANSFER:
        shard = shard_for(server, message->transfer->sender);
        return shard ? mn_shard_transfer(shard, event, outbox, err) : MN_OK;
    case MN__ENVELOPE__BODY_ATTACH:
        shard = shard_for(server, message->attach->sender);
        return shard ? mn_shard_attach(shard, event, server->config.open_window, outbox, err)
                     : MN_OK;
    case MN__ENVELOPE__BODY_SERVER_ORDERS: obey(server, event, outbox); return MN_OK;
    case MN__ENVELOPE__BODY_REFUSAL:
        mn_outbox_log(outbox, "a peer refused a message: %s", message->refusal->reason);
        return MN_OK;
    default: return mn_fail(err, MN_EINVAL, "this is a server, and that message is not for one");
    }
}

static void report_if_due(struct mn_server *server, int64_t now_ms, struct mn_outbox *outbox) {
    Mn__Node node;
    if (!mn_membership_report(&server->config.membership, now_ms, &node, outbox)) return;
    Mn__ServerReport report = {MN_MESSAGE(server_report), &node, (char *)server->config.address,
                               server->holding_count,
                               mn_alloc(server->holding_count, sizeof *report.shards)};
    for (size_t i = 0; i < server->holding_count; i++)
        report.shards[i] = &server->holdings[i].state;
    mn_outbox_send(outbox, MN_SCHEDULER, MN_ENVELOPE(SERVER_REPORT, server_report, &report));
    free(report.shards);
}

void mn_server_step(struct mn_server *server, const struct mn_event *event,
                    struct mn_outbox *outbox) {
    struct mn_error err;
    if (event->message && handle(server, event, outbox, &err) != MN_OK)
        mn_outbox_refuse(outbox, event->from, err.text);
    report_if_due(server, event->now_ms, outbox);
}

void mn_server_leave(struct mn_server *server, int64_t now_ms, struct mn_outbox *outbox) {
    server->config.membership.is_leaving = true;
    mn_membership_hurry(&server->config.membership);
    report_if_due(server, now_ms, outbox);
}
