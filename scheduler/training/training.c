#include "scheduler/training/training.h"

#include <assert.h>

#include "lib/model/footprint.h"
#include "lib/model/plan.h"
#include "scheduler/training/policy.h"

int mn_training_accept_model(struct mn_training *training, const Mn__Model *model,
                             struct mn_error *err) {
    if (training->layout) return mn_declaration_compare(training->layout->model, model, err);
    MN_TRY(mn_layout_new(model, &training->layout, err));
    struct mn_attempt *attempt = training->attempt;
    const Mn__JobSpec *spec = &training->info->current;
    mn_attempt_settle(attempt, attempt->slots ? attempt->worker_ranks : spec->min_workers);
    training->policy = mn_policy_choose(spec, model);
    mn_limit_damping(training->layout, &training->policy);
    training->milestones =
        (Mn__Milestones){MN_MESSAGE(milestones), .end_iteration = model->end_iteration};
    training->iteration = training->first_iteration = model->first_iteration;
    training->end_iteration = model->end_iteration == MN_OPEN_END ? 0 : model->end_iteration;
    training->info->is_dirty = true;
    return MN_OK;
}

void mn_training_release(struct mn_training *training) {
    mn_shard_map_free(training->map);
    training->map = NULL;
    mn_training_enter(training, MN_UNPLACED, NULL);
    mn_layout_free(training->layout);
    training->layout = NULL;
    training->milestones = (Mn__Milestones){0};
    training->pause = 0;
}

void mn_training_enter(struct mn_training *training, enum mn_stage stage,
                       struct mn_ledger *ledger) {
    /* A new era can begin in any stage but the last, and a job can end in any. */
    enum { ANY_TIME = 1 << MN_TRAINING | 1 << MN_REBUILDING | 1 << MN_UNPLACED };
    static const unsigned successors[] = {
        [MN_UNPLACED] = ANY_TIME | 1 << MN_DRAINING | 1 << MN_SURVEYING,
        [MN_TRAINING] = ANY_TIME | 1 << MN_DRAINING | 1 << MN_FLUSHING,
        [MN_REBUILDING] = ANY_TIME | 1 << MN_DRAINING,
        [MN_DRAINING] = ANY_TIME | 1 << MN_SURVEYING | 1 << MN_FLUSHING,
        [MN_SURVEYING] = ANY_TIME | 1 << MN_FLUSHING,
        [MN_FLUSHING] = 1 << MN_UNPLACED};
    assert(successors[training->stage] & 1u << stage);
    assert((stage == MN_TRAINING) == (ledger != NULL));
    assert((stage == MN_UNPLACED) == (training->map == NULL));
    mn_ledger_free(training->ledger);
    training->ledger = ledger;
    training->stage = stage;
}

void mn_training_pause(struct mn_training *training, uint64_t pause) {
    training->has_news_for_tasks |= training->pause != pause;
    training->pause = pause;
}
