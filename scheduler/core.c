#include "scheduler/core.h"

#include <stdlib.h>

#include "base/memory.h"
#include "scheduler/core_parts.h"

enum { PROBED_NODES = 64 /* in a larger cluster, only servers are probed */ };

struct mn_scheduler *mn_scheduler_new(const struct mn_scheduler_config *config) {
    struct mn_scheduler *scheduler = mn_alloc(1, sizeof *scheduler);
    scheduler->config = *config;
    scheduler->serial = config->first_serial;
    scheduler->next_tick_ms = scheduler->listening_since_ms = config->start_ms;
    return scheduler;
}

void mn_scheduler_free(struct mn_scheduler *scheduler) {
    if (!scheduler) return;
    for (size_t i = 0; i < scheduler->job_count; i++) mn_job_free(scheduler->jobs[i]);
    free(scheduler->jobs);
    mn_bulletin_release(&scheduler->bulletin);
    mn_roster_release(&scheduler->roster);
    free(scheduler);
}

static struct mn_job_context context_at(struct mn_scheduler *scheduler, int64_t now_ms,
                                        struct mn_outbox *outbox) {
    return (struct mn_job_context){
        now_ms, scheduler->config.timeout_ms, &scheduler->roster, &scheduler->serial,
        outbox, &scheduler->bulletin};
}

int mn_scheduler_recall(struct mn_scheduler *scheduler, const Mn__JobRecord *record,
                        struct mn_error *err) {
    if (record->status->id != scheduler->job_count + 1)
        return mn_fail(err, MN_EINVAL, "the job before it is missing");
    struct mn_job_context context = context_at(scheduler, scheduler->config.start_ms, NULL);
    struct mn_job *job;
    MN_TRY(mn_job_recall(record, &context, &job, err));
    MN_APPEND(scheduler->jobs, scheduler->job_count, job);
    return MN_OK;
}

uint8_t *mn_scheduler_next_record(struct mn_scheduler *scheduler, uint64_t *job, size_t *bytes) {
    for (size_t i = scheduler->first_unstored; i < scheduler->job_count; i++) {
        uint8_t *record = mn_job_take_record(scheduler->jobs[i], bytes);
        *job = i + 1;
        if (record) return record;
    }
    scheduler->first_unstored = scheduler->first_open;
    return NULL;
}

bool mn_scheduler_next_news(struct mn_scheduler *scheduler, struct mn_news *news) {
    struct mn_bulletin *bulletin = &scheduler->bulletin;
    if (bulletin->read_count == bulletin->count) return false;
    *news = bulletin->items[bulletin->read_count++];
    return true;
}

const Mn__JobSpec *mn_scheduler_find_spec(struct mn_scheduler *scheduler, uint64_t job,
                                          bool *has_ended) {
    const struct mn_job *found = mn_scheduler_find_job(scheduler, job);
    *has_ended = !found || mn_job_state(found) > MN__JOB_STATUS__STATE__RUNNING;
    return found ? mn_job_spec(found) : NULL;
}

int64_t mn_scheduler_deadline_ms(const struct mn_scheduler *scheduler) {
    return scheduler->next_tick_ms;
}

struct mn_job *mn_scheduler_find_job(const struct mn_scheduler *scheduler, uint64_t id) {
    return id >= 1 && id <= scheduler->job_count ? scheduler->jobs[id - 1] : NULL;
}

static void order_server(struct mn_scheduler *scheduler, const struct mn_node *server,
                         struct mn_outbox *outbox) {
    Mn__ServerOrders orders = {MN_MESSAGE(server_orders), ++scheduler->serial,
                               .is_draining = server->is_draining};
    for (size_t i = scheduler->first_open; i < scheduler->job_count; i++)
        mn_job_order_server(scheduler->jobs[i], server, &orders);
    for (size_t i = 0; server->report && i < server->report->n_parts; i++) {
        Mn__PartKey *key = server->report->parts[i]->key;
        const struct mn_job *job = mn_scheduler_find_job(scheduler, key->job);
        if (job && !mn_job_keeps_checkpoint(job, key->checkpoint))
            MN_APPEND(orders.discards, orders.n_discards, key);
    }
    mn_outbox_send(outbox, server->record.id, MN_ENVELOPE(SERVER_ORDERS, server_orders, &orders));
    free(orders.shards);
    free(orders.parts);
    free(orders.discards);
}

static void order_worker(struct mn_scheduler *scheduler, const struct mn_node *worker,
                         struct mn_outbox *outbox) {
    Mn__WorkerOrders orders = {MN_MESSAGE(worker_orders), ++scheduler->serial,
                               .is_draining = worker->is_draining};
    for (size_t i = scheduler->first_open;
         i < scheduler->job_count && orders.n_tasks < worker->load; i++)
        mn_job_order_worker(scheduler->jobs[i], worker, &orders);
    mn_outbox_send(outbox, worker->record.id, MN_ENVELOPE(WORKER_ORDERS, worker_orders, &orders));
    free(orders.tasks);
}

static void send_orders(struct mn_scheduler *scheduler, struct mn_node *node,
                        struct mn_outbox *outbox) {
    node->needs_orders = false;
    if (node->is_dead || node->report_sequence == 0) return;
    (mn_node_is_server(node) ? order_server : order_worker)(scheduler, node, outbox);
}

