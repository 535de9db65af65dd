#include "scheduler/training/custody.h"

#include "lib/base/memory.h"
#include "scheduler/jobs/job_parts.h"

/* A private cluster ends with its last task, which holds its steps itself until then. */
static bool is_alone_for_good(const struct mn_job *job, const struct mn_seat *seat) {
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++)
        if (&job->seats[rank] != seat && !job->seats[rank].has_exited) return false;
    return job->spec->discards_model;
}

void mn_custody_hear(struct mn_job *job, struct mn_seat *seat, const Mn__Custody *report) {
    struct mn_seat_custody *custody = &seat->custody;
    if (report) custody->report = *report;
    if (!seat->has_left || custody->may_exit) return;
    /* Before the first checkpoint nothing has been trained, and a loss starts all tasks again. */
    bool is_idle = custody->report.changes == 0;
    custody->is_saved |= is_idle && job->checkpoints.kept_count > 0;
    custody->may_exit = custody->is_saved || is_idle || !mn_job_is_rebuildable(job) ||
                        job->milestones.is_finished || job->checkpoints.awaits_first ||
                        is_alone_for_good(job, seat);
}

void mn_custody_part(struct mn_job *job, const struct mn_seat *seat, bool has_succeeded) {
    struct mn_custody *custody = &job->custody;
    if (!mn_job_is_rebuildable(job) || !job->milestones.is_loaded || !mn_custody_involves(seat) ||
        job->checkpoints.awaits_first)
        return;
    custody->unsaved =
        MN_MAX(custody->unsaved, has_succeeded ? MN_OF_EXITED_TASK : MN_OF_LOST_TASK);
    custody->unsaved_below = MN_MAX(custody->unsaved_below, seat->custody.finished_below);
    custody->is_in_snapshot = false;
    job->is_dirty = true;
}

bool mn_custody_involves(const struct mn_seat *seat) {
    return seat->worker && seat->heard_ms && !seat->custody.is_saved;
}

/* A task that has left may have closed its session, and pushes no more. Only in a rebuild may it
 * have a push to repeat. */
bool mn_custody_is_paused(const struct mn_job *job) {
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        const struct mn_seat *seat = &job->seats[rank];
        if (mn_custody_involves(seat) && (!seat->has_left || job->recovery.is_rebuild) &&
            seat->custody.report.paused != job->pause)
            return false;
    }
    return true;
}

bool mn_custody_is_held_up(const struct mn_job *job) {
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++)
        if (job->seats[rank].custody.report.is_held_up) return true;
    return false;
}

void mn_custody_mark(struct mn_job *job) {
    job->custody.is_in_snapshot = true;
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        struct mn_seat *seat = &job->seats[rank];
        seat->custody.marked_changes = seat->custody.report.changes;
        seat->custody.is_marked = seat->has_left;
    }
}

/* A snapshot leaves out the round that is open. */
void mn_custody_settle(struct mn_job *job, const Mn__Checkpoint *checkpoint) {
    struct mn_custody *custody = &job->custody;
    if (checkpoint && custody->is_in_snapshot && checkpoint->iteration >= custody->unsaved_below)
        custody->unsaved = MN_ALL_SAVED;
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        struct mn_seat_custody *seat = &job->seats[rank].custody;
        seat->report.wants_checkpoint = false;
        if (!seat->is_marked || seat->marked_changes != seat->report.changes) continue;
        seat->may_exit = true;
        seat->is_saved |= checkpoint && checkpoint->iteration >= seat->finished_below;
    }
}

void mn_custody_supervise(struct mn_job *job) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    const struct mn_custody *custody = &job->custody;
    if (!mn_job_is_rebuildable(job) || checkpoints->awaits_first || mn_checkpoints_are_owed(job))
        return;
    const Mn__Checkpoint *newest = mn_checkpoints_newest(checkpoints);
    bool has_moved = !newest || job->iteration > newest->iteration;
    bool is_wanted = custody->unsaved != MN_ALL_SAVED && job->iteration >= custody->unsaved_below &&
                     (!custody->is_in_snapshot || (checkpoints->is_possible && has_moved));
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        const struct mn_seat *seat = &job->seats[rank];
        is_wanted |= seat->has_left && !seat->custody.may_exit;
        is_wanted |= seat->custody.report.wants_checkpoint && checkpoints->is_possible &&
                     (has_moved || seat->custody.marked_changes != seat->custody.report.changes);
    }
    if (is_wanted) mn_checkpoints_want(checkpoints);
}
