#include "server/core.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "server/checkpoints/checkpointer.h"
#include "server/serving/grants.h"
#include "server/serving/read_service.h"

/* A job that the scheduler has assigned to this server. */
struct assignment {
    Mn__ShardState state;
    bool wants_survey;
    /* No other job can take this. It rises only into what nobody has reserved, so rows that grow
     * without end fail their own job, and never one that stays within its headroom. */
    size_t reserved_bytes;
    struct mn_shard *shard; /* NULL if it could not be made */
};

struct mn_server {
    struct mn_server_config config;
    struct mn_checkpointer *checkpointer;
    struct assignment **assignments;
    size_t assignment_count;
    struct mn_grants grants;
};

struct mn_server *mn_server_new(const struct mn_server_config *config) {
    struct mn_server *server = mn_alloc(1, sizeof *server);
    server->config = *config;
    server->checkpointer = mn_checkpointer_new(config->found_parts, config->found_part_count);
    return server;
}

static void drop(struct mn_server *server, size_t index) {
    struct assignment *assignment = server->assignments[index];
    mn_shard_free(assignment->shard);
    mn_message_free(assignment->state.survey);
    free(assignment->state.refusal);
    free(assignment);
    server->assignments[index] = server->assignments[--server->assignment_count];
}

void mn_server_free(struct mn_server *server) {
    if (!server) return;
    while (server->assignment_count > 0) drop(server, server->assignment_count - 1);
    mn_checkpointer_free(server->checkpointer);
    mn_grants_release(&server->grants);
    free(server->assignments);
    free(server);
}

uint64_t mn_server_job(const struct mn_server *server, size_t index) {
    if (index < server->assignment_count) return server->assignments[index]->state.job;
    return mn_grants_number(&server->grants, index - server->assignment_count);
}

int64_t mn_server_deadline_ms(const struct mn_server *server) {
    int64_t deadline_ms = MN_MIN(server->config.membership.next_report_ms,
                                 mn_checkpointer_deadline_ms(server->checkpointer));
    for (size_t i = 0; i < server->assignment_count; i++)
        if (server->assignments[i]->shard)
            deadline_ms = MN_MIN(deadline_ms, mn_shard_deadline_ms(server->assignments[i]->shard));
    return deadline_ms;
}

static struct assignment *find(const struct mn_server *server, uint64_t job) {
    for (size_t i = 0; i < server->assignment_count; i++)
        if (server->assignments[i]->state.job == job) return server->assignments[i];
    return NULL;
}

static size_t bytes_left_for(const struct mn_server *server, uint64_t job) {
    size_t bytes = server->config.memory_bytes;
    for (size_t i = 0; i < server->assignment_count; i++)
        if (server->assignments[i]->state.job != job)
            bytes -= MN_MIN(bytes, server->assignments[i]->reserved_bytes);
    return bytes;
}

static void reserve(const struct mn_server *server, struct assignment *assignment) {
    const struct mn_shard *shard = assignment->shard;
    size_t held = shard ? mn_shard_bytes(shard) : 0;
    size_t wanted = shard ? held + mn_shard_headroom_bytes(shard, server->config.memory_bytes) : 0;
    if (wanted > assignment->reserved_bytes)
        wanted = MN_MIN(wanted, MN_MAX(assignment->reserved_bytes,
                                       bytes_left_for(server, assignment->state.job)));
    assignment->state.has_reserved_bytes = true;
    assignment->state.reserved_bytes = assignment->reserved_bytes = MN_MAX(held, wanted);
}

static int adopt(struct mn_server *server, struct assignment *assignment, const Mn__ShardSpec *spec,
                 size_t *needed_bytes, struct mn_error *err) {
    /* A new era is a rollback, which outdates all the weights that we have. */
    if (assignment->shard && mn_shard_era(assignment->shard) != spec->map->era) {
        mn_shard_free(assignment->shard);
        assignment->shard = NULL;
    }
    struct mn_shard_config config = {assignment->state.job, server->config.node,
                                     server->config.open_region, server->config.threads};
    if (!assignment->shard) MN_TRY(mn_shard_new(&config, spec, &assignment->shard, err));
    return mn_shard_adopt(assignment->shard, spec->map,
                          bytes_left_for(server, assignment->state.job), needed_bytes, err);
}

