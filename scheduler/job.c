#include "scheduler/job.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "client/totals.h"
#include "scheduler/ledger.h"
#include "scheduler/notes.h"
#include "scheduler/policy.h"
#include "scheduler/shard_map.h"

enum {
    LINE_BYTES = 1200,
    NOTES_PER_STATUS = 256,
    EXIT_GRACE_MS = 10000, /* for tasks to exit once all the work is done */
};

/* One rank, and the task that fills it now. */
struct seat {
    struct mn_node *worker; /* NULL while it is empty */
    Mn__TaskOrder order;
    bool has_exited;
    uint64_t peer; /* 0 until the task reports */
    int64_t heard_ms;
    uint64_t report_sequence, latest_fact, known_generation;
};

struct mn_job {
    uint64_t id;
    Mn__JobSpec *spec;
    Mn__JobStatus__State state;
    char reason[LINE_BYTES];
    struct mn_notes notes;
    uint64_t iteration;
    Mn__Totals totals;
    bool has_loss, was_stopped;
    float loss;

    /* While it runs. */
    struct seat *seats;
    struct mn_node **servers;
    uint32_t deaths_since_progress;
    int64_t finished_ms;

    /* Once a task has declared the model. */
    struct mn_layout *layout;
    Mn__Policy policy;
    struct mn_shard_map *map;
    struct mn_ledger *ledger;
};

int mn_job_new(uint64_t id, const Mn__JobSpec *spec, struct mn_job **out, struct mn_error *err) {
    if (spec->workers == 0 || spec->workers > MN_MAX_WORKERS || spec->servers == 0 ||
        spec->servers > MN_MAX_SERVERS || spec->n_command == 0)
        return mn_fail(err, MN_EINVAL, "a job needs a command, 1 to %d workers and 1 to %d servers",
                       MN_MAX_WORKERS, MN_MAX_SERVERS);
    struct mn_job *job = *out = mn_alloc(1, sizeof *job);
    job->id = id;
    job->spec = mn_message_copy(spec);
    job->finished_ms = MN_NEVER;
    mn__totals__init(&job->totals);
    return MN_OK;
}

static void leave_node(struct mn_node *node) {
    node->load--;
    node->needs_orders = true;
}

static void release_resources(struct mn_job *job) {
    for (uint32_t rank = 0; job->seats && rank < job->spec->workers; rank++)
        if (job->seats[rank].worker) leave_node(job->seats[rank].worker);
    for (uint32_t i = 0; job->servers && i < job->spec->servers; i++) leave_node(job->servers[i]);
    free(job->seats);
    free(job->servers);
    mn_ledger_free(job->ledger);
    mn_shard_map_free(job->map);
    mn_layout_free(job->layout);
    job->seats = NULL, job->servers = NULL, job->ledger = NULL, job->map = NULL, job->layout = NULL;
}

void mn_job_free(struct mn_job *job) {
    if (!job) return;
    release_resources(job);
    mn_notes_release(&job->notes);
    mn_message_free(job->spec);
    free(job);
}

Mn__JobStatus__State mn_job_state(const struct mn_job *job) {
    return job->state;
}

static bool is_running(const struct mn_job *job) {
    return job->state == MN__JOB_STATUS__STATE__RUNNING;
}

static bool has_done_its_work(const struct mn_job *job) {
    return job->finished_ms != MN_NEVER;
}

static void succeed(struct mn_job *job, const struct mn_job_context *context) {
    job->state = MN__JOB_STATUS__STATE__SUCCEEDED;
    mn_outbox_log(context->outbox, "job %" PRIu64 " succeeded", job->id);
    release_resources(job);
}

MN_PRINTF(3, 4)
static void fail(struct mn_job *job, const struct mn_job_context *context, const char *format,
                 ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(job->reason, sizeof job->reason, format, args);
    va_end(args);
    job->state = MN__JOB_STATUS__STATE__FAILED;
    mn_outbox_log(context->outbox, "job %" PRIu64 " failed: %s", job->id, job->reason);
    release_resources(job);
}

static void fill_empty_seats(struct mn_job *job, const struct mn_job_context *context) {
    for (uint32_t rank = 0; rank < job->spec->workers && !has_done_its_work(job); rank++) {
        struct seat *seat = &job->seats[rank];
        if (seat->worker || seat->has_exited) continue;
        struct mn_node *worker = mn_roster_pick_worker(context->roster);
        if (!worker) return;
        *seat = (struct seat){worker, .order = {MN_MESSAGE(task_order), ++*context->serial, job->id,
                                                rank, job->spec}};
        worker->load++;
        worker->needs_orders = true;
    }
}

