#include "scheduler/core.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "scheduler/core_parts.h"
#include "scheduler/jobs/job_parts.h"

enum {
    PROBED_NODES = 64, /* in a larger cluster, only servers are probed */
    FORGOTTEN_AT_ONCE = 8,
    SPARE_BYTES = 512 << 10,
    SPARE_JOB_BYTES = 8 << 10,
};

struct mn_scheduler *mn_scheduler_new(const struct mn_scheduler_config *config) {
    struct mn_scheduler *scheduler = mn_alloc(1, sizeof *scheduler);
    scheduler->config = *config;
    if (!config->kept_jobs) scheduler->config.kept_jobs = MN_KEPT_JOBS;
    if (!config->kept_bytes) scheduler->config.kept_bytes = MN_KEPT_BYTES;
    scheduler->planner.patience_ms =
        config->patience_ms ? config->patience_ms : 1000 * MN_PATIENCE_S;
    scheduler->serial = config->first_serial;
    scheduler->next_tick_ms = scheduler->listening_since_ms = config->start_ms;
    mn_registry_queue(&scheduler->registry, MN_DEFAULT_QUEUE);
    return scheduler;
}

void mn_scheduler_free(struct mn_scheduler *scheduler) {
    if (!scheduler) return;
    mn_history_release(&scheduler->history);
    mn_job_free(scheduler->visitor);
    free(scheduler->active);
    free((char *)scheduler->fault.cause);
    free(scheduler->planner.jobs);
    mn_registry_release(&scheduler->registry);
    mn_bulletin_release(&scheduler->bulletin);
    mn_roster_release(&scheduler->roster);
    free(scheduler);
}

static struct mn_job_context context_at(struct mn_scheduler *scheduler, int64_t now_ms,
                                        struct mn_outbox *outbox) {
    return (struct mn_job_context){now_ms,
                                   scheduler->config.timeout_ms,
                                   &scheduler->roster,
                                   &scheduler->serial,
                                   outbox,
                                   &scheduler->bulletin,
                                   &scheduler->registry,
                                   scheduler->config.epoch_ms,
                                   scheduler->config.charts};
}

static bool is_over(const struct mn_job *job) {
    return job->state > MN__JOB_STATUS__STATE__RUNNING;
}

void mn_scheduler_activate(struct mn_scheduler *scheduler, struct mn_job *job) {
    if (job->is_active || job == scheduler->visitor) return;
    job->is_active = true;
    MN_APPEND(scheduler->active, scheduler->active_count, job);
}

void mn_scheduler_enrol(struct mn_scheduler *scheduler, struct mn_job *job) {
    mn_history_add(&scheduler->history, job);
    if (is_over(job)) {
        mn_history_retire(&scheduler->history, job);
        return;
    }
    job->queue = mn_registry_queue(&scheduler->registry, job->spec->queue);
    job->queue->job_count++;
    job->spec_bytes = mn__job_spec__get_packed_size(job->spec);
    scheduler->open_spec_bytes += job->spec_bytes;
    mn_planner_add(&scheduler->planner, job);
    mn_scheduler_activate(scheduler, job);
}

static int recall_secrets(const struct mn_scheduler_config *config, Mn__JobRecord *record,
                          struct mn_error *err) {
    const uint8_t *packed;
    size_t bytes;
    MN_TRY(config->read_secrets(config->reader_context, record->status->id, &packed, &bytes, err));
    Mn__JobSpec *spec = mn__job_spec__unpack(NULL, bytes, packed);
    if (!spec) return mn_fail(err, MN_EINVAL, "its secrets cannot be read");
    mn_message_free(record->spec);
    record->spec = spec;
    return MN_OK;
}

static int read_job(struct mn_scheduler *scheduler, uint64_t id, const uint8_t *packed,
                    size_t bytes, struct mn_job **job, struct mn_error *err) {
    struct mn_job_context context = context_at(scheduler, scheduler->config.start_ms, NULL);
    Mn__JobRecord *record = mn__job_record__unpack(NULL, bytes, packed);
    int code = MN_OK;
    if (!record || record->status->id != id)
        code = mn_fail(err, MN_EINVAL, "it cannot be read");
    else if (record->is_redacted)
        code = recall_secrets(&scheduler->config, record, err);
    if (code == MN_OK) code = mn_job_recall(record, &context, job, err);
    mn_message_free(record);
    return code;
}

