#include "scheduler/jobs/supervisor.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/plan.h"
#include "lib/node/gauge.h"
#include "scheduler/jobs/sessions.h"
#include "scheduler/jobs/task_failure.h"

enum {
    EXIT_GRACE_MS = 10000,    /* for our own tasks to exit once all the work is done */
    MAX_RESTARTS = 10,        /* for each task with its own data */
    MISMATCH_GRACE_MS = 3000, /* for a user's tasks to report that error and exit */
};

static bool is_service(const struct mn_job *job, uint32_t rank) {
    size_t kind = mn_attempt_kind(&job->attempt, rank);
    const Mn__JobSpec *spec = &job->info.current;
    return kind ? spec->roles[kind - 1]->is_service : spec->are_workers_services;
}

static bool ends_with_its_tasks(const struct mn_job *job) {
    const struct mn_layout *layout = job->training.layout;
    return layout && (layout->model->has_own_data || layout->model->end_iteration == MN_OPEN_END);
}

static uint64_t last_seen_ms(const struct mn_slot *slot, const struct mn_job_context *context) {
    return context->time_ms - (uint64_t)(context->now_ms - slot->worker->heard_ms);
}

/* Each replacement of a task with its own data trains from the top, so its iterations do not show
 * that it will ever end. */
static void review_losses(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_attempt *attempt = &job->attempt;
    bool counts = job->training.layout && !mn_has_own_data(&job->training);
    mn_losses_see_progress(&attempt->losses, counts ? job->training.iteration : 0,
                           attempt->has_progress ? attempt->progress : 0);
    if (!attempt->losses.streak) return;
    MN_EACH_SLOT (slot, attempt)
        if (slot->worker)
            mn_losses_see_task(&attempt->losses, slot->status->started_ms,
                               last_seen_ms(slot, context));
}

/* Leaves the empty slot to the planner, unless the job should not go on so. A task that dies on a
 * healthy worker, again and again, has a fault of its own. */
static void replace_task(struct mn_job *job, uint32_t rank, const char *how, bool is_suspicious,
                         const struct mn_job_context *context) {
    struct mn_attempt *attempt = &job->attempt;
    uint32_t workers = job->info.current.workers;
    attempt->deaths_since_progress += is_suspicious;
    if (attempt->losses.streak > MN_MAX_LOSSES) {
        mn_job_fail_attempt(
            job, context,
            "its tasks were lost %d times in a row at about the same point, so they probably bring "
            "their workers down, as by using up the memory (set --memory) or the disk; the last %s",
            MN_MAX_LOSSES + 1, how);
    } else if (job->info.current.framework) {
        mn_job_note(&job->info, context, "Task %" PRIu32 " %s; all tasks start again", rank, how);
        mn_recovery_drop_tasks(&job->recovery, context->time_ms);
    } else if (is_suspicious && mn_has_own_data(&job->training) &&
               ++attempt->restarts > MAX_RESTARTS * workers) {
        /* Each replacement trains from the top, so progress does not show that it will ever end. */
        mn_job_fail_attempt(job, context,
                            "its tasks were killed %" PRIu32
                            " times, perhaps for lack of memory; the last %s",
                            attempt->restarts, how);
    } else if (attempt->deaths_since_progress > 2 * workers + 3) {
        mn_job_fail_attempt(job, context, "tasks keep dying with no progress between; the last %s",
                            how);
    } else {
        mn_job_note(&job->info, context, "Task %" PRIu32 " %s; %s", rank, how,
                    job->training.layout ? "its work goes to others" : "it starts again");
    }
}

