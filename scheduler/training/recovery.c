#include "scheduler/training/recovery.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/model/chunk_version.h"
#include "scheduler/jobs/job_parts.h"

static uint64_t round_tickets(const struct mn_job *job) {
    return job->policy.is_sync ? job->policy.workers : 1;
}

static void close_ledger(struct mn_job *job) {
    mn_ledger_free(job->ledger);
    job->ledger = NULL;
}

static void open_ledger(struct mn_job *job, struct mn_version_bounds bounds,
                        const Mn__ChunkVersions *survey, const struct mn_job_context *context) {
    close_ledger(job);
    job->ledger = mn_ledger_new(&(struct mn_ledger_config){
        .model = job->layout->model,
        .policy = &job->policy,
        .milestones = &job->milestones,
        .tickets = {MN_MESSAGE(ticket_range), .all_taken_below = bounds.all_taken_below,
                    .none_taken_from = bounds.none_taken_from},
        .awaited_ranks = job->milestones.is_loaded ? 1 : mn_seats_taken(job),
        .loads_on_first_rank = !job->current.is_builtin,
        .survey = survey,
        .defers_finish = !job->current.is_builtin || !job->spec->discards_model});
    if (job->was_stopped) mn_ledger_stop(job->ledger);
    job->iteration = mn_ledger_iteration(job->ledger);
    job->earlier_elapsed_ms = job->totals.elapsed_ms;
    if (job->layout->model->has_own_data) job->totals.tickets = bounds.least_pushes;

    uint64_t rounds =
        job->policy.is_sync
            ? mn_round_up(bounds.none_taken_from, round_tickets(job)) / round_tickets(job)
            : 0;
    job->custody.unsaved_below = rounds;
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++)
        job->seats[rank].custody.finished_below = rounds;
    job->recovery.stage = MN_STEADY;
    job->recovery.is_rebuild = false;
    job->recovery.is_count_sure = true;
    mn_crew_pause(job, job->checkpoints.awaits_first ? ++*context->serial : 0);
    job->is_dirty = job->has_news_for_tasks = true;
}

/* The job then runs as if for the first time, which is right whatever its tasks have done. */
static void start_all_again(struct mn_job *job, const struct mn_job_context *context) {
    mn_job_note(job, context,
                "No checkpoint holds the first weights and what was stored with them, so all tasks "
                "start again");
    mn_seats_release(job, context);
    job->milestones.is_loaded = false;
    job->checkpoints.awaits_first = true;
}

static bool rebuilds(const struct mn_job *job, const Mn__Checkpoint *checkpoint) {
    return mn_job_is_rebuildable(job) && !job->milestones.is_finished &&
           (checkpoint || (job->milestones.is_loaded && !job->checkpoints.awaits_first));
}

uint64_t mn_recovery_plan_era(struct mn_job *job, const Mn__Checkpoint *checkpoint,
                              const struct mn_job_context *context) {
    if (!job->map) return 0;
    if (rebuilds(job, checkpoint)) return job->map->message.term;
    uint64_t iteration = checkpoint ? checkpoint->iteration : job->first_iteration;
    uint64_t redone = job->iteration - MN_MIN(iteration, job->iteration);
    mn_job_note(
        job, context,
        "A shard was lost: rolling back to %s %" PRIu64 ", which redoes %" PRIu64 " iterations",
        checkpoint ? "the checkpoint of iteration" : "the start at iteration", iteration, redone);
    job->redone_iterations += redone;
    /* Our own tasks read the first weights from their files. A user's has them only until it
     * trains. */
    if (!checkpoint && !job->current.is_builtin && !job->checkpoints.awaits_first)
        start_all_again(job, context);
    return 0;
}

void mn_recovery_begin_era(struct mn_job *job, const Mn__Checkpoint *checkpoint,
                           const struct mn_job_context *context) {
    struct mn_recovery *recovery = &job->recovery;
    uint64_t iteration = checkpoint ? checkpoint->iteration : job->first_iteration;
    uint64_t ticket = iteration * round_tickets(job);
    struct mn_version_bounds bounds = {.least_pushes =
                                           (iteration - job->first_iteration) * round_tickets(job),
                                       .all_taken_below = ticket,
                                       .none_taken_from = ticket};
    if (checkpoint && checkpoint->versions) bounds = mn_chunk_versions_bounds(checkpoint->versions);
    bool is_rebuild = rebuilds(job, checkpoint);
    if (!job->milestones.is_finished)
        mn_milestones_rewind(&job->milestones, job->layout->model,
                             bounds.all_taken_below / round_tickets(job), checkpoint || is_rebuild);
    job->checkpoints.awaits_first = !job->milestones.is_loaded && !job->current.is_builtin;
    if (!job->milestones.is_loaded) {
        recovery->loaded_era = job->map->message.era;
        job->custody = (struct mn_custody){0};
    }
    if (!is_rebuild) {
        mn_stored_model_rewind(job, checkpoint);
        open_ledger(job, bounds, checkpoint ? checkpoint->versions : NULL, context);
        return;
    }
    close_ledger(job);
    recovery->stage = MN_REBUILDING;
    recovery->is_rebuild = true;
    recovery->base = (Mn__CheckpointMark){
        MN_MESSAGE(checkpoint_mark), .id = checkpoint ? checkpoint->id : 0, .iteration = iteration};
    mn_crew_pause(job, ++*context->serial);
}

