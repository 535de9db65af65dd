/* What workers say of a job's tasks, and what follows when one ends: a replacement, another
 * attempt, the next step, or the end of the job. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/plan.h"
#include "scheduler/jobs/job_parts.h"

enum {
    EXIT_GRACE_MS = 10000,    /* for our own tasks to exit once all the work is done */
    MAX_RESTARTS = 10,        /* for each task with its own data */
    MISMATCH_GRACE_MS = 3000, /* for a user's tasks to report that error and exit */
    MEMORY_GRAIN_BYTES = 1 << 20,
};

void mn_attempt_fail(struct mn_job *job, const char *cause, const struct mn_job_context *context) {
    uint32_t attempts = MN_MAX(job->spec->attempts, 1);
    if (job->attempt < attempts && !job->milestones.is_finished) {
        mn_job_note(job, context, "Attempt %" PRIu32 " of %" PRIu32 " failed: %s", job->attempt,
                    attempts, cause);
        /* The servers keep its weights, so a job that has a model goes on from where it was. */
        mn_seats_release(job, context);
        job->attempt++;
        job->deaths_since_progress = job->losses.streak = 0;
    } else if (job->attempt > 1) {
        mn_job_fail(job, context, "in attempt %" PRIu32 ", %s", job->attempt, cause);
    } else {
        mn_job_fail(job, context, "%s", cause);
    }
}

/* Twice as much, or the most with which the job still fits. Returns whether that is more. */
static bool raise_memory(struct mn_job *job, size_t kind, const struct mn_roster *roster) {
    struct mn_demands demands = mn_seats_minimum(job);
    int64_t *bytes = &demands.kinds[kind].size.of[MN_MEMORY], before = *bytes, fitting = before;
    /* Some workers must be away just now, and the others tell nothing of what will fit. */
    if (!mn_demands_can_fit(&demands, roster)) fitting = 2 * before;
    for (int64_t step = before; step >= MEMORY_GRAIN_BYTES && fitting < 2 * before; step /= 2) {
        *bytes = fitting + step;
        if (mn_demands_can_fit(&demands, roster)) fitting = *bytes;
    }
    job->needs[kind].memory_bytes = (uint64_t)fitting;
    return fitting > before;
}

static void retry_with_more_memory(struct mn_job *job, size_t kind, const char *cause,
                                   const struct mn_job_context *context) {
    mn_attempt_fail(job, cause, context);
    if (!mn_job_is_running(job)) return;
    if (raise_memory(job, kind, context->roster)) {
        mn_job_note(
            job, context, "Such tasks now get %s",
            mn_amount_text(mn_seats_size(job, kind), (struct mn_amount){.of[MN_MEMORY] = 1}).text);
    } else {
        job->attempt--;
        mn_job_fail(job, context, "%s; the workers have no more to give it", cause);
    }
}

static bool is_service(const struct mn_job *job, uint32_t rank) {
    size_t kind = mn_seats_kind(job, rank);
    return kind ? job->current.roles[kind - 1]->is_service : job->current.are_workers_services;
}

static bool ends_with_its_tasks(const struct mn_job *job) {
    return job->layout->model->has_own_data || job->layout->model->end_iteration == MN_OPEN_END;
}

static uint64_t last_seen_ms(const struct mn_seat *seat, const struct mn_job_context *context) {
    return (uint64_t)(context->epoch_ms + seat->worker->heard_ms);
}

/* Each replacement of a task with its own data trains from the top, so its iterations do not show
 * that it will ever end. */
static void review_losses(struct mn_job *job, const struct mn_job_context *context) {
    bool counts = job->layout && !job->layout->model->has_own_data;
    mn_losses_see_headway(&job->losses, (struct mn_headway){counts ? job->iteration : 0,
                                                            job->has_progress ? job->progress : 0});
    for (uint32_t rank = 0; job->losses.streak && rank < job->seat_count; rank++) {
        const struct mn_seat *seat = &job->seats[rank];
        if (seat->worker)
            mn_losses_see_task(&job->losses, seat->status->started_ms, last_seen_ms(seat, context));
    }
}

