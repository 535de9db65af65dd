#include "scheduler/jobs/sessions.h"

#include "scheduler/jobs/task_failure.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/base/text.h"
#include "lib/control/totals.h"
#include "scheduler/training/inheritance.h"
#include "scheduler/training/round_orders.h"

enum dismissal { REFUSED, OTHER_MODEL, STOPPED, JOB_ENDED };

/* Tells a task that it is part of no running job. If that is lost, its next report gets the same.
 */
static void dismiss(uint64_t peer, const char *reason, enum dismissal kind,
                    const struct mn_job_context *context) {
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders), .sequence = ++*context->serial,
                             .dismissal = (char *)reason};
    orders.has_do_models_differ = orders.do_models_differ = kind == OTHER_MODEL;
    orders.has_is_stopped = orders.is_stopped = kind >= STOPPED;
    orders.has_has_job_ended = orders.has_job_ended = kind == JOB_ENDED;
    mn_outbox_send(context->outbox, peer, MN_ENVELOPE(TASK_ORDERS, task_orders, &orders));
}

static struct mn_chart_moment moment_of(const struct mn_training *training, int64_t now_ms) {
    return (struct mn_chart_moment){training->info->id, training->first_iteration,
                                    training->iteration, training->totals.elapsed_ms, now_ms};
}

/* What all the tasks' orders have in common. */
struct census {
    uint32_t starting_workers, missing_workers;
    const struct mn_slot *chart_writer;
};

static struct census take_census(const struct mn_attempt *attempt) {
    struct census census = {0};
    MN_EACH_WORKER_SLOT (slot, attempt) {
        census.starting_workers += slot->worker && !slot->is_ready && !slot->has_left;
        census.missing_workers += !slot->worker && !slot->has_exited;
        if (slot->peer && !census.chart_writer) census.chart_writer = slot;
    }
    return census;
}

/* `mark` and `rebuild` are room for what the orders point to. */
static void order_recovery(struct mn_job *job, const struct mn_slot *slot, Mn__TaskOrders *orders,
                           Mn__CheckpointMark *mark, Mn__Rebuild *rebuild) {
    const struct mn_training *training = &job->training;
    const Mn__Checkpoint *newest = mn_checkpoints_newest(&job->checkpoints);
    if (newest) {
        *mark = (Mn__CheckpointMark){MN_MESSAGE(checkpoint_mark), .id = newest->id,
                                     .iteration = newest->iteration};
        orders->checkpoint = mark;
    }
    orders->has_answered_checkpoints = job->checkpoints.tried >= slot->checkpoint_request;
    orders->answered_checkpoints = slot->asked_checkpoints;
    orders->has_pause = training->pause != 0;
    orders->pause = training->pause;
    orders->has_is_model_lost = orders->is_model_lost =
        mn_recovery_has_lost_final_model(&job->recovery);
    if (training->stage == MN_UNPLACED || !mn_is_rebuildable(training)) return;
    orders->has_is_recovering = orders->is_recovering =
        training->stage != MN_TRAINING || job->recovery.wants_survey;
    /* With a second replica the log is for a double loss, which is not worth slowing the job. */
    orders->has_can_checkpoint = orders->can_checkpoint =
        job->info.spec->replicas == 1 && (job->checkpoints.is_possible || orders->is_recovering);
    Mn__ShardMap *map = &training->map->message;
    if (training->stage == MN_REBUILDING && mn_shard_map_is_ready(training->map) &&
        mn_slot_holds_steps(slot) && slot->steps.report.rebuild != map->generation) {
        *rebuild = (Mn__Rebuild){MN_MESSAGE(rebuild), .map = map,
                                 .checkpoint = job->recovery.base.id ? &job->recovery.base : NULL};
        orders->rebuild = rebuild;
    }
}

