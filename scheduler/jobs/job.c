#include "scheduler/jobs/job.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/chunk_version.h"
#include "scheduler/jobs/job_spec.h"
#include "scheduler/training/inheritance.h"

struct mn_job *mn_job_new(uint64_t id, const Mn__JobSpec *spec, uint64_t time_ms) {
    struct mn_job *job = mn_alloc(1, sizeof *job);
    struct mn_training *training = &job->training;
    job->info = (struct mn_job_info){id, mn_message_copy(spec), .is_dirty = true};
    mn_job_enter_step(&job->info, 0);
    mn_attempt_init(&job->attempt, &job->info);
    *training = (struct mn_training){&job->info, &job->attempt, .totals = MN__TOTALS__INIT};
    job->checkpoints =
        (struct mn_checkpoints){training, .stored_model.training = training, .due_ms = MN_NEVER};
    job->recovery = (struct mn_recovery){training, &job->checkpoints, .memory.training = training,
                                         .shard_spec = MN__SHARD_SPEC__INIT};
    job->stopping.recovery = &job->recovery;
    job->submitted_ms = time_ms;
    return job;
}

void mn_job_free(struct mn_job *job) {
    if (!job) return;
    mn_recovery_release(&job->recovery, 0);
    mn_checkpoints_release(&job->checkpoints);
    mn_attempt_release(&job->attempt);
    mn_notes_release(&job->info.notes);
    mn_message_free(job->info.spec);
    mn_message_free(job->redacted_spec);
    free(job->model_loss);
    free(job);
}

/* The one place where the state of a job in memory changes. It has no tasks at that moment. */
static void set_state(struct mn_job *job, Mn__JobStatus__State state) {
    assert(!mn_job_has_ended(job) && state != job->state && !job->attempt.slots);
    assert(job->training.stage == MN_UNPLACED);
    assert(!mn_job_is_queued(job) || state == MN__JOB_STATUS__STATE__RUNNING ||
           state == MN__JOB_STATUS__STATE__CANCELLED);
    job->state = state;
}

static int check_earlier(const struct mn_job *earlier, struct mn_error *err) {
    if (!mn_job_has_ended(earlier))
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has not ended; wait for it, or cancel it",
                       earlier->info.id);
    if (earlier->checkpoints.kept_count == 0)
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has no checkpoint to go on from%s%s",
                       earlier->info.id, earlier->model_loss ? ": " : "",
                       earlier->model_loss ? earlier->model_loss : "");
    return MN_OK;
}

int mn_job_inherit_tables(struct mn_job *job, const struct mn_job *earlier, struct mn_error *err) {
    MN_TRY(check_earlier(earlier, err));
    return mn_inheritance_new(job->info.spec, mn_checkpoints_newest(&earlier->checkpoints),
                              earlier->checkpoints.model, &job->checkpoints.inheritance, err);
}

int mn_job_inherit(struct mn_job *job, const struct mn_job *earlier, struct mn_error *err) {
    MN_TRY(check_earlier(earlier, err));
    const Mn__Checkpoint *newest = mn_checkpoints_newest(&earlier->checkpoints);
    /* With nothing trained, a fresh start is the same, and does not rest on a load cut short. */
    if (newest->iteration == earlier->checkpoints.model->first_iteration) return MN_OK;
    Mn__Checkpoint *copy = mn_message_copy(newest);
    copy->job = mn_checkpoint_owner(newest, earlier->info.id);
    copy->has_job = true;
    MN_APPEND(job->checkpoints.kept, job->checkpoints.kept_count, copy);
    job->checkpoints.model = mn_message_copy(earlier->checkpoints.model);
    job->training.iteration = copy->iteration;
    return MN_OK;
}

