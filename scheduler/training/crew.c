/* Trading leases for results with a job's tasks. */
#include <stdlib.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/base/text.h"
#include "lib/control/totals.h"
#include "scheduler/jobs/job_parts.h"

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

static void describe_crew(const struct mn_job *job, Mn__TaskOrders *orders) {
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        const struct mn_seat *seat = &job->seats[rank];
        orders->starting_workers += seat->worker && !seat->is_ready && !seat->has_left;
        orders->missing_workers += !seat->worker && !seat->has_exited;
    }
    orders->has_starting_workers = orders->starting_workers > 0;
    orders->has_missing_workers = orders->missing_workers > 0;
    orders->has_iteration = true;
    orders->iteration = job->iteration;
}

void mn_crew_pause(struct mn_job *job, uint64_t pause) {
    job->has_news_for_tasks |= job->pause != pause;
    job->pause = pause;
}

/* While the servers are surveyed no task may push, or their account would be out of date. */
static bool is_map_for_tasks(const struct mn_job *job) {
    return job->map && mn_shard_map_is_ready(job->map) && !job->must_roll_back &&
           (job->ledger || (job->recovery.stage == MN_DRAINING &&
                            job->recovery.paused_generation == job->map->message.generation));
}

/* `mark` and `rebuild` are room for what the orders point to. */
static void order_custody(struct mn_job *job, const struct mn_seat *seat, Mn__TaskOrders *orders,
                          Mn__CheckpointMark *mark, Mn__Rebuild *rebuild) {
    const Mn__Checkpoint *newest = mn_checkpoints_newest(&job->checkpoints);
    if (newest) {
        *mark = (Mn__CheckpointMark){MN_MESSAGE(checkpoint_mark), .id = newest->id,
                                     .iteration = newest->iteration};
        orders->checkpoint = mark;
    }
    orders->has_pause = job->pause != 0;
    orders->pause = job->pause;
    orders->has_is_model_lost = orders->is_model_lost = mn_job_is_model_lost(job);
    if (!job->map || !mn_job_is_rebuildable(job)) return;
    orders->has_is_recovering = orders->is_recovering = !job->ledger;
    /* With a second replica the log is for a double loss, which is not worth slowing the job for.
     */
    orders->has_can_checkpoint = orders->can_checkpoint =
        job->spec->replicas == 1 && (job->checkpoints.is_possible || !job->ledger);
    if (job->recovery.stage == MN_REBUILDING && mn_shard_map_is_ready(job->map) &&
        mn_custody_involves(seat) && seat->custody.report.rebuild != job->map->message.generation) {
        *rebuild = (Mn__Rebuild){MN_MESSAGE(rebuild), .map = &job->map->message,
                                 .checkpoint = job->recovery.base.id ? &job->recovery.base : NULL};
        orders->rebuild = rebuild;
    }
}

static void send_orders(struct mn_job *job, uint32_t rank, const struct mn_job_context *context) {
    const struct mn_seat *seat = &job->seats[rank];
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders),
                             .sequence = ++*context->serial,
                             .acknowledged_fact = seat->latest_fact,
                             .is_finished = job->milestones.is_finished,
                             .has_passed_barriers = job->passed_barriers > 0,
                             .passed_barriers = job->passed_barriers,
                             .has_has_left = seat->custody.may_exit,
                             .has_left = seat->custody.may_exit,
                             .has_is_patient = true,
                             .is_patient = job->current.is_builtin,
                             .hindrance = *job->reason ? job->reason : NULL};
    Mn__CheckpointMark mark;
    Mn__Rebuild rebuild;
    order_custody(job, seat, &orders, &mark, &rebuild);
    Mn__StoreOrders store = mn_stored_model_orders(job, seat);
    if (job->stored_model.is_used) orders.store = &store;
    uint32_t scribe = 0;
    while (!job->seats[scribe].peer) scribe++;
    if (rank == scribe)
        orders.chart_news = mn_charts_news(context->charts, job->id, seat->order.task);
    describe_crew(job, &orders);
    for (size_t i = 0; seat->awaits_offers && i < job->offer_count; i++)
        if (job->offers[i]->barrier == job->passed_barriers &&
            seat->reached_barriers == job->passed_barriers)
            MN_APPEND(orders.offers, orders.n_offers, job->offers[i]);
    Mn__Work *leases = NULL;
    if (is_map_for_tasks(job) && seat->known_generation != job->map->message.generation)
        orders.map = &job->map->message;
    if (job->ledger) {
        orders.has_is_recalled = orders.is_recalled = mn_ledger_is_recalled(job->ledger, rank);
        leases = mn_ledger_read_leases(job->ledger, rank, &orders.n_leases);
        orders.leases = mn_alloc(orders.n_leases, sizeof *orders.leases);
        for (size_t i = 0; i < orders.n_leases; i++) orders.leases[i] = &leases[i];
        if (job->layout->model->has_own_data ||
            (orders.n_leases && leases[0].kind != MN__WORK__KIND__TICKET))
            orders.totals = &job->totals;
    }
    mn_outbox_send(context->outbox, seat->peer, MN_ENVELOPE(TASK_ORDERS, task_orders, &orders));
    free(orders.offers);
    free(orders.leases);
    free(leases);
}

