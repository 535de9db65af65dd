/* A job's tasks: seating them on workers, replacing the lost, and trading leases for results. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "client/totals.h"
#include "scheduler/job_parts.h"

enum { EXIT_GRACE_MS = 10000 /* for tasks to exit once all the work is done */ };

void mn_crew_seat(struct mn_job *job, uint32_t rank, struct mn_node *worker, uint64_t task) {
    job->seats[rank] =
        (struct mn_seat){worker, .order = {MN_MESSAGE(task_order), task, job->id, rank, job->spec}};
    job->is_dirty = worker->needs_orders = true;
    worker->load++;
}

static void vacate(struct mn_job *job, uint32_t rank) {
    struct mn_node *worker = job->seats[rank].worker;
    job->is_dirty = worker->needs_orders = true;
    worker->load--;
    job->seats[rank] = (struct mn_seat){0};
    if (job->ledger) mn_ledger_vacate(job->ledger, rank);
}

void mn_crew_release(struct mn_job *job) {
    for (uint32_t rank = 0; job->seats && rank < job->spec->workers; rank++)
        if (job->seats[rank].worker) vacate(job, rank);
    free(job->seats);
    job->seats = NULL;
}

uint32_t mn_crew_size(const struct mn_job *job) {
    uint32_t count = 0;
    for (uint32_t rank = 0; job->seats && rank < job->spec->workers; rank++)
        count += job->seats[rank].worker != NULL;
    return count;
}

void mn_job_dismiss(uint64_t peer, const char *reason, const struct mn_job_context *context) {
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders), .sequence = ++*context->serial,
                             .dismissal = (char *)reason};
    mn_outbox_send(context->outbox, peer, MN_ENVELOPE(TASK_ORDERS, task_orders, &orders));
}