uint64_t mn_recovery_begin_restart(struct mn_job *job, const Mn__ShardMap *stored,
                                   const struct mn_job_context *context) {
    bool drains = job->layout->model->has_own_data && job->milestones.is_loaded &&
                  !job->milestones.is_finished;
    job->recovery.stage = drains ? MN_DRAINING : MN_SURVEYING;
    if (drains) mn_crew_pause(job, ++*context->serial);
    return drains ? stored->term : 0;
}

/* A store that was under way when the shard was lost may be reported only now. */
bool mn_recovery_check_task(struct mn_job *job, const struct mn_seat *seat,
                            const struct mn_job_context *context) {
    const Mn__Custody *report = &seat->custody.report;
    if (job->current.is_builtin || report->changes == 0 ||
        report->first_era >= job->recovery.loaded_era)
        return false;
    start_all_again(job, context);
    while (job->checkpoints.kept_count) mn_checkpoints_forget(job, job->checkpoints.kept[0]->id);
    job->must_roll_back = true;
    return true;
}

static bool has_any_pushed(const struct mn_job *job) {
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++)
        if (mn_custody_involves(&job->seats[rank]) && job->seats[rank].custody.report.has_pushed)
            return true;
    return false;
}

/* Some steps are gone for good, so no task that counts on them may go on. One that starts again
 * counts on nothing: it finds the checkpoint's weights, and the checkpoint's iteration. */
static void give_up_rebuild(struct mn_job *job, const char *cause,
                            const struct mn_job_context *context) {
    uint64_t iteration = job->recovery.base.iteration;
    job->must_roll_back = true;
    if (!job->recovery.base.id) {
        start_all_again(job, context);
    } else if (has_any_pushed(job) || job->custody.unsaved == MN_OF_EXITED_TASK) {
        char text[MN_REASON_BYTES];
        snprintf(text, sizeof text,
                 "a shard was lost, and %s. The checkpoint of iteration %" PRIu64
                 " is kept: go on from it with `monsoon resubmit --resume`, and use --replicas 2 "
                 "to ride out such a loss",
                 cause, iteration);
        mn_attempt_fail(job, text, context);
    } else {
        mn_job_note(job, context,
                    "No task that had trained is left, so all start again from the checkpoint of "
                    "iteration %" PRIu64,
                    iteration);
        for (uint32_t rank = 0; rank < job->worker_ranks; rank++)
            if (mn_custody_involves(&job->seats[rank]))
                mn_seats_vacate(job, rank, MN__TASK_STATUS__STATE__STOPPED, NULL, context);
    }
    if (!mn_job_is_running(job)) return;
    job->redone_iterations += job->iteration - MN_MIN(iteration, job->iteration);
    job->iteration = iteration;
    job->totals.tickets = 0;
    mn_stored_model_rewind(job, mn_checkpoints_newest(&job->checkpoints));
    job->custody = (struct mn_custody){0};
}

static void enter(struct mn_job *job, enum mn_recovery_stage stage) {
    job->recovery.stage = stage;
    mn_shards_renew(job);
}

void mn_recovery_part(struct mn_job *job, const struct mn_seat *seat) {
    if (!job->ledger || !mn_job_is_rebuildable(job) || !seat->is_ready || seat->has_left) return;
    for (uint32_t rank = 0; job->policy.is_sync && rank < job->worker_ranks; rank++)
        if (&job->seats[rank] != seat && job->seats[rank].is_ready && !job->seats[rank].has_left)
            return;
    job->recovery.wants_survey = true;
}

/* Only the servers know how far a lost task came. In async mode it had not reported its latest
 * pushes. In sync mode its tickets are void, so with nobody else left each would be a round with no
 * step in it. The survey's new generation shuts out whatever of that task's is still on its way. */
static void survey_after_loss(struct mn_job *job) {
    job->recovery.wants_survey = false;
    if (!job->ledger || job->milestones.is_finished || job->checkpoints.awaits_first) return;
    mn_checkpoints_abandon(job);
    close_ledger(job);
    enter(job, MN_DRAINING);
}

