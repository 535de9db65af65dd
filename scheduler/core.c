/* In order: the table of jobs, the nodes' reports and orders, people's requests, and the step. */
#include "scheduler/core.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/node/gauge.h"
#include "scheduler/jobs/copies.h"
#include "scheduler/jobs/history.h"
#include "scheduler/jobs/job_record.h"
#include "scheduler/jobs/job_spec.h"
#include "scheduler/jobs/job_status.h"
#include "scheduler/jobs/planner.h"
#include "scheduler/jobs/readers.h"
#include "scheduler/jobs/serving.h"
#include "scheduler/jobs/sessions.h"
#include "scheduler/jobs/supervisor.h"

enum {
    PROBED_NODES = 64, /* in a larger cluster, only servers are probed */
    FORGOTTEN_AT_ONCE = 8,
    SPARE_BYTES = 512 << 10,
    SPARE_JOB_BYTES = 8 << 10,
    NOTES_PER_STATUS = 256,
    MAX_OPEN_JOBS = 20000,
    MAX_SPEC_BYTES = 4 << 20,
    MAX_OPEN_BYTES = 256 << 20,
    JOBS_PER_PAGE = 500,
    SUSPECT_MS = 3 * MN_HEARTBEAT_MS,
    STATES = MN__JOB_STATUS__STATE__CANCELLED + 1,
};

struct mn_scheduler {
    struct mn_scheduler_config config;
    uint64_t serial;
    struct mn_roster roster;
    struct mn_news_queue news;
    struct mn_registry registry;
    struct mn_history history;
    struct mn_copies copies;
    struct mn_readers readers;
    struct mn_serving serving;
    struct mn_planner planner;
    struct mn_job **active; /* those that run, or have yet to be stored */
    size_t active_count;
    struct mn_job *ended_job; /* the ended job that was last read back */
    int64_t now_ms, next_tick_ms, next_probe_ms;
    struct mn_pacer supervising;
    size_t supervised_count;   /* nodes and tasks, in the latest pass */
    int64_t next_informing_ms; /* no later than any job's */
    bool holds_records;
    char file_limit[200]; /* empty unless we have reached ours */
    int64_t listening_since_ms;
    struct mn_disk_fault fault; /* with a cause of its own */
};

struct mn_scheduler *mn_scheduler_new(const struct mn_scheduler_config *config) {
    struct mn_scheduler *scheduler = mn_alloc(1, sizeof *scheduler);
    scheduler->config = *config;
    if (!config->kept_jobs) scheduler->config.kept_jobs = MN_KEPT_JOBS;
    if (!config->kept_bytes) scheduler->config.kept_bytes = MN_KEPT_BYTES;
    scheduler->planner.patience_ms =
        config->patience_ms ? config->patience_ms : 1000 * MN_PATIENCE_S;
    scheduler->serial = config->first_serial;
    scheduler->serving.cluster = config->cluster;
    scheduler->next_tick_ms = scheduler->listening_since_ms = config->start_ms;
    scheduler->next_informing_ms = MN_NEVER;
    mn_registry_queue(&scheduler->registry, MN_DEFAULT_QUEUE);
    return scheduler;
}

void mn_scheduler_free(struct mn_scheduler *scheduler) {
    if (!scheduler) return;
    mn_history_release(&scheduler->history);
    mn_copies_release(&scheduler->copies);
    mn_readers_release(&scheduler->readers);
    mn_serving_release(&scheduler->serving);
    mn_job_free(scheduler->ended_job);
    free(scheduler->active);
    free((char *)scheduler->fault.cause);
    free(scheduler->planner.entries);
    mn_registry_release(&scheduler->registry);
    mn_news_release(&scheduler->news);
    mn_roster_release(&scheduler->roster);
    free(scheduler);
}

static struct mn_job_context context_at(struct mn_scheduler *scheduler, int64_t now_ms,
                                        struct mn_outbox *outbox) {
    return (struct mn_job_context){.now_ms = now_ms,
                                   .timeout_ms = scheduler->config.timeout_ms,
                                   .time_ms = (uint64_t)(scheduler->config.epoch_ms + now_ms),
                                   .roster = &scheduler->roster,
                                   .serial = &scheduler->serial,
                                   .outbox = outbox,
                                   .news = &scheduler->news,
                                   .registry = &scheduler->registry,
                                   .charts = scheduler->config.charts};
}

/* For a job that has changed, so that it is stored. */
static void activate(struct mn_scheduler *scheduler, struct mn_job *job) {
    if (job->is_active || job == scheduler->ended_job) return;
    job->is_active = true;
    MN_APPEND(scheduler->active, scheduler->active_count, job);
}

/* Takes over a new job. */
static void add_job(struct mn_scheduler *scheduler, struct mn_job *job) {
    mn_history_add(&scheduler->history, job);
    if (mn_job_has_ended(job)) {
        mn_history_retire(&scheduler->history, job);
        return;
    }
    job->attempt.queue = mn_registry_queue(&scheduler->registry, job->info.spec->queue);
    mn_planner_add(&scheduler->planner, job);
    activate(scheduler, job);
}

static int load_secrets(const struct mn_scheduler_config *config, Mn__JobRecord *record,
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
        code = load_secrets(&scheduler->config, record, err);
    if (code == MN_OK) code = mn_job_load(record, &context, job, err);
    mn_message_free(record);
    return code;
}

int mn_scheduler_load(struct mn_scheduler *scheduler, uint64_t key, const uint8_t *record,
                      size_t bytes, struct mn_error *err) {
    if (key == MN_REGISTRY_KEY) {
        Mn__Registry *registry = mn__registry__unpack(NULL, bytes, record);
        if (!registry) return mn_fail(err, MN_EINVAL, "it cannot be read");
        mn_registry_load(&scheduler->registry, registry);
        mn_message_free(registry);
        return MN_OK;
    }
    struct mn_job *job;
    MN_TRY(read_job(scheduler, key, record, bytes, &job, err));
    if (!mn_job_has_ended(job))
        scheduler->roster.whole_ms = scheduler->config.start_ms + scheduler->config.timeout_ms;
    add_job(scheduler, job);
    return MN_OK;
}