/* Forgets the offers for barriers below `barrier`, and that of `replaced`'s rank and barrier. */
static void drop_offers(struct mn_job *job, uint64_t barrier, const Mn__Offer *replaced) {
    size_t kept = 0;
    for (size_t i = 0; i < job->offer_count; i++) {
        Mn__Offer *offer = job->offers[i];
        if (offer->barrier < barrier ||
            (replaced && offer->rank == replaced->rank && offer->barrier > job->passed_barriers))
            mn_message_free(offer);
        else
            job->offers[kept++] = offer;
    }
    job->offer_count = kept;
}

static int hear_offer(struct mn_job *job, uint32_t rank, const Mn__Offer *offer,
                      struct mn_error *err) {
    struct mn_seat *seat = &job->seats[rank];
    seat->awaits_offers &= offer != NULL;
    if (!offer || offer->barrier <= job->passed_barriers) return MN_OK;
    if (offer->rank != rank || offer->data.len > MONSOON_GATHER_BYTES / job->worker_ranks)
        return mn_fail(err, MN_EINVAL, "a task brought too much to a barrier, or for another rank");
    drop_offers(job, 0, offer);
    MN_APPEND(job->offers, job->offer_count, mn_message_copy(offer));
    seat->awaits_offers = true;
    return MN_OK;
}

/* A barrier waits for tasks that are still starting, but not for a replacement that is behind. So
 * all who were at one have its offers before the next can be passed. */
static bool pass_barrier(struct mn_job *job) {
    uint64_t lowest = UINT64_MAX;
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        const struct mn_seat *seat = &job->seats[rank];
        if (seat->reached_barriers > job->passed_barriers)
            lowest = MN_MIN(lowest, seat->reached_barriers);
        else if (seat->worker && !seat->has_left &&
                 (!seat->peer || seat->reached_barriers == job->passed_barriers))
            return false;
    }
    if (lowest == UINT64_MAX) return false;
    job->passed_barriers = lowest;
    drop_offers(job, lowest, NULL);
    return true;
}

/* The first round waits for every task. Later ones go on without a replacement that is starting. */
static enum mn_presence presence_of(const struct mn_job *job, const struct mn_seat *seat) {
    if (!seat->worker || seat->has_left) return MN_ABSENT;
    if (seat->reached_barriers > job->passed_barriers) return MN_AT_BARRIER;
    bool is_from_before_restart = seat->heard_ms && !seat->peer;
    return seat->is_ready || is_from_before_restart || job->iteration == job->first_iteration
               ? MN_PRESENT
               : MN_ABSENT;
}

static void tell_of_mismatch(const struct mn_job *job, uint64_t peer,
                             const struct mn_job_context *context) {
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders), .sequence = ++*context->serial,
                             .dismissal = job->mismatch, .has_do_models_differ = true,
                             .do_models_differ = true};
    mn_outbox_send(context->outbox, peer, MN_ENVELOPE(TASK_ORDERS, task_orders, &orders));
}

void mn_crew_inform(struct mn_job *job, int also, const struct mn_job_context *context) {
    if (job->mismatch) return;
    mn_stored_model_permit(job);
    if (pass_barrier(job) || job->has_news_for_tasks) also = MN_EVERY_RANK;
    job->has_news_for_tasks = false;
    for (uint32_t rank = 0; job->ledger && rank < job->worker_ranks; rank++)
        mn_ledger_set_presence(job->ledger, rank, presence_of(job, &job->seats[rank]));
    if (job->ledger) mn_ledger_deal(job->ledger, context->now_ms);
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        bool has_news = job->ledger && mn_ledger_has_news(job->ledger, rank);
        if ((has_news || also == MN_EVERY_RANK || also == (int)rank) && job->seats[rank].peer)
            send_orders(job, rank, context);
    }
}