static void send_orders(struct mn_job *job, uint32_t rank, const struct census *census,
                        const struct mn_job_context *context) {
    struct mn_training *training = &job->training;
    const struct mn_attempt *attempt = &job->attempt;
    struct mn_slot *slot = &attempt->slots[rank];
    assert(slot->worker && slot->peer);
    /* After a restart, the scheduler must know whose pushes to wait for. A task cannot push before
     * it has had orders. */
    job->info.is_dirty |= slot->is_newly_heard;
    slot->is_newly_heard = slot->awaits_orders = false;
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders),
                             .sequence = ++*context->serial,
                             .acknowledged_fact = slot->latest_fact,
                             .is_finished = training->milestones.is_finished,
                             .has_passed_barriers = attempt->passed_barriers > 0,
                             .passed_barriers = attempt->passed_barriers,
                             .has_main_rank = attempt->main_rank > 0,
                             .main_rank = attempt->main_rank,
                             .has_has_left = slot->steps.may_exit,
                             .has_left = slot->steps.may_exit,
                             .has_has_model = slot->has_declared,
                             .has_model = slot->has_declared,
                             .has_is_patient = true,
                             .is_patient = job->info.current.is_builtin,
                             .has_iteration = true,
                             .iteration = training->iteration,
                             .hindrance = *job->info.reason ? job->info.reason : NULL};
    Mn__CheckpointMark mark;
    Mn__Rebuild rebuild;
    order_recovery(job, slot, &orders, &mark, &rebuild);
    Mn__StoreOrders store = mn_stored_model_orders(&job->checkpoints.stored_model, slot);
    if (job->checkpoints.stored_model.is_used) orders.store = &store;
    if (slot == census->chart_writer)
        orders.chart_news = mn_charts_news(context->charts, job->info.id, slot->order.task);
    orders.has_starting_workers = (orders.starting_workers = census->starting_workers) > 0;
    orders.has_missing_workers = (orders.missing_workers = census->missing_workers) > 0;
    for (size_t i = 0; slot->awaits_offers && i < attempt->offer_count; i++)
        if (attempt->offers[i]->barrier == attempt->passed_barriers &&
            slot->reached_barriers == attempt->passed_barriers)
            MN_APPEND(orders.offers, orders.n_offers, attempt->offers[i]);
    /* The map is sent until the task reports its generation. */
    if (mn_recovery_admits_tasks(&job->recovery) &&
        slot->known_generation != training->map->message.generation)
        orders.map = &training->map->message;
    Mn__RoundOrders rounds;
    if (training->stage == MN_TRAINING && training->layout->model->has_rounds) {
        rounds = mn_round_orders_for(training, rank);
        orders.rounds = &rounds;
    }
    Mn__Work *leases = NULL;
    if (training->stage == MN_TRAINING) {
        orders.has_is_recalled = orders.is_recalled = mn_ledger_is_recalled(training->ledger, rank);
        leases = mn_ledger_read_leases(training->ledger, rank, &orders.n_leases);
        orders.leases = mn_alloc(orders.n_leases, sizeof *orders.leases);
        for (size_t i = 0; i < orders.n_leases; i++) orders.leases[i] = &leases[i];
        if (mn_has_own_data(training) ||
            (orders.n_leases && leases[0].kind != MN__WORK__KIND__TICKET))
            orders.totals = &training->totals;
    }
    mn_outbox_send(context->outbox, slot->peer, MN_ENVELOPE(TASK_ORDERS, task_orders, &orders));
    free(orders.offers);
    free(orders.leases);
    free(leases);
}

/* The first round waits for every task. Later ones go on without a replacement that is starting. */
static enum mn_presence presence_of(const struct mn_training *training,
                                    const struct mn_slot *slot) {
    if (!slot->worker || slot->has_left) return MN_ABSENT;
    if (slot->reached_barriers > training->attempt->passed_barriers) return MN_AT_BARRIER;
    bool is_from_before_restart = slot->heard_ms && !slot->peer;
    bool is_first_round = training->iteration == training->first_iteration;
    return slot->is_ready || is_from_before_restart || is_first_round ? MN_PRESENT : MN_ABSENT;
}

