#include "scheduler/core.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"
#include "scheduler/job.h"

enum { BUSY_TICK_MS = 100, IDLE_TICK_MS = MN_HEARTBEAT_MS };

struct submission {
    struct mn_job *job;
    uint64_t peer, request_serial;
};

struct mn_scheduler {
    int64_t timeout_ms;
    uint64_t serial;
    struct mn_roster roster;
    struct submission *submissions; /* job i + 1 is at i */
    size_t submission_count;
    size_t first_open; /* all before it have ended */
    int64_t next_tick_ms;
    int64_t listening_since_ms;
};

struct mn_scheduler *mn_scheduler_new(const struct mn_scheduler_config *config) {
    struct mn_scheduler *scheduler = mn_alloc(1, sizeof *scheduler);
    scheduler->timeout_ms = config->timeout_ms;
    scheduler->serial = config->first_serial;
    return scheduler;
}

void mn_scheduler_free(struct mn_scheduler *scheduler) {
    if (!scheduler) return;
    for (size_t i = 0; i < scheduler->submission_count; i++)
        mn_job_free(scheduler->submissions[i].job);
    free(scheduler->submissions);
    mn_roster_release(&scheduler->roster);
    free(scheduler);
}

int64_t mn_scheduler_deadline_ms(const struct mn_scheduler *scheduler) {
    return scheduler->next_tick_ms;
}

static struct mn_job *find_job(const struct mn_scheduler *scheduler, uint64_t id) {
    return id >= 1 && id <= scheduler->submission_count ? scheduler->submissions[id - 1].job : NULL;
}

static void hear_server(struct mn_scheduler *scheduler, const struct mn_event *event,
                        const struct mn_job_context *context) {
    const Mn__ServerReport *report = event->message->server_report;
    struct mn_node *node =
        mn_roster_hear(&scheduler->roster, MN_ROLE_SERVER, event, report->node, context->outbox);
    if (!node) return;
    if (!node->address) node->address = mn_copy_text(report->address);
    for (size_t i = scheduler->first_open; i < scheduler->submission_count; i++)
        mn_job_hear_server(scheduler->submissions[i].job, node, report, context);
}

static void hear_worker(struct mn_scheduler *scheduler, const struct mn_event *event,
                        const struct mn_job_context *context) {
    const Mn__WorkerReport *report = event->message->worker_report;
    struct mn_node *node =
        mn_roster_hear(&scheduler->roster, MN_ROLE_WORKER, event, report->node, context->outbox);
    if (!node) return;
    node->slots = MN_MIN(report->slots, MN_MAX_WORKERS);
    for (size_t i = scheduler->first_open; i < scheduler->submission_count; i++)
        mn_job_hear_worker(scheduler->submissions[i].job, node, report, context);
}

static int submit(struct mn_scheduler *scheduler, const struct mn_event *event, uint64_t *id,
                  struct mn_error *err) {
    const Mn__Request *request = event->message->request;
    for (*id = scheduler->submission_count; *id > 0; --*id) {
        const struct submission *earlier = &scheduler->submissions[*id - 1];
        if (earlier->peer == event->from && earlier->request_serial == request->serial)
            return MN_OK;
    }
    struct submission submission = {NULL, event->from, request->serial};
    *id = scheduler->submission_count + 1;
    MN_TRY(mn_job_new(*id, request->submit, &submission.job, err));
    scheduler->submissions = mn_resize(scheduler->submissions, *id, sizeof submission);
    scheduler->submissions[scheduler->submission_count++] = submission;
    return MN_OK;
}

static int try_request(struct mn_scheduler *scheduler, const struct mn_event *event,
                       const struct mn_job_context *context, struct mn_error *err) {
    const Mn__Request *request = event->message->request;
    uint64_t id = 0, notes_seen = 0;
    switch (request->body_case) {
    case MN__REQUEST__BODY_SUBMIT: MN_TRY(submit(scheduler, event, &id, err)); break;
    case MN__REQUEST__BODY_STOP: id = request->stop; break;
    case MN__REQUEST__BODY_WATCH:
        id = request->watch->job, notes_seen = request->watch->notes_seen;
        break;
    default: return mn_fail(err, MN_EINVAL, "a request that this scheduler does not know");
    }
    struct mn_job *job = find_job(scheduler, id);
    if (!job) return mn_fail(err, MN_EINVAL, "there is no job %" PRIu64, id);
    if (request->body_case == MN__REQUEST__BODY_STOP) mn_job_stop(job, context);
    mn_job_send_status(job, event->from, request->serial, notes_seen, context->outbox);
    return MN_OK;
}

