#include "scheduler/training/stored_model.h"

#include "lib/base/memory.h"
#include "scheduler/jobs/job_parts.h"

enum { PATIENCE_MS = 5000 };

static bool is_storing(const struct mn_seat *seat) {
    return seat->store.permitted > seat->store.done;
}

void mn_stored_model_hear(struct mn_job *job, struct mn_seat *seat, const Mn__StoreReport *report) {
    struct mn_stored_model *model = &job->stored_model;
    if (!report) return;
    if (report->done > seat->store.done) {
        model->stored_steps = MN_MAX(model->stored_steps, report->stored_steps);
        model->is_torn = false;
        job->has_news_for_tasks = true;
    }
    seat->store.wanted = report->wanted;
    seat->store.done = report->done;
    seat->store.steps = report->steps;
    model->is_used = true;
    model->steps = model->stored_steps;
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++)
        model->steps = MN_MAX(model->steps, job->seats[rank].store.steps);
}

void mn_stored_model_part(struct mn_job *job, const struct mn_seat *seat) {
    job->stored_model.is_torn |= is_storing(seat);
}

void mn_stored_model_rewind(struct mn_job *job, const Mn__Checkpoint *checkpoint) {
    uint64_t steps = checkpoint ? checkpoint->steps : 0;
    job->stored_model = (struct mn_stored_model){
        .is_used = job->stored_model.is_used, .steps = steps, .stored_steps = steps};
}

bool mn_stored_model_is_changing(const struct mn_job *job) {
    for (uint32_t rank = 0; job->stored_model.is_used && rank < job->worker_ranks; rank++)
        if (is_storing(&job->seats[rank])) return true;
    return false;
}

void mn_stored_model_permit(struct mn_job *job) {
    enum mn_checkpoint_stage stage = job->checkpoints.stage;
    if (!job->stored_model.is_used || stage == MN_PAUSING || stage == MN_COPYING ||
        mn_stored_model_is_changing(job))
        return;
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) {
        struct mn_seat_store *store = &job->seats[rank].store;
        if (store->wanted <= store->done) continue;
        store->permitted = store->wanted;
        job->has_news_for_tasks = true;
        return;
    }
}

static bool is_wanted(const struct mn_stored_model *model) {
    return model->is_torn || model->stored_steps < model->wanted_steps;
}

Mn__StoreOrders mn_stored_model_orders(const struct mn_job *job, const struct mn_seat *seat) {
    return (Mn__StoreOrders){MN_MESSAGE(store_orders), .permitted = seat->store.permitted,
                             .stored_steps = job->stored_model.stored_steps,
                             .is_wanted = is_wanted(&job->stored_model)};
}

bool mn_stored_model_is_awaited(struct mn_job *job, int64_t now_ms) {
    struct mn_stored_model *model = &job->stored_model;
    if (is_wanted(model) && !job->is_ending && !model->awaited_until_ms) {
        model->awaited_until_ms = now_ms + PATIENCE_MS;
        job->has_news_for_tasks = true;
    }
    if (is_wanted(model) && !job->is_ending &&
        (now_ms < model->awaited_until_ms || mn_stored_model_is_changing(job)))
        return true;
    model->awaited_until_ms = 0;
    model->wanted_steps = 0;
    return false;
}