static void send_orders(struct mn_job *job, uint32_t rank, const struct mn_job_context *context) {
    const struct mn_seat *seat = &job->seats[rank];
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders), .sequence = ++*context->serial,
                             .acknowledged_fact = seat->latest_fact,
                             .is_finished = job->milestones.is_finished};
    Mn__Work *leases = NULL;
    /* While the job is recovering no task may push, or the servers' account would be out of date.
     */
    if (job->ledger) {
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

void mn_crew_inform(struct mn_job *job, int also, const struct mn_job_context *context) {
    if (job->ledger) mn_ledger_deal(job->ledger, context->now_ms);
    for (uint32_t rank = 0; rank < job->spec->workers; rank++) {
        bool has_news = job->ledger && mn_ledger_has_news(job->ledger, rank);
        if ((has_news || also == MN_EVERY_RANK || also == (int)rank) && job->seats[rank].peer)
            send_orders(job, rank, context);
    }
}

/* A task that dies on a healthy worker, again and again, has a fault of its own. */
static void lose_task(struct mn_job *job, uint32_t rank, const char *how, bool is_suspicious,
                      const struct mn_job_context *context) {
    vacate(job, rank);
    if (job->milestones.is_finished) return;
    job->deaths_since_progress += is_suspicious;
    if (job->deaths_since_progress > 2 * job->spec->workers + 3)
        mn_job_fail(job, context, "tasks keep dying with no progress between; the last %s", how);
    else
        mn_job_note(job, context, "Task %" PRIu32 " %s; its work goes to others", rank, how);
}

static void end_if_all_have_exited(struct mn_job *job, const struct mn_job_context *context) {
    bool is_done = job->milestones.is_finished;
    if (is_done) job->finished_ms = MN_MIN(job->finished_ms, context->now_ms);
    if (job->finished_ms > context->now_ms - EXIT_GRACE_MS)
        for (uint32_t rank = 0; rank < job->spec->workers; rank++)
            if (job->seats[rank].worker || !(is_done || job->seats[rank].has_exited)) return;
    if (is_done || !job->layout)
        mn_job_end(job, MN__JOB_STATUS__STATE__SUCCEEDED, context);
    else
        mn_job_fail(job, context, "every task exited at iteration %" PRIu64 ", with work left",
                    job->iteration);
}

void mn_crew_supervise(struct mn_job *job, int64_t heard_since_ms,
                       const struct mn_job_context *context) {
    for (uint32_t rank = 0; mn_job_is_running(job) && rank < job->spec->workers; rank++) {
        const struct mn_seat *seat = &job->seats[rank];
        if (seat->worker && seat->worker->is_dead)
            lose_task(job, rank, "was lost with its worker", false, context);
        else if (seat->worker && seat->worker->is_draining)
            lose_task(job, rank, "left a draining worker", false, context);
        else if (seat->heard_ms && seat->heard_ms < heard_since_ms)
            lose_task(job, rank, "fell silent", false, context);
    }
    if (mn_job_is_running(job)) end_if_all_have_exited(job, context);
    if (!mn_job_is_running(job) || job->milestones.is_finished) return;

    for (uint32_t rank = 0; rank < job->spec->workers; rank++) {
        if (job->seats[rank].worker || job->seats[rank].has_exited) continue;
        struct mn_node *worker = mn_roster_pick_worker(context->roster);
        if (!worker) break;
        mn_crew_seat(job, rank, worker, ++*context->serial);
    }
    if (mn_crew_size(job) == 0) snprintf(job->reason, sizeof job->reason, "waiting for a worker");
}

static void learn_of_work(struct mn_job *job, uint32_t rank, const Mn__Fact *fact, int64_t now_ms) {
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
    job->totals.elapsed_ms = job->earlier_elapsed_ms + mn_ledger_elapsed_ms(job->ledger);
    job->is_dirty |= fact->finished->kind != MN__WORK__KIND__TICKET;
}

static int find_rank(const struct mn_job *job, uint64_t task) {
    for (uint32_t rank = 0; job->seats && rank < job->spec->workers; rank++)
        if (job->seats[rank].order.task == task && job->seats[rank].worker) return (int)rank;
    return MN_NO_RANK;
}

static int absorb(struct mn_job *job, uint32_t rank, const Mn__TaskReport *report,
                  const struct mn_job_context *context, struct mn_error *err) {
    int64_t now_ms = context->now_ms;
    struct mn_seat *seat = &job->seats[rank];
    if (report->model) MN_TRY(mn_job_accept_model(job, report->model, err));
    seat->known_generation = report->generation;
    /* Work from an earlier term may have been rolled back, and was leased by another ledger. */
    bool is_in_term = job->ledger && report->generation >= job->map->message.term;
    for (size_t i = 0; i < report->n_facts; i++) {
        const Mn__Fact *fact = report->facts[i];
        if (fact->serial <= seat->latest_fact) continue;
        seat->latest_fact = fact->serial;
        if (fact->failure) return mn_fail(err, MN_EINVAL, "%s", fact->failure);
        if (fact->note) mn_notes_add(&job->notes, fact->note);
        if (fact->note) mn_bulletin_add(context->bulletin, MN_NEWS_NOTE, job->id, fact->note);
        if (is_in_term) learn_of_work(job, rank, fact, now_ms);
    }
    if (is_in_term && report->is_ready) mn_ledger_ready(job->ledger, rank, report->is_idle, now_ms);
    return MN_OK;
}

void mn_job_hear_task(struct mn_job *job, uint64_t peer, const Mn__TaskReport *report,
                      const struct mn_job_context *context) {
    int rank = find_rank(job, report->task);
    if (rank == MN_NO_RANK) {
        mn_job_dismiss(
            peer, !mn_job_is_running(job) && *job->reason ? job->reason : "this task was given up",
            context);
        return;
    }
    struct mn_seat *seat = &job->seats[rank];
    if (report->sequence <= seat->report_sequence) return;
    seat->report_sequence = report->sequence;
    seat->peer = peer;
    seat->heard_ms = context->now_ms;

    bool was_finished = job->milestones.is_finished;
    struct mn_error err;
    if (absorb(job, (uint32_t)rank, report, context, &err) == MN_OK) {
        mn_crew_inform(job, job->milestones.is_finished && !was_finished ? MN_EVERY_RANK : rank,
                       context);
    } else {
        mn_job_fail(job, context, "%s", err.text);
        mn_job_dismiss(peer, job->reason, context);
    }
}

static void end_task(struct mn_job *job, uint32_t rank, const Mn__TaskEnd *end,
                     const struct mn_job_context *context) {
    const char *where = job->seats[rank].worker->name;
    if (end->failure) {
        mn_job_fail(job, context, "%s: %s", where, end->failure);
    } else if (end->signal) {
        char how[MN_REASON_BYTES / 2];
        snprintf(how, sizeof how, "was killed by signal %" PRIu32 " (%s)", end->signal,
                 strsignal((int)end->signal));
        lose_task(job, rank, how, true, context);
    } else if (end->exit_status && !job->milestones.is_finished) {
        mn_job_fail(job, context, "task %" PRIu32 " of %s exited with status %" PRIu32, rank, where,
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
        if (rank == MN_NO_RANK || job->seats[rank].worker != worker) continue;
        job->seats[rank].order.spec = NULL;
        if (report->tasks[i]->end) end_task(job, (uint32_t)rank, report->tasks[i]->end, context);
    }
}

void mn_job_order_worker(struct mn_job *job, const struct mn_node *worker,
                         Mn__WorkerOrders *orders) {
    for (uint32_t rank = 0; job->seats && rank < job->spec->workers; rank++)
        if (job->seats[rank].worker == worker)
            MN_APPEND(orders->tasks, orders->n_tasks, &job->seats[rank].order);
}
