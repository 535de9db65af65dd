#include "scheduler/jobs/job.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/model/plan.h"
#include "scheduler/jobs/job_parts.h"
#include "scheduler/training/policy.h"

void mn_job_enter_step(struct mn_job *job, uint32_t step) {
    Mn__JobSpec *current = &job->current;
    *current = *job->spec;
    job->step = step;
    if (step == 0) return;
    const Mn__FollowUp *follow_up = job->spec->steps[step - 1];
    current->n_command = follow_up->n_command;
    current->command = follow_up->command;
    current->is_builtin = true;
    if (follow_up->workers) current->workers = follow_up->workers;
    current->min_workers = MN_MIN(current->min_workers, current->workers);
    current->framework = NULL;
    current->n_roles = 0;
    current->are_workers_services = false;
}

struct mn_job *mn_job_new(uint64_t id, const Mn__JobSpec *spec,
                          const struct mn_job_context *context) {
    struct mn_job *job = mn_alloc(1, sizeof *job);
    job->id = id;
    job->spec = mn_message_copy(spec);
    job->submitted_ms = mn_job_time_ms(context);
    job->attempt = 1;
    job->judged_supply = UINT64_MAX;
    job->finished_ms = job->lost_since_ms = job->checkpoints.due_ms = MN_NEVER;
    job->is_dirty = true;
    job->needs = mn_alloc(1 + spec->n_roles, sizeof *job->needs);
    for (size_t kind = 0; kind <= spec->n_roles; kind++)
        job->needs[kind] =
            mn_amount_resources(mn_amount_of(1, kind ? spec->roles[kind - 1]->needs : spec->needs));
    mn__totals__init(&job->totals);
    mn__shard_spec__init(&job->shard_spec);
    mn_job_enter_step(job, 0);
    return job;
}

void mn_job_release_run(struct mn_job *job, const struct mn_job_context *context) {
    mn_seats_release(job, context);
    mn_checkpoints_retire(job);
    mn_ledger_free(job->ledger);
    mn_shard_map_free(job->map);
    mn_message_free(job->shard_spec.restore);
    mn_layout_free(job->layout);
    job->ledger = NULL, job->map = NULL, job->shard_spec.restore = NULL, job->layout = NULL;
    job->milestones = (Mn__Milestones){0};
    job->recovery = (struct mn_recovery){0};
    job->custody = (struct mn_custody){0};
    job->pause = 0;
    job->finished_ms = MN_NEVER;
    if (context) context->roster->version++;
}

void mn_job_free(struct mn_job *job) {
    if (!job) return;
    mn_job_release_run(job, NULL);
    mn_checkpoints_release(&job->checkpoints);
    free(job->model_loss);
    free(job->save_failure);
    free(job->pending_save_failure);
    mn_notes_release(&job->notes);
    for (size_t i = 0; i < job->task_count; i++) mn_message_free(job->tasks[i]);
    free(job->tasks);
    free(job->needs);
    mn_message_free(job->spec);
    mn_message_free(job->redacted_spec);
    free(job);
}

Mn__JobStatus__State mn_job_state(const struct mn_job *job) {
    return job->state;
}

bool mn_job_is_recovering(const struct mn_job *job) {
    return job->map && !job->ledger && job->lost_since_ms == MN_NEVER &&
           !job->milestones.is_finished && !job->is_ending;
}