struct mn_job *mn_scheduler_find_job(struct mn_scheduler *scheduler, uint64_t id) {
    const struct mn_entry *entry = mn_history_find(&scheduler->history, id);
    if (!entry || entry->job) return entry ? entry->job : NULL;
    if (scheduler->ended_job && scheduler->ended_job->info.id == id) return scheduler->ended_job;
    mn_job_free(scheduler->ended_job);
    scheduler->ended_job = NULL;
    size_t bytes;
    struct mn_error ignored;
    const uint8_t *record =
        scheduler->config.read_record(scheduler->config.reader_context, id, &bytes);
    if (record) read_job(scheduler, id, record, bytes, &scheduler->ended_job, &ignored);
    return scheduler->ended_job;
}

int mn_scheduler_explain_absence(const struct mn_scheduler *scheduler, uint64_t job,
                                 struct mn_error *err) {
    bool is_past = job > 0 && job < mn_history_last_id(&scheduler->history);
    return mn_fail(err, MN_EINVAL, "there is no job %" PRIu64 "%s", job,
                   is_past ? " any more: it has passed out of the history, which the scheduler's "
                             "--history and --history-size limit"
                           : "");
}

uint8_t *mn_scheduler_next_record(struct mn_scheduler *scheduler, uint64_t *key, size_t *bytes) {
    if (scheduler->holds_records) return NULL;
    *key = MN_REGISTRY_KEY;
    uint8_t *record = mn_registry_take_record(&scheduler->registry, bytes);
    for (size_t i = 0; !record && i < scheduler->active_count; i++) {
        struct mn_job *job = scheduler->active[i];
        record = mn_job_take_secrets(job, bytes);
        *key = record ? MN_SECRETS_KEY | job->info.id : job->info.id;
        if (!record) record = mn_job_take_record(job, bytes);
    }
    if (record) return record;

    size_t kept = 0;
    for (size_t i = 0; i < scheduler->active_count; i++) {
        struct mn_job *job = scheduler->active[i];
        job->is_active = job->state == MN__JOB_STATUS__STATE__RUNNING;
        if (job->is_active) scheduler->active[kept++] = job;
        if (!mn_job_has_ended(job)) continue;
        mn_planner_remove(&scheduler->planner, job);
        mn_history_retire(&scheduler->history, job);
        mn_copies_hurry(&scheduler->copies);
        mn_registry_drop_idle_queues(&scheduler->registry);
    }
    scheduler->active_count = kept;
    return NULL;
}

/* A record is written beside the one that it replaces. */
size_t mn_scheduler_spare_bytes(const struct mn_scheduler *scheduler) {
    return SPARE_BYTES + SPARE_JOB_BYTES * scheduler->planner.job_count +
           2 * scheduler->planner.spec_bytes;
}

void mn_scheduler_set_fault(struct mn_scheduler *scheduler, struct mn_disk_fault fault) {
    free((char *)scheduler->fault.cause);
    if (fault.cause)
        fault.cause = mn_format("waiting for room on the scheduler's disk: %s", fault.cause);
    scheduler->fault = fault;
}

/* NULL, or what holds up this job; for job 0, what holds up all. */
static const char *fault_of(const struct mn_scheduler *scheduler, uint64_t job) {
    return !scheduler->fault.job || scheduler->fault.job == job ? scheduler->fault.cause : NULL;
}

const struct mn_roster *mn_scheduler_roster(const struct mn_scheduler *scheduler) {
    return &scheduler->roster;
}

uint64_t mn_scheduler_active_job(const struct mn_scheduler *scheduler, size_t index) {
    if (index < scheduler->active_count) return scheduler->active[index]->info.id;
    index -= scheduler->active_count;
    for (size_t i = 0; i < scheduler->roster.count; i++) {
        const struct mn_node *node = scheduler->roster.nodes[i];
        if (index < node->stopping_count) return node->stopping_jobs[index];
        index -= node->stopping_count;
    }
    return 0;
}

const char *mn_scheduler_key_holder(const struct mn_scheduler *scheduler, const char *public_key) {
    return mn_registry_key_holder(&scheduler->registry, public_key);
}

bool mn_scheduler_is_read_only(const struct mn_scheduler *scheduler, const char *person) {
    const Mn__Person *found = person ? mn_registry_person(&scheduler->registry, person) : NULL;
    return found && found->is_read_only;
}

bool mn_scheduler_next_news(struct mn_scheduler *scheduler, struct mn_news *news) {
    struct mn_news_queue *queue = &scheduler->news;
    if (queue->read_count == queue->count) return false;
    *news = queue->items[queue->read_count++];
    return true;
}

const Mn__JobSpec *mn_scheduler_find_spec(struct mn_scheduler *scheduler, uint64_t job,
                                          bool *has_ended) {
    const struct mn_job *found = mn_scheduler_find_job(scheduler, job);
    *has_ended = !found || mn_job_has_ended(found);
    return found ? found->info.spec : NULL;
}

bool mn_scheduler_has_retired(const struct mn_scheduler *scheduler, uint64_t job) {
    const struct mn_entry *entry = mn_history_find(&scheduler->history, job);
    return entry && !entry->job;
}

void mn_scheduler_count_files(struct mn_scheduler *scheduler, uint64_t job, uint64_t bytes) {
    mn_history_count_files(&scheduler->history, job, bytes);
}

int64_t mn_scheduler_deadline_ms(const struct mn_scheduler *scheduler) {
    int64_t paced_ms =
        MN_MIN(scheduler->next_informing_ms, mn_pacer_deadline_ms(&scheduler->supervising));
    return MN_MIN(scheduler->next_tick_ms, paced_ms);
}

/* A ShardSpec goes with every order until the server has adopted it. Large ones would not all fit a
 * frame, and must not come faster than the server reads them. */
static void ration_shard_specs(struct mn_node *server, Mn__ServerOrders *orders, int64_t now_ms) {
    enum { FREE_BYTES = 256 << 10, BYTES_PER_MS = 10 << 10 };
    size_t total = 0;
    for (size_t i = 0; i < orders->n_shards; i++) {
        Mn__ShardOrder *order = orders->shards[i];
        if (now_ms < server->specs_due_ms) order->spec = NULL;
        size_t bytes = order->spec ? mn__shard_spec__get_packed_size(order->spec) : 0;
        if (total > 0 && total + bytes > MN_MAX_CONTROL_BYTES / 2)
            order->spec = NULL;
        else
            total += bytes;
    }
    if (total > FREE_BYTES) server->specs_due_ms = now_ms + (int64_t)(total / BYTES_PER_MS);
}