void mn_job_try_start(struct mn_job *job, const struct mn_job_context *context) {
    const Mn__JobSpec *spec = job->spec;
    uint32_t slots = mn_roster_free_slots(context->roster);
    uint32_t servers = mn_roster_live_servers(context->roster);
    if (slots < spec->workers || servers < spec->servers) {
        snprintf(job->reason, sizeof job->reason,
                 "waiting for %" PRIu32 " worker slots and %" PRIu32 " servers; there are %" PRIu32
                 " and %" PRIu32,
                 spec->workers, spec->servers, slots, servers);
        return;
    }
    job->state = MN__JOB_STATUS__STATE__RUNNING;
    job->reason[0] = '\0';
    job->seats = mn_alloc(spec->workers, sizeof *job->seats);
    job->servers = mn_alloc(spec->servers, sizeof *job->servers);
    mn_roster_pick_servers(context->roster, spec->servers, job->servers);
    for (uint32_t i = 0; i < spec->servers; i++) job->servers[i]->load++;
    fill_empty_seats(job, context);
    mn_outbox_log(context->outbox, "job %" PRIu64 " (%s) started", job->id, spec->name);
}

void mn_job_dismiss(uint64_t peer, const char *reason, const struct mn_job_context *context) {
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders), .sequence = ++*context->serial,
                             .dismissal = (char *)reason};
    mn_outbox_send(context->outbox, peer, MN_ENVELOPE(TASK_ORDERS, task_orders, &orders));
}

static void send_orders(struct mn_job *job, uint32_t rank, const struct mn_job_context *context) {
    const struct seat *seat = &job->seats[rank];
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders), .sequence = ++*context->serial,
                             .acknowledged_fact = seat->latest_fact,
                             .is_finished = has_done_its_work(job)};
    Mn__Work *leases = NULL;
    if (job->map) {
        if (seat->known_generation != job->map->message.generation &&
            mn_shard_map_is_ready(job->map))
            orders.map = &job->map->message;
        leases = mn_ledger_read_leases(job->ledger, rank, &orders.n_leases);
        orders.leases = mn_alloc(orders.n_leases, sizeof *orders.leases);
        for (size_t i = 0; i < orders.n_leases; i++) orders.leases[i] = &leases[i];
        if (orders.n_leases && leases[0].kind != MN__WORK__KIND__TICKET)
            orders.totals = &job->totals;
    }
    mn_outbox_send(context->outbox, seat->peer, MN_ENVELOPE(TASK_ORDERS, task_orders, &orders));
    free(orders.leases);
    free(leases);
}

enum { NO_RANK = -1, EVERY_RANK = -2 };

/* Deals the work, and writes to the tasks whose leases changed and to `also`. */
static void inform_tasks(struct mn_job *job, int also, const struct mn_job_context *context) {
    if (job->ledger) mn_ledger_deal(job->ledger, context->now_ms);
    for (uint32_t rank = 0; rank < job->spec->workers; rank++) {
        bool has_news = job->ledger && mn_ledger_has_news(job->ledger, rank);
        if (job->seats[rank].peer && (has_news || also == EVERY_RANK || also == (int)rank))
            send_orders(job, rank, context);
    }
}

static void vacate(struct mn_job *job, uint32_t rank) {
    leave_node(job->seats[rank].worker);
    job->seats[rank] = (struct seat){0};
    if (job->ledger) mn_ledger_vacate(job->ledger, rank);
}

static void lose_task(struct mn_job *job, uint32_t rank, const char *how,
                      const struct mn_job_context *context) {
    vacate(job, rank);
    if (has_done_its_work(job)) return;
    if (++job->deaths_since_progress > 2 * job->spec->workers + 2) {
        fail(job, context, "tasks keep dying with no progress between; the last %s", how);
        return;
    }
    char line[LINE_BYTES];
    snprintf(line, sizeof line, "Task %" PRIu32 " %s; its work goes to others", rank, how);
    mn_notes_add(&job->notes, line);
    mn_outbox_log(context->outbox, "job %" PRIu64 ": %s", job->id, line);
}

static void end_if_all_have_exited(struct mn_job *job, const struct mn_job_context *context) {
    bool is_done = has_done_its_work(job);
    if (!is_done || job->finished_ms > context->now_ms - EXIT_GRACE_MS)
        for (uint32_t rank = 0; rank < job->spec->workers; rank++)
            if (job->seats[rank].worker || !(is_done || job->seats[rank].has_exited)) return;
    if (is_done || !job->ledger)
        succeed(job, context);
    else
        fail(job, context, "every task exited at iteration %" PRIu64 ", with work left",
             job->iteration);
}

