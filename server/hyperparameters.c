#include "server/hyperparameters.h"

#include <assert.h>
#include <math.h>

#include "lib/base/memory.h"

struct monsoon_group mn_hyperparameters_of_group(const Mn__Step *step, uint32_t index) {
    assert(index < step->n_groups);
    const Mn__Group *group = step->groups[index];
    return (struct monsoon_group){.rate = group->rate,
                                  .momentum = group->momentum,
                                  .square_decay = group->square_decay,
                                  .epsilon = group->epsilon,
                                  .l2_decay = group->l2_decay,
                                  .l1_decay = group->l1_decay,
                                  .dampening = group->dampening,
                                  .rate_decay = group->rate_decay,
                                  .is_nesterov = group->is_nesterov,
                                  .decouples_decay = group->decouples_decay,
                                  .is_centered = group->is_centered,
                                  .maximizes = group->maximizes};
}

/* Caffe's solvers have one set of numbers, in the step itself. */
static struct monsoon_group own_numbers(const Mn__Step *step, float decay_scale) {
    return (struct monsoon_group){.rate = step->rate,
                                  .momentum = step->momentum,
                                  .square_decay = step->square_decay,
                                  .epsilon = step->epsilon,
                                  .l2_decay = step->l2_decay * decay_scale,
                                  .l1_decay = step->l1_decay * decay_scale};
}

struct monsoon_group mn_hyperparameters_of_tensor(const Mn__Step *step, const Mn__Tensor *tensor,
                                                  const struct mn_optimizer *optimizer) {
    struct monsoon_group numbers = optimizer->uses_groups
                                       ? mn_hyperparameters_of_group(step, tensor->group)
                                       : own_numbers(step, tensor->decay_scale);
    if (!optimizer->has_momentum) numbers.momentum = 0;
    return numbers;
}

static bool are_sound(struct monsoon_group numbers, const struct mn_optimizer *optimizer) {
    const double all[] = {numbers.rate,      numbers.momentum,  numbers.square_decay,
                          numbers.epsilon,   numbers.l2_decay,  numbers.l1_decay,
                          numbers.dampening, numbers.rate_decay};
    for (size_t i = 0; i < MN_COUNT(all); i++)
        if (!isfinite((float)all[i])) return false;
    return numbers.rate_decay >= 0 &&
           (!optimizer || !optimizer->accepts || optimizer->accepts(&numbers));
}

static bool has_group(const Mn__Step *step, uint32_t index, uint32_t method) {
    return index < step->n_groups &&
           are_sound(mn_hyperparameters_of_group(step, index), mn_optimizer_of(method));
}

bool mn_hyperparameters_are_sound(const struct mn_job_rules *rules, const Mn__Step *step) {
    if (step->is_noop) return true;
    const Mn__Model *model = rules->layout->model;
    if (!are_sound(own_numbers(step, 1), NULL) || !isfinite(step->gradient_scale) ||
        !isfinite(step->clip_norm))
        return false;
    for (size_t i = 1; i < step->n_skipped; i++)
        if (step->skipped[i - 1] >= step->skipped[i]) return false;
    if (step->has_addition) return !rules->policy->is_sync;
    for (size_t i = 0; i < model->n_tables; i++)
        if (!has_group(step, model->tables[i]->group, model->tables[i]->method)) return false;
    const struct mn_optimizer *optimizer = mn_optimizer_of(model->method);
    if (!optimizer->uses_groups) return are_sound(own_numbers(step, 1), optimizer);
    for (size_t i = 0; i < model->n_tensors; i++) {
        const Mn__Tensor *tensor = model->tensors[i];
        if (tensor->rule == MONSOON_LEARNED &&
            !has_group(step, tensor->group, mn_tensor_method(model, tensor)))
            return false;
    }
    return true;
}
