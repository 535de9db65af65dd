#include "scheduler/job.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "client/plan.h"
#include "scheduler/job_parts.h"
#include "scheduler/policy.h"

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

static void release_resources(struct mn_job *job, const struct mn_job_context *context) {
    mn_seats_release(job, context);
    mn_checkpoints_release(job);
    mn_ledger_free(job->ledger);
    mn_shard_map_free(job->map);
    mn_message_free(job->shard_spec.restore);
    mn_layout_free(job->layout);
    job->ledger = NULL, job->map = NULL, job->shard_spec.restore = NULL, job->layout = NULL;
    job->milestones = (Mn__Milestones){0};
    job->finished_ms = MN_NEVER;
    if (context) context->roster->version++;
}

void mn_job_free(struct mn_job *job) {
    if (!job) return;
    release_resources(job, NULL);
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
           !job->milestones.is_finished;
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

void mn_job_end(struct mn_job *job, Mn__JobStatus__State state,
                const struct mn_job_context *context) {
    bool has_failed = state == MN__JOB_STATUS__STATE__FAILED;
    if (!has_failed)
        snprintf(job->reason, sizeof job->reason, "%s",
                 state == MN__JOB_STATUS__STATE__CANCELLED ? "cancelled" : "");
    mn_outbox_log(context->outbox, "job %" PRIu64 " %s%s", job->id,
                  has_failed     ? "failed: "
                  : *job->reason ? "was "
                                 : "succeeded",
                  job->reason);
    mn_bulletin_add(context->bulletin, MN_NEWS_ENDED, job->id, has_failed ? job->reason : NULL);
    job->state = state;
    job->ended_ms = mn_job_time_ms(context);
    release_resources(job, context);
    mn_job_redact_spec(job->spec);
    mn_message_free(job->redacted_spec);
    job->redacted_spec = NULL;
    mn_job_enter_step(job, job->step);
}

void mn_job_fail(struct mn_job *job, const struct mn_job_context *context, const char *format,
                 ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(job->reason, sizeof job->reason, format, args);
    va_end(args);
    mn_job_end(job, MN__JOB_STATUS__STATE__FAILED, context);
}

void mn_job_start(struct mn_job *job, const struct mn_job_context *context) {
    job->reason[0] = '\0';
    job->has_progress = false;
    if (mn_job_is_running(job)) return;
    job->state = MN__JOB_STATUS__STATE__RUNNING;
    job->started_ms = mn_job_time_ms(context);
    mn_outbox_log(context->outbox, "job %" PRIu64 " (%s) started", job->id, job->spec->name);
}

void mn_job_advance(struct mn_job *job, const struct mn_job_context *context) {
    if (job->step == job->spec->n_steps || job->was_stopped) {
        mn_job_end(job, MN__JOB_STATUS__STATE__SUCCEEDED, context);
        return;
    }
    release_resources(job, context);
    job->deaths_since_progress = 0;
    mn_job_enter_step(job, job->step + 1);
    mn_job_note(job, context, "Step %" PRIu32 " of %zu: %s", job->step, job->spec->n_steps,
                job->spec->steps[job->step - 1]->name);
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

void mn_job_open_ledger(struct mn_job *job, const Mn__TicketRange *tickets) {
    mn_ledger_free(job->ledger);
    job->ledger = mn_ledger_new(
        &(struct mn_ledger_config){job->layout->model, &job->policy, &job->milestones, *tickets,
                                   job->milestones.is_loaded ? 1 : mn_seats_taken(job),
                                   !job->current.is_builtin && job->totals.tickets == 0});
    if (job->was_stopped) mn_ledger_stop(job->ledger);
    job->iteration = mn_ledger_iteration(job->ledger);
    job->earlier_elapsed_ms = job->totals.elapsed_ms;
    job->is_dirty = true;
}

/* A user's tasks may still read it. Replicas take over, but nothing is trained again. */
static void keep_final_model(struct mn_job *job, const struct mn_job_context *context) {
    if (!job->must_roll_back &&
        mn_placement_copies(job->map->holders, job->layout->chunk_count) > 0)
        mn_shards_supervise(job, context);
    else
        snprintf(job->reason, sizeof job->reason, "a server was lost with part of the final model");
}

void mn_job_supervise(struct mn_job *job, int64_t heard_since_ms,
                      const struct mn_job_context *context) {
    if (!mn_job_is_running(job)) return;
    job->reason[0] = '\0';
    if (job->step)
        snprintf(job->reason, sizeof job->reason, "running the step %s",
                 job->spec->steps[job->step - 1]->name);
    mn_attempt_supervise(job, heard_since_ms, context);
    if (job->layout && !job->milestones.is_finished) {
        mn_shards_supervise(job, context);
        mn_checkpoints_supervise(job, context);
    } else if (job->layout && job->map && !job->current.is_builtin) {
        keep_final_model(job, context);
    }
    if (mn_job_is_running(job)) mn_crew_inform(job, MN_NO_RANK, context);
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
    job->checkpoints.is_wanted = job->is_dirty = true;
    return MN_OK;
}

void mn_job_stop(struct mn_job *job, const struct mn_job_context *context) {
    if (job->state > MN__JOB_STATUS__STATE__RUNNING) return;
    job->was_stopped = job->is_dirty = true;
    if (job->state == MN__JOB_STATUS__STATE__QUEUED) mn_job_cancel(job, context);
    if (job->ledger) mn_ledger_stop(job->ledger);
}

void mn_job_cancel(struct mn_job *job, const struct mn_job_context *context) {
    if (job->state <= MN__JOB_STATUS__STATE__RUNNING)
        mn_job_end(job, MN__JOB_STATUS__STATE__CANCELLED, context);
}