void mn_job_supervise(struct mn_job *job, int64_t heard_since_ms,
                      const struct mn_job_context *context) {
    for (uint32_t i = 0; is_running(job) && !has_done_its_work(job) && i < job->spec->servers; i++)
        if (job->servers[i]->is_dead)
            fail(job, context, "%s was lost at iteration %" PRIu64 ", and its shard with it",
                 job->servers[i]->name, job->iteration);
    for (uint32_t rank = 0; is_running(job) && rank < job->spec->workers; rank++) {
        const struct seat *seat = &job->seats[rank];
        if (seat->worker && seat->worker->is_dead)
            lose_task(job, rank, "was lost with its worker", context);
        else if (seat->peer && seat->heard_ms < heard_since_ms)
            lose_task(job, rank, "fell silent", context);
    }
    if (is_running(job)) end_if_all_have_exited(job, context);
    if (!is_running(job)) return;
    fill_empty_seats(job, context);
    inform_tasks(job, NO_RANK, context);
}

void mn_job_stop(struct mn_job *job, const struct mn_job_context *context) {
    job->was_stopped = true;
    if (job->state == MN__JOB_STATUS__STATE__QUEUED)
        fail(job, context, "stopped before it started");
    if (job->ledger) mn_ledger_stop(job->ledger);
}

static int accept_model(struct mn_job *job, const Mn__Model *model,
                        const struct mn_job_context *context, struct mn_error *err) {
    if (job->layout) return mn_layout_check_same(job->layout, model, err);
    MN_TRY(mn_layout_new(model, &job->layout, err));
    job->policy = mn_policy_choose(job->spec, model);
    job->map = mn_shard_map_new(&(struct mn_shard_map_config){
        job->id, ++*context->serial, job->spec, job->layout, &job->policy, job->servers});
    job->ledger = mn_ledger_new(job->layout->model, &job->policy);
    job->iteration = model->first_iteration;
    if (job->was_stopped) mn_ledger_stop(job->ledger);
    for (uint32_t i = 0; i < job->spec->servers; i++) job->servers[i]->needs_orders = true;
    return MN_OK;
}

static void learn(struct mn_job *job, uint32_t rank, const Mn__Fact *fact, int64_t now_ms) {
    if (fact->note) mn_notes_add(&job->notes, fact->note);
    if (!job->ledger) return;
    if (fact->has_copied_cut) mn_ledger_cut_copied(job->ledger, fact->copied_cut);
    bool is_news = fact->finished && mn_ledger_finish(job->ledger, rank, fact->finished, now_ms);
    if (fact->totals) {
        Mn__Totals totals = *fact->totals;
        if (!is_news) totals.tickets = totals.samples = 0;
        mn_totals_add(&job->totals, &totals);
    }
    if (!is_news) return;
    if (fact->has_loss)
        job->loss = job->has_loss ? 0.9f * job->loss + 0.1f * fact->loss : fact->loss;
    job->has_loss |= fact->has_loss != 0;
    job->deaths_since_progress = 0;
    job->iteration = mn_ledger_iteration(job->ledger);
    job->totals.elapsed_ms = mn_ledger_elapsed_ms(job->ledger);
    if (mn_ledger_is_finished(job->ledger)) job->finished_ms = now_ms;
}

static int find_rank(const struct mn_job *job, uint64_t task) {
    for (uint32_t rank = 0; is_running(job) && rank < job->spec->workers; rank++)
        if (job->seats[rank].worker && job->seats[rank].order.task == task) return (int)rank;
    return NO_RANK;
}

static int absorb(struct mn_job *job, uint32_t rank, const Mn__TaskReport *report,
                  const struct mn_job_context *context, struct mn_error *err) {
    struct seat *seat = &job->seats[rank];
    if (report->model) MN_TRY(accept_model(job, report->model, context, err));
    for (size_t i = 0; i < report->n_facts; i++) {
        const Mn__Fact *fact = report->facts[i];
        if (fact->serial <= seat->latest_fact) continue;
        seat->latest_fact = fact->serial;
        if (fact->failure) return mn_fail(err, MN_EINVAL, "%s", fact->failure);
        learn(job, rank, fact, context->now_ms);
    }
    seat->known_generation = report->generation;
    if (report->is_ready && job->map && report->generation == job->map->message.generation)
        mn_ledger_ready(job->ledger, rank, report->is_idle, context->now_ms);
    return MN_OK;
}