static const char *const of_gone_task =
    "a task that has gone took with it steps that no checkpoint has";

static void advance_rebuild(struct mn_job *job, const struct mn_job_context *context) {
    bool lacks_rows = false, has_rebuilt = true;
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        const Mn__Custody *report = &job->seats[rank].custody.report;
        if (!mn_custody_involves(&job->seats[rank])) continue;
        if (report->rebuild != job->map->message.generation) return;
        lacks_rows |= report->lacks_rows;
        has_rebuilt &= report->has_rebuilt;
    }
    /* Others' weights may have a lost task's steps, which the survey's count will show. Its rows'
     * pushes were in its log alone. */
    bool is_unsaved = job->custody.unsaved != MN_ALL_SAVED, has_pushed = has_any_pushed(job);
    bool can_tell = job->layout->model->n_tables == 0 && job->recovery.is_count_sure && has_pushed;
    if (lacks_rows)
        give_up_rebuild(job, "the tasks no longer hold all their rows' pushes since the checkpoint",
                        context);
    else if ((is_unsaved && !can_tell) || (!has_pushed && !job->recovery.base.id))
        give_up_rebuild(job, of_gone_task, context);
    else if (has_rebuilt)
        enter(job, MN_DRAINING);
}

/* A task is told of this pause only together with the map, so its answer covers any push that it
 * has to repeat. The next generation shuts out a task that was given up meanwhile. */
static void advance_drain(struct mn_job *job, const struct mn_job_context *context) {
    if (job->recovery.paused_generation != job->map->message.generation) {
        job->recovery.paused_generation = job->map->message.generation;
        mn_crew_pause(job, ++*context->serial);
    }
    if (mn_custody_is_paused(job)) enter(job, MN_SURVEYING);
}

/* A lost task's share of the last round was still under way, as far as any other task knows. */
static bool has_every_step(const struct mn_job *job, struct mn_version_bounds bounds) {
    if (!job->recovery.is_count_sure) return job->custody.unsaved == MN_ALL_SAVED;
    return job->policy.is_sync ? bounds.least_iteration + 1 >= job->iteration
                               : bounds.least_pushes >= job->totals.tickets;
}

static void note_rebuild(struct mn_job *job, const struct mn_job_context *context) {
    if (!has_any_pushed(job)) return;
    char state[100] = "";
    if (mn_layout_planes(job->layout) > 1 && job->layout->dense_chunk_count > 0)
        snprintf(state, sizeof state,
                 "; the tensors' optimizer state has gone back to that of iteration %" PRIu64,
                 job->recovery.base.iteration);
    mn_job_note(job, context,
                "A shard was lost, and is rebuilt from the tasks with all their steps%s", state);
}

static void advance_survey(struct mn_job *job, const struct mn_job_context *context) {
    Mn__ChunkVersions *survey = mn_shard_map_survey(job->map);
    if (!survey) return;
    struct mn_version_bounds bounds = mn_chunk_versions_bounds(survey);
    if (job->recovery.is_rebuild && !has_every_step(job, bounds)) {
        give_up_rebuild(job, of_gone_task, context);
    } else {
        if (job->recovery.is_rebuild) note_rebuild(job, context);
        job->reason[0] = '\0';
        /* No task has this map yet, and servers pay no heed to terms. */
        job->map->message.term = job->map->message.generation;
        open_ledger(job, bounds, survey, context);
    }
    mn_message_free(survey);
}

/* One that has left and closed its session is not watched otherwise. */
static void drop_silent_leavers(struct mn_job *job, int64_t heard_since_ms) {
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        struct mn_seat *seat = &job->seats[rank];
        if (!seat->has_left || !mn_custody_involves(seat) || seat->heard_ms >= heard_since_ms)
            continue;
        mn_custody_part(job, seat, true);
        seat->heard_ms = 0;
    }
}

void mn_recovery_supervise(struct mn_job *job, int64_t heard_since_ms,
                           const struct mn_job_context *context) {
    struct mn_recovery *recovery = &job->recovery;
    assert((recovery->stage == MN_STEADY) == (job->ledger != NULL));
    if (recovery->wants_survey) survey_after_loss(job);
    if (recovery->is_rebuild) {
        snprintf(job->reason, sizeof job->reason, "%s",
                 job->shard_spec.restore ? "restoring a checkpoint"
                                         : "rebuilding a lost shard from what the tasks hold");
        drop_silent_leavers(job, heard_since_ms);
    }
    if (!mn_shard_map_is_ready(job->map)) return;
    switch (recovery->stage) {
    case MN_REBUILDING: advance_rebuild(job, context); break;
    case MN_DRAINING: advance_drain(job, context); break;
    case MN_SURVEYING: advance_survey(job, context); break;
    case MN_STEADY: break;
    }
}
