#include "scheduler/job.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "scheduler/job_parts.h"
#include "scheduler/policy.h"

static int check_spec(const Mn__JobSpec *spec, struct mn_error *err) {
    if (spec->n_command == 0 || spec->min_workers == 0 || spec->min_workers > spec->workers ||
        spec->workers > MN_MAX_WORKERS || spec->min_servers == 0 ||
        spec->min_servers > spec->servers || spec->servers > MN_MAX_SERVERS)
        return mn_fail(err, MN_EINVAL, "a job needs a command, 1 to %d workers and 1 to %d servers",
                       MN_MAX_WORKERS, MN_MAX_SERVERS);
    if (spec->replicas == 0 || spec->replicas > MN_MIN(spec->min_servers, MN_PLACES - 1) ||
        spec->checkpoint_period_ms > INT32_MAX * UINT64_C(1000))
        return mn_fail(
            err, MN_EINVAL,
            "a job has 1 or 2 replicas, a server for each, and a checkpoint period under 68 years");
    return MN_OK;
}

int mn_job_new(uint64_t id, uint64_t submitter, const Mn__Request *request, struct mn_job **out,
               struct mn_error *err) {
    MN_TRY(check_spec(request->submit, err));
    struct mn_job *job = *out = mn_alloc(1, sizeof *job);
    job->id = id;
    job->submitter = submitter;
    job->request_serial = request->serial;
    job->spec = mn_message_copy(request->submit);
    job->finished_ms = job->lost_since_ms = job->checkpoints.due_ms = MN_NEVER;
    job->is_dirty = true;
    mn__totals__init(&job->totals);
    mn__shard_spec__init(&job->shard_spec);
    return MN_OK;
}

static void release_resources(struct mn_job *job) {
    mn_crew_release(job);
    mn_checkpoints_release(job);
    mn_ledger_free(job->ledger);
    mn_shard_map_free(job->map);
    mn_message_free(job->shard_spec.restore);
    mn_layout_free(job->layout);
    job->ledger = NULL, job->map = NULL, job->shard_spec.restore = NULL, job->layout = NULL;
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

const Mn__JobSpec *mn_job_spec(const struct mn_job *job) {
    return job->spec;
}

bool mn_job_came_from(const struct mn_job *job, uint64_t submitter, uint64_t request_serial) {
    return job->submitter == submitter && job->request_serial == request_serial;
}

bool mn_job_is_recovering(const struct mn_job *job) {
    return job->map && !job->ledger && job->lost_since_ms == MN_NEVER &&
           !job->milestones.is_finished;
}

Mn__JobStatus mn_job_status(const struct mn_job *job) {
    const struct mn_checkpoints *checkpoints = &job->checkpoints;
    Mn__JobStatus status = {MN_MESSAGE(job_status),
                            job->id,
                            job->state,
                            (char *)job->reason,
                            job->spec->name,
                            job->spec->user,
                            job->iteration,
                            job->first_iteration,
                            job->end_iteration,
                            (Mn__Totals *)&job->totals,
                            job->has_loss,
                            job->loss,
                            .workers = mn_crew_size(job),
                            .redone_iterations = job->redone_iterations,
                            .has_checkpoint = checkpoints->kept_count > 0};
    if (status.has_checkpoint)
        status.checkpoint = checkpoints->kept[checkpoints->kept_count - 1]->iteration;
    if (job->map) {
        status.servers = (uint32_t)job->map->message.n_servers;
        status.copies = mn_placement_copies(job->map->holders, job->layout->chunk_count);
    }
    return status;
}

void mn_job_read_notes(const struct mn_job *job, uint64_t seen, char **lines, size_t capacity,
                       Mn__JobStatus *status) {
    status->notes = lines;
    status->note_count = seen;
    status->n_notes = mn_notes_read(&job->notes, &status->note_count, lines, capacity);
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
    mn_bulletin_add(context->bulletin, MN_NEWS_ENDED, job->id, NULL);
    job->state = state;
    job->is_dirty = true;
    context->roster->version++;
    release_resources(job);
}

void mn_job_fail(struct mn_job *job, const struct mn_job_context *context, const char *format,
                 ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(job->reason, sizeof job->reason, format, args);
    va_end(args);
    mn_job_end(job, MN__JOB_STATUS__STATE__FAILED, context);
}

void mn_job_try_start(struct mn_job *job, const struct mn_job *ahead,
                      const struct mn_job_context *context) {
    const Mn__JobSpec *spec = job->spec;
    if (ahead) {
        snprintf(job->reason, sizeof job->reason, "waiting behind job %" PRIu64, ahead->id);
        return;
    }
    uint32_t slots = mn_roster_free_slots(context->roster),
             servers = mn_roster_usable_servers(context->roster);
    if (slots < spec->min_workers || servers < spec->min_servers) {
        snprintf(job->reason, sizeof job->reason,
                 "waiting for worker slots (%" PRIu32 " free of %" PRIu32
                 " needed) and servers (%" PRIu32 " of %" PRIu32 ")",
                 slots, spec->min_workers, servers, spec->min_servers);
        return;
    }
    job->state = MN__JOB_STATUS__STATE__RUNNING;
    job->seats = mn_alloc(spec->workers, sizeof *job->seats);
    mn_outbox_log(context->outbox, "job %" PRIu64 " (%s) started", job->id, spec->name);
    mn_job_supervise(job, INT64_MIN, context);
}

int mn_job_accept_model(struct mn_job *job, const Mn__Model *model, struct mn_error *err) {
    if (job->layout) return mn_layout_check_same(job->layout, model, err);
    MN_TRY(mn_layout_new(model, &job->layout, err));
    job->policy = mn_policy_choose(job->spec, model);
    job->milestones =
        (Mn__Milestones){MN_MESSAGE(milestones), .end_iteration = model->end_iteration};
    job->iteration = job->first_iteration = model->first_iteration;
    job->end_iteration = model->end_iteration;
    job->is_dirty = true;
    return MN_OK;
}

void mn_job_open_ledger(struct mn_job *job, const Mn__TicketRange *tickets) {
    mn_ledger_free(job->ledger);
    job->ledger = mn_ledger_new(
        &(struct mn_ledger_config){job->layout->model, &job->policy, &job->milestones, *tickets,
                                   job->milestones.is_loaded ? 1 : mn_crew_size(job)});
    if (job->was_stopped) mn_ledger_stop(job->ledger);
    job->iteration = mn_ledger_iteration(job->ledger);
    job->earlier_elapsed_ms = job->totals.elapsed_ms;
    job->is_dirty = true;
}

void mn_job_supervise(struct mn_job *job, int64_t heard_since_ms,
                      const struct mn_job_context *context) {
    if (!mn_job_is_running(job)) return;
    job->reason[0] = '\0';
    mn_crew_supervise(job, heard_since_ms, context);
    if (job->layout && !job->milestones.is_finished) {
        mn_shards_supervise(job, context);
        mn_checkpoints_supervise(job, context);
    }
    if (mn_job_is_running(job)) mn_crew_inform(job, MN_NO_RANK, context);
}

void mn_job_stop(struct mn_job *job, const struct mn_job_context *context) {
    job->was_stopped = job->is_dirty = true;
    if (job->state == MN__JOB_STATUS__STATE__QUEUED) mn_job_cancel(job, context);
    if (job->ledger) mn_ledger_stop(job->ledger);
}

void mn_job_cancel(struct mn_job *job, const struct mn_job_context *context) {
    if (job->state <= MN__JOB_STATUS__STATE__RUNNING)
        mn_job_end(job, MN__JOB_STATUS__STATE__CANCELLED, context);
}