static void obey_shard_order(struct mn_server *server, const Mn__ShardOrder *order,
                             struct mn_outbox *outbox) {
    struct assignment *assignment = find(server, order->job);
    /* The spec comes with every order until we report its generation, so a lost one does no harm.
     */
    if (!assignment && !order->spec) return;
    if (!assignment) {
        assignment = mn_alloc(1, sizeof *assignment);
        assignment->state = (Mn__ShardState){MN_MESSAGE(shard_state), .job = order->job};
        MN_APPEND(server->assignments, server->assignment_count, assignment);
    }
    if (order->spec && order->generation > assignment->state.generation) {
        struct mn_error err;
        size_t needed_bytes = 0;
        bool is_adopted = adopt(server, assignment, order->spec, &needed_bytes, &err) == MN_OK;
        mn_message_free(assignment->state.survey);
        free(assignment->state.refusal);
        assignment->state = (Mn__ShardState){MN_MESSAGE(shard_state),
                                             .job = order->job,
                                             .generation = order->generation,
                                             .refusal = is_adopted ? NULL : mn_copy_text(err.text),
                                             .has_needed_bytes = needed_bytes > 0,
                                             .needed_bytes = needed_bytes};
        reserve(server, assignment);
        if (is_adopted)
            mn_outbox_log(outbox, "job %" PRIu64 ": generation %" PRIu64 ", %.1f MB set aside",
                          order->job, order->generation,
                          (double)mn_shard_bytes(assignment->shard) / 1e6);
        else
            mn_outbox_log(outbox, "job %" PRIu64 ": %s", order->job, err.text);
        mn_membership_hurry(&server->config.membership);
    }
    if (order->generation != assignment->state.generation || assignment->state.refusal) return;
    assignment->wants_survey = order->wants_survey;
    if (!assignment->shard) return;
    if (order->is_active) mn_shard_activate(assignment->shard);
    mn_shard_release_cuts(assignment->shard, order->cuts_released_below, order->saving);
    mn_shard_snapshot(assignment->shard, order->snapshot);
}

static void obey(struct mn_server *server, const struct mn_event *event, struct mn_outbox *outbox) {
    const Mn__ServerOrders *orders = event->message->server_orders;
    /* Orders say all that this server should have, so only the newest matter. */
    if (!mn_membership_accept(&server->config.membership, event, orders->sequence, outbox)) return;
    server->config.membership.is_draining |= orders->is_draining != 0;
    for (size_t i = server->assignment_count; i-- > 0;) {
        uint64_t job = server->assignments[i]->state.job;
        bool is_ordered = false;
        for (size_t j = 0; j < orders->n_shards; j++) is_ordered |= orders->shards[j]->job == job;
        if (is_ordered) continue;
        mn_outbox_log(outbox, "job %" PRIu64 ": released", job);
        drop(server, i);
    }
    for (size_t i = 0; i < orders->n_shards; i++)
        obey_shard_order(server, orders->shards[i], outbox);
    mn_checkpointer_obey(server->checkpointer, orders);
    mn_grants_obey(&server->grants, orders);
}

static struct mn_shard *shard_of(const struct mn_server *server, uint64_t job) {
    const struct assignment *assignment = find(server, job);
    return assignment ? assignment->shard : NULL;
}

static void answer_fetch(struct mn_server *server, const struct mn_event *event,
                         struct mn_outbox *outbox) {
    const Mn__Fetch *fetch = event->message->fetch;
    if (!fetch->has_era && server->config.has_disk) {
        mn_checkpointer_receive(server->checkpointer, event);
        return;
    }
    struct mn_shard *shard = fetch->has_era ? shard_of(server, fetch->key->job) : NULL;
    size_t bytes = 0;
    void *data = shard ? mn_shard_fetch(shard, event->from, fetch, &bytes) : NULL;
    mn_send_fetched(outbox, event->from, fetch, data, bytes,
                    "a server no longer has the copy of a chunk");
}