void mn_job_note(struct mn_job *job, const struct mn_job_context *context, const char *format,
                 ...) {
    char line[MN_REASON_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    mn_notes_add(&job->notes, line);
    mn_bulletin_add(context->bulletin, MN_NEWS_NOTE, job->id, line);
    mn_outbox_log(context->outbox, "job %" PRIu64 ": %s", job->id, line);
}

void mn_job_start(struct mn_job *job, const struct mn_job_context *context) {
    job->reason[0] = '\0';
    job->has_progress = false;
    if (mn_job_is_running(job)) return;
    job->state = MN__JOB_STATUS__STATE__RUNNING;
    job->started_ms = mn_job_time_ms(context);
    mn_outbox_log(context->outbox, "job %" PRIu64 " (%s) started", job->id, job->spec->name);
}

int mn_job_accept_model(struct mn_job *job, const Mn__Model *model, struct mn_error *err) {
    if (job->layout) return mn_layout_check_same(job->layout, model, err);
    MN_TRY(mn_layout_new(model, &job->layout, err));
    mn_seats_settle(job, job->seats ? job->worker_ranks : job->current.min_workers);
    job->policy = mn_policy_choose(&job->current, model);
    mn_memory_measure(job);
    job->milestones =
        (Mn__Milestones){MN_MESSAGE(milestones), .end_iteration = model->end_iteration};
    job->iteration = job->first_iteration = model->first_iteration;
    job->end_iteration = model->end_iteration == MN_OPEN_END ? 0 : model->end_iteration;
    job->is_dirty = true;
    return MN_OK;
}

/* For the first model of a job that goes on from another's checkpoint. */
int mn_job_adapt_inheritance(struct mn_job *job, struct mn_error *err) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    Mn__Checkpoint *checkpoint = mn_checkpoints_newest(checkpoints);
    if (!checkpoints->model) return MN_OK;
    if (mn_manifest_adapt(checkpoint, checkpoints->model, job->layout->model, &job->policy, err) !=
        MN_OK) {
        mn_layout_free(job->layout);
        job->layout = NULL;
        return err->code;
    }
    mn_message_free(checkpoints->model);
    checkpoints->model = NULL;
    job->iteration = checkpoint->iteration;
    mn_stored_model_rewind(job, checkpoint);
    return MN_OK;
}

/* A user's tasks may still read it. Nothing is trained again. */
static void keep_final_model(struct mn_job *job, int64_t heard_since_ms,
                             const struct mn_job_context *context) {
    if (mn_job_is_model_lost(job)) {
        snprintf(job->reason, sizeof job->reason, "a server was lost with part of the final model");
        return;
    }
    mn_shards_supervise(job, context);
    if (mn_job_is_running(job) && job->lost_since_ms == MN_NEVER)
        mn_recovery_supervise(job, heard_since_ms, context);
}

bool mn_job_is_model_lost(const struct mn_job *job) {
    return job->milestones.is_finished && job->map && !mn_job_has_final_checkpoint(job) &&
           (job->must_roll_back ||
            mn_placement_copies(job->map->holders, job->layout->chunk_count) == 0);
}

/* Tasks hear of the end only once a checkpoint has the final model, or has been tried. */
static void finish_if_kept(struct mn_job *job) {
    if (!job->ledger || !mn_ledger_has_done_last_cut(job->ledger) || mn_checkpoints_are_owed(job))
        return;
    if (!mn_job_has_final_checkpoint(job) && !job->checkpoints.failure) {
        mn_checkpoints_want(&job->checkpoints);
        return;
    }
    job->milestones.is_finished = job->is_dirty = job->has_news_for_tasks = true;
}

static void supervise_training(struct mn_job *job, int64_t heard_since_ms,
                               const struct mn_job_context *context) {
    mn_shards_supervise(job, context);
    if (!mn_job_is_running(job) || !job->map) return;
    if (job->lost_since_ms == MN_NEVER) mn_recovery_supervise(job, heard_since_ms, context);
    if (!mn_job_is_running(job) || job->must_roll_back) return;
    mn_custody_supervise(job);
    mn_checkpoints_supervise(job, context);
    finish_if_kept(job);
}

void mn_job_supervise(struct mn_job *job, int64_t heard_since_ms,
                      const struct mn_job_context *context) {
    if (job->is_ending) mn_job_supervise_ending(job, context);
    if (!mn_job_is_running(job)) return;
    job->reason[0] = '\0';
    if (job->step)
        snprintf(job->reason, sizeof job->reason, "running the step %s",
                 job->spec->steps[job->step - 1]->name);
    mn_attempt_supervise(job, heard_since_ms, context);
    if (!mn_job_is_running(job)) return;
    if (job->layout && !job->milestones.is_finished)
        supervise_training(job, heard_since_ms, context);
    else if (job->layout && job->map && !job->current.is_builtin)
        keep_final_model(job, heard_since_ms, context);
    if (mn_job_is_running(job)) mn_crew_inform(job, MN_NO_RANK, context);
}