/* A part is discarded only if no stored record needs it. Checkpoints' ids are never used again, so
 * that holds however late the order comes. */
static void order_server(struct mn_scheduler *scheduler, struct mn_node *server,
                         struct mn_outbox *outbox) {
    Mn__ServerOrders orders = {MN_MESSAGE(server_orders), .sequence = ++scheduler->serial,
                               .is_draining = server->is_draining};
    for (size_t i = 0; i < scheduler->active_count; i++)
        mn_recovery_order_server(&scheduler->active[i]->recovery, server, &orders);
    mn_serving_order_server(&scheduler->serving, server, &orders);
    mn_copies_order_server(&scheduler->copies, server, &orders);
    ration_shard_specs(server, &orders, scheduler->now_ms);
    orders.has_parts_edition = server->parts != NULL;
    if (server->parts) orders.parts_edition = server->parts->parts_edition;
    for (size_t i = 0; server->parts && i < server->parts->n_parts; i++) {
        Mn__PartKey *key = server->parts->parts[i]->key;
        if (key->job <= mn_history_last_id(&scheduler->history) &&
            (mn_copies_is_surplus(&scheduler->copies, server, key) ||
             !mn_history_keeps_part(&scheduler->history, key)) &&
            !mn_readers_need(&scheduler->readers, key->checkpoint))
            MN_APPEND(orders.discards, orders.n_discards, key);
    }
    mn_outbox_send(outbox, server->record.id, MN_ENVELOPE(SERVER_ORDERS, server_orders, &orders));
    free(orders.shards);
    free(orders.parts);
    free(orders.discards);
    free(orders.grants);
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

static void order_worker(struct mn_scheduler *scheduler, struct mn_node *worker,
                         struct mn_outbox *outbox) {
    Mn__WorkerOrders orders = {MN_MESSAGE(worker_orders), .sequence = ++scheduler->serial,
                               .is_draining = worker->is_draining};
    orders.tasks = mn_alloc(worker->load, sizeof *orders.tasks);
    for (; orders.n_tasks < worker->load; orders.n_tasks++)
        orders.tasks[orders.n_tasks] = mn_attempt_order(worker->tasks[orders.n_tasks]);
    Mn__TaskOrder *bare = ration_specs(&orders);
    mn_outbox_send(outbox, worker->record.id, MN_ENVELOPE(WORKER_ORDERS, worker_orders, &orders));
    free(bare);
    free(orders.tasks);
}

/* Orders list all that a node should have, and it keeps the newest. Each report is answered, so a
 * lost order is made good within a heartbeat. */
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
        mn_copies_hurry(&scheduler->copies);
    }
    bool is_same = !has_new_parts && node->report && version == scheduler->roster.version &&
                   mn_message_equal(node->report, &news);
    mn_message_free(node->report);
    node->report = mn_message_copy(&news);
    for (size_t i = 0; i < scheduler->active_count; i++) {
        struct mn_job *job = scheduler->active[i];
        mn_job_take_setback(job, mn_recovery_hear_server(&job->recovery, node, context), context);
    }
    if (is_same) send_orders(scheduler, node, context->outbox);
    return !is_same;
}

static void note_stopping_tasks(struct mn_scheduler *scheduler, struct mn_node *worker,
                                const Mn__WorkerReport *report) {
    worker->stopping_count = 0;
    for (size_t i = 0; i < report->n_tasks && !worker->is_dead; i++) {
        const Mn__TaskState *task = report->tasks[i];
        const struct mn_entry *entry = mn_history_find(&scheduler->history, task->job);
        if (entry && !task->end &&
            (!entry->job || mn_attempt_find(&entry->job->attempt, task->task) == MN_NO_RANK))
            mn_node_note_stopping(worker, task->job);
    }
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
        mn_supervisor_hear_worker(scheduler->active[i], node, report, context);
    note_stopping_tasks(scheduler, node, report);
    for (size_t i = 0; report->n_tasks > node->load && i < report->n_tasks; i++)
        if (!report->tasks[i]->end)
            mn_news_add(&scheduler->news,
                        (struct mn_news){MN_NEWS_TASK_LIVES, .task = report->tasks[i]->task});
    if (is_same) send_orders(scheduler, node, context->outbox);
    return !is_same;
}

static bool hear_task(struct mn_scheduler *scheduler, const struct mn_event *event,
                      const struct mn_job_context *context) {
    const Mn__TaskReport *report = event->message->task_report;
    struct mn_job *job = mn_scheduler_find_job(scheduler, report->job);
    if (!mn_sessions_hear(job, event->from, report, context)) return job != NULL;
    mn_pacer_call(&job->informing, MN_MAX(job->attempt.worker_ranks, scheduler->config.least_size));
    scheduler->next_informing_ms =
        MN_MIN(scheduler->next_informing_ms, mn_pacer_deadline_ms(&job->informing));
    return report->model != NULL;
}

/* Answers the tasks of each job whose turn has come. Returns whether one calls for supervision. */
static bool inform_tasks(struct mn_scheduler *scheduler, const struct mn_job_context *context) {
    if (context->now_ms < scheduler->next_informing_ms) return false;
    scheduler->next_informing_ms = MN_NEVER;
    bool is_pressing = false;
    for (size_t i = 0; i < scheduler->active_count; i++) {
        struct mn_job *job = scheduler->active[i];
        int64_t due_ms = mn_job_is_running(job) ? mn_pacer_deadline_ms(&job->informing) : MN_NEVER;
        if (context->now_ms < due_ms) {
            scheduler->next_informing_ms = MN_MIN(scheduler->next_informing_ms, due_ms);
            continue;
        }
        mn_sessions_inform(job, context);
        is_pressing |= mn_recovery_is_pressing(&job->recovery);
    }
    return is_pressing;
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
        mn_news_add(&scheduler->news, (struct mn_news){MN_NEWS_FORGOTTEN, .job = id});
    }
    return true;
}