static int handle(struct mn_server *server, const struct mn_event *event, struct mn_outbox *outbox,
                  struct mn_error *err) {
    const Mn__Envelope *message = event->message;
    const Mn__Sender *sender = mn_sender_of(message);
    bool is_read = message->body_case == MN__ENVELOPE__BODY_READ;
    if (is_read && !mn_grants_allow(&server->grants, event)) {
        mn_read_is_stale(event, outbox);
        return MN_OK;
    }
    if (event->rights != MN_RIGHTS_MEMBER && !is_read && !(sender && sender->job == event->job))
        return message->body_case == MN__ENVELOPE__BODY_REFUSAL
                   ? MN_OK
                   : mn_fail(err, MN_EINVAL, MN_BEYOND_TASKS_RIGHTS);
    uint64_t job;
    switch (message->body_case) {
    case MN__ENVELOPE__BODY_FORWARD: job = message->forward->job; break;
    case MN__ENVELOPE__BODY_READ: job = message->read->job; break;
    case MN__ENVELOPE__BODY_CONFIRM: job = message->confirm->job; break;
    case MN__ENVELOPE__BODY_FETCHED:
        job = message->fetched->fetch->has_for_job ? message->fetched->fetch->for_job
                                                   : message->fetched->fetch->key->job;
        if (message->fetched->fetch->has_era || message->fetched->fetch->is_for_copy)
            mn_checkpointer_receive(server->checkpointer, event);
        break;
    case MN__ENVELOPE__BODY_FETCH: answer_fetch(server, event, outbox); return MN_OK;
    case MN__ENVELOPE__BODY_SERVER_ORDERS: obey(server, event, outbox); return MN_OK;
    case MN__ENVELOPE__BODY_REFUSAL:
        mn_outbox_log(outbox, "a peer refused a message: %s", message->refusal->reason);
        return MN_OK;
    default:
        if (!sender)
            return mn_fail(err, MN_EINVAL, "this is a server, and that message is not for one");
        job = sender->job;
    }
    struct mn_shard *shard = shard_of(server, job);
    /* The message is ahead of our orders, and will come again; or it is late, and nobody waits. */
    if (!shard) return MN_OK;
    mn_shard_limit(shard, bytes_left_for(server, job));
    return mn_shard_receive(shard, event, outbox, err);
}

/* Returns whether the scheduler should hear of the state at once. */
static bool refresh(struct assignment *assignment) {
    Mn__ShardState *state = &assignment->state, before = *state;
    if (!assignment->shard || state->refusal) return false;
    mn_shard_describe(assignment->shard, state);
    if (assignment->wants_survey && !state->survey)
        state->survey = mn_shard_survey(assignment->shard);
    if (!assignment->wants_survey && state->survey) {
        mn_message_free(state->survey);
        state->survey = before.survey = NULL;
    }
    return state->is_ready != before.is_ready || state->is_synced != before.is_synced ||
           state->survey != before.survey || state->snapshot != before.snapshot ||
           state->damage != before.damage || state->failure != before.failure ||
           state->overflow != before.overflow;
}

static void report_if_due(struct mn_server *server, int64_t now_ms, struct mn_outbox *outbox) {
    Mn__Node node;
    if (!mn_membership_report(&server->config.membership, now_ms, &node, outbox)) return;
    Mn__ServerReport report = {MN_MESSAGE(server_report),
                               .node = &node,
                               .address = (char *)server->config.address,
                               .has_disk = server->config.has_disk,
                               .has_memory_bytes = true,
                               .memory_bytes = server->config.memory_bytes};
    for (size_t i = 0; i < server->assignment_count; i++)
        MN_APPEND(report.shards, report.n_shards, &server->assignments[i]->state);
    mn_checkpointer_report(server->checkpointer, &report);
    mn_outbox_send(outbox, MN_SCHEDULER, MN_ENVELOPE(SERVER_REPORT, server_report, &report));
    free(report.shards);
    free(report.parts);
}

void mn_server_step(struct mn_server *server, const struct mn_event *event,
                    struct mn_outbox *outbox) {
    struct mn_error err;
    if (event->message && handle(server, event, outbox, &err) != MN_OK)
        mn_outbox_refuse(outbox, event->from, err.text);
    bool has_news = mn_checkpointer_flush(server->checkpointer, event->now_ms, outbox);
    for (size_t i = 0; i < server->assignment_count; i++) {
        if (server->assignments[i]->shard)
            mn_shard_flush(server->assignments[i]->shard, event->now_ms, outbox);
        reserve(server, server->assignments[i]);
        has_news |= refresh(server->assignments[i]);
    }
    if (has_news) mn_membership_hurry(&server->config.membership);
    report_if_due(server, event->now_ms, outbox);
}

struct mn_disk_request *mn_server_next_disk_request(struct mn_server *server) {
    return mn_checkpointer_next_request(server->checkpointer);
}

void mn_server_disk_request_done(struct mn_server *server, struct mn_disk_request *request,
                                 struct mn_outbox *outbox) {
    mn_checkpointer_request_done(server->checkpointer, request, outbox);
}

void mn_server_leave(struct mn_server *server, int64_t now_ms, struct mn_outbox *outbox) {
    server->config.membership.is_leaving = true;
    mn_membership_hurry(&server->config.membership);
    report_if_due(server, now_ms, outbox);
}