bool mn_job_is_pressing(const struct mn_job *job) {
    if (!job->map || job->lost_since_ms != MN_NEVER || job->milestones.is_finished) return false;
    if (!job->ledger) return job->recovery.stage != MN_SURVEYING;
    if (job->recovery.wants_survey) return true;
    for (uint32_t rank = 0; rank < job->worker_ranks && job->checkpoints.stage == MN_IDLE; rank++)
        if (job->seats[rank].has_left && !job->seats[rank].custody.may_exit) return true;
    return mn_checkpoints_are_pressing(job);
}

int mn_job_inherit(struct mn_job *job, const struct mn_job *earlier, struct mn_error *err) {
    const Mn__Checkpoint *newest = mn_checkpoints_newest(&earlier->checkpoints);
    if (earlier->state <= MN__JOB_STATUS__STATE__RUNNING)
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has not ended; wait for it, or cancel it",
                       earlier->id);
    if (!newest)
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has no checkpoint to go on from%s%s",
                       earlier->id, earlier->model_loss ? ": " : "",
                       earlier->model_loss ? earlier->model_loss : "");
    /* With nothing trained, a fresh start is the same, and does not rest on a load cut short. */
    if (newest->iteration == earlier->checkpoints.model->first_iteration) return MN_OK;
    Mn__Checkpoint *copy = mn_message_copy(newest);
    copy->job = mn_checkpoint_owner(newest, earlier->id);
    copy->has_job = true;
    MN_APPEND(job->checkpoints.kept, job->checkpoints.kept_count, copy);
    job->checkpoints.model = mn_message_copy(earlier->checkpoints.model);
    job->iteration = copy->iteration;
    return MN_OK;
}

void mn_job_want_checkpoint(struct mn_job *job) {
    if (!mn_job_is_running(job) || !job->milestones.is_loaded || job->milestones.is_finished ||
        job->checkpoints.awaits_first)
        return;
    job->stored_model.wanted_steps = job->stored_model.steps;
    mn_checkpoints_want(&job->checkpoints);
}

int mn_job_locate_checkpoint(const struct mn_job *job, const struct mn_roster *roster,
                             Mn__Manifest **out, struct mn_error *err) {
    Mn__Checkpoint *newest = mn_checkpoints_newest(&job->checkpoints);
    const char *cause = job->model_loss ? job->model_loss : job->checkpoints.failure;
    if (!newest)
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has no checkpoint: %s", job->id,
                       cause ? cause : "it has not trained a model on the servers");
    Mn__Restore *restore = mn_manifest_locate(newest, job->id, roster);
    if (!restore)
        return mn_fail(err, MN_EINVAL,
                       "part of job %" PRIu64 "'s checkpoint is on no live server; start the "
                       "servers that it had, on their --state folders",
                       job->id);
    *out = mn_message_copy(
        &(Mn__Manifest){MN_MESSAGE(manifest), .restore = restore,
                        .model = job->layout ? job->layout->model : job->checkpoints.model});
    mn_message_free(restore);
    return MN_OK;
}

int mn_job_save(struct mn_job *job, uint64_t sender, uint64_t serial, struct mn_error *err) {
    if (job->saver == sender && job->save_serial == serial) return MN_OK;
    if (!mn_job_is_running(job))
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " %s, so there is nothing to save", job->id,
                       job->state == MN__JOB_STATUS__STATE__QUEUED ? "has not started"
                                                                   : "has ended");
    job->saver = sender;
    job->save_serial = serial;
    job->saves_asked++;
    job->is_dirty = true;
    return MN_OK;
}

void mn_job_stop(struct mn_job *job, const struct mn_job_context *context) {
    if (job->state > MN__JOB_STATUS__STATE__RUNNING) return;
    job->was_stopped = job->is_dirty = true;
    if (job->state == MN__JOB_STATUS__STATE__QUEUED) mn_job_cancel(job, context);
    if (job->ledger) mn_ledger_stop(job->ledger);
}