/* These return whether there may be something to supervise. A plain heartbeat is only answered. */
static bool hear_server(struct mn_scheduler *scheduler, const struct mn_event *event,
                        const struct mn_job_context *context) {
    const Mn__ServerReport *report = event->message->server_report;
    uint64_t version = scheduler->roster.version;
    struct mn_node *node =
        mn_roster_hear(&scheduler->roster, event, report->node, report->address, context->outbox);
    if (!node) return false;
    if (node->report) node->report->node->sequence = report->node->sequence;
    bool is_same = node->report && version == scheduler->roster.version &&
                   mn_message_equal(node->report, report);
    mn_message_free(node->report);
    node->report = mn_message_copy(report);
    for (size_t i = scheduler->first_open; i < scheduler->job_count; i++)
        mn_job_hear_server(scheduler->jobs[i], node, context);
    if (is_same) send_orders(scheduler, node, context->outbox);
    return !is_same;
}

static bool hear_worker(struct mn_scheduler *scheduler, const struct mn_event *event,
                        const struct mn_job_context *context) {
    const Mn__WorkerReport *report = event->message->worker_report;
    struct mn_node *node =
        mn_roster_hear(&scheduler->roster, event, report->node, NULL, context->outbox);
    if (!node) return false;
    bool is_same = node->slots > 0 && !node->is_dead;
    for (size_t i = 0; i < report->n_tasks; i++) is_same &= !report->tasks[i]->end;
    node->slots = MN_MIN(report->slots, MN_MAX_WORKERS);
    for (size_t i = scheduler->first_open; i < scheduler->job_count; i++)
        mn_job_hear_worker(scheduler->jobs[i], node, report, context);
    if (is_same) send_orders(scheduler, node, context->outbox);
    return !is_same;
}

static bool hear_task(struct mn_scheduler *scheduler, const struct mn_event *event,
                      const struct mn_job_context *context) {
    const Mn__TaskReport *report = event->message->task_report;
    struct mn_job *job = mn_scheduler_find_job(scheduler, report->job);
    if (job)
        mn_job_hear_task(job, event->from, report, context);
    else
        mn_job_dismiss(event->from, "the scheduler does not know this job", context);
    return job && (report->model || mn_job_state(job) != MN__JOB_STATUS__STATE__RUNNING);
}

static bool handle(struct mn_scheduler *scheduler, const struct mn_event *event,
                   const struct mn_job_context *context) {
    const Mn__Envelope *message = event->message;
    switch (message->body_case) {
    case MN__ENVELOPE__BODY_TASK_REPORT: return hear_task(scheduler, event, context);
    case MN__ENVELOPE__BODY_SERVER_REPORT: return hear_server(scheduler, event, context);
    case MN__ENVELOPE__BODY_WORKER_REPORT: return hear_worker(scheduler, event, context);
    case MN__ENVELOPE__BODY_REQUEST:
        mn_scheduler_answer(scheduler, event, context);
        return message->request->body_case != MN__REQUEST__BODY_WATCH;
    case MN__ENVELOPE__BODY_REFUSAL:
        mn_outbox_log(context->outbox, "a peer refused a message: %s", message->refusal->reason);
        return false;
    default:
        mn_outbox_refuse(context->outbox, event->from,
                         "this is the scheduler, and that message is not for it");
        return false;
    }
}

static void supervise(struct mn_scheduler *scheduler, const struct mn_job_context *context) {
    /* Silence counts only if we were listening for the whole of it. */
    int64_t heard_since_ms = context->now_ms - scheduler->config.timeout_ms;
    if (heard_since_ms < scheduler->listening_since_ms)
        heard_since_ms = INT64_MIN;
    else
        mn_roster_sweep(&scheduler->roster, heard_since_ms, context->outbox);

    const struct mn_job *first_queued = NULL;
    for (size_t i = scheduler->first_open; i < scheduler->job_count; i++) {
        struct mn_job *job = scheduler->jobs[i];
        mn_job_supervise(job, heard_since_ms, context);
        if (mn_job_state(job) == MN__JOB_STATUS__STATE__QUEUED)
            mn_job_try_start(job, first_queued, context);
        if (mn_job_state(job) == MN__JOB_STATUS__STATE__QUEUED && !first_queued) first_queued = job;
        if (i == scheduler->first_open && mn_job_state(job) > MN__JOB_STATUS__STATE__RUNNING)
            scheduler->first_open++;
    }

    /* A server's death stops its jobs, so it is worth finding at once; a worker's only slows them.
     */
    bool probes = context->now_ms >= scheduler->next_probe_ms;
    if (probes) scheduler->next_probe_ms = context->now_ms + MN_PROBE_MS;
    for (size_t i = 0; i < scheduler->roster.count; i++) {
        struct mn_node *node = scheduler->roster.nodes[i];
        bool is_probed = probes && node->load > 0 &&
                         (mn_node_is_server(node) || scheduler->roster.count <= PROBED_NODES);
        if (node->needs_orders || is_probed) send_orders(scheduler, node, context->outbox);
    }
    bool is_busy = scheduler->first_open < scheduler->job_count;
    scheduler->next_tick_ms =
        is_busy ? scheduler->next_probe_ms : context->now_ms + MN_HEARTBEAT_MS;
}

void mn_scheduler_step(struct mn_scheduler *scheduler, const struct mn_event *event,
                       struct mn_outbox *outbox) {
    struct mn_job_context context = context_at(scheduler, event->now_ms, outbox);
    mn_bulletin_release(&scheduler->bulletin);
    bool has_stalled = event->now_ms > scheduler->next_tick_ms + MN_HEARTBEAT_MS;
    if (has_stalled) scheduler->listening_since_ms = event->now_ms;
    if (event->is_unreachable) mn_roster_miss(&scheduler->roster, event, outbox);
    bool has_changed =
        event->is_unreachable || (event->message && handle(scheduler, event, &context));
    if (has_changed || event->now_ms >= scheduler->next_tick_ms) supervise(scheduler, &context);
}