void mn_job_start(struct mn_job *job, struct mn_node **workers, uint32_t worker_count,
                  const struct mn_job_context *context) {
    struct mn_job_info *info = &job->info;
    info->reason[0] = '\0';
    job->attempt.has_progress = false;
    if (!mn_job_is_running(job)) {
        set_state(job, MN__JOB_STATUS__STATE__RUNNING);
        job->started_ms = context->time_ms;
        mn_outbox_log(context->outbox, "job %" PRIu64 " (%s) started", info->id, info->spec->name);
    }
    mn_attempt_open(&job->attempt, mn_job_is_elastic(job) ? info->current.workers : worker_count);
    for (uint32_t rank = 0; rank < worker_count + mn_attempt_role_slots(&job->attempt); rank++)
        mn_attempt_fill(&job->attempt, rank, workers[rank], ++*context->serial, context);
    /* Its model is known, so it takes the servers' memory before another can count on that. */
    if (job->training.layout && job->training.stage == MN_UNPLACED)
        mn_job_take_setback(job, mn_recovery_place(&job->recovery, context), context);
}

/* Where tickets fix the data, another task sends what is missing of a push. */
bool mn_job_can_spare_task(struct mn_job *job, const struct mn_job_context *context) {
    return !mn_has_own_data(&job->training) || mn_stopping_is_safe(&job->stopping, false, context);
}

uint64_t mn_job_shown_iteration(const struct mn_job *job) {
    const struct mn_training *training = &job->training;
    if (job->checkpoints.stored_model.is_used) return job->checkpoints.stored_model.steps;
    return mn_counts_pushes(training) ? training->first_iteration + training->totals.tickets
                                      : training->iteration;
}

static bool goes_well(const struct mn_job *job) {
    return job->outcome == MN__JOB_STATUS__STATE__SUCCEEDED ||
           job->outcome == MN__JOB_STATUS__STATE__RUNNING;
}

static void close_job(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_job_info *info = &job->info;
    bool has_failed = job->outcome == MN__JOB_STATUS__STATE__FAILED;
    const char *how = *info->reason ? "was " : "succeeded";
    mn_outbox_log(context->outbox, "job %" PRIu64 " %s%s", info->id, has_failed ? "failed: " : how,
                  info->reason);
    mn_news_add(context->news, (struct mn_news){MN_NEWS_ENDED, info->id,
                                                .text = has_failed ? info->reason : NULL});
    set_state(job, job->outcome);
    job->ended_ms = context->time_ms;
    mn_job_redact_spec(info->spec);
    mn_message_free(job->redacted_spec);
    job->redacted_spec = NULL;
    mn_job_enter_step(info, info->step);
}

/* `loss` is NULL, or why the last weights were not kept. */
static void let_servers_go(struct mn_job *job, const char *loss,
                           const struct mn_job_context *context) {
    struct mn_job_info *info = &job->info;
    const Mn__Checkpoint *newest = mn_checkpoints_newest(&job->checkpoints);
    if (loss) job->model_loss = mn_copy_text(loss);
    if (loss && newest)
        mn_job_note(
            info, context,
            "Its last weights were not kept: %s. The latest checkpoint is of iteration %" PRIu64,
            loss, mn_checkpoint_shown_iteration(newest));
    job->training.iteration = mn_job_shown_iteration(job);
    mn_recovery_release(&job->recovery, context->time_ms);
    context->roster->version++;
    if (job->outcome != MN__JOB_STATUS__STATE__RUNNING) {
        close_job(job, context);
        return;
    }
    job->attempt.finished_ms = MN_NEVER;
    job->attempt.deaths_since_progress = 0;
    mn_job_enter_step(info, info->step + 1);
    mn_job_note(info, context, "Step %" PRIu32 " of %zu: %s", info->step, info->spec->n_steps,
                info->spec->steps[info->step - 1]->name);
}

/* A job must not pass for a success if the model that it made is gone. */
static void end_with_loss(struct mn_job *job, const char *loss,
                          const struct mn_job_context *context) {
    if (goes_well(job)) {
        job->outcome = MN__JOB_STATUS__STATE__FAILED;
        mn_job_explain(&job->info, "its tasks succeeded, but its last weights were lost: %.1000s",
                       loss);
    }
    let_servers_go(job, loss, context);
}

static bool has_lost_a_shard(const struct mn_job *job) {
    return mn_recovery_is_restoring(&job->recovery) || mn_training_copies(&job->training) == 0;
}