/* The verdict may be wrong. The task is then missing from its worker's next orders, and stopped. */
static void lose_task(struct mn_job *job, uint32_t rank, const char *how, bool is_suspicious,
                      const struct mn_job_context *context) {
    struct mn_attempt *attempt = &job->attempt;
    const struct mn_slot *slot = &attempt->slots[rank];
    if (!is_suspicious && !slot->worker->is_draining)
        mn_losses_add(&attempt->losses, slot->status->started_ms, last_seen_ms(slot, context),
                      context->time_ms);
    bool is_finished = job->training.milestones.is_finished, is_ours = job->info.current.is_builtin;
    bool owes_save = MN_MAX(slot->saves, attempt->saves.done) < attempt->saves.asked;
    bool is_through = is_finished || (slot->has_left && ends_with_its_tasks(job));
    mn_recovery_drop_task(&job->recovery, rank,
                          is_suspicious ? MN__TASK_STATUS__STATE__FAILED
                                        : MN__TASK_STATUS__STATE__LOST,
                          how, context->time_ms);
    /* Only our own tasks deliver their outputs before they finish the last cut. */
    if (is_through && !is_ours && !is_service(job, rank)) {
        mn_job_fail(job, context,
                    "after the training and before its outputs were safe, task %" PRIu32 " %s",
                    rank, how);
    } else if (!is_finished) {
        if (owes_save && !is_ours)
            mn_attempt_fail_save(attempt, mn_format("task %" PRIu32 " %s", rank, how));
        replace_task(job, rank, how, is_suspicious, context);
    }
}

static void describe_end(const struct mn_job *job, size_t kind, const Mn__TaskEnd *end, char *how,
                         size_t size) {
    int used;
    if (end->is_host_fault)
        used = snprintf(how, size, "could not run on its worker: %.800s",
                        end->failure ? end->failure : "");
    else if (end->was_over_memory)
        used = snprintf(how, size, "went over its limit of %s",
                        mn_memory_limit_text(&job->attempt, kind).text);
    else if (end->failure)
        used = snprintf(how, size, "failed: %.800s", end->failure);
    else if (end->signal)
        used = snprintf(how, size, "was killed by signal %" PRIu32 " (%s)", end->signal,
                        strsignal((int)end->signal));
    else
        used = snprintf(how, size, "exited with status %" PRIu32, end->exit_status);
    if (end->last_words && *end->last_words && !end->failure)
        snprintf(how + used, size - (size_t)used, ": %s", end->last_words);
}

/* Where there is no end to reach, a program that trains and then crashes would be run for ever. */
static bool is_own_fault(const struct mn_job *job, const Mn__TaskEnd *end) {
    bool was_killed = end->signal == SIGKILL || end->signal == SIGTERM || end->signal == SIGHUP;
    return end->signal == SIGINT || (!was_killed && ends_with_its_tasks(job));
}

static void fail_task(struct mn_job *job, uint32_t rank, const Mn__TaskEnd *end, char *how,
                      const struct mn_job_context *context) {
    const struct mn_slot *slot = &job->attempt.slots[rank];
    bool is_plain = mn_attempt_kind(&job->attempt, rank) == 0 && job->info.step == 0;
    char cause[MN_REASON_BYTES];
    snprintf(cause, sizeof cause, "task %" PRIu32 "%s%s%s of %s %s", rank, is_plain ? "" : " (",
             is_plain ? "" : slot->status->role, is_plain ? "" : ")", slot->worker->name, how);
    struct mn_task_failure failure = {how, cause, .was_over_memory = end->was_over_memory,
                                      .exit_status =
                                          end->signal ? 128 + end->signal : end->exit_status};
    mn_job_fail_task(job, rank, failure, context);
}

static void end_task(struct mn_job *job, uint32_t rank, const Mn__TaskEnd *end,
                     const struct mn_job_context *context) {
    bool is_ours = job->info.current.is_builtin;
    bool has_failed = end->failure || ((end->exit_status || end->was_over_memory) &&
                                       !(is_ours && job->training.milestones.is_finished));
    bool has_succeeded = !has_failed && !end->signal;
    mn_attempt_update_progress(&job->attempt);
    char how[MN_REASON_BYTES * 3 / 4];
    describe_end(job, mn_attempt_kind(&job->attempt, rank), end, how, sizeof how);
    if (has_succeeded || job->attempt.mismatch) {
        mn_recovery_drop_task(&job->recovery, rank,
                              has_succeeded ? MN__TASK_STATUS__STATE__SUCCEEDED
                                            : MN__TASK_STATUS__STATE__FAILED,
                              has_succeeded ? NULL : how, context->time_ms);
        job->attempt.slots[rank].has_exited = true;
    } else if (end->is_host_fault) {
        lose_task(job, rank, how, false, context);
    } else if (!has_failed && (is_ours || (mn_job_is_elastic(job) && !is_own_fault(job, end)))) {
        /* Only for these is it known that a task can be run twice. */
        lose_task(job, rank, how, true, context);
    } else {
        fail_task(job, rank, end, how, context);
    }
}