int mn_scheduler_recall(struct mn_scheduler *scheduler, uint64_t key, const uint8_t *record,
                        size_t bytes, struct mn_error *err) {
    if (key == MN_REGISTRY_KEY) {
        Mn__Registry *registry = mn__registry__unpack(NULL, bytes, record);
        if (!registry) return mn_fail(err, MN_EINVAL, "it cannot be read");
        mn_registry_recall(&scheduler->registry, registry);
        mn_message_free(registry);
        return MN_OK;
    }
    struct mn_job *job;
    MN_TRY(read_job(scheduler, key, record, bytes, &job, err));
    if (!is_over(job))
        scheduler->roster.whole_ms = scheduler->config.start_ms + scheduler->config.timeout_ms;
    mn_scheduler_enrol(scheduler, job);
    return MN_OK;
}

struct mn_job *mn_scheduler_find_job(struct mn_scheduler *scheduler, uint64_t id) {
    const struct mn_entry *entry = mn_history_find(&scheduler->history, id);
    if (!entry || entry->job) return entry ? entry->job : NULL;
    if (scheduler->visitor && scheduler->visitor->id == id) return scheduler->visitor;
    mn_job_free(scheduler->visitor);
    scheduler->visitor = NULL;
    size_t bytes;
    struct mn_error ignored;
    const uint8_t *record =
        scheduler->config.read_record(scheduler->config.reader_context, id, &bytes);
    if (record) read_job(scheduler, id, record, bytes, &scheduler->visitor, &ignored);
    return scheduler->visitor;
}

static void retire(struct mn_scheduler *scheduler, struct mn_job *job) {
    job->queue->job_count--;
    scheduler->open_spec_bytes -= job->spec_bytes;
    mn_planner_remove(&scheduler->planner, job);
    mn_history_retire(&scheduler->history, job);
    mn_registry_drop_idle_queues(&scheduler->registry);
}

uint8_t *mn_scheduler_next_record(struct mn_scheduler *scheduler, uint64_t *key, size_t *bytes) {
    *key = MN_REGISTRY_KEY;
    uint8_t *record = mn_registry_take_record(&scheduler->registry, bytes);
    for (size_t i = 0; !record && i < scheduler->active_count; i++) {
        struct mn_job *job = scheduler->active[i];
        record = mn_job_take_secrets(job, bytes);
        *key = record ? MN_SECRETS_KEY | job->id : job->id;
        if (!record) record = mn_job_take_record(job, bytes);
    }
    if (record) return record;

    size_t kept = 0;
    for (size_t i = 0; i < scheduler->active_count; i++) {
        struct mn_job *job = scheduler->active[i];
        job->is_active = job->state == MN__JOB_STATUS__STATE__RUNNING;
        if (job->is_active) scheduler->active[kept++] = job;
        if (is_over(job)) retire(scheduler, job);
    }
    scheduler->active_count = kept;
    return NULL;
}

/* A record is written beside the one that it replaces. */
size_t mn_scheduler_spare_bytes(const struct mn_scheduler *scheduler) {
    return SPARE_BYTES + SPARE_JOB_BYTES * scheduler->planner.job_count +
           2 * scheduler->open_spec_bytes;
}

void mn_scheduler_set_fault(struct mn_scheduler *scheduler, struct mn_disk_fault fault) {
    free((char *)scheduler->fault.cause);
    if (fault.cause)
        fault.cause = mn_format("waiting for room on the scheduler's disk: %s", fault.cause);
    scheduler->fault = fault;
}

const char *mn_scheduler_fault(const struct mn_scheduler *scheduler, uint64_t job) {
    return !scheduler->fault.job || scheduler->fault.job == job ? scheduler->fault.cause : NULL;
}

uint64_t mn_scheduler_active_job(const struct mn_scheduler *scheduler, size_t index) {
    return index < scheduler->active_count ? scheduler->active[index]->id : 0;
}

const char *mn_scheduler_key_holder(const struct mn_scheduler *scheduler, const char *public_key) {
    return mn_registry_key_holder(&scheduler->registry, public_key);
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
    *has_ended = !found || is_over(found);
    return found ? found->spec : NULL;
}

bool mn_scheduler_has_retired(const struct mn_scheduler *scheduler, uint64_t job) {
    const struct mn_entry *entry = mn_history_find(&scheduler->history, job);
    return entry && !entry->job;
}

void mn_scheduler_count_files(struct mn_scheduler *scheduler, uint64_t job, uint64_t bytes) {
    mn_history_count_files(&scheduler->history, job, bytes);
}

int64_t mn_scheduler_deadline_ms(const struct mn_scheduler *scheduler) {
    return scheduler->next_tick_ms;
}