void mn_sessions_inform(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_training *training = &job->training;
    struct mn_attempt *attempt = &job->attempt;
    mn_pacer_pass(&job->informing, context->now_ms);
    if (attempt->mismatch) return;
    /* A snapshot must not see half a store. */
    if (job->checkpoints.phase != MN_PAUSING && job->checkpoints.phase != MN_COPYING)
        mn_stored_model_permit(&job->checkpoints.stored_model);
    bool tells_all = mn_attempt_pass_barrier(attempt) || training->has_news_for_tasks;
    training->has_news_for_tasks = false;
    bool leases = training->stage == MN_TRAINING;
    for (uint32_t rank = 0; leases && rank < attempt->worker_ranks; rank++)
        mn_ledger_set_presence(training->ledger, rank,
                               presence_of(training, &attempt->slots[rank]));
    /* A lost task's ticket must not become a no-op while its push may yet be committed. */
    if (leases && !job->recovery.wants_survey) mn_ledger_lease(training->ledger, context->now_ms);
    if (leases && training->layout->model->has_rounds)
        tells_all |= mn_round_orders_update(training);
    struct census census = take_census(attempt);
    for (uint32_t rank = 0; rank < attempt->worker_ranks; rank++) {
        const struct mn_slot *slot = &attempt->slots[rank];
        bool has_news = leases && mn_ledger_has_news(training->ledger, rank);
        if ((has_news || tells_all || slot->awaits_orders) && slot->peer)
            send_orders(job, rank, &census, context);
    }
}

/* Two tasks may finish one ticket. The ledger says which is first, and only that one counts. */
static void learn_of_work(struct mn_job *job, uint32_t rank, const Mn__Fact *fact,
                          const struct mn_job_context *context) {
    struct mn_training *training = &job->training;
    struct mn_ledger *ledger = training->ledger;
    struct mn_saves *saves = &job->attempt.saves;
    const Mn__Work *work = fact->finished;
    if (fact->gives_back) mn_ledger_give_back(ledger, rank);
    /* A save's checkpoint is to be of the save's own cut, however quickly that came. */
    if (fact->has_copied_cut && saves->ordered < saves->asked)
        mn_checkpoints_keep_cut(&job->checkpoints);
    if (fact->has_copied_cut) mn_ledger_cut_copied(ledger, fact->copied_cut);
    bool is_news = work && mn_ledger_finish(ledger, rank, work, context->now_ms);
    if (fact->totals) {
        Mn__Totals totals = *fact->totals;
        if (!is_news) totals.tickets = totals.samples = 0;
        mn_totals_add(&training->totals, &totals);
    }
    if (!work && fact->readings)
        mn_charts_log(context->charts, moment_of(training, context->now_ms), fact->readings);
    if (!is_news) return;
    if (fact->has_loss)
        training->loss =
            training->has_loss ? 0.9f * training->loss + 0.1f * fact->loss : fact->loss;
    training->has_loss |= fact->has_loss != 0;
    job->attempt.deaths_since_progress = 0;
    training->iteration = mn_ledger_iteration(ledger);
    training->totals.elapsed_ms = training->earlier_elapsed_ms + mn_ledger_elapsed_ms(ledger);
    if (work->save && work->kind != MN__WORK__KIND__TICKET) {
        saves->has_iteration = true;
        saves->iteration = work->number;
        mn_checkpoints_follow_save(&job->checkpoints, work->number);
        mn_attempt_order_saves(&job->attempt, work->save);
    }
    if (work->kind == MN__WORK__KIND__LAST_CUT && !training->milestones.is_finished)
        mn_checkpoints_want(&job->checkpoints);
    uint64_t *rounds = &job->attempt.slots[rank].steps.finished_below;
    if (work->kind == MN__WORK__KIND__TICKET && training->policy.is_sync)
        *rounds = MN_MAX(*rounds, work->number / training->policy.workers + 1);
    /* Tickets are not stored: after a restart the servers tell which were taken. */
    job->info.is_dirty |= work->kind != MN__WORK__KIND__TICKET;
    mn_charts_add(context->charts, moment_of(training, context->now_ms), rank, fact);
}