/* A worker reports a task's end until its orders no longer list the task. The first such report
 * empties the slot or marks it as failed, so the repeats change nothing. */
void mn_supervisor_hear_worker(struct mn_job *job, const struct mn_node *worker,
                               const Mn__WorkerReport *report,
                               const struct mn_job_context *context) {
    for (size_t i = 0; i < report->n_tasks; i++) {
        const Mn__TaskState *state = report->tasks[i];
        int rank = mn_attempt_find(&job->attempt, state->task);
        if (rank == MN_NO_RANK || job->attempt.slots[rank].worker != worker) continue;
        mn_attempt_hear_worker(&job->attempt, (uint32_t)rank, state);
        if (state->end && !mn_slot_has_failed(&job->attempt.slots[rank]))
            end_task(job, (uint32_t)rank, state->end, context);
    }
}

static void end_if_all_have_exited(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_attempt *attempt = &job->attempt;
    bool is_done = job->training.milestones.is_finished, has_model = job->training.layout;
    /* A user's program may have more to do once its training is over. */
    if (is_done && job->info.current.is_builtin)
        attempt->finished_ms = MN_MIN(attempt->finished_ms, context->now_ms);
    if (attempt->finished_ms > context->now_ms - EXIT_GRACE_MS)
        for (uint32_t rank = 0; rank < attempt->slot_count; rank++)
            if (!is_service(job, rank) &&
                (attempt->slots[rank].worker || !(is_done || attempt->slots[rank].has_exited)))
                return;
    /* More tasks divided the work otherwise, so their outputs would repeat some of it. */
    uint64_t first = has_model || job->info.step ? 0 : mn_attempt_first_after_shrinking(attempt);
    if (first)
        mn_news_add(context->news,
                    (struct mn_news){MN_NEWS_SUPERSEDED, job->info.id, .task = first});
    if (is_done || !has_model || ends_with_its_tasks(job))
        mn_job_advance(job, context);
    else
        mn_job_fail(job, context, "every task exited at iteration %" PRIu64 ", with work left",
                    job->training.iteration);
}

/* A save is a cut and a checkpoint if the job has a model; then each task delivers its outputs. */
static void supervise_saves(struct mn_job *job) {
    const struct mn_training *training = &job->training;
    const struct mn_checkpoints *checkpoints = &job->checkpoints;
    struct mn_saves *saves = &job->attempt.saves;
    bool is_ours = job->info.current.is_builtin, is_finished = training->milestones.is_finished;
    bool awaits_model = is_ours && !job->info.step && job->info.spec->min_servers > 0;
    bool needs_cut = training->layout ? !is_finished : awaits_model;
    if (saves->ordered < saves->asked && needs_cut && training->stage == MN_TRAINING)
        mn_ledger_request_save(training->ledger, saves->asked);
    if (saves->ordered < saves->asked && !needs_cut)
        mn_attempt_order_saves(&job->attempt, saves->asked);
    MN_EACH_SLOT (slot, &job->attempt)
        if (slot->worker && slot->saves < saves->ordered) return;
    if (saves->done == saves->ordered || (!is_finished && mn_checkpoints_are_owed(checkpoints)))
        return;
    /* Our own training saves a snapshot among its outputs. A command's is in the checkpoint. */
    if (training->layout && !is_ours && checkpoints->failure)
        mn_attempt_fail_save(&job->attempt,
                             mn_format("its checkpoint was not written: %s", checkpoints->failure));
    const Mn__Checkpoint *newest = mn_checkpoints_newest(checkpoints);
    if (newest && newest->has_steps) saves->iteration = mn_checkpoint_shown_iteration(newest);
    free(saves->failure);
    saves->failure = saves->pending_failure;
    saves->pending_failure = NULL;
    saves->done = saves->ordered;
    job->info.is_dirty = true;
}