static void order_server(struct mn_scheduler *scheduler, const struct mn_node *server,
                         struct mn_outbox *outbox) {
    Mn__ServerOrders orders = {MN_MESSAGE(server_orders), .sequence = ++scheduler->serial,
                               .is_draining = server->is_draining};
    for (size_t i = 0; i < scheduler->active_count; i++)
        mn_job_order_server(scheduler->active[i], server, &orders);
    orders.has_parts_edition = server->parts != NULL;
    if (server->parts) orders.parts_edition = server->parts->parts_edition;
    for (size_t i = 0; server->parts && i < server->parts->n_parts; i++) {
        Mn__PartKey *key = server->parts->parts[i]->key;
        if (key->job <= mn_history_last_id(&scheduler->history) &&
            !mn_history_keeps_part(&scheduler->history, key))
            MN_APPEND(orders.discards, orders.n_discards, key);
    }
    mn_outbox_send(outbox, server->record.id, MN_ENVELOPE(SERVER_ORDERS, server_orders, &orders));
    free(orders.shards);
    free(orders.parts);
    free(orders.discards);
}

/* A spec can list thousands of files, and many of those would not fit in a frame. The rest follow
 * once the worker has reported these tasks. Free the result after sending. */
static Mn__TaskOrder *ration_specs(Mn__WorkerOrders *orders) {
    Mn__TaskOrder *bare = mn_alloc(orders->n_tasks, sizeof *bare);
    size_t bytes = 0;
    for (size_t i = 0; i < orders->n_tasks; i++) {
        if (!orders->tasks[i]->spec) continue;
        if (bytes < MN_MAX_FRAME_BYTES / 4) {
            bytes += mn__job_spec__get_packed_size(orders->tasks[i]->spec);
            continue;
        }
        bare[i] = *orders->tasks[i];
        bare[i].spec = NULL;
        orders->tasks[i] = &bare[i];
    }
    return bare;
}

static void order_worker(struct mn_scheduler *scheduler, const struct mn_node *worker,
                         struct mn_outbox *outbox) {
    Mn__WorkerOrders orders = {MN_MESSAGE(worker_orders), .sequence = ++scheduler->serial,
                               .is_draining = worker->is_draining};
    for (size_t i = 0; i < scheduler->active_count && orders.n_tasks < worker->load; i++)
        mn_job_order_worker(scheduler->active[i], worker, &orders);
    Mn__TaskOrder *bare = ration_specs(&orders);
    mn_outbox_send(outbox, worker->record.id, MN_ENVELOPE(WORKER_ORDERS, worker_orders, &orders));
    free(bare);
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
    /* Neither the sequence nor the usage is news. */
    Mn__ServerReport news = *report;
    news.node = &(Mn__Node){MN_MESSAGE(node), .host = ""};
    news.n_parts = news.has_parts_edition = 0;
    bool has_new_parts = report->has_parts_edition &&
                         (!node->parts || node->parts->parts_edition != report->parts_edition);
    if (has_new_parts) {
        mn_message_free(node->parts);
        node->parts = mn_message_copy(report);
        node->needs_orders = true;
    }
    bool is_same = !has_new_parts && node->report && version == scheduler->roster.version &&
                   mn_message_equal(node->report, &news);
    mn_message_free(node->report);
    node->report = mn_message_copy(&news);
    for (size_t i = 0; i < scheduler->active_count; i++)
        mn_job_hear_server(scheduler->active[i], node, context);
    if (is_same) send_orders(scheduler, node, context->outbox);
    return !is_same;
}

static bool hear_worker(struct mn_scheduler *scheduler, const struct mn_event *event,
                        const struct mn_job_context *context) {
    const Mn__WorkerReport *report = event->message->worker_report;
    struct mn_node *node =
        mn_roster_hear(&scheduler->roster, event, report->node, NULL, context->outbox);
    if (!node) return false;
    bool is_same =
        !mn_roster_hear_offer(&scheduler->roster, node, report, context->outbox) && !node->is_dead;
    for (size_t i = 0; i < report->n_tasks; i++) {
        const Mn__TaskState *task = report->tasks[i];
        is_same &= !task->end && (!task->address || task->knows_addresses);
    }
    for (size_t i = 0; i < scheduler->active_count; i++)
        mn_job_hear_worker(scheduler->active[i], node, report, context);
    for (size_t i = 0; report->n_tasks > node->load && i < report->n_tasks; i++)
        if (!report->tasks[i]->end)
            mn_bulletin_add_task(&scheduler->bulletin, MN_NEWS_TASK_LIVES, 0,
                                 report->tasks[i]->task);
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
    return job && (report->model || !job->seats || mn_job_is_pressing(job));
}

static bool is_allowed(const struct mn_event *event) {
    Mn__Envelope__BodyCase body = event->message->body_case;
    if (event->rights == MN_RIGHTS_TASK)
        return body == MN__ENVELOPE__BODY_TASK_REPORT &&
               event->message->task_report->job == event->job;
    return event->rights == MN_RIGHTS_MEMBER || body == MN__ENVELOPE__BODY_REQUEST;
}