/* Rows never move between chunks, so a job that resumes another keeps that one's number of them. */
static int hear_model(struct mn_job *job, const Mn__Model *declared,
                      const struct mn_job_context *context, struct mn_error *err) {
    bool is_first = !job->training.layout;
    const Mn__Model *inherited = job->checkpoints.model;
    Mn__Model model = *declared;
    model.has_row_chunks = model.n_tables > 0;
    model.row_chunks = inherited && inherited->n_tables
                           ? mn_model_row_chunks(inherited)
                           : mn_row_chunks_for(job->info.spec->servers);
    if (mn_training_accept_model(&job->training, &model, err) != MN_OK)
        return err->code = is_first ? err->code : MN_EMISMATCH;
    if (!is_first) return MN_OK;
    mn_memory_measure(&job->recovery.memory);
    const Mn__Restore *tables = job->checkpoints.inheritance;
    if ((tables ? mn_inheritance_check(tables, &model, &job->info, context, err)
                : mn_checkpoints_adapt(&job->checkpoints, err)) == MN_OK)
        return MN_OK;
    mn_training_release(&job->training);
    return err->code;
}

static int absorb(struct mn_job *job, uint32_t rank, const Mn__TaskReport *report,
                  const struct mn_job_context *context, struct mn_error *err) {
    struct mn_training *training = &job->training;
    struct mn_slot *slot = &job->attempt.slots[rank];
    if (report->model) MN_TRY(hear_model(job, report->model, context, err));
    slot->has_declared = report->model != NULL;
    slot->known_generation = report->generation;
    slot->is_ready = report->is_ready;
    slot->reached_barriers = report->reached_barriers;
    /* Barriers are not stored, so after a restart the tasks tell how many were passed. */
    if (report->passed_barriers > job->attempt.passed_barriers) {
        job->attempt.passed_barriers = report->passed_barriers;
        job->attempt.main_rank = report->main_rank;
    }
    MN_TRY(mn_attempt_hear_offer(&job->attempt, rank, report->offer, err));
    /* Work from an earlier term may have been rolled back, and was leased by another ledger. */
    bool leases = training->stage == MN_TRAINING;
    bool is_in_term = leases && report->generation >= training->map->message.term;
    if (MN_PLANTED(old_leases_count)) is_in_term = leases && report->generation > 0;
    if (leases)
        mn_charts_hear(context->charts, moment_of(training, context->now_ms), report->task,
                       report->chart_cursor);
    for (size_t i = 0; i < report->n_facts; i++) {
        const Mn__Fact *fact = report->facts[i];
        if (fact->serial <= slot->latest_fact) continue;
        slot->latest_fact = fact->serial;
        if (fact->failure) return mn_fail(err, MN_EINVAL, "%s", fact->failure);
        struct mn_news news = {MN_NEWS_NOTE, job->info.id, .text = fact->note};
        if (fact->note) mn_notes_add(&job->info.notes, fact->note);
        if (fact->note) mn_news_add(context->news, news);
        if (fact->asks_for_save) MN_TRY(mn_job_save(job, report->task, fact->serial, err));
        if (is_in_term) learn_of_work(job, rank, fact, context);
        /* A rebuilt model must have these steps too. */
        if (job->recovery.is_rebuild && fact->totals)
            training->totals.tickets += fact->totals->tickets;
    }
    if (report->has_left && !slot->has_left) {
        slot->has_left = job->info.is_dirty = true;
        if (report->custody && report->custody->is_pushing)
            mn_recovery_cut_off_task(&job->recovery);
        if (leases) mn_ledger_vacate(training->ledger, rank);
    }
    /* The count is in every report, so a scheduler that has restarted is asked again. */
    if (report->asked_checkpoints > slot->asked_checkpoints) {
        mn_job_want_checkpoint(job);
        slot->asked_checkpoints = report->asked_checkpoints;
        slot->checkpoint_request = job->checkpoints.wanted;
    }
    mn_unsaved_hear(training, slot, report->custody, job->checkpoints.kept_count > 0);
    mn_stored_model_hear(&job->checkpoints.stored_model, slot, report->store);
    if (is_in_term && report->is_ready && !slot->has_left) {
        mn_ledger_ready(training->ledger, rank, report->is_idle, context->now_ms);
        mn_ledger_look_ahead(training->ledger, report->look_ahead);
        if (report->rounds && training->layout->model->has_rounds)
            mn_ledger_hear_steps(training->ledger, rank, report->rounds, context->now_ms);
    }
    if (report->rounds) {
        if (slot->worker) mn_node_note_round_trip(slot->worker, report->rounds->round_trip_ms);
        mn_message_free(slot->status->rounds);
        slot->status->rounds = mn_message_copy(report->rounds->totals);
    }
    return MN_OK;
}