static void answer_request(struct mn_scheduler *scheduler, const struct mn_event *event,
                           const struct mn_job_context *context) {
    struct mn_error err;
    if (try_request(scheduler, event, context, &err) == MN_OK) return;
    Mn__Response response = {MN_MESSAGE(response), event->message->request->serial,
                             MN__RESPONSE__BODY_FAILURE, .failure = err.text};
    mn_outbox_send(context->outbox, event->from, MN_ENVELOPE(RESPONSE, response, &response));
}

/* Returns whether the message can have changed anything outside one job's ledger. */
static bool handle(struct mn_scheduler *scheduler, const struct mn_event *event,
                   const struct mn_job_context *context) {
    const Mn__Envelope *message = event->message;
    switch (message->body_case) {
    case MN__ENVELOPE__BODY_TASK_REPORT: {
        struct mn_job *job = find_job(scheduler, message->task_report->job);
        if (!job) {
            mn_job_dismiss(event->from, "the scheduler does not know this job", context);
            return false;
        }
        mn_job_hear_task(job, event->from, message->task_report, context);
        return message->task_report->model || mn_job_state(job) != MN__JOB_STATUS__STATE__RUNNING;
    }
    case MN__ENVELOPE__BODY_SERVER_REPORT: hear_server(scheduler, event, context); return true;
    case MN__ENVELOPE__BODY_WORKER_REPORT: hear_worker(scheduler, event, context); return true;
    case MN__ENVELOPE__BODY_REQUEST: answer_request(scheduler, event, context); return true;
    case MN__ENVELOPE__BODY_REFUSAL:
        mn_outbox_log(context->outbox, "a peer refused a message: %s", message->refusal->reason);
        return false;
    default:
        mn_outbox_refuse(context->outbox, event->from,
                         "this is the scheduler, and that message is not for it");
        return false;
    }
}

static void send_orders(struct mn_scheduler *scheduler, const struct mn_node *node,
                        struct mn_outbox *outbox) {
    Mn__ServerOrders shards = {MN_MESSAGE(server_orders), .sequence = ++scheduler->serial};
    Mn__WorkerOrders tasks = {MN_MESSAGE(worker_orders), .sequence = scheduler->serial};
    for (size_t i = scheduler->first_open; i < scheduler->submission_count && node->load; i++) {
        if (node->role == MN_ROLE_SERVER)
            mn_job_order_server(scheduler->submissions[i].job, node, &shards);
        else
            mn_job_order_worker(scheduler->submissions[i].job, node, &tasks);
    }
    mn_outbox_send(outbox, node->id,
                   node->role == MN_ROLE_SERVER
                       ? MN_ENVELOPE(SERVER_ORDERS, server_orders, &shards)
                       : MN_ENVELOPE(WORKER_ORDERS, worker_orders, &tasks));
    free(shards.shards);
    free(tasks.tasks);
}

static void supervise(struct mn_scheduler *scheduler, const struct mn_job_context *context) {
    /* Silence counts only if we were listening for the whole of it. */
    int64_t heard_since_ms = context->now_ms - scheduler->timeout_ms;
    if (heard_since_ms < scheduler->listening_since_ms)
        heard_since_ms = INT64_MIN;
    else
        mn_roster_sweep(&scheduler->roster, heard_since_ms, context->outbox);

    bool is_queue_blocked = false;
    for (size_t i = scheduler->first_open; i < scheduler->submission_count; i++) {
        struct mn_job *job = scheduler->submissions[i].job;
        mn_job_supervise(job, heard_since_ms, context);
        if (mn_job_state(job) == MN__JOB_STATUS__STATE__QUEUED && !is_queue_blocked)
            mn_job_try_start(job, context);
        is_queue_blocked |= mn_job_state(job) == MN__JOB_STATUS__STATE__QUEUED;
        if (i == scheduler->first_open && mn_job_state(job) > MN__JOB_STATUS__STATE__RUNNING)
            scheduler->first_open++;
    }
    for (size_t i = 0; i < scheduler->roster.count; i++) {
        struct mn_node *node = scheduler->roster.nodes[i];
        if (node->needs_orders && !node->is_dead) send_orders(scheduler, node, context->outbox);
        node->needs_orders = false;
    }
    bool is_busy = scheduler->first_open < scheduler->submission_count;
    scheduler->next_tick_ms = context->now_ms + (is_busy ? BUSY_TICK_MS : IDLE_TICK_MS);
}

void mn_scheduler_step(struct mn_scheduler *scheduler, const struct mn_event *event,
                       struct mn_outbox *outbox) {
    struct mn_job_context context = {event->now_ms, &scheduler->roster, &scheduler->serial, outbox};
    bool has_stalled = event->now_ms > scheduler->next_tick_ms + MN_HEARTBEAT_MS;
    if (has_stalled) scheduler->listening_since_ms = event->now_ms;
    bool has_changed = event->message && handle(scheduler, event, &context);
    if (has_changed || event->now_ms >= scheduler->next_tick_ms) supervise(scheduler, &context);
}
