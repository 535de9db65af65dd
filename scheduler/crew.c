/* Trading leases for results with a job's tasks. */
#include <stdlib.h>

#include "base/memory.h"
#include "client/totals.h"
#include "scheduler/job_parts.h"

void mn_job_dismiss(uint64_t peer, const char *reason, const struct mn_job_context *context) {
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders), .sequence = ++*context->serial,
                             .dismissal = (char *)reason};
    mn_outbox_send(context->outbox, peer, MN_ENVELOPE(TASK_ORDERS, task_orders, &orders));
}

static struct mn_chart_moment moment_of(const struct mn_job *job,
                                        const struct mn_job_context *context) {
    return (struct mn_chart_moment){job->id, job->first_iteration, job->iteration,
                                    job->totals.elapsed_ms, context->now_ms};
}

static void send_orders(struct mn_job *job, uint32_t rank, const struct mn_job_context *context) {
    const struct mn_seat *seat = &job->seats[rank];
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders), .sequence = ++*context->serial,
                             .acknowledged_fact = seat->latest_fact,
                             .is_finished = job->milestones.is_finished};
    uint32_t scribe = 0;
    while (!job->seats[scribe].peer) scribe++;
    if (rank == scribe)
        orders.chart_news = mn_charts_news(context->charts, job->id, seat->order.task);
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
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        bool has_news = job->ledger && mn_ledger_has_news(job->ledger, rank);
        if ((has_news || also == MN_EVERY_RANK || also == (int)rank) && job->seats[rank].peer)
            send_orders(job, rank, context);
    }
}

static void learn_of_work(struct mn_job *job, uint32_t rank, const Mn__Fact *fact,
                          const struct mn_job_context *context) {
    if (fact->has_copied_cut) mn_ledger_cut_copied(job->ledger, fact->copied_cut);
    bool is_news =
        fact->finished && mn_ledger_finish(job->ledger, rank, fact->finished, context->now_ms);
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
    if (fact->finished->save && fact->finished->kind != MN__WORK__KIND__TICKET) {
        job->has_saved_iteration = true;
        job->saved_iteration = fact->finished->number;
        mn_job_order_saves(job, fact->finished->save);
    }
    job->is_dirty |= fact->finished->kind != MN__WORK__KIND__TICKET;
    mn_charts_add(context->charts, moment_of(job, context), rank, fact);
}

static int absorb(struct mn_job *job, uint32_t rank, const Mn__TaskReport *report,
                  const struct mn_job_context *context, struct mn_error *err) {
    struct mn_seat *seat = &job->seats[rank];
    if (report->model) MN_TRY(mn_job_accept_model(job, report->model, err));
    seat->known_generation = report->generation;
    /* Work from an earlier term may have been rolled back, and was leased by another ledger. */
    bool is_in_term = job->ledger && report->generation >= job->map->message.term;
    if (job->ledger)
        mn_charts_hear(context->charts, moment_of(job, context), report->task,
                       report->chart_cursor);
    for (size_t i = 0; i < report->n_facts; i++) {
        const Mn__Fact *fact = report->facts[i];
        if (fact->serial <= seat->latest_fact) continue;
        seat->latest_fact = fact->serial;
        if (fact->failure) return mn_fail(err, MN_EINVAL, "%s", fact->failure);
        if (fact->note) mn_notes_add(&job->notes, fact->note);
        if (fact->note) mn_bulletin_add(context->bulletin, MN_NEWS_NOTE, job->id, fact->note);
        if (is_in_term) learn_of_work(job, rank, fact, context);
    }
    if (is_in_term && report->is_ready)
        mn_ledger_ready(job->ledger, rank, report->is_idle, context->now_ms);
    return MN_OK;
}

void mn_job_hear_task(struct mn_job *job, uint64_t peer, const Mn__TaskReport *report,
                      const struct mn_job_context *context) {
    int rank = mn_seats_find(job, report->task);
    if (rank != MN_NO_RANK && ((uint32_t)rank >= job->worker_ranks || job->step > 0)) {
        mn_job_dismiss(peer, "only the workers of a job's own command can use its servers",
                       context);
        return;
    }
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
        mn_seats_vacate(job, (uint32_t)rank, MN__TASK_STATUS__STATE__FAILED, err.text, context);
        mn_attempt_fail(job, err.text, context);
        mn_job_dismiss(peer, err.text, context);
    }
}
