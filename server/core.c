#include "server/core.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "server/checkpoints/checkpointer.h"
#include "server/memory_shares.h"
#include "server/serving/grants.h"
#include "server/serving/read_service.h"

enum {
    MEASURE_MS = MN_HEARTBEAT_MS / 2,
    /* Flow control keeps a queue below this much for each sender, but for repeats. */
    QUEUED_BYTES = 2 * MN_IN_FLIGHT_BYTES,
    QUEUED_SERVERS = 4,
};

/* A job that the scheduler has assigned to this server. */
struct assignment {
    Mn__ShardState state;
    bool wants_survey;
    /* No other job can take this. It rises only into what nobody has reserved, so rows that grow
     * without end fail their own job, and never one that stays within its headroom. */
    size_t reserved_bytes;
    struct mn_shard *shard; /* NULL if it could not be made */
    struct mn_memory_claim claim;
    bool awaits_memory; /* that other jobs' rows have yet to leave */
    int64_t measure_at_ms;

    /* For a shard that needs the disk: see turn.h. */
    struct mn_turn *turn; /* while it is lent */
    struct mn_event_queue events;
    size_t most_queued_bytes;
    Mn__ShardOrder *order; /* the latest that came meanwhile */
    bool wants_flush;
};

struct mn_server {
    struct mn_server_config config;
    struct mn_checkpointer *checkpointer;
    struct assignment **assignments;
    size_t assignment_count;
    struct mn_turn **turns; /* all that are out; the shell has taken the first `taken_turns` */
    size_t turn_count, taken_turns;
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
    if (!assignment->turn) mn_shard_free(assignment->shard); /* or else when it comes back */
    mn_event_queue_release(&assignment->events);
    mn_message_free(assignment->order);
    mn_message_free(assignment->state.survey);
    free(assignment->state.stall);
    free(assignment->state.refusal);
    free(assignment);
    server->assignments[index] = server->assignments[--server->assignment_count];
}

void mn_server_free(struct mn_server *server) {
    if (!server) return;
    while (server->assignment_count > 0) drop(server, server->assignment_count - 1);
    while (server->turn_count > 0) mn_server_turn_done(server, server->turns[0], NULL);
    free(server->turns);
    mn_checkpointer_free(server->checkpointer);
    mn_grants_release(&server->grants);
    free(server->assignments);
    free(server);
}

uint64_t mn_server_job(const struct mn_server *server, size_t index) {
    if (index < server->assignment_count) return server->assignments[index]->state.job;
    return mn_grants_number(&server->grants, index - server->assignment_count);
}

/* NULL if there is none, or it must be left alone. */
static struct mn_shard *active_shard(const struct assignment *assignment) {
    return assignment->turn || assignment->awaits_memory ? NULL : assignment->shard;
}