/* Whether the servers have weights that someone wants, and that no checkpoint has. */
static bool needs_flush(const struct mn_job *job) {
    const struct mn_training *training = &job->training;
    const Mn__JobSpec *spec = job->info.spec;
    if (training->stage == MN_UNPLACED || !training->milestones.is_loaded) return false;
    if (spec->discards_model && (spec->is_builtin || goes_well(job))) return false;
    if (training->milestones.is_finished) return !mn_checkpoints_have_final(&job->checkpoints);
    return job->checkpoints.kept_count == 0 || !mn_is_rebuildable(training) ||
           job->checkpoints.unsaved.steps != MN_ALL_SAVED;
}

static void begin_ending(struct mn_job *job, Mn__JobStatus__State outcome,
                         const struct mn_job_context *context) {
    assert(!mn_job_has_ended(job) && job->training.stage != MN_FLUSHING);
    const char *failure = job->checkpoints.failure;
    job->outcome = job->is_cancelled ? MN__JOB_STATUS__STATE__CANCELLED : outcome;
    if (job->is_cancelled) mn_job_explain(&job->info, "cancelled");
    mn_recovery_drop_tasks(&job->recovery, context->time_ms);
    if (!needs_flush(job))
        let_servers_go(job, NULL, context);
    else if (job->training.milestones.is_finished && (failure || has_lost_a_shard(job)))
        let_servers_go(job, failure ? failure : "a server was lost", context);
    else if (strcmp(job->info.reason, MN_DAMAGED_CHECKPOINT) == 0)
        let_servers_go(job, MN_DAMAGED_CHECKPOINT, context);
    else if (has_lost_a_shard(job))
        end_with_loss(job, "a server was lost", context);
    else
        mn_recovery_flush(&job->recovery);
}

void mn_job_supervise_flush(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    if (has_lost_a_shard(job)) {
        end_with_loss(job, "a server was lost", context);
        return;
    }
    mn_recovery_place(&job->recovery, context); /* at most a failover, so there is no setback */
    assert(job->recovery.health == MN_WHOLE);
    if (!mn_recovery_settle(&job->recovery)) return;
    mn_checkpoints_supervise(checkpoints, true, context);
    if (mn_checkpoints_are_owed(checkpoints)) return;
    const Mn__Checkpoint *newest = mn_checkpoints_newest(checkpoints);
    if (!checkpoints->failure) job->training.iteration = newest->iteration;
    if (!checkpoints->failure && mn_counts_pushes(&job->training))
        job->training.totals.tickets = mn_chunk_versions_bounds(newest->versions).least_pushes;
    let_servers_go(job, checkpoints->failure, context);
}

void mn_job_fail(struct mn_job *job, const struct mn_job_context *context, const char *format,
                 ...) {
    MN_FORMAT_REASON(cause, format);
    if (job->training.stage == MN_FLUSHING) {
        end_with_loss(job, cause, context);
        return;
    }
    mn_job_explain(&job->info, "%s", cause);
    begin_ending(job, MN__JOB_STATUS__STATE__FAILED, context);
}

void mn_job_fail_attempt(struct mn_job *job, const struct mn_job_context *context,
                         const char *format, ...) {
    assert(mn_job_is_running(job));
    MN_FORMAT_REASON(cause, format);
    struct mn_attempt *attempt = &job->attempt;
    uint32_t attempts = MN_MAX(job->info.spec->attempts, 1);
    if (attempt->number < attempts && !job->training.milestones.is_finished) {
        mn_job_note(&job->info, context, "Attempt %" PRIu32 " of %" PRIu32 " failed: %s",
                    attempt->number, attempts, cause);
        /* The servers keep its weights, so a job that has a model goes on from where it was. */
        mn_recovery_drop_tasks(&job->recovery, context->time_ms);
        attempt->number++;
        attempt->deaths_since_progress = attempt->losses.streak = 0;
    } else if (attempt->number > 1) {
        mn_job_fail(job, context, "in attempt %" PRIu32 ", %s", attempt->number, cause);
    } else {
        mn_job_fail(job, context, "%s", cause);
    }
}

