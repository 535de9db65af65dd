#include "scheduler/training/unsaved_steps.h"

#include "lib/base/memory.h"

/* A private cluster ends with its last task, which holds its steps itself until then. */
static bool is_alone_for_good(const struct mn_training *training, const struct mn_slot *slot) {
    MN_EACH_WORKER_SLOT (other, training->attempt)
        if (other != slot && !other->has_exited) return false;
    return training->info->spec->discards_model;
}

void mn_unsaved_hear(const struct mn_training *training, struct mn_slot *slot,
                     const Mn__Custody *report, bool has_checkpoint) {
    struct mn_slot_steps *steps = &slot->steps;
    if (report) steps->report = *report;
    if (!slot->has_left || steps->may_exit) return;
    /* Before the first checkpoint nothing has been trained, and a loss starts all tasks again. */
    bool is_idle = steps->report.changes == 0;
    steps->is_saved |= is_idle && has_checkpoint;
    steps->may_exit = steps->is_saved || is_idle || !mn_is_rebuildable(training) ||
                      training->milestones.is_finished || training->awaits_first_checkpoint ||
                      is_alone_for_good(training, slot);
}

void mn_unsaved_drop_task(struct mn_unsaved *unsaved, const struct mn_training *training,
                          const struct mn_slot *slot, bool has_succeeded) {
    if (!mn_is_rebuildable(training) || !training->milestones.is_loaded ||
        !mn_slot_holds_steps(slot) || training->awaits_first_checkpoint)
        return;
    unsaved->steps = MN_MAX(unsaved->steps, has_succeeded ? MN_OF_EXITED_TASK : MN_OF_LOST_TASK);
    unsaved->below = MN_MAX(unsaved->below, slot->steps.finished_below);
    unsaved->is_in_snapshot = false;
    training->info->is_dirty = true;
}

/* A task that has left may have closed its session, and pushes no more. Only in a rebuild may it
 * have a push to repeat. */
bool mn_tasks_are_paused(const struct mn_training *training, bool is_rebuild) {
    MN_EACH_WORKER_SLOT (slot, training->attempt)
        if (mn_slot_holds_steps(slot) && (!slot->has_left || is_rebuild) &&
            !mn_slot_has_failed(slot) && slot->steps.report.paused != training->pause)
            return false;
    return true;
}

void mn_unsaved_mark(struct mn_unsaved *unsaved, struct mn_attempt *attempt) {
    unsaved->is_in_snapshot = true;
    MN_EACH_WORKER_SLOT (slot, attempt) {
        slot->steps.marked_changes = slot->steps.report.changes;
        slot->steps.is_marked = slot->has_left;
    }
}

/* A snapshot leaves out the round that is open. A task whose count of changes has moved since the
 * mark, as a late report can show, waits for the next. */
void mn_unsaved_settle(struct mn_unsaved *unsaved, struct mn_attempt *attempt,
                       const Mn__Checkpoint *checkpoint) {
    if (checkpoint && unsaved->is_in_snapshot && checkpoint->iteration >= unsaved->below)
        unsaved->steps = MN_ALL_SAVED;
    MN_EACH_WORKER_SLOT (slot, attempt) {
        struct mn_slot_steps *steps = &slot->steps;
        steps->report.wants_checkpoint = false;
        if (!steps->is_marked || steps->marked_changes != steps->report.changes) continue;
        steps->may_exit = true;
        steps->is_saved |= checkpoint && checkpoint->iteration >= steps->finished_below;
    }
}

bool mn_unsaved_wants_checkpoint(const struct mn_unsaved *unsaved,
                                 const struct mn_training *training, const Mn__Checkpoint *newest,
                                 bool is_possible) {
    if (!mn_is_rebuildable(training) || training->awaits_first_checkpoint) return false;
    bool has_moved = !newest || training->iteration > newest->iteration;
    bool is_wanted = unsaved->steps != MN_ALL_SAVED && training->iteration >= unsaved->below &&
                     (!unsaved->is_in_snapshot || (is_possible && has_moved));
    MN_EACH_WORKER_SLOT (slot, training->attempt) {
        is_wanted |= slot->has_left && !slot->steps.may_exit;
        is_wanted |= slot->steps.report.wants_checkpoint && is_possible &&
                     (has_moved || slot->steps.marked_changes != slot->steps.report.changes);
    }
    return is_wanted;
}