int64_t mn_server_deadline_ms(const struct mn_server *server) {
    int64_t deadline_ms = MN_MIN(server->config.membership.next_report_ms,
                                 mn_checkpointer_deadline_ms(server->checkpointer));
    for (size_t i = 0; i < server->assignment_count; i++)
        if (active_shard(server->assignments[i]))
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

/* Rows are measured exactly, so they must leave room for all that is not. */
static size_t bytes_left_for_rows(const struct mn_server *server, uint64_t job) {
    size_t bytes = bytes_left_for(server, job);
    return bytes - MN_MIN(bytes, mn_server_overhead_bytes(server->config.memory_bytes));
}

/* Rows that can go to the disk reserve only their headroom, and borrow whatever else is free. */
static void reserve(const struct mn_server *server, struct assignment *assignment) {
    const struct mn_shard *shard = assignment->shard;
    bool can_spill = shard && mn_shard_can_spill(shard);
    size_t held = !shard ? 0 : can_spill ? mn_shard_fixed_bytes(shard) : mn_shard_bytes(shard);
    size_t wanted = shard ? held + mn_shard_headroom_bytes(shard, server->config.memory_bytes) : 0;
    if (wanted > assignment->reserved_bytes) {
        uint64_t job = assignment->state.job;
        bool is_growing = assignment->reserved_bytes > 0 && !can_spill;
        size_t left = is_growing ? bytes_left_for_rows(server, job) : bytes_left_for(server, job);
        wanted = MN_MIN(wanted, MN_MAX(assignment->reserved_bytes, left));
    }
    assignment->state.has_reserved_bytes = true;
    assignment->state.reserved_bytes = assignment->reserved_bytes = MN_MAX(held, wanted);

    struct mn_memory_claim *claim = &assignment->claim;
    claim->fixed_bytes = can_spill ? held : assignment->reserved_bytes;
    claim->least_bytes = assignment->reserved_bytes - claim->fixed_bytes;
    claim->used_bytes = can_spill ? mn_shard_bytes(shard) - held : 0;
    claim->wanted_bytes = can_spill ? assignment->state.row_bytes + claim->least_bytes + 1 : 0;
}

static const struct mn_memory_claim *claim_at(const void *server, size_t index) {
    return &((const struct mn_server *)server)->assignments[index]->claim;
}

static struct mn_memory_claims claims_of(const struct mn_server *server) {
    return (struct mn_memory_claims){server->config.memory_bytes, server->config.row_memory_bytes,
                                     server->assignment_count, claim_at, server};
}

static void limit(const struct mn_server *server, const struct assignment *assignment) {
    struct mn_memory_claims claims = claims_of(server);
    const struct mn_memory_claim *claim = &assignment->claim;
    mn_shard_limit(assignment->shard,
                   claim->wanted_bytes
                       ? claim->fixed_bytes + mn_memory_share(&claims, claim)
                       : MN_MAX(assignment->reserved_bytes,
                                bytes_left_for_rows(server, assignment->state.job)));
}

static int adopt(struct mn_server *server, struct assignment *assignment, const Mn__ShardSpec *spec,
                 size_t *needed_bytes, struct mn_error *err) {
    /* A new era is a rollback, which outdates all the weights that we have. */
    if (assignment->shard && mn_shard_era(assignment->shard) != spec->map->era) {
        mn_shard_free(assignment->shard);
        assignment->shard = NULL;
    }
    struct mn_shard_config config = {assignment->state.job, server->config.node,
                                     server->config.open_region, server->config.threads,
                                     .spill_folder = server->config.spill_folder};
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
    if (assignment->turn) {
        mn_message_free(assignment->order);
        assignment->order = mn_message_copy(order);
        return;
    }
    assignment->wants_flush = true;
    if (order->spec && order->generation > assignment->state.generation) {
        size_t earlier_bytes = assignment->claim.fixed_bytes;
        struct mn_error err;
        size_t needed_bytes = 0;
        bool is_adopted = adopt(server, assignment, order->spec, &needed_bytes, &err) == MN_OK;
        mn_message_free(assignment->state.survey);
        free(assignment->state.refusal);
        free(assignment->state.stall);
        assignment->state = (Mn__ShardState){MN_MESSAGE(shard_state),
                                             .job = order->job,
                                             .generation = order->generation,
                                             .refusal = is_adopted ? NULL : mn_copy_text(err.text),
                                             .has_needed_bytes = needed_bytes > 0,
                                             .needed_bytes = needed_bytes};
        if (is_adopted) mn_shard_describe(assignment->shard, &assignment->state);
        reserve(server, assignment);
        assignment->awaits_memory |= assignment->claim.fixed_bytes > earlier_bytes;
        assignment->measure_at_ms = 0;
        assignment->most_queued_bytes =
            (order->spec->map->policy->workers + (size_t)QUEUED_SERVERS) * QUEUED_BYTES;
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
    if (order->settlement) mn_shard_settle(assignment->shard, order->settlement);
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

static bool takes_turns(const struct assignment *assignment) {
    return assignment->turn || assignment->events.first || mn_shard_needs_disk(assignment->shard);
}

/* Without a shard, the message is ahead of our orders, and will come again; or it is late, and
 * nobody waits. */
static void pass_on(struct mn_server *server, uint64_t job, const struct mn_event *event,
                    struct mn_outbox *outbox) {
    struct assignment *assignment = find(server, job);
    if (!assignment || !assignment->shard) {
        mn_deliver(NULL, event, outbox);
        return;
    }
    if (!assignment->turn) limit(server, assignment);
    if (assignment->awaits_memory || takes_turns(assignment))
        mn_event_queue_push(&assignment->events, event, assignment->most_queued_bytes);
    else
        mn_deliver(assignment->shard, event, outbox);
}

static void answer_fetch(struct mn_server *server, const struct mn_event *event,
                         struct mn_outbox *outbox) {
    const Mn__Fetch *fetch = event->message->fetch;
    if (fetch->has_era)
        pass_on(server, fetch->key->job, event, outbox);
    else if (server->config.has_disk)
        mn_checkpointer_receive(server->checkpointer, event);
    else
        mn_deliver(NULL, event, outbox);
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
    pass_on(server, job, event, outbox);
    return MN_OK;
}

static void note_stall(const struct mn_server *server, struct assignment *assignment,
                       struct mn_outbox *outbox) {
    Mn__ShardState *state = &assignment->state;
    struct mn_error why;
    if (!mn_shard_is_stalled(assignment->shard, &why)) {
        mn_replace_text(&state->stall, NULL);
    } else if (!state->stall) {
        state->stall = mn_format("waiting for the disk of the server on %s: %s; make room there, "
                                 "or drain that server",
                                 server->config.membership.host, why.text);
        mn_outbox_log(outbox, "job %" PRIu64 ": %s", state->job, state->stall);
    }
}

/* Returns whether the scheduler should hear of the state at once. */
static bool refresh(const struct mn_server *server, struct assignment *assignment, int64_t now_ms,
                    struct mn_outbox *outbox) {
    Mn__ShardState *state = &assignment->state, before = *state;
    if (!assignment->shard || state->refusal) return false;
    mn_shard_describe(assignment->shard, state);
    /* Nobody knows how many rows are to come. */
    if (state->has_needed_bytes) state->needed_bytes = bytes_left_for(server, state->job) + 1;
    if (assignment->awaits_memory) state->is_ready = state->is_synced = false;
    note_stall(server, assignment, outbox);
    if (now_ms >= assignment->measure_at_ms) {
        mn_shard_measure_tables(assignment->shard, state);
        assignment->measure_at_ms = now_ms + MEASURE_MS;
    }
    if (assignment->wants_survey && !state->survey)
        state->survey = mn_shard_survey(assignment->shard);
    if (!assignment->wants_survey && state->survey) {
        mn_message_free(state->survey);
        state->survey = before.survey = NULL;
    }
    return state->is_ready != before.is_ready || state->is_synced != before.is_synced ||
           state->survey != before.survey || state->snapshot != before.snapshot ||
           state->damage != before.damage || state->failure != before.failure ||
           state->overflow != before.overflow || !state->stall != !before.stall;
}

static void lend(struct mn_server *server, struct assignment *assignment, int64_t now_ms) {
    if (!assignment->events.first && !assignment->wants_flush &&
        now_ms < mn_shard_deadline_ms(assignment->shard))
        return;
    assignment->wants_flush = false;
    assignment->turn = mn_turn_new(assignment->shard, &assignment->events, now_ms);
    MN_APPEND(server->turns, server->turn_count, assignment->turn);
}

/* For an assignment whose shard is not lent. Returns whether the scheduler should hear at once. */
static bool tend(struct mn_server *server, struct assignment *assignment, int64_t now_ms,
                 struct mn_outbox *outbox) {
    if (assignment->awaits_memory) {
        struct mn_memory_claims claims = claims_of(server);
        assignment->awaits_memory = mn_memory_is_owed(&claims, &assignment->claim);
    }
    struct mn_shard *shard = active_shard(assignment);
    if (shard) limit(server, assignment);
    bool is_lent = shard && takes_turns(assignment);
    if (shard && !is_lent) {
        mn_shard_flush(shard, now_ms, outbox);
        mn_shard_check_disk(shard);
    }
    if (!assignment->shard) mn_event_queue_release(&assignment->events);
    bool has_news = refresh(server, assignment, now_ms, outbox);
    reserve(server, assignment);
    if (is_lent) lend(server, assignment, now_ms);
    return has_news;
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
    for (size_t i = 0; i < server->assignment_count; i++)
        if (!server->assignments[i]->turn)
            has_news |= tend(server, server->assignments[i], event->now_ms, outbox);
    if (has_news) mn_membership_hurry(&server->config.membership);
    report_if_due(server, event->now_ms, outbox);
}

size_t mn_server_step_several(struct mn_server *server, struct mn_event *events, size_t count,
                              struct mn_outbox *outbox) {
    struct assignment *assignment = count > 1 && mn_event_is_network_push(events)
                                        ? find(server, events->message->transfer->sender->job)
                                        : NULL;
    size_t taken = 0;
    if (assignment && assignment->shard && !assignment->awaits_memory && !takes_turns(assignment)) {
        limit(server, assignment);
        taken = mn_shard_receive_together(assignment->shard, events, count, outbox);
    }
    mn_server_step(server, taken ? &(struct mn_event){.now_ms = events->now_ms} : events, outbox);
    return MN_MAX(taken, 1);
}

struct mn_disk_request *mn_server_next_disk_request(struct mn_server *server) {
    return mn_checkpointer_next_request(server->checkpointer);
}

void mn_server_disk_request_done(struct mn_server *server, struct mn_disk_request *request,
                                 struct mn_outbox *outbox) {
    mn_checkpointer_request_done(server->checkpointer, request, outbox);
}

struct mn_turn *mn_server_next_turn(struct mn_server *server) {
    return server->taken_turns < server->turn_count ? server->turns[server->taken_turns++] : NULL;
}

void mn_server_turn_done(struct mn_server *server, struct mn_turn *turn, struct mn_outbox *outbox) {
    size_t kept = 0;
    for (size_t i = 0; i < server->turn_count; i++)
        if (server->turns[i] != turn) server->turns[kept++] = server->turns[i];
    assert(kept + 1 == server->turn_count);
    server->turn_count = kept;
    server->taken_turns -= server->taken_turns > 0;

    struct assignment *assignment = NULL;
    for (size_t i = 0; i < server->assignment_count; i++)
        if (server->assignments[i]->turn == turn) assignment = server->assignments[i];
    if (!assignment) mn_shard_free(turn->shard);
    mn_turn_end(turn, assignment ? outbox : NULL);
    if (!assignment) return;
    Mn__ShardOrder *order = assignment->order;
    assignment->turn = NULL;
    assignment->order = NULL;
    if (order) obey_shard_order(server, order, outbox);
    mn_message_free(order);
}

void mn_server_leave(struct mn_server *server, int64_t now_ms, struct mn_outbox *outbox) {
    server->config.membership.is_leaving = true;
    mn_membership_hurry(&server->config.membership);
    report_if_due(server, now_ms, outbox);
}