/* Why the task, which has that rank or none, may not take part; or NULL. */
static const char *refusal(const struct mn_job *job, int rank, const Mn__TaskReport *report) {
    if (!job) return "the scheduler does not know this job";
    if (rank == MN_NO_RANK)
        return !mn_job_is_running(job) && *job->info.reason ? job->info.reason
                                                            : "this task was given up";
    if ((uint32_t)rank >= job->attempt.worker_ranks || job->info.step > 0)
        return "only the workers of a job's own command can use its servers";
    if (job->attempt.mismatch) return job->attempt.mismatch;
    if (job->attempt.slots[rank].peer && job->attempt.slots[rank].session != report->session)
        return "this task has connected before, and a task has only one session";
    return NULL;
}

bool mn_sessions_hear(struct mn_job *job, uint64_t peer, const Mn__TaskReport *report,
                      const struct mn_job_context *context) {
    int rank = job ? mn_attempt_find(&job->attempt, report->task) : MN_NO_RANK;
    const char *reason = refusal(job, rank, report);
    if (reason) {
        enum dismissal kind = job && reason == job->attempt.mismatch ? OTHER_MODEL : REFUSED;
        if (job && rank == MN_NO_RANK)
            kind = mn_job_is_running(job) || mn_job_is_queued(job) ? STOPPED : JOB_ENDED;
        dismiss(peer, reason, kind, context);
        return false;
    }
    struct mn_slot *slot = &job->attempt.slots[rank];
    /* A late report has nothing that the newer one lacks. */
    if (report->sequence <= slot->report_sequence || mn_slot_has_failed(slot)) return false;
    slot->session = report->session;
    slot->report_sequence = report->sequence;
    slot->peer = peer;
    slot->is_newly_heard |= !slot->heard_ms && !job->info.current.is_builtin;
    slot->heard_ms = context->now_ms;

    bool was_finished = job->training.milestones.is_finished;
    struct mn_error err;
    if (absorb(job, (uint32_t)rank, report, context, &err) == MN_OK) {
        if (mn_recovery_check_task(&job->recovery, slot, context)) return false;
        job->training.has_news_for_tasks |= job->training.milestones.is_finished && !was_finished;
        return slot->awaits_orders = true;
    }
    if (err.code == MN_EMISMATCH && !job->info.current.is_builtin) {
        job->attempt.mismatch = mn_copy_text(err.text);
        job->attempt.mismatch_ms = context->now_ms;
        MN_EACH_WORKER_SLOT (other, &job->attempt)
            if (other->peer) dismiss(other->peer, err.text, OTHER_MODEL, context);
    } else {
        mn_job_fail_task(job, (uint32_t)rank,
                         (struct mn_task_failure){.how = err.text, .cause = err.text}, context);
        if (!job->attempt.slots) dismiss(peer, err.text, REFUSED, context);
    }
    return false;
}
