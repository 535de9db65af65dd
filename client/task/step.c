#include "client/task/step.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/model/declaration.h"

int mn_check_zeros(const uint64_t *reserved, size_t count, const char *name, struct mn_error *err) {
    while (count > 0 && reserved[count - 1] == 0) count--;
    if (count == 0) return MN_OK;
    return mn_fail(
        err, MN_EINVAL,
        "a struct monsoon_%s was not zeroed, or needs a later libmonsoon than " MN_VERSION, name);
}

static bool are_finite(const double *numbers, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!isfinite(numbers[i])) return false;
    return true;
}

static int check_user(const struct monsoon_step *step, const char *name, uint32_t group,
                      uint32_t method, struct mn_error *err) {
    if (group >= step->group_count)
        return mn_fail(err, MN_EINVAL, "%s is in group %" PRIu32 ", but the step has %zu groups",
                       name, group, step->group_count);
    const struct monsoon_group *numbers = &step->groups[group];
    bool is_adam = method == MONSOON_ADAM || method == MONSOON_AMSGRAD;
    if (is_adam && !(numbers->momentum >= 0 && numbers->momentum < 1 &&
                     numbers->square_decay >= 0 && numbers->square_decay < 1))
        return mn_fail(err, MN_EINVAL, "Adam's betas for %s must be from 0 to below 1", name);
    return MN_OK;
}

static int check(const struct monsoon_step *step, const Mn__Model *model, struct mn_error *err) {
    if (!step) return mn_fail(err, MN_EINVAL, "a push needs a step");
    MN_TRY(mn_check_reserved(step->reserved, "step", err));
    if (step->group_count > MN_MAX_GROUPS || (step->group_count && !step->groups))
        return mn_fail(err, MN_EINVAL, "a step's groups are NULL, or more than %d", MN_MAX_GROUPS);
    const double own[] = {step->rate,     step->momentum, step->square_decay, step->epsilon,
                          step->l2_decay, step->l1_decay, step->clip_norm,    step->gradient_scale};
    if (!are_finite(own, MN_COUNT(own)))
        return mn_fail(err, MN_EINVAL, "the step holds NaN or infinity");
    for (size_t i = 0; i < step->group_count; i++) {
        const struct monsoon_group *group = &step->groups[i];
        MN_TRY(mn_check_reserved(group->reserved, "group", err));
        const double numbers[] = {group->rate,      group->momentum,  group->square_decay,
                                  group->epsilon,   group->l2_decay,  group->l1_decay,
                                  group->dampening, group->rate_decay};
        if (!are_finite(numbers, MN_COUNT(numbers)))
            return mn_fail(err, MN_EINVAL, "group %zu of the step holds NaN or infinity", i);
    }
    for (size_t i = 0; mn_optimizer_of(model->method)->uses_groups && i < model->n_tensors; i++) {
        const Mn__Tensor *tensor = model->tensors[i];
        if (tensor->rule == MONSOON_LEARNED)
            MN_TRY(check_user(step, tensor->name, tensor->group, mn_tensor_method(model, tensor),
                              err));
    }
    for (size_t i = 0; i < model->n_tables; i++) {
        const Mn__Table *table = model->tables[i];
        MN_TRY(check_user(step, table->name, table->group, table->method, err));
    }
    return MN_OK;
}

static Mn__Group *convert_group(const struct monsoon_group *group) {
    Mn__Group *message = mn_alloc(1, sizeof *message);
    mn__group__init(message);
/* A step goes with every batch of chunks, so its zeros stay behind. */
#define COPY(field) (message->field = group->field, message->has_##field = group->field != 0)
    COPY(rate), COPY(momentum), COPY(square_decay), COPY(epsilon);
    COPY(l2_decay), COPY(l1_decay), COPY(dampening), COPY(rate_decay);
    COPY(is_nesterov), COPY(decouples_decay), COPY(is_centered), COPY(maximizes);
#undef COPY
    return message;
}

int mn_step_convert(const struct monsoon_step *step, const Mn__Model *model, Mn__Step **out,
                    struct mn_error *err) {
    MN_TRY(check(step, model, err));
    Mn__Step *message = *out = mn_alloc(1, sizeof *message);
    *message = (Mn__Step){MN_MESSAGE(step),
                          .rate = step->rate,
                          .momentum = step->momentum,
                          .square_decay = step->square_decay,
                          .epsilon = step->epsilon,
                          .l2_decay = step->l2_decay,
                          .l1_decay = step->l1_decay,
                          .gradient_scale = step->gradient_scale != 0 ? step->gradient_scale : 1,
                          .clip_norm = MN_MAX(step->clip_norm, 0)};
    for (size_t i = 0; i < step->group_count; i++)
        MN_APPEND(message->groups, message->n_groups, convert_group(&step->groups[i]));
    return MN_OK;
}