static bool does_a_job_lack_servers(const struct mn_scheduler *scheduler) {
    for (size_t i = 0; i < scheduler->planner.job_count; i++) {
        const struct mn_job *job = scheduler->planner.entries[i].job;
        if (job->training.layout && !mn_recovery_has_era(&job->recovery)) return true;
    }
    return false;
}

static void supervise(struct mn_scheduler *scheduler, const struct mn_job_context *context) {
    mn_pacer_pass(&scheduler->supervising, context->now_ms);
    /* Silence counts only if we were listening for the whole of it. */
    int64_t heard_since_ms = context->now_ms - scheduler->config.timeout_ms;
    if (heard_since_ms < scheduler->listening_since_ms)
        heard_since_ms = INT64_MIN;
    else
        mn_roster_sweep(&scheduler->roster, heard_since_ms, context->outbox);

    for (size_t i = 0; i < scheduler->active_count; i++)
        mn_supervise_job(scheduler->active[i], heard_since_ms, context);
    struct mn_planner *planner = &scheduler->planner;
    mn_planner_plan(planner, context);
    for (size_t i = 0; i < planner->job_count; i++)
        if (planner->entries[i].job->info.is_dirty) activate(scheduler, planner->entries[i].job);
    bool has_more_to_forget = forget_old_jobs(scheduler, context->outbox);
    mn_copies_plan(&scheduler->copies, &scheduler->history, scheduler->listening_since_ms, context);
    mn_readers_drop(&scheduler->readers, 0, context->now_ms);
    const Mn__Usage *usage = scheduler->config.usage;
    scheduler->file_limit[0] = '\0';
    if (usage && usage->has_reached_file_limit)
        snprintf(scheduler->file_limit, sizeof scheduler->file_limit,
                 "the scheduler " MN_FILE_LIMIT_FORMAT, usage->reached_file_limit);
    bool serves = scheduler->serving.model_count > 0;
    mn_serving_supervise(&scheduler->serving, serves && does_a_job_lack_servers(scheduler),
                         context);

    /* A server's death stops its jobs, so it is worth finding at once; a worker's only slows them.
     */
    bool probes = context->now_ms >= scheduler->next_probe_ms;
    if (probes) scheduler->next_probe_ms = context->now_ms + MN_PROBE_MS;
    scheduler->supervised_count = scheduler->config.least_size;
    for (size_t i = 0; i < scheduler->roster.count; i++) {
        struct mn_node *node = scheduler->roster.nodes[i];
        scheduler->supervised_count += 1 + node->load;
        bool is_probed = probes && node->load > 0 &&
                         (mn_node_is_server(node) || scheduler->roster.count <= PROBED_NODES);
        if (node->needs_orders || is_probed) send_orders(scheduler, node, context->outbox);
    }
    bool is_busy = scheduler->active_count > 0 || serves || has_more_to_forget;
    scheduler->next_tick_ms =
        is_busy ? scheduler->next_probe_ms : context->now_ms + MN_HEARTBEAT_MS;
}