static bool handle(struct mn_scheduler *scheduler, const struct mn_event *event,
                   const struct mn_job_context *context) {
    const Mn__Envelope *message = event->message;
    if (!is_allowed(event)) {
        if (message->body_case != MN__ENVELOPE__BODY_REFUSAL)
            mn_outbox_refuse(context->outbox, event->from,
                             event->rights == MN_RIGHTS_TASK
                                 ? MN_BEYOND_TASKS_RIGHTS
                                 : "a person's credential cannot act as a node or a task");
        return false;
    }
    switch (message->body_case) {
    case MN__ENVELOPE__BODY_TASK_REPORT: return hear_task(scheduler, event, context);
    case MN__ENVELOPE__BODY_SERVER_REPORT: return hear_server(scheduler, event, context);
    case MN__ENVELOPE__BODY_WORKER_REPORT: return hear_worker(scheduler, event, context);
    case MN__ENVELOPE__BODY_REQUEST: mn_scheduler_answer(scheduler, event, context); return false;
    case MN__ENVELOPE__BODY_FETCHED: mn_scheduler_relay_plane(event, context->outbox); return false;
    case MN__ENVELOPE__BODY_REFUSAL:
        mn_outbox_log(context->outbox, "a peer refused a message: %s", message->refusal->reason);
        return false;
    default:
        mn_outbox_refuse(context->outbox, event->from,
                         "this is the scheduler, and that message is not for it");
        return false;
    }
}

/* A few at a time, because each costs the shell a commit. Returns whether there are more. */
static bool forget_old_jobs(struct mn_scheduler *scheduler, struct mn_outbox *outbox) {
    for (int i = 0; i < FORGOTTEN_AT_ONCE; i++) {
        struct mn_history *history = &scheduler->history;
        bool has_too_many = history->retired_count > scheduler->config.kept_jobs;
        if (!has_too_many && history->kept_bytes <= scheduler->config.kept_bytes) return false;
        uint64_t id = mn_history_forget_one(history, !has_too_many);
        if (!id) return false;
        if (!has_too_many)
            mn_outbox_log(outbox, "job %" PRIu64 " is forgotten, to keep within --history-size",
                          id);
        mn_bulletin_add(&scheduler->bulletin, MN_NEWS_FORGOTTEN, id, NULL);
    }
    return true;
}

void mn_scheduler_supervise(struct mn_scheduler *scheduler, const struct mn_job_context *context) {
    /* Silence counts only if we were listening for the whole of it. */
    int64_t heard_since_ms = context->now_ms - scheduler->config.timeout_ms;
    if (heard_since_ms < scheduler->listening_since_ms)
        heard_since_ms = INT64_MIN;
    else
        mn_roster_sweep(&scheduler->roster, heard_since_ms, context->outbox);

    for (size_t i = 0; i < scheduler->active_count; i++)
        mn_job_supervise(scheduler->active[i], heard_since_ms, context);
    struct mn_planner *planner = &scheduler->planner;
    mn_planner_plan(planner, context);
    for (size_t i = 0; i < planner->job_count; i++)
        if (planner->jobs[i]->is_dirty) mn_scheduler_activate(scheduler, planner->jobs[i]);
    bool has_more_to_forget = forget_old_jobs(scheduler, context->outbox);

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
    bool is_busy = scheduler->active_count > 0 || has_more_to_forget;
    scheduler->next_tick_ms =
        is_busy ? scheduler->next_probe_ms : context->now_ms + MN_HEARTBEAT_MS;
}

static void cancel_open_jobs(struct mn_scheduler *scheduler, const struct mn_job_context *context) {
    scheduler->config.cancels_open_jobs = false;
    for (size_t i = 0; i < scheduler->active_count; i++) {
        struct mn_job *job = scheduler->active[i];
        job->must_roll_back = true;
        mn_job_cancel(job, context);
    }
}

void mn_scheduler_step(struct mn_scheduler *scheduler, const struct mn_event *event,
                       struct mn_outbox *outbox) {
    struct mn_job_context context = context_at(scheduler, event->now_ms, outbox);
    if (scheduler->fault.is_stalled) {
        if (event->message && event->message->body_case == MN__ENVELOPE__BODY_REQUEST)
            handle(scheduler, event, &context);
        return;
    }
    mn_bulletin_release(&scheduler->bulletin);
    if (scheduler->config.cancels_open_jobs) cancel_open_jobs(scheduler, &context);
    bool has_stalled = event->now_ms > scheduler->next_tick_ms + MN_HEARTBEAT_MS;
    if (has_stalled) scheduler->listening_since_ms = event->now_ms;
    if (event->is_unreachable) mn_roster_miss(&scheduler->roster, event, outbox);
    bool has_changed =
        event->is_unreachable || (event->message && handle(scheduler, event, &context));
    if (has_changed || event->now_ms >= scheduler->next_tick_ms)
        mn_scheduler_supervise(scheduler, &context);
}