void mn_job_hear_task(struct mn_job *job, uint64_t peer, const Mn__TaskReport *report,
                      const struct mn_job_context *context) {
    int rank = find_rank(job, report->task);
    if (rank == NO_RANK) {
        mn_job_dismiss(peer, *job->reason ? job->reason : "this task was given up", context);
        return;
    }
    struct seat *seat = &job->seats[rank];
    if (report->sequence <= seat->report_sequence) return;
    seat->report_sequence = report->sequence;
    seat->peer = peer;
    seat->heard_ms = context->now_ms;

    bool was_done = has_done_its_work(job);
    struct mn_error err;
    if (absorb(job, (uint32_t)rank, report, context, &err) == MN_OK) {
        inform_tasks(job, has_done_its_work(job) && !was_done ? EVERY_RANK : rank, context);
    } else {
        fail(job, context, "%s", err.text);
        mn_job_dismiss(peer, job->reason, context);
    }
}

static void end_task(struct mn_job *job, uint32_t rank, const Mn__TaskEnd *end,
                     const struct mn_job_context *context) {
    const char *where = job->seats[rank].worker->name;
    if (end->failure) {
        fail(job, context, "%s: %s", where, end->failure);
    } else if (end->signal) {
        char how[LINE_BYTES / 2];
        snprintf(how, sizeof how, "was killed by signal %" PRIu32 " (%s)", end->signal,
                 strsignal((int)end->signal));
        lose_task(job, rank, how, context);
    } else if (end->exit_status && !has_done_its_work(job)) {
        fail(job, context, "task %" PRIu32 " of %s exited with status %" PRIu32, rank, where,
             end->exit_status);
    } else {
        vacate(job, rank);
        job->seats[rank].has_exited = true;
    }
}

void mn_job_hear_worker(struct mn_job *job, const struct mn_node *worker,
                        const Mn__WorkerReport *report, const struct mn_job_context *context) {
    for (size_t i = 0; i < report->n_tasks; i++) {
        int rank = find_rank(job, report->tasks[i]->task);
        if (rank == NO_RANK || job->seats[rank].worker != worker) continue;
        job->seats[rank].order.spec = NULL;
        if (report->tasks[i]->end) end_task(job, (uint32_t)rank, report->tasks[i]->end, context);
    }
}

static struct mn_placement *placement_on(struct mn_job *job, const struct mn_node *server) {
    for (uint32_t i = 0; job->map && i < job->spec->servers; i++)
        if (job->servers[i] == server) return &job->map->placements[i];
    return NULL;
}

void mn_job_hear_server(struct mn_job *job, const struct mn_node *server,
                        const Mn__ServerReport *report, const struct mn_job_context *context) {
    struct mn_placement *placement = placement_on(job, server);
    for (size_t i = 0; placement && placement->order.spec && i < report->n_shards; i++) {
        const Mn__ShardState *state = report->shards[i];
        if (state->job != job->id || state->generation != placement->order.generation) continue;
        if (state->failure) {
            fail(job, context, "%s: %s", server->name, state->failure);
            return;
        }
        placement->order.spec = NULL;
        if (mn_shard_map_is_ready(job->map)) inform_tasks(job, EVERY_RANK, context);
    }
}

void mn_job_order_worker(struct mn_job *job, const struct mn_node *worker,
                         Mn__WorkerOrders *orders) {
    for (uint32_t rank = 0; is_running(job) && rank < job->spec->workers; rank++) {
        if (job->seats[rank].worker != worker) continue;
        orders->tasks = mn_resize(orders->tasks, orders->n_tasks + 1, sizeof *orders->tasks);
        orders->tasks[orders->n_tasks++] = &job->seats[rank].order;
    }
}

void mn_job_order_server(struct mn_job *job, const struct mn_node *server,
                         Mn__ServerOrders *orders) {
    struct mn_placement *placement = placement_on(job, server);
    if (!placement) return;
    orders->shards = mn_resize(orders->shards, orders->n_shards + 1, sizeof *orders->shards);
    orders->shards[orders->n_shards++] = &placement->order;
}

void mn_job_send_status(const struct mn_job *job, uint64_t peer, uint64_t request_serial,
                        uint64_t notes_seen, struct mn_outbox *outbox) {
    char *notes[NOTES_PER_STATUS];
    Mn__JobStatus status = {MN_MESSAGE(job_status), job->id,        job->state,
                            (char *)job->reason,    job->iteration, (Mn__Totals *)&job->totals,
                            job->has_loss,          job->loss,      .note_count = notes_seen,
                            .notes = notes};
    status.n_notes = mn_notes_read(&job->notes, &status.note_count, notes, NOTES_PER_STATUS);
    Mn__Response response = {MN_MESSAGE(response), request_serial, MN__RESPONSE__BODY_JOB,
                             .job = &status};
    mn_outbox_send(outbox, peer, MN_ENVELOPE(RESPONSE, response, &response));
}