#define RESPONSE_OF(CASE, field, body)                                                             \
    ((Mn__Response){MN_MESSAGE(response), .body_case = MN__RESPONSE__BODY_##CASE, .field = (body)})

/* A person's request. Its sender repeats it until it is answered, so none is remembered. */
struct call {
    struct mn_scheduler *scheduler;
    const struct mn_event *event;
    const Mn__Request *request;
    const struct mn_job_context *context;
    const char *person; /* NULL for the operator */
};

static void respond(const struct call *call, Mn__Response response) {
    response.serial = call->request->serial;
    mn_outbox_send(call->context->outbox, call->event->from,
                   MN_ENVELOPE(RESPONSE, response, &response));
}

/* After a restart, an answer waits for the servers' account of the job (the request is repeated
 * meanwhile), so that an iteration never seems to go back. */
static bool is_unsure(const struct mn_scheduler *scheduler, const struct mn_job *job,
                      int64_t now_ms) {
    return mn_recovery_is_under_way(&job->recovery) &&
           now_ms < scheduler->listening_since_ms + 2 * scheduler->config.timeout_ms;
}

/* The job's status, with what the scheduler's own fault means for it. */
static Mn__JobStatus status_of(const struct mn_scheduler *scheduler, const struct mn_job *job) {
    Mn__JobStatus status = mn_job_status(job);
    /* An end that has yet to be stored is one that a restart would forget. */
    if (scheduler->fault.is_stalled && job->is_active &&
        status.state > MN__JOB_STATUS__STATE__RUNNING)
        status.state = MN__JOB_STATUS__STATE__RUNNING;
    const char *fault = fault_of(scheduler, job->info.id);
    if (!fault && status.state <= MN__JOB_STATUS__STATE__RUNNING && !*status.reason &&
        *scheduler->file_limit)
        status.reason = (char *)scheduler->file_limit;
    if (status.state <= MN__JOB_STATUS__STATE__RUNNING && fault &&
        (scheduler->fault.is_stalled || !*status.reason))
        status.reason = (char *)fault;
    return status;
}

/* Free it. */
static Mn__JobStatus *read_status(const struct mn_scheduler *scheduler,
                                  const struct mn_entry *entry) {
    if (entry->job) {
        Mn__JobStatus status = status_of(scheduler, entry->job);
        return mn_message_copy(&status);
    }
    size_t bytes;
    const uint8_t *record =
        scheduler->config.read_record(scheduler->config.reader_context, entry->id, &bytes);
    Mn__JobSummary *summary = record ? mn__job_summary__unpack(NULL, bytes, record) : NULL;
    if (!summary) return NULL;
    Mn__JobStatus *status = summary->status;
    summary->status = NULL;
    mn_message_free(summary);
    while (status->n_notes) free(status->notes[--status->n_notes]);
    return status;
}

static bool is_wanted(Mn__JobStatus__State state, const Mn__JobQuery *query) {
    for (size_t i = 0; i < query->n_states; i++)
        if (query->states[i] == state) return true;
    return query->n_states == 0;
}

static void list_jobs(const struct call *call) {
    const struct mn_scheduler *scheduler = call->scheduler;
    Mn__JobQuery query = *call->request->list_jobs;
    query.n_states = MN_MIN(query.n_states, 4 * STATES);
    size_t limit = query.has_limit ? MN_MIN(query.limit, JOBS_PER_PAGE) : JOBS_PER_PAGE;
    Mn__JobStatus *page[JOBS_PER_PAGE];
    uint64_t counts[STATES] = {0};
    Mn__JobList list = {MN_MESSAGE(job_list), .n_jobs = 0,        .jobs = page,
                        .has_older = true,    .n_counts = STATES, .counts = counts};
    bool is_sure = true;
    for (size_t i = scheduler->history.count; i-- > 0;) {
        const struct mn_entry *entry = &scheduler->history.entries[i];
        if (!mn_entry_matches(entry, &query)) continue;
        counts[mn_entry_state(entry)]++;
        if (!is_wanted(mn_entry_state(entry), &query) ||
            (query.before && entry->id >= query.before))
            continue;
        if (list.n_jobs == limit) {
            list.older++;
            continue;
        }
        is_sure &= !entry->job || !is_unsure(scheduler, entry->job, call->event->now_ms);
        if ((page[list.n_jobs] = read_status(scheduler, entry))) list.n_jobs++;
    }
    for (size_t i = 0; call->person && i < list.n_jobs; i++)
        if (strcmp(page[i]->user, call->person) != 0) mn_job_hide_last_words(page[i]);
    if (is_sure) respond(call, RESPONSE_OF(JOBS, jobs, &list));
    for (size_t i = 0; i < list.n_jobs; i++) mn_message_free(page[i]);
}

static bool is_silent(const struct mn_node *node, int64_t now_ms) {
    return node->heard_ms < now_ms - SUSPECT_MS || node->report_sequence == 0;
}

static Mn__NodeStatus describe_node(const struct mn_node *node, int64_t now_ms) {
    Mn__NodeStatus status = {MN_MESSAGE(node_status),
                             .id = node->record.id,
                             .role = mn_node_is_server(node) ? MN__NODE_STATUS__ROLE__SERVER
                                                             : MN__NODE_STATUS__ROLE__WORKER,
                             .state = MN__NODE_STATUS__STATE__ALIVE,
                             .host = node->record.host,
                             .pid = node->record.pid,
                             .address = node->record.address,
                             .slots = (uint32_t)node->capacity.of[MN_SLOTS],
                             .load = node->load,
                             .chunks = node->chunks,
                             .usage = node->usage,
                             .fault = node->fault,
                             .sole_user = node->sole_user,
                             .has_has_disk = true,
                             .has_disk = mn_node_has_disk(node),
                             .has_parts_to_copy = true,
                             .parts_to_copy = node->parts_to_copy,
                             .copy_failure = node->copy_failure};
    if (node->fault) status.state = MN__NODE_STATUS__STATE__FAULTY;
    if (node->is_draining) status.state = MN__NODE_STATUS__STATE__DRAINING;
    if (is_silent(node, now_ms)) status.state = MN__NODE_STATUS__STATE__SUSPECT;
    if (node->is_dead) status.state = MN__NODE_STATUS__STATE__DEAD;
    return status;
}

static void list_nodes(const struct call *call) {
    const struct mn_scheduler *scheduler = call->scheduler;
    const struct mn_scheduler_config *config = &scheduler->config;
    size_t count = 1 + scheduler->roster.count;
    Mn__NodeStatus *nodes = mn_alloc(count, sizeof *nodes);
    Mn__NodeList list = {MN_MESSAGE(node_list), .n_nodes = count,
                         .nodes = mn_alloc(count, sizeof *list.nodes)};
    Mn__Resources *amounts = mn_alloc(2 * count, sizeof *amounts);
    char *fault = (char *)fault_of(scheduler, 0);
    nodes[0] = (Mn__NodeStatus){MN_MESSAGE(node_status),
                                .id = MN_SCHEDULER,
                                .role = MN__NODE_STATUS__ROLE__SCHEDULER,
                                .state = fault ? MN__NODE_STATUS__STATE__FAULTY
                                               : MN__NODE_STATUS__STATE__ALIVE,
                                .host = (char *)config->host,
                                .pid = config->pid,
                                .address = (char *)config->address,
                                .usage = config->usage,
                                .dashboard = config->dashboard,
                                .fault = fault,
                                .has_kept_bytes = true,
                                .kept_bytes = scheduler->history.kept_bytes,
                                .has_kept_bytes_limit = true,
                                .kept_bytes_limit = config->kept_bytes};
    for (size_t i = 0; i < count; i++) {
        list.nodes[i] = &nodes[i];
        if (i == 0) continue;
        const struct mn_node *node = scheduler->roster.nodes[i - 1];
        nodes[i] = describe_node(node, call->event->now_ms);
        if (mn_node_is_server(node)) continue;
        nodes[i].capacity = &amounts[2 * i];
        nodes[i].reserved = &amounts[2 * i + 1];
        *nodes[i].capacity = mn_amount_resources(node->capacity);
        *nodes[i].reserved = mn_amount_resources(node->reserved);
    }
    respond(call, RESPONSE_OF(NODES, nodes, &list));
    free(list.nodes);
    free(amounts);
    free(nodes);
}

static void list_queues(const struct call *call) {
    const struct mn_scheduler *scheduler = call->scheduler;
    const struct mn_registry *registry = &scheduler->registry;
    Mn__QueueList list = {MN_MESSAGE(queue_list), .n_queues = 0, .queues = NULL};
    for (size_t i = 0; i < registry->queue_count; i++) {
        const struct mn_queue *queue = registry->queues[i];
        uint32_t running = 0;
        for (size_t j = 0; j < scheduler->active_count; j++)
            running += scheduler->active[j]->attempt.queue == queue &&
                       mn_job_is_running(scheduler->active[j]);
        Mn__Resources reserved = mn_amount_resources(queue->reserved);
        Mn__QueueStatus status = {
            MN_MESSAGE(queue_status),
            .queue = &(Mn__Queue){MN_MESSAGE(queue), .name = queue->name, .share = queue->share},
            .queued = (uint32_t)queue->job_count - running,
            .running = running,
            .tasks = (uint32_t)queue->reserved.of[MN_SLOTS],
            .reserved = &reserved,
            .use = (float)queue->use};
        MN_APPEND(list.queues, list.n_queues, mn_message_copy(&status));
    }
    respond(call, RESPONSE_OF(QUEUES, queues, &list));
    for (size_t i = 0; i < list.n_queues; i++) mn_message_free(list.queues[i]);
    free(list.queues);
}

static bool owns(const struct call *call, const struct mn_job *job) {
    return !call->person || (strcmp(call->person, job->info.spec->user) == 0 &&
                             !mn_scheduler_is_read_only(call->scheduler, call->person));
}

static int find_job(const struct call *call, uint64_t id, struct mn_job **job,
                    struct mn_error *err) {
    if ((*job = mn_scheduler_find_job(call->scheduler, id))) return MN_OK;
    return mn_scheduler_explain_absence(call->scheduler, id, err);
}

static int find_own_job(const struct call *call, uint64_t id, struct mn_job **job,
                        struct mn_error *err) {
    MN_TRY(find_job(call, id, job, err));
    if (owns(call, *job)) return MN_OK;
    return mn_fail(err, MN_EINVAL, "job %" PRIu64 " belongs to %s, and you are %s", id,
                   (*job)->info.spec->user, call->person);
}

/* After a restart, the workers have yet to say which tasks they are stopping. */
static bool is_delivering(const struct mn_scheduler *scheduler, const struct mn_job *job) {
    const Mn__JobFiles *files = job->info.spec->job_files;
    if (job->state <= MN__JOB_STATUS__STATE__SUCCEEDED || !files || !files->output) return false;
    bool is_stopping =
        job == scheduler->ended_job &&
        (int64_t)job->ended_ms < scheduler->config.epoch_ms + scheduler->config.start_ms &&
        scheduler->now_ms < scheduler->config.start_ms + SUSPECT_MS;
    for (size_t i = 0; i < scheduler->roster.count && !is_stopping; i++)
        is_stopping = mn_node_is_stopping(scheduler->roster.nodes[i], job->info.id);
    return is_stopping;
}

/* `watch` may be NULL. */
static int show_job(const struct call *call, uint64_t id, const Mn__Watch *watch,
                    struct mn_error *err) {
    struct mn_job *job;
    MN_TRY(find_job(call, id, &job, err));
    if (is_unsure(call->scheduler, job, call->event->now_ms)) return MN_OK;
    char *notes[NOTES_PER_STATUS];
    Mn__JobStatus status = status_of(call->scheduler, job), *detailed = NULL;
    const struct mn_entry *entry = mn_history_find(&call->scheduler->history, id);
    status.has_is_delivering = status.is_delivering = is_delivering(call->scheduler, job);
    status.has_kept_bytes = !entry->job;
    status.kept_bytes = entry->checkpoint_bytes + entry->file_bytes;
    if (watch) {
        status.notes = notes;
        status.note_count = owns(call, job) ? watch->notes_seen : UINT64_MAX;
        status.n_notes =
            mn_notes_read(&job->info.notes, &status.note_count, notes, NOTES_PER_STATUS);
    }
    if (watch && watch->wants_details) detailed = mn_job_add_details(job, status, owns(call, job));
    if (!owns(call, job) && !detailed) detailed = mn_message_copy(&status);
    if (!owns(call, job)) mn_job_hide_last_words(detailed);
    respond(call, RESPONSE_OF(JOB, job, detailed ? detailed : &status));
    mn_message_free(detailed);
    return MN_OK;
}

/* A job that goes on from a checkpoint has its tables in that. */
static int inherit(const struct call *call, struct mn_job *job, struct mn_error *err) {
    const Mn__JobSpec *spec = job->info.spec;
    struct mn_job *earlier;
    if (spec->resumes) {
        MN_TRY(find_own_job(call, spec->resumes, &earlier, err));
        MN_TRY(mn_job_inherit(job, earlier, err));
    }
    if (!spec->tables_from || job->checkpoints.kept_count > 0) return MN_OK;
    MN_TRY(find_own_job(call, spec->tables_from, &earlier, err));
    return mn_job_inherit_tables(job, earlier, err);
}

/* The record has the sender and the serial, so a repeat finds its job even after a restart. */
static int submit(const struct call *call, struct mn_error *err) {
    struct mn_scheduler *scheduler = call->scheduler;
    uint64_t id =
        mn_history_find_request(&scheduler->history, call->event->from, call->request->serial);
    if (id) return scheduler->fault.is_stalled ? MN_OK : show_job(call, id, NULL, err);
    if (fault_of(scheduler, 0))
        return mn_fail(err, MN_EIO, "no new job is taken while the cluster is %s",
                       scheduler->fault.cause);

    Mn__JobSpec spec = *call->request->submit;
    if (call->person) spec.user = (char *)call->person;
    /* Without JobFiles a task has no runner, and so no sandbox. */
    Mn__JobFiles nothing = MN__JOB_FILES__INIT;
    if (call->person && !spec.job_files) spec.job_files = &nothing;
    MN_TRY(mn_job_check_spec(&spec, err));
    MN_TRY(mn_registry_check_queue(&scheduler->registry, spec.queue, err));
    if (mn__job_spec__get_packed_size(&spec) > MAX_SPEC_BYTES)
        return mn_fail(err, MN_EINVAL,
                       "a job's command and list of files take %d MB at most; ship an archive",
                       MAX_SPEC_BYTES >> 20);
    if (scheduler->planner.job_count >= MAX_OPEN_JOBS ||
        scheduler->planner.spec_bytes >= MAX_OPEN_BYTES)
        return mn_fail(err, MN_EINVAL, "the queues are full, with %zu jobs",
                       scheduler->planner.job_count);
    id = mn_history_last_id(&scheduler->history) + 1;
    struct mn_job *job = mn_job_new(id, &spec, call->context->time_ms);
    if (inherit(call, job, err) != MN_OK) {
        mn_job_free(job);
        return err->code;
    }
    job->submitter = call->event->from;
    job->request_serial = call->request->serial;
    add_job(scheduler, job);
    mn_news_add(&scheduler->news, (struct mn_news){MN_NEWS_QUEUED, .job = id});
    supervise(scheduler, call->context);
    return show_job(call, id, NULL, err);
}

static int change_job(const struct call *call, uint64_t id, struct mn_error *err) {
    struct mn_job *job;
    MN_TRY(find_own_job(call, id, &job, err));
    switch (call->request->body_case) {
    case MN__REQUEST__BODY_STOP: mn_job_stop(job, call->context); break;
    case MN__REQUEST__BODY_CANCEL: mn_job_cancel(job, call->context); break;
    case MN__REQUEST__BODY_CHECKPOINT: mn_job_want_checkpoint(job); break;
    default: MN_TRY(mn_job_save(job, call->event->from, call->request->serial, err));
    }
    activate(call->scheduler, job);
    supervise(call->scheduler, call->context);
    return show_job(call, id, NULL, err);
}

static int show_manifest(const struct call *call, struct mn_error *err) {
    struct mn_job *job;
    Mn__Manifest *manifest;
    MN_TRY(find_own_job(call, call->request->read_manifest, &job, err));
    /* After a restart the servers have yet to list their parts. The request is repeated. */
    const struct mn_scheduler *scheduler = call->scheduler;
    int64_t listed_ms = scheduler->listening_since_ms + scheduler->config.timeout_ms;
    if (mn_job_locate_checkpoint(job, &scheduler->roster, &manifest, err) != MN_OK)
        return job->checkpoints.kept_count && call->event->now_ms < listed_ms ? MN_OK : err->code;
    mn_readers_add(&call->scheduler->readers, (struct mn_reading){call->event->from, job->info.id},
                   manifest->restore->checkpoint, call->event->now_ms);
    respond(call, RESPONSE_OF(MANIFEST, manifest, manifest));
    mn_message_free(manifest);
    return MN_OK;
}

static int show_view(const struct call *call, struct mn_error *err) {
    struct mn_scheduler *scheduler = call->scheduler;
    const Mn__ViewQuery *query = call->request->view_model;
    const Mn__Person *person =
        call->person ? mn_registry_person(&scheduler->registry, call->person) : NULL;
    bool is_reader = person && person->is_read_only;
    struct mn_job *job;
    MN_TRY((is_reader ? find_job : find_own_job)(call, query->job, &job, err));
    if (is_reader && person->reads && strcmp(person->reads, job->info.spec->user) != 0)
        return mn_fail(err, MN_EINVAL,
                       "job %" PRIu64 " belongs to %s, and this credential reads only %s's jobs",
                       query->job, job->info.spec->user, person->reads);
    Mn__ModelView *view;
    MN_TRY(mn_serving_view(&scheduler->serving, job, query, person ? person->public_key : NULL,
                           call->context, &view, err));
    /* The servers should hear of a grant before its holder calls them. */
    for (size_t i = 0; (view->keys || view->hindrance) && i < scheduler->roster.count; i++)
        if (scheduler->roster.nodes[i]->needs_orders)
            send_orders(scheduler, scheduler->roster.nodes[i], call->context->outbox);
    respond(call, RESPONSE_OF(VIEW, view, view));
    mn_message_free(view);
    return MN_OK;
}

static bool has_responsive_holder(const struct call *call, const Mn__PartKey *key) {
    const struct mn_roster *roster = &call->scheduler->roster;
    for (size_t i = 0; i < roster->count; i++) {
        const struct mn_node *node = roster->nodes[i];
        if (node->is_dead || is_silent(node, call->event->now_ms)) continue;
        if (mn_node_find_part(node, key)) return true;
    }
    return false;
}

/* People have no key to the servers, and often no route. The Fetch says whom the answer is for, so
 * nothing need be remembered, and a lost one is simply asked for again. */
static int ask_for_plane(const struct call *call, struct mn_error *err) {
    const Mn__PlaneQuery *query = call->request->read_plane;
    struct mn_job *job;
    MN_TRY(find_own_job(call, query->job, &job, err));
    const struct mn_node *server = mn_roster_find(&call->scheduler->roster, query->server);
    const Mn__PartKey *key = query->fetch->key;
    struct mn_reading reading = {call->event->from, job->info.id};
    if (!mn_readers_renew(&call->scheduler->readers, reading, key->checkpoint,
                          call->event->now_ms) &&
        !mn_checkpoints_need(&job->checkpoints, key->checkpoint))
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has replaced that checkpoint",
                       job->info.id);
    if (!server || server->is_dead || !mn_node_is_server(server))
        return mn_fail(err, MN_EINVAL, "a server with part of the checkpoint has gone");
    /* It may be long until it is taken for dead. The reader turns to the other copy. */
    if (is_silent(server, call->event->now_ms) && has_responsive_holder(call, key))
        return mn_fail(err, MN_EINVAL, "%s has part of the checkpoint, and is silent",
                       server->name);
    Mn__Fetch fetch = {MN_MESSAGE(fetch),
                       .key = query->fetch->key,
                       .chunk = query->fetch->chunk,
                       .plane = query->fetch->plane,
                       .iteration = query->fetch->iteration,
                       .has_reader = true,
                       .reader = call->event->from,
                       .has_request = true,
                       .request = call->request->serial};
    mn_outbox_send(call->context->outbox, server->record.id, MN_ENVELOPE(FETCH, fetch, &fetch));
    return MN_OK;
}

/* Passes a server's Fetched on to the person who asked for that plane. */
static void relay_plane(const struct mn_event *event, struct mn_outbox *outbox) {
    const Mn__Fetched *fetched = event->message->fetched;
    ProtobufCBinaryData plane = {event->payload_bytes, (uint8_t *)event->payload};
    Mn__Response response = fetched->failure ? RESPONSE_OF(FAILURE, failure, fetched->failure)
                                             : RESPONSE_OF(PLANE, plane, plane);
    response.serial = fetched->fetch->request;
    if (fetched->fetch->reader > MN_SCHEDULER)
        mn_outbox_send(outbox, fetched->fetch->reader, MN_ENVELOPE(RESPONSE, response, &response));
}

static int drain(const struct call *call, struct mn_error *err) {
    struct mn_roster *roster = &call->scheduler->roster;
    struct mn_node *node = mn_roster_find(roster, call->request->drain);
    if (!node)
        return mn_fail(err, MN_EINVAL,
                       "there is no server or worker %016" PRIx64 "; see `monsoon nodes`",
                       call->request->drain);
    mn_roster_drain(roster, node);
    mn_copies_hurry(&call->scheduler->copies);
    supervise(call->scheduler, call->context);
    list_nodes(call);
    return MN_OK;
}

static int answer_operator(const struct call *call, struct mn_error *err) {
    const Mn__Request *request = call->request;
    struct mn_registry *registry = &call->scheduler->registry;
    switch (request->body_case) {
    case MN__REQUEST__BODY_DRAIN: return drain(call, err);
    case MN__REQUEST__BODY_SET_QUEUE:
        MN_TRY(mn_registry_set_queue(registry, request->set_queue, err));
        list_queues(call);
        return MN_OK;
    case MN__REQUEST__BODY_ADMIT:
        MN_TRY(mn_registry_admit(registry, request->admit, call->context->time_ms, err));
        break;
    case MN__REQUEST__BODY_REVOKE:
        MN_TRY(mn_registry_revoke(registry, request->revoke, call->context->time_ms, err));
        break;
    case MN__REQUEST__BODY_LIST_PEOPLE: break;
    default: return mn_fail(err, MN_EINVAL, "a request that this scheduler does not know");
    }
    Mn__PersonList list = {MN_MESSAGE(person_list), .n_people = registry->person_count,
                           .people = registry->people};
    respond(call, RESPONSE_OF(PEOPLE, people, &list));
    return MN_OK;
}

static int answer(const struct call *call, struct mn_error *err) {
    const Mn__Request *request = call->request;
    switch (request->body_case) {
    case MN__REQUEST__BODY_WATCH: return show_job(call, request->watch->job, request->watch, err);
    case MN__REQUEST__BODY_LIST_JOBS: list_jobs(call); return MN_OK;
    case MN__REQUEST__BODY_LIST_NODES: list_nodes(call); return MN_OK;
    case MN__REQUEST__BODY_LIST_QUEUES: list_queues(call); return MN_OK;
    default: break;
    }
    if (request->body_case != MN__REQUEST__BODY_VIEW_MODEL &&
        mn_scheduler_is_read_only(call->scheduler, call->person))
        return mn_fail(err, MN_EINVAL, MN_BEYOND_READERS_RIGHTS);
    if (request->body_case == MN__REQUEST__BODY_SUBMIT) return submit(call, err);
    /* Any other may be the very request whose outcome cannot be stored yet, so it gets no answer.
     * Its sender repeats it. */
    if (call->scheduler->fault.is_stalled) return MN_OK;
    switch (request->body_case) {
    case MN__REQUEST__BODY_STOP: return change_job(call, request->stop, err);
    case MN__REQUEST__BODY_CANCEL: return change_job(call, request->cancel, err);
    case MN__REQUEST__BODY_SAVE: return change_job(call, request->save, err);
    case MN__REQUEST__BODY_CHECKPOINT: return change_job(call, request->checkpoint, err);
    case MN__REQUEST__BODY_VIEW_MODEL: return show_view(call, err);
    case MN__REQUEST__BODY_READ_MANIFEST: return show_manifest(call, err);
    case MN__REQUEST__BODY_READ_PLANE: return ask_for_plane(call, err);
    case MN__REQUEST__BODY_END_READING:
        mn_readers_drop(&call->scheduler->readers, call->event->from, call->event->now_ms);
        return show_job(call, request->end_reading, NULL, err);
    default:
        if (!call->person) return answer_operator(call, err);
        return mn_fail(err, MN_EINVAL,
                       "only the operator may do that, with the scheduler's own cluster.json");
    }
}

static void serve_request(struct mn_scheduler *scheduler, const struct mn_event *event,
                          const struct mn_job_context *context) {
    const Mn__Request *request = event->message->request;
    struct call call = {scheduler, event, request, context,
                        event->rights == MN_RIGHTS_MEMBER ? request->on_behalf_of : event->person};
    struct mn_error err;
    if (answer(&call, &err) != MN_OK) respond(&call, RESPONSE_OF(FAILURE, failure, err.text));
}

static bool is_allowed(const struct mn_event *event) {
    Mn__Envelope__BodyCase body = event->message->body_case;
    const Mn__Request *request =
        body == MN__ENVELOPE__BODY_REQUEST ? event->message->request : NULL;
    /* A task that has been stopped reads its job's tables as a reader. */
    if (event->rights == MN_RIGHTS_TASK && request)
        return request->body_case == MN__REQUEST__BODY_VIEW_MODEL &&
               request->view_model->job == event->job;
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
    case MN__ENVELOPE__BODY_REQUEST: serve_request(scheduler, event, context); return false;
    case MN__ENVELOPE__BODY_FETCHED: relay_plane(event, context->outbox); return false;
    case MN__ENVELOPE__BODY_REFUSAL:
        mn_outbox_log(context->outbox, "a peer refused a message: %s", message->refusal->reason);
        return false;
    default:
        mn_outbox_refuse(context->outbox, event->from,
                         "this is the scheduler, and that message is not for it");
        return false;
    }
}