static void supervise_tasks(struct mn_job *job, int64_t heard_since_ms,
                            const struct mn_job_context *context) {
    struct mn_attempt *attempt = &job->attempt;
    if (attempt->mismatch) {
        if (!mn_attempt_workers(attempt) ||
            context->now_ms >= attempt->mismatch_ms + MISMATCH_GRACE_MS)
            mn_job_fail_attempt(job, context, "%s", attempt->mismatch);
        return;
    }
    review_losses(job, context);
    bool may_be_silent = job->training.milestones.is_finished && !job->info.current.is_builtin;
    /* By rank, since the loss of one task can close the attempt. */
    for (uint32_t rank = 0; rank < attempt->slot_count; rank++) {
        const struct mn_slot *slot = &attempt->slots[rank];
        if (!slot->worker || mn_slot_has_failed(slot)) continue;
        if (slot->worker->is_dead)
            lose_task(job, rank, "was lost with its worker", false, context);
        else if (slot->worker->is_draining && mn_job_can_spare_task(job, context))
            lose_task(job, rank, "left a draining worker", false, context);
        else if (slot->heard_ms && !may_be_silent && !slot->has_left &&
                 slot->heard_ms + mn_node_crowding_ms(slot->worker) + slot->worker->link_ms <
                     heard_since_ms)
            lose_task(job, rank, "fell silent", false, context);
    }
    mn_job_supervise_failures(job, context);
    if (attempt->slots) supervise_saves(job);
    if (attempt->slots) end_if_all_have_exited(job, context);
}

static void supervise_model(struct mn_job *job, int64_t heard_since_ms,
                            const struct mn_job_context *context) {
    struct mn_recovery *recovery = &job->recovery;
    /* A user's tasks may still read the final model, so it is kept. Nothing is trained again. */
    bool is_finished = job->training.milestones.is_finished;
    if (is_finished && (job->training.stage == MN_UNPLACED || job->info.current.is_builtin)) return;
    if (mn_recovery_has_lost_final_model(recovery)) {
        mn_job_explain(&job->info, "a server was lost with part of the final model");
        return;
    }
    mn_job_take_setback(job, mn_recovery_supervise(recovery, heard_since_ms, context), context);
    if (mn_job_is_running(job) && !is_finished && mn_recovery_has_era(recovery))
        mn_checkpoints_supervise(&job->checkpoints, recovery->health == MN_WHOLE, context);
}

/* Tasks that such a server cannot admit would otherwise wait with no cause. */
static void explain_file_limit(struct mn_job *job) {
    const struct mn_shard_map *map = job->training.map;
    for (size_t i = 0; map && !*job->info.reason && i < map->message.n_servers; i++) {
        const struct mn_node *server = map->members[i].server;
        if (server->usage && server->usage->has_reached_file_limit)
            mn_job_explain(&job->info, "%s " MN_FILE_LIMIT_FORMAT, server->name,
                           server->usage->reached_file_limit);
    }
}

void mn_supervise_job(struct mn_job *job, int64_t heard_since_ms,
                      const struct mn_job_context *context) {
    struct mn_job_info *info = &job->info;
    mn_stopping_review(&job->stopping);
    mn_attempt_update_progress(&job->attempt);
    if (job->is_cancelled) mn_job_cancel(job, context);
    if (job->training.stage == MN_FLUSHING) mn_job_supervise_flush(job, context);
    if (!mn_job_is_running(job)) return;
    info->reason[0] = '\0';
    if (info->step)
        mn_job_explain(info, "running the step %s", info->spec->steps[info->step - 1]->name);
    supervise_tasks(job, heard_since_ms, context);
    if (mn_job_is_running(job) && job->training.layout)
        supervise_model(job, heard_since_ms, context);
    if (mn_job_is_running(job)) explain_file_limit(job);
    if (mn_job_is_running(job)) mn_sessions_inform(job, context);
}