/* Takes over the cause. */
static void fail_save(struct mn_job *job, char *cause) {
    free(job->pending_save_failure);
    job->pending_save_failure = cause;
}

/* A task that dies on a healthy worker, again and again, has a fault of its own. */
static void lose_task(struct mn_job *job, uint32_t rank, const char *how, bool is_suspicious,
                      const struct mn_job_context *context) {
    const struct mn_seat *seat = &job->seats[rank];
    if (!is_suspicious && !seat->worker->is_draining)
        mn_losses_add(&job->losses, seat->status->started_ms, last_seen_ms(seat, context),
                      mn_job_time_ms(context));
    bool has_saved = seat->saves >= job->saves_asked;
    bool is_through = job->milestones.is_finished ||
                      (job->seats[rank].has_left && job->layout && ends_with_its_tasks(job));
    mn_seats_vacate(job, rank,
                    is_suspicious ? MN__TASK_STATUS__STATE__FAILED : MN__TASK_STATUS__STATE__LOST,
                    how, context);
    /* Only our own tasks deliver their outputs before they finish the last cut. */
    if (is_through && !job->current.is_builtin && !is_service(job, rank)) {
        mn_job_fail(job, context,
                    "after the training and before its outputs were safe, task %" PRIu32 " %s",
                    rank, how);
        return;
    }
    if (job->milestones.is_finished) return;
    if (job->saves_done < job->saves_asked && !job->current.is_builtin && !has_saved)
        fail_save(job, mn_format("task %" PRIu32 " %s", rank, how));
    char cause[MN_REASON_BYTES];
    job->deaths_since_progress += is_suspicious;
    if (job->losses.streak > MN_MAX_LOSSES) {
        snprintf(
            cause, sizeof cause,
            "its tasks were lost %d times in a row at about the same point, so they probably bring "
            "their workers down, as by using up the memory (set --memory) or the disk; the last %s",
            MN_MAX_LOSSES + 1, how);
        mn_attempt_fail(job, cause, context);
    } else if (job->current.framework) {
        mn_job_note(job, context, "Task %" PRIu32 " %s; all tasks start again", rank, how);
        mn_seats_release(job, context);
    } else if (is_suspicious && job->layout && job->layout->model->has_own_data &&
               ++job->restarts > MAX_RESTARTS * job->current.workers) {
        /* Each replacement trains from the top, so progress does not show that it will ever end. */
        snprintf(cause, sizeof cause,
                 "its tasks were killed %" PRIu32 " times, perhaps for lack of memory; the last %s",
                 job->restarts, how);
        mn_attempt_fail(job, cause, context);
    } else if (job->deaths_since_progress > 2 * job->current.workers + 3) {
        snprintf(cause, sizeof cause, "tasks keep dying with no progress between; the last %s",
                 how);
        mn_attempt_fail(job, cause, context);
    } else {
        mn_job_note(job, context, "Task %" PRIu32 " %s; %s", rank, how,
                    job->layout ? "its work goes to others" : "it starts again");
    }
}