void mn_job_take_setback(struct mn_job *job, struct mn_setback setback,
                         const struct mn_job_context *context) {
    switch (setback.kind) {
    case MN_NO_SETBACK: return;
    case MN_REQUEUE:
        mn_job_note(&job->info, context, "Back in the queue, %s", job->info.reason);
        mn_recovery_drop_tasks(&job->recovery, context->time_ms);
        set_state(job, MN__JOB_STATUS__STATE__QUEUED);
        break;
    case MN_FAIL_ATTEMPT:
        mn_job_fail_attempt(job, context, "%s", setback.cause);
        if (mn_job_is_running(job)) mn_recovery_forget_lost_steps(&job->recovery);
        break;
    case MN_FAIL_JOB: mn_job_fail(job, context, "%s", setback.cause); break;
    }
    free(setback.cause);
}

void mn_job_advance(struct mn_job *job, const struct mn_job_context *context) {
    bool is_last = job->info.step == job->info.spec->n_steps || job->info.was_stopped;
    job->info.reason[0] = '\0';
    begin_ending(job, is_last ? MN__JOB_STATUS__STATE__SUCCEEDED : MN__JOB_STATUS__STATE__RUNNING,
                 context);
}

void mn_job_cancel(struct mn_job *job, const struct mn_job_context *context) {
    bool is_flushing = job->training.stage == MN_FLUSHING;
    if (mn_job_has_ended(job) || (is_flushing && job->outcome != MN__JOB_STATUS__STATE__RUNNING))
        return;
    mn_job_explain(&job->info, "cancelled");
    job->info.is_dirty |= !job->is_cancelled;
    job->is_cancelled = true;
    if (is_flushing)
        job->outcome = MN__JOB_STATUS__STATE__CANCELLED;
    else if (mn_stopping_is_safe(&job->stopping, true, context))
        begin_ending(job, MN__JOB_STATUS__STATE__CANCELLED, context);
}

void mn_job_stop(struct mn_job *job, const struct mn_job_context *context) {
    if (mn_job_has_ended(job)) return;
    job->info.was_stopped = job->info.is_dirty = true;
    if (mn_job_is_queued(job)) mn_job_cancel(job, context);
    if (job->training.stage == MN_TRAINING) mn_ledger_stop(job->training.ledger);
}

int mn_job_save(struct mn_job *job, uint64_t sender, uint64_t serial, struct mn_error *err) {
    struct mn_saves *saves = &job->attempt.saves;
    if (saves->sender == sender && saves->serial == serial) return MN_OK;
    if (!mn_job_is_running(job))
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " %s, so there is nothing to save",
                       job->info.id, mn_job_is_queued(job) ? "has not started" : "has ended");
    saves->sender = sender;
    saves->serial = serial;
    saves->asked++;
    job->info.is_dirty = true;
    return MN_OK;
}

void mn_job_want_checkpoint(struct mn_job *job) {
    const struct mn_training *training = &job->training;
    if (!mn_job_is_running(job) || !training->milestones.is_loaded ||
        training->milestones.is_finished || training->awaits_first_checkpoint)
        return;
    job->checkpoints.stored_model.wanted_steps = job->checkpoints.stored_model.steps;
    mn_checkpoints_want(&job->checkpoints);
}

int mn_job_locate_checkpoint(const struct mn_job *job, const struct mn_roster *roster,
                             Mn__Manifest **out, struct mn_error *err) {
    Mn__Checkpoint *newest = mn_checkpoints_newest(&job->checkpoints);
    const char *cause = job->model_loss ? job->model_loss : job->checkpoints.failure;
    if (!newest)
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has no checkpoint: %s", job->info.id,
                       cause ? cause : "it has not trained a model on the servers");
    Mn__Model *model = job->training.layout ? job->training.layout->model : job->checkpoints.model;
    Mn__Restore *restore = mn_manifest_locate(newest, model, job->info.id, roster);
    if (!restore)
        return mn_fail(err, MN_EINVAL,
                       "part of job %" PRIu64 "'s checkpoint is on no live server; start the "
                       "servers that it had, on their --state folders",
                       job->info.id);
    *out =
        mn_message_copy(&(Mn__Manifest){MN_MESSAGE(manifest), .restore = restore, .model = model});
    mn_message_free(restore);
    return MN_OK;
}
