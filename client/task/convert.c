#include "client/task/convert.h"

#include <inttypes.h>
#include <math.h>

#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "lib/model/declaration.h"
#include "lib/model/plan.h"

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
    const struct mn_optimizer *optimizer = mn_optimizer_of(method);
    if (optimizer->accepts && (numbers->momentum < 0 || !optimizer->accepts(numbers)))
        return mn_fail(err, MN_EINVAL, "the betas for %s must be from 0 to below 1", name);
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

int mn_convert_step(const struct monsoon_step *step, const Mn__Model *model, Mn__Step **out,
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

static int check_entries(const struct monsoon_tensor *given, struct mn_error *err) {
    bool is_whole = given->entry_count <= (given->entries ? MN_MAX_TENSORS : 0);
    for (size_t i = 0; is_whole && i < given->entry_count; i++) {
        const struct monsoon_entry *each = &given->entries[i];
        is_whole = each->name && each->type &&
                   each->dimension_count <= (each->shape ? MN_MAX_DIMENSIONS : 0);
    }
    if (is_whole) return MN_OK;
    return mn_fail(err, MN_EINVAL, "an entry of %s lacks its name, type or shape", given->name);
}

int mn_convert_tensor(const struct monsoon_tensor *given, Mn__Model *model, struct mn_error *err) {
    MN_TRY(mn_check_reserved(given->reserved, "tensor", err));
    if (!given->name) return mn_fail(err, MN_EINVAL, "a tensor or table needs a name");
    if (given->dimension_count > (given->shape ? MN_MAX_DIMENSIONS : 0))
        return mn_fail(err, MN_EINVAL, "the shape of %s is NULL, or has over %d dimensions",
                       given->name, MN_MAX_DIMENSIONS);
    MN_TRY(check_entries(given, err));
    Mn__Tensor message = {MN_MESSAGE(tensor),
                          .name = (char *)given->name,
                          .count = given->count,
                          .rule = given->rule,
                          .rate_scale = given->rate_scale,
                          .decay_scale = given->decay_scale,
                          .keep = given->keep,
                          .has_group = given->group > 0,
                          .group = given->group,
                          .has_method = given->method > 0,
                          .method = (uint32_t)MN_MIN(given->method, UINT32_MAX),
                          .n_shape = given->dimension_count,
                          .shape = (uint64_t *)given->shape};
    Mn__Tensor *copy = mn_message_copy(&message);
    for (size_t i = 0; i < given->entry_count; i++) {
        const struct monsoon_entry *each = &given->entries[i];
        Mn__Entry entry = {MN_MESSAGE(entry), .name = (char *)each->name,
                           .type = (char *)each->type, .n_shape = each->dimension_count,
                           .shape = (uint64_t *)each->shape};
        MN_APPEND(copy->entries, copy->n_entries, mn_message_copy(&entry));
    }
    MN_APPEND(model->tensors, model->n_tensors, copy);
    return MN_OK;
}

/* A job that resumes declares it again, so it never changes. */
static uint64_t seed_from_name(const char *name) {
    uint64_t seed = 0;
    while (*name) seed = mn_random_key(seed, (unsigned char)*name++);
    return seed;
}

int mn_describe_table(const struct monsoon_table *given, Mn__Table *table, struct mn_error *err) {
    MN_TRY(mn_check_reserved(given->reserved, "table", err));
    if (!given->name) return mn_fail(err, MN_EINVAL, "a tensor or table needs a name");
    bool is_seed_from_name = given->seed == 0 && !given->has_exact_seed;
    *table = (Mn__Table){MN_MESSAGE(table),
                         .name = (char *)given->name,
                         .width = given->width,
                         .method = given->method,
                         .group = given->group,
                         .initializer = given->initializer,
                         .initial_scale = given->initial_scale,
                         .seed = is_seed_from_name ? seed_from_name(given->name) : given->seed,
                         .has_is_seed_from_name = is_seed_from_name,
                         .is_seed_from_name = is_seed_from_name,
                         .initial_state = given->initial_state,
                         .admit_count = given->admit_count,
                         .expiry_iterations = given->expiry_iterations,
                         .has_max_rows = given->max_rows != 0,
                         .max_rows = given->max_rows,
                         .has_eviction = given->eviction != MONSOON_LRU,
                         .eviction = given->eviction,
                         .has_precision = given->precision != MONSOON_ROWS_F32,
                         .precision = given->precision};
    return mn_table_check(table, err);
}

int mn_convert_table(const struct monsoon_table *given, Mn__Model *model, struct mn_error *err) {
    Mn__Table message;
    MN_TRY(mn_describe_table(given, &message, err));
    Mn__Table *copy = mn_message_copy(&message);
    MN_APPEND(model->tables, model->n_tables, copy);
    return MN_OK;
}

int mn_convert_plan(const struct monsoon_plan *plan, Mn__Model *model, struct mn_error *err) {
    MN_TRY(mn_check_reserved(plan->reserved, "plan", err));
    if (plan->cut_period_count > (plan->cut_periods ? MN_MAX_CUT_PERIODS : 0))
        return mn_fail(err, MN_EINVAL, "the cut periods are NULL, or more than %d",
                       MN_MAX_CUT_PERIODS);
    bool is_open =
        plan->end_iteration == MONSOON_OPEN_END || (plan->has_own_data && plan->end_iteration == 0);
    model->method = plan->method;
    model->codec = plan->codec;
    model->first_iteration = plan->first_iteration;
    model->end_iteration = is_open ? MN_OPEN_END : plan->end_iteration;
    model->n_cut_periods = plan->cut_period_count;
    model->cut_periods = (uint64_t *)plan->cut_periods;
    model->cut_at_start = plan->cut_at_start;
    model->has_has_own_data = model->has_own_data = plan->has_own_data;
    model->has_rounds_weights = model->rounds_weights = plan->rounds_weights != 0;
    return MN_OK;
}