static void cancel_open_jobs(struct mn_scheduler *scheduler, const struct mn_job_context *context) {
    scheduler->config.cancels_open_jobs = false;
    for (size_t i = 0; i < scheduler->active_count; i++) {
        struct mn_job *job = scheduler->active[i];
        mn_recovery_give_up_era(&job->recovery);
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
    scheduler->now_ms = event->now_ms;
    mn_news_release(&scheduler->news);
    if (scheduler->config.cancels_open_jobs) cancel_open_jobs(scheduler, &context);
    bool has_stalled = event->now_ms > scheduler->next_tick_ms + MN_HEARTBEAT_MS;
    if (has_stalled) scheduler->listening_since_ms = event->now_ms;
    if (event->is_unreachable) mn_roster_miss(&scheduler->roster, event, outbox);
    bool has_changed =
        event->is_unreachable || (event->message && handle(scheduler, event, &context));
    has_changed |= inform_tasks(scheduler, &context);
    if (has_changed) mn_pacer_call(&scheduler->supervising, scheduler->supervised_count);
    int64_t due_ms = mn_pacer_deadline_ms(&scheduler->supervising);
    if (event->now_ms >= MN_MIN(scheduler->next_tick_ms, due_ms)) supervise(scheduler, &context);
    /* When a thousand tasks end together, one commit then serves many of them. */
    scheduler->holds_records =
        scheduler->supervising.calls > 0 && outbox->packet_count == 0 && scheduler->news.count == 0;
}
