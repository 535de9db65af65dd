#include "scheduler/training/stopping.h"

/* A task may be busy between two tensors of a push, or never come to its next step. */
enum { PUSH_PATIENCE_MS = 10000, STORE_PATIENCE_MS = 5000 };

static bool can_push(const struct mn_recovery *recovery) {
    const struct mn_training *training = recovery->training;
    return recovery->health == MN_WHOLE && training->stage != MN_SURVEYING &&
           training->milestones.is_loaded && !training->milestones.is_finished &&
           !training->awaits_first_checkpoint && mn_attempt_workers(training->attempt) > 0;
}

/* The servers only sum such tasks' pushes, so only a store can be left half done. That is awaited
 * for as long as its task lives. */
static bool has_stored(struct mn_stopping *stopping, bool wants_store, int64_t waited_ms) {
    struct mn_stored_model *model = &stopping->recovery->checkpoints->stored_model;
    MN_EACH_WORKER_SLOT (slot, model->training->attempt)
        if (mn_slot_is_storing(slot) && !mn_slot_has_failed(slot)) return false;
    if (!wants_store || model->stored_steps >= stopping->steps || waited_ms >= STORE_PATIENCE_MS)
        return true;
    model->training->has_news_for_tasks |= model->wanted_steps < stopping->steps;
    model->wanted_steps = stopping->steps;
    return false;
}

/* Any pause will do, a snapshot's too. If that ends first, the next call begins another. */
bool mn_stopping_is_safe(struct mn_stopping *stopping, bool wants_store,
                         const struct mn_job_context *context) {
    struct mn_training *training = stopping->recovery->training;
    const struct mn_stored_model *model = &stopping->recovery->checkpoints->stored_model;
    if (!can_push(stopping->recovery)) return true;
    if (!stopping->is_begun)
        *stopping = (struct mn_stopping){stopping->recovery, .is_begun = true,
                                         .began_ms = context->now_ms, .steps = model->steps};
    stopping->was_asked = true;
    int64_t waited_ms = context->now_ms - stopping->began_ms;
    if (model->is_used) return has_stored(stopping, wants_store, waited_ms);
    if (waited_ms >= PUSH_PATIENCE_MS) return true;
    if (training->stage != MN_TRAINING) return false;
    if (!training->pause) mn_training_pause(training, stopping->pause = ++*context->serial);
    return mn_tasks_are_paused(training, false);
}

void mn_stopping_review(struct mn_stopping *stopping) {
    struct mn_training *training = stopping->recovery->training;
    if (stopping->is_begun && !stopping->was_asked) {
        if (training->pause == stopping->pause) mn_training_pause(training, 0);
        stopping->is_begun = false;
    }
    stopping->was_asked = false;
}