static void learn_of_work(struct mn_job *job, uint32_t rank, const Mn__Fact *fact,
                          const struct mn_job_context *context) {
    if (fact->gives_back) mn_ledger_give_back(job->ledger, rank);
    /* A save's checkpoint is to be of the save's own cut, however quickly that came. */
    if (fact->has_copied_cut && job->saves_ordered < job->saves_asked) mn_checkpoints_keep_cut(job);
    if (fact->has_copied_cut) mn_ledger_cut_copied(job->ledger, fact->copied_cut);
    bool is_news =
        fact->finished && mn_ledger_finish(job->ledger, rank, fact->finished, context->now_ms);
    if (fact->totals) {
        Mn__Totals totals = *fact->totals;
        if (!is_news) totals.tickets = totals.samples = 0;
        mn_totals_add(&job->totals, &totals);
    }
    if (!fact->finished && fact->readings)
        mn_charts_log(context->charts, moment_of(job, context), fact->readings);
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
        job->stored_model.wanted_steps = job->stored_model.steps;
        mn_checkpoints_follow_save(job, fact->finished->number);
        mn_job_order_saves(job, fact->finished->save);
    }
    if (fact->finished->kind == MN__WORK__KIND__LAST_CUT && !job->milestones.is_finished)
        mn_checkpoints_want(&job->checkpoints);
    if (fact->finished->kind == MN__WORK__KIND__TICKET && job->policy.is_sync)
        job->seats[rank].custody.finished_below =
            MN_MAX(job->seats[rank].custody.finished_below,
                   fact->finished->number / job->policy.workers + 1);
    job->is_dirty |= fact->finished->kind != MN__WORK__KIND__TICKET;
    mn_charts_add(context->charts, moment_of(job, context), rank, fact);
}

static int absorb(struct mn_job *job, uint32_t rank, const Mn__TaskReport *report,
                  const struct mn_job_context *context, struct mn_error *err) {
    struct mn_seat *seat = &job->seats[rank];
    bool is_compared = job->layout != NULL;
    if (report->model && mn_job_accept_model(job, report->model, err) != MN_OK)
        return err->code = is_compared ? MN_EMISMATCH : err->code;
    if (report->model && !is_compared) MN_TRY(mn_job_adapt_inheritance(job, err));
    seat->known_generation = report->generation;
    seat->is_ready = report->is_ready;
    seat->reached_barriers = report->reached_barriers;
    job->passed_barriers = MN_MAX(job->passed_barriers, report->passed_barriers);
    MN_TRY(hear_offer(job, rank, report->offer, err));
    /* Work from an earlier term may have been rolled back, and was leased by another ledger. */
    bool is_in_term = job->ledger && report->generation >= job->map->message.term;
    if (MN_PLANTED(old_leases_count)) is_in_term = job->ledger && report->generation > 0;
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
        if (fact->asks_for_save) MN_TRY(mn_job_save(job, report->task, fact->serial, err));
        if (is_in_term) learn_of_work(job, rank, fact, context);
        /* A rebuilt model must have these steps too. */
        if (job->recovery.is_rebuild && fact->totals) job->totals.tickets += fact->totals->tickets;
    }
    if (report->has_left && !seat->has_left) {
        seat->has_left = job->is_dirty = true;
        if (job->ledger) mn_ledger_vacate(job->ledger, rank);
    }
    mn_custody_hear(job, seat, report->custody);
    mn_stored_model_hear(job, seat, report->store);
    if (is_in_term && report->is_ready && !seat->has_left) {
        mn_ledger_ready(job->ledger, rank, report->is_idle, context->now_ms);
        mn_ledger_look_ahead(job->ledger, report->look_ahead);
    }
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
    if (job->mismatch) {
        tell_of_mismatch(job, peer, context);
        return;
    }
    if (seat->peer && seat->session != report->session) {
        mn_job_dismiss(peer, "this task has connected before, and a task has only one session",
                       context);
        return;
    }
    if (report->sequence <= seat->report_sequence) return;
    seat->session = report->session;
    seat->report_sequence = report->sequence;
    seat->peer = peer;
    /* After a restart, the scheduler must know whose pushes to wait for. */
    job->is_dirty |= !seat->heard_ms && !job->current.is_builtin;
    seat->heard_ms = context->now_ms;

    bool was_finished = job->milestones.is_finished;
    struct mn_error err;
    if (absorb(job, (uint32_t)rank, report, context, &err) == MN_OK) {
        if (mn_recovery_check_task(job, seat, context)) return;
        mn_crew_inform(job, job->milestones.is_finished && !was_finished ? MN_EVERY_RANK : rank,
                       context);
    } else if (err.code == MN_EMISMATCH && !job->current.is_builtin) {
        job->mismatch = mn_copy_text(err.text);
        job->mismatch_ms = context->now_ms;
        for (uint32_t other = 0; other < job->worker_ranks; other++)
            if (job->seats[other].peer) tell_of_mismatch(job, job->seats[other].peer, context);
    } else {
        mn_seats_vacate(job, (uint32_t)rank, MN__TASK_STATUS__STATE__FAILED, err.text, context);
        mn_attempt_fail(job, err.text, context);
        mn_job_dismiss(peer, err.text, context);
    }
}
