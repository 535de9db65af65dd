#include "scheduler/training/policy.h"

#include "kernels/optimizers/recipe.h"
#include "lib/model/declaration.h"

enum { STALENESS_PER_WORKER = 8 };
static const float spike_limit = 1.5f;

/* Sync tasks that have their gradients summed, and take the steps themselves, see from a round's
 * count of tickets that part of a push was lost. They then do that round again. */
static bool only_sums(const Mn__JobSpec *spec, const Mn__Model *model) {
    bool sums = false, learns = model->n_tables > 0;
    for (size_t i = 0; i < model->n_tensors; i++) {
        sums |= model->tensors[i]->rule == MONSOON_SUMMED;
        learns |= model->tensors[i]->rule == MONSOON_LEARNED;
    }
    return spec->is_sync && sums && !learns;
}

Mn__Policy mn_policy_choose(const Mn__JobSpec *spec, const Mn__Model *model) {
    Mn__Policy policy = {MN_MESSAGE(policy), .workers = spec->workers, .is_sync = spec->is_sync};
    /* Where tickets fix the data, another task sends what is missing of a push. Our own tasks have
     * their own data only in benchmarks, which stand for such jobs. */
    policy.has_stages_pushes = policy.stages_pushes =
        model->has_own_data && !spec->is_builtin && !only_sums(spec, model) && !model->has_rounds;
    if (model->has_rounds) policy.is_sync = false; /* its tickets fill no rounds of their own */
    if (spec->is_sync || model->has_rounds) return policy;
    /* A task's own batch cannot be done again, so a bound would keep a slow one from teaching. */
    uint64_t usual_bound =
        model->has_own_data ? UINT64_MAX : (uint64_t)STALENESS_PER_WORKER * spec->workers;
    policy.staleness_bound = spec->has_staleness_bound ? spec->staleness_bound : usual_bound;
    if (spec->workers == 1 || spec->is_plain_async) return policy;
    policy.slot_momentum = true;
    policy.warm_up_updates = mn_recipe_warm_up(spec->workers);
    bool needs_limit = mn_optimizer_of(model->method)->needs_spike_limit;
    bool damps_moves = false;
    for (size_t i = 0; i < model->n_tensors; i++) {
        const struct mn_optimizer *optimizer = mn_tensor_optimizer(model, model->tensors[i]);
        needs_limit |= optimizer->needs_spike_limit;
        damps_moves |= optimizer->damps_moves;
    }
    policy.has_damps = policy.damps = mn_recipe_damps(spec->workers, damps_moves);
    if (needs_limit) policy.spike_limit = spike_limit;
    return policy;
}