static void describe_end(const struct mn_job *job, size_t kind, const Mn__TaskEnd *end, char *how,
                         size_t size) {
    int used;
    if (end->is_host_fault)
        used = snprintf(how, size, "could not run on its worker: %.800s",
                        end->failure ? end->failure : "");
    else if (end->was_over_memory)
        used = snprintf(
            how, size, "went over its limit of %s",
            mn_amount_text(mn_seats_size(job, kind), (struct mn_amount){.of[MN_MEMORY] = 1}).text);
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

static void end_task(struct mn_job *job, uint32_t rank, const Mn__TaskEnd *end,
                     const struct mn_job_context *context) {
    const struct mn_seat *seat = &job->seats[rank];
    size_t kind = mn_seats_kind(job, rank);
    bool is_builtin = job->current.is_builtin;
    bool has_failed = end->failure || ((end->exit_status || end->was_over_memory) &&
                                       !(is_builtin && job->milestones.is_finished));
    if (!has_failed && !end->signal) {
        mn_seats_vacate(job, rank, MN__TASK_STATUS__STATE__SUCCEEDED, NULL, context);
        job->seats[rank].has_exited = true;
        return;
    }
    char how[MN_REASON_BYTES * 3 / 4], cause[MN_REASON_BYTES];
    describe_end(job, kind, end, how, sizeof how);
    if (job->mismatch) {
        mn_seats_vacate(job, rank, MN__TASK_STATUS__STATE__FAILED, how, context);
        job->seats[rank].has_exited = true;
        return;
    }
    if (end->is_host_fault) {
        lose_task(job, rank, how, false, context);
        return;
    }
    /* Only for these is it known that a task can be run twice. */
    if (!has_failed && (is_builtin || (mn_job_is_elastic(job) && !is_own_fault(job, end)))) {
        lose_task(job, rank, how, true, context);
        return;
    }
    job->exit_status = end->signal ? 128 + end->signal : end->exit_status;
    bool is_plain = kind == 0 && job->step == 0;
    snprintf(cause, sizeof cause, "task %" PRIu32 "%s%s%s of %s %s", rank, is_plain ? "" : " (",
             is_plain ? "" : seat->status->role, is_plain ? "" : ")", seat->worker->name, how);
    mn_seats_vacate(job, rank, MN__TASK_STATUS__STATE__FAILED, how, context);
    if (end->was_over_memory)
        retry_with_more_memory(job, kind, cause, context);
    else
        mn_attempt_fail(job, cause, context);
}

static void hear_address(struct mn_job *job, uint32_t rank, const char *address) {
    if (!job->current.framework || job->addresses[rank]) return;
    job->addresses[rank] = mn_format("%.300s", address);
    if (++job->address_count < job->seat_count) return;
    job->is_dirty = true;
    for (uint32_t other = 0; other < job->seat_count; other++)
        if (job->seats[other].worker) job->seats[other].worker->needs_orders = true;
}

void mn_job_hear_worker(struct mn_job *job, const struct mn_node *worker,
                        const Mn__WorkerReport *report, const struct mn_job_context *context) {
    for (size_t i = 0; i < report->n_tasks; i++) {
        const Mn__TaskState *state = report->tasks[i];
        int rank = mn_seats_find(job, state->task);
        if (rank == MN_NO_RANK || job->seats[rank].worker != worker) continue;
        struct mn_seat *seat = &job->seats[rank];
        seat->order.spec = NULL;
        seat->knows_addresses = state->knows_addresses;
        if (state->save_failure && state->saves > MN_MAX(seat->saves, job->saves_done))
            fail_save(job, mn_format("task %d: %.800s", rank, state->save_failure));
        seat->saves = state->saves;
        seat->status->state = MN__TASK_STATUS__STATE__RUNNING;
        if (state->has_progress && state->progress >= 0 && state->progress <= 1) {
            seat->status->has_progress = true;
            seat->status->progress = state->progress;
            mn_job_update_progress(job);
        }
        if (state->address) hear_address(job, (uint32_t)rank, state->address);
        if (state->end) end_task(job, (uint32_t)rank, state->end, context);
    }
}

void mn_job_order_worker(struct mn_job *job, const struct mn_node *worker,
                         Mn__WorkerOrders *orders) {
    for (uint32_t rank = 0; rank < job->seat_count; rank++) {
        struct mn_seat *seat = &job->seats[rank];
        if (seat->worker != worker) continue;
        bool tells = job->address_count == job->seat_count && !seat->knows_addresses;
        seat->order.addresses = job->addresses;
        seat->order.n_addresses = tells ? job->seat_count : 0;
        seat->order.saves = job->saves_ordered;
        MN_APPEND(orders->tasks, orders->n_tasks, &seat->order);
    }
}

static void end_if_all_have_exited(struct mn_job *job, const struct mn_job_context *context) {
    bool is_done = job->milestones.is_finished;
    /* A user's program may have more to do once its training is over. */
    if (is_done && job->current.is_builtin)
        job->finished_ms = MN_MIN(job->finished_ms, context->now_ms);
    if (job->finished_ms > context->now_ms - EXIT_GRACE_MS)
        for (uint32_t rank = 0; rank < job->seat_count; rank++)
            if (!is_service(job, rank) &&
                (job->seats[rank].worker || !(is_done || job->seats[rank].has_exited)))
                return;
    /* The larger crew divided the work otherwise, so its outputs would repeat some of it. */
    uint64_t first_task = job->layout || job->step ? 0 : mn_seats_first_after_shrinking(job);
    if (first_task)
        mn_bulletin_add_task(context->bulletin, MN_NEWS_SUPERSEDED, job->id, first_task);
    if (is_done || !job->layout || ends_with_its_tasks(job))
        mn_job_advance(job, context);
    else
        mn_job_fail(job, context, "every task exited at iteration %" PRIu64 ", with work left",
                    job->iteration);
}

/* A save is a cut and a checkpoint if the job has a model, and then each task delivers its outputs.
 */
static void supervise_saves(struct mn_job *job) {
    bool awaits_model = job->current.is_builtin && !job->step && job->spec->min_servers > 0;
    bool needs_cut = job->layout ? !job->milestones.is_finished : awaits_model;
    if (job->saves_ordered < job->saves_asked && needs_cut && job->ledger)
        mn_ledger_request_save(job->ledger, job->saves_asked);
    if (job->saves_ordered < job->saves_asked && !needs_cut)
        mn_job_order_saves(job, job->saves_asked);
    for (uint32_t rank = 0; rank < job->seat_count; rank++)
        if (job->seats[rank].worker && job->seats[rank].saves < job->saves_ordered) return;
    if (job->saves_done == job->saves_ordered ||
        (!job->milestones.is_finished && mn_checkpoints_are_owed(job)))
        return;
    /* Our own training saves a snapshot among its outputs. A command's model is in the checkpoint.
     */
    if (job->layout && !job->current.is_builtin && job->checkpoints.failure)
        fail_save(job, mn_format("its checkpoint was not written: %s", job->checkpoints.failure));
    if (job->checkpoints.kept_count && mn_checkpoints_newest(&job->checkpoints)->has_steps)
        job->saved_iteration =
            mn_checkpoint_shown_iteration(mn_checkpoints_newest(&job->checkpoints));
    free(job->save_failure);
    job->save_failure = job->pending_save_failure;
    job->pending_save_failure = NULL;
    job->saves_done = job->saves_ordered;
    job->is_dirty = true;
}

void mn_job_order_saves(struct mn_job *job, uint32_t saves) {
    job->saves_ordered = MN_MAX(job->saves_ordered, saves);
    job->is_dirty = true;
    for (uint32_t rank = 0; rank < job->seat_count; rank++)
        if (job->seats[rank].worker) job->seats[rank].worker->needs_orders = true;
}

static void fail_for_mismatch(struct mn_job *job, const struct mn_job_context *context) {
    if (mn_seats_taken(job) > 0 && context->now_ms < job->mismatch_ms + MISMATCH_GRACE_MS) return;
    char cause[MN_REASON_BYTES];
    snprintf(cause, sizeof cause, "%s", job->mismatch);
    mn_attempt_fail(job, cause, context);
}

void mn_attempt_supervise(struct mn_job *job, int64_t heard_since_ms,
                          const struct mn_job_context *context) {
    if (job->mismatch) {
        fail_for_mismatch(job, context);
        return;
    }
    review_losses(job, context);
    bool may_be_silent = job->milestones.is_finished && !job->current.is_builtin;
    for (uint32_t rank = 0; rank < job->seat_count; rank++) {
        const struct mn_seat *seat = &job->seats[rank];
        if (!seat->worker) continue;
        if (seat->worker->is_dead)
            lose_task(job, rank, "was lost with its worker", false, context);
        else if (seat->worker->is_draining)
            lose_task(job, rank, "left a draining worker", false, context);
        else if (seat->heard_ms && seat->heard_ms < heard_since_ms && !may_be_silent &&
                 !seat->has_left)
            lose_task(job, rank, "fell silent", false, context);
    }
    if (job->seats) supervise_saves(job);
    if (job->seats) end_if_all_have_exited(job, context);
}
