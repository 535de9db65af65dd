/* A job's end. Its tasks go at once, but its servers only when they have written its last weights.
 * Until then it counts as running, so whoever waits for it finds those weights. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/text.h"
#include "lib/model/chunk_version.h"
#include "scheduler/jobs/job_parts.h"

static bool goes_well(const struct mn_job *job) {
    return job->outcome == MN__JOB_STATUS__STATE__SUCCEEDED ||
           job->outcome == MN__JOB_STATUS__STATE__RUNNING;
}

static bool are_weights_wanted(const struct mn_job *job) {
    return job->map && job->milestones.is_loaded &&
           !(job->spec->discards_model && (job->spec->is_builtin || goes_well(job)));
}

static void close_job(struct mn_job *job, const struct mn_job_context *context) {
    bool has_failed = job->outcome == MN__JOB_STATUS__STATE__FAILED;
    mn_outbox_log(context->outbox, "job %" PRIu64 " %s%s", job->id,
                  has_failed     ? "failed: "
                  : *job->reason ? "was "
                                 : "succeeded",
                  job->reason);
    mn_bulletin_add(context->bulletin, MN_NEWS_ENDED, job->id, has_failed ? job->reason : NULL);
    job->state = job->outcome;
    job->ended_ms = mn_job_time_ms(context);
    mn_job_redact_spec(job->spec);
    mn_message_free(job->redacted_spec);
    job->redacted_spec = NULL;
    mn_job_enter_step(job, job->step);
}

/* `loss` is NULL, or why the last weights were not kept. */
static void let_servers_go(struct mn_job *job, const char *loss,
                           const struct mn_job_context *context) {
    const Mn__Checkpoint *newest = mn_checkpoints_newest(&job->checkpoints);
    if (loss) job->model_loss = mn_copy_text(loss);
    if (loss && newest)
        mn_job_note(
            job, context,
            "Its last weights were not kept: %s. The latest checkpoint is of iteration %" PRIu64,
            loss, mn_checkpoint_shown_iteration(newest));
    job->is_ending = false;
    job->iteration = mn_job_shown_iteration(job);
    mn_job_release_run(job, context);
    if (job->outcome != MN__JOB_STATUS__STATE__RUNNING) {
        close_job(job, context);
        return;
    }
    job->deaths_since_progress = 0;
    mn_job_enter_step(job, job->step + 1);
    mn_job_note(job, context, "Step %" PRIu32 " of %zu: %s", job->step, job->spec->n_steps,
                job->spec->steps[job->step - 1]->name);
}

/* A job must not pass for a success if the model that it made is gone. */
static void end_with_loss(struct mn_job *job, const char *loss,
                          const struct mn_job_context *context) {
    if (goes_well(job)) {
        job->outcome = MN__JOB_STATUS__STATE__FAILED;
        snprintf(job->reason, sizeof job->reason,
                 "its tasks succeeded, but its last weights were lost: %.1000s", loss);
    }
    let_servers_go(job, loss, context);
}

static bool has_lost_a_shard(const struct mn_job *job) {
    return job->must_roll_back || job->recovery.is_rebuild || job->shard_spec.restore ||
           mn_placement_copies(job->map->holders, job->layout->chunk_count) == 0;
}

static void begin_ending(struct mn_job *job, Mn__JobStatus__State outcome,
                         const struct mn_job_context *context) {
    job->outcome = outcome;
    mn_seats_release(job, context);
    bool has_checkpoint = job->checkpoints.kept_count > 0;
    if (!are_weights_wanted(job) ||
        (has_checkpoint && mn_job_is_rebuildable(job) && !job->milestones.is_finished &&
         job->custody.unsaved == MN_ALL_SAVED) ||
        (job->milestones.is_finished && mn_job_has_final_checkpoint(job))) {
        let_servers_go(job, NULL, context);
    } else if (job->milestones.is_finished && (job->checkpoints.failure || has_lost_a_shard(job))) {
        let_servers_go(job,
                       job->checkpoints.failure ? job->checkpoints.failure : "a server was lost",
                       context);
    } else if (has_lost_a_shard(job)) {
        end_with_loss(job, "a server was lost", context);
    } else {
        /* The new generation shuts out the tasks, which may take a while to stop. */
        job->is_ending = true;
        mn_shards_renew(job);
        mn_ledger_free(job->ledger);
        job->ledger = NULL;
        mn_checkpoints_want(&job->checkpoints);
    }
}

void mn_job_supervise_ending(struct mn_job *job, const struct mn_job_context *context) {
    if (has_lost_a_shard(job)) {
        end_with_loss(job, "a server was lost", context);
        return;
    }
    mn_shards_supervise(job, context);
    mn_checkpoints_supervise(job, context);
    if (mn_checkpoints_are_owed(job)) return;
    const Mn__Checkpoint *newest = mn_checkpoints_newest(&job->checkpoints);
    if (!job->checkpoints.failure) job->iteration = newest->iteration;
    if (!job->checkpoints.failure && mn_job_counts_pushes(job))
        job->totals.tickets = mn_chunk_versions_bounds(newest->versions).least_pushes;
    let_servers_go(job, job->checkpoints.failure, context);
}

void mn_job_fail(struct mn_job *job, const struct mn_job_context *context, const char *format,
                 ...) {
    char cause[MN_REASON_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    if (job->is_ending) {
        end_with_loss(job, cause, context);
        return;
    }
    snprintf(job->reason, sizeof job->reason, "%s", cause);
    begin_ending(job, MN__JOB_STATUS__STATE__FAILED, context);
}

void mn_job_advance(struct mn_job *job, const struct mn_job_context *context) {
    bool is_last = job->step == job->spec->n_steps || job->was_stopped;
    job->reason[0] = '\0';
    begin_ending(job, is_last ? MN__JOB_STATUS__STATE__SUCCEEDED : MN__JOB_STATUS__STATE__RUNNING,
                 context);
}

void mn_job_cancel(struct mn_job *job, const struct mn_job_context *context) {
    if (job->state > MN__JOB_STATUS__STATE__RUNNING ||
        (job->is_ending && job->outcome != MN__JOB_STATUS__STATE__RUNNING))
        return;
    snprintf(job->reason, sizeof job->reason, "cancelled");
    job->outcome = MN__JOB_STATUS__STATE__CANCELLED;
    job->is_dirty = true;
    if (!job->is_ending) begin_ending(job, job->outcome, context);
}
