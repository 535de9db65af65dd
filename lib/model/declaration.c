#include "lib/model/declaration.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"

/* So that it fits a frame beside the largest shard map and checkpoint. */
enum { MAX_DECLARATION_BYTES = MN_MAX_CONTROL_BYTES / 2 };

/* 128 GiB, whose shard map still fits a frame. */
static const uint64_t max_values = UINT64_C(1) << 35;
static const uint64_t max_iterations = UINT64_C(1) << 48;

size_t mn_entry_value_bytes(const Mn__Entry *entry) {
    static const struct {
        const char *name;
        size_t bytes;
    } types[] = {{"F64", 8}, {"I64", 8},  {"U64", 8}, {"C64", 8},  {"F32", 4},
                 {"I32", 4}, {"U32", 4},  {"F16", 2}, {"BF16", 2}, {"I16", 2},
                 {"U16", 2}, {"BOOL", 1}, {"I8", 1},  {"U8", 1}};
    for (size_t i = 0; i < MN_COUNT(types); i++)
        if (strcmp(entry->type, types[i].name) == 0) return types[i].bytes;
    return 0;
}

uint64_t mn_entry_bytes(const Mn__Entry *entry) {
    uint64_t bytes = mn_entry_value_bytes(entry);
    for (size_t i = 0; i < entry->n_shape; i++)
        if (__builtin_mul_overflow(bytes, entry->shape[i], &bytes)) return UINT64_MAX;
    return bytes;
}

static int check_entry(const Mn__Tensor *tensor, const Mn__Entry *entry, struct mn_error *err) {
    if (mn_entry_value_bytes(entry) > 0 && mn_entry_bytes(entry) <= tensor->count * sizeof(float))
        return MN_OK;
    return mn_fail(err, MN_EINVAL, "the entry %s has an unknown type, or is larger than tensor %s",
                   entry->name, tensor->name);
}

static int check_tensor(const Mn__Tensor *tensor, uint64_t room, struct mn_error *err) {
    if (tensor->count == 0 || tensor->count > room)
        return mn_fail(err, MN_EINVAL, "tensor %s is empty, or takes the model past 128 GiB",
                       tensor->name);
    if (tensor->rule > MONSOON_SUMMED || !isfinite(tensor->rate_scale) ||
        !isfinite(tensor->decay_scale) || !isfinite(tensor->keep))
        return mn_fail(err, MN_EINVAL,
                       "tensor %s has an unknown rule or a factor that is not finite",
                       tensor->name);
    if (tensor->group >= MN_MAX_GROUPS || tensor->n_shape > MN_MAX_DIMENSIONS)
        return mn_fail(err, MN_EINVAL, "tensor %s has a group from %d up, or over %d dimensions",
                       tensor->name, MN_MAX_GROUPS, MN_MAX_DIMENSIONS);
    uint64_t product = 1;
    bool overflows = false;
    for (size_t i = 0; i < tensor->n_shape; i++)
        overflows |= __builtin_mul_overflow(product, tensor->shape[i], &product);
    if (tensor->n_shape > 0 && (overflows || product != tensor->count))
        return mn_fail(err, MN_EINVAL,
                       "the shape of tensor %s does not hold its %" PRIu64 " values", tensor->name,
                       tensor->count);
    for (size_t i = 0; i < tensor->n_entries; i++)
        MN_TRY(check_entry(tensor, tensor->entries[i], err));
    return MN_OK;
}

static int check_method(const Mn__Model *model, const Mn__Tensor *tensor, struct mn_error *err) {
    const struct mn_optimizer *plan = mn_optimizer_of(model->method);
    const struct mn_optimizer *own = mn_tensor_optimizer(model, tensor);
    if (!tensor->has_method ||
        (own && own->step && own->uses_groups && plan->uses_groups &&
         monsoon_state_count(tensor->method) <= monsoon_state_count(model->method) &&
         (plan->is_adaptive || !own->is_adaptive)))
        return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "tensor %s has a method of its own, so that and the plan's must be PyTorch's, "
                   "and the plan's must keep all the state that it needs",
                   tensor->name);
}

static int check_table(const Mn__Table *table, struct mn_error *err) {
    MN_TRY(mn_table_check(table, err));
    if (table->group >= MN_MAX_GROUPS)
        return mn_fail(err, MN_EINVAL, "table %s has a group from %d up", table->name,
                       MN_MAX_GROUPS);
    return MN_OK;
}

int mn_declaration_check(const Mn__Model *model, struct mn_error *err) {
    if (model->n_tensors + model->n_tables == 0)
        return mn_fail(err, MN_EINVAL, "a model needs a tensor or a table");
    if (model->n_tensors > MN_MAX_TENSORS || model->n_tables > MN_MAX_TABLES)
        return mn_fail(err, MN_EINVAL,
                       "a model has %d tensors and %d tables at most, not %zu and %zu",
                       MN_MAX_TENSORS, MN_MAX_TABLES, model->n_tensors, model->n_tables);
    if (model->has_row_chunks &&
        (model->row_chunks < MN_MIN_ROW_CHUNKS || model->row_chunks > MN_MAX_ROW_CHUNKS))
        return mn_fail(err, MN_EINVAL, "tables have %d to %d chunks, not %" PRIu32,
                       MN_MIN_ROW_CHUNKS, MN_MAX_ROW_CHUNKS, model->row_chunks);
    const struct mn_optimizer *optimizer = mn_optimizer_of(model->method);
    if (optimizer && !optimizer->step)
        return mn_fail(err, MN_EINVAL, "row-wise Adagrad and FTRL are for tables alone");
    if (!optimizer || model->codec > MONSOON_INT4)
        return mn_fail(err, MN_EINVAL, "unknown optimizer or codec");
    if (model->codec == MONSOON_INT4 && !model->has_rounds)
        return mn_fail(err, MN_EINVAL, "the int4 codec needs local steps; without them, use int8");
    if (model->has_rounds && (model->method != MONSOON_MOMENTUM_SGD || model->n_tensors == 0))
        return mn_fail(err, MN_EINVAL, "local steps need a tensor, and the outer momentum");
    if (model->first_iteration > model->end_iteration || model->end_iteration > max_iterations)
        return mn_fail(err, MN_EINVAL, "cannot run from iteration %" PRIu64 " to %" PRIu64,
                       model->first_iteration, model->end_iteration);
    if (model->n_cut_periods > MN_MAX_CUT_PERIODS)
        return mn_fail(err, MN_EINVAL, "more than %d cut periods", MN_MAX_CUT_PERIODS);
    size_t bytes = mn__model__get_packed_size(model);
    if (bytes > MAX_DECLARATION_BYTES)
        return mn_fail(err, MN_EINVAL,
                       "the names and shapes of the model's tensors take %zu MB, and %d MB is the "
                       "most; give them shorter names",
                       bytes >> 20, MAX_DECLARATION_BYTES >> 20);
    uint64_t room = max_values;
    for (size_t i = 0; i < model->n_tensors; i++) {
        MN_TRY(check_tensor(model->tensors[i], room, err));
        MN_TRY(check_method(model, model->tensors[i], err));
        room -= model->tensors[i]->count;
    }
    for (size_t i = 0; i < model->n_tables; i++) {
        MN_TRY(check_table(model->tables[i], err));
        for (size_t j = 0; j < i; j++)
            if (strcmp(model->tables[i]->name, model->tables[j]->name) == 0)
                return mn_fail(err, MN_EINVAL, "two tables are named %s", model->tables[i]->name);
    }
    return MN_OK;
}

struct size_text {
    char text[128];
};

static struct size_text size_of(const Mn__Tensor *tensor) {
    struct size_text size;
    size_t room = sizeof size.text, used = 0;
    if (tensor->n_shape == 0) snprintf(size.text, room, "%" PRIu64 " values", tensor->count);
    for (size_t i = 0; i < tensor->n_shape && used < room; i++)
        used += (size_t)snprintf(size.text + used, room - used, "%s%" PRIu64, i ? " x " : "shape ",
                                 tensor->shape[i]);
    return size;
}

static int compare_tensors(size_t index, const Mn__Tensor *a, const Mn__Tensor *b,
                           struct mn_error *err) {
    bool is_same_size = a->count == b->count && a->n_shape == b->n_shape;
    for (size_t i = 0; is_same_size && i < a->n_shape; i++)
        is_same_size = a->shape[i] == b->shape[i];
    if (!is_same_size || strcmp(a->name, b->name) != 0)
        return mn_fail(err, MN_EINVAL,
                       "tasks declare tensor %zu differently: %s with %s, and %s with %s", index,
                       a->name, size_of(a).text, b->name, size_of(b).text);
    const char *what = a->rule != b->rule                 ? "rule"
                       : a->group != b->group             ? "group"
                       : a->method != b->method           ? "optimizer"
                       : a->rate_scale != b->rate_scale   ? "rate scale"
                       : a->decay_scale != b->decay_scale ? "decay scale"
                       : a->keep != b->keep               ? "share to keep"
                                                          : NULL;
    if (!what) return MN_OK;
    return mn_fail(err, MN_EINVAL, "tasks declare tensor %zu differently: the %s of %s differs",
                   index, what, a->name);
}

/* Earlier releases stored 0 for a table that was given no seed. */
static bool has_seed_of(const Mn__Table *known, const Mn__Table *table) {
    return known->seed == table->seed || (known->seed == 0 && table->is_seed_from_name);
}

void mn_declaration_keep_seeds(const Mn__Model *known, Mn__Model *model) {
    for (size_t i = 0; i < MN_MIN(known->n_tables, model->n_tables); i++)
        model->tables[i]->seed = known->tables[i]->seed;
}

static int compare_tables(size_t index, const Mn__Table *a, const Mn__Table *b,
                          struct mn_error *err) {
    if (a->width != b->width || strcmp(a->name, b->name) != 0)
        return mn_fail(err, MN_EINVAL,
                       "tasks declare table %zu differently: %s with rows of %" PRIu32
                       " values, and %s with rows of %" PRIu32,
                       index, a->name, a->width, b->name, b->width);
    const char *what = a->method != b->method                         ? "optimizer"
                       : a->group != b->group                         ? "group"
                       : a->initializer != b->initializer             ? "initializer"
                       : a->initial_scale != b->initial_scale         ? "initial scale"
                       : !has_seed_of(a, b)                           ? "seed"
                       : a->initial_state != b->initial_state         ? "initial state"
                       : a->admit_count != b->admit_count             ? "admission count"
                       : a->expiry_iterations != b->expiry_iterations ? "expiry"
                       : a->max_rows != b->max_rows                   ? "limit on rows"
                       : a->eviction != b->eviction                   ? "eviction"
                       : a->precision != b->precision                 ? "precision"
                                                                      : NULL;
    if (!what) return MN_OK;
    return mn_fail(err, MN_EINVAL, "tasks declare table %zu differently: the %s of %s differs",
                   index, what, a->name);
}

static bool have_same_cuts(const Mn__Model *a, const Mn__Model *b) {
    bool is_same = a->n_cut_periods == b->n_cut_periods && !a->cut_at_start == !b->cut_at_start;
    for (size_t i = 0; is_same && i < a->n_cut_periods; i++)
        is_same = a->cut_periods[i] == b->cut_periods[i];
    return is_same;
}

int mn_declaration_compare(const Mn__Model *a, const Mn__Model *b, struct mn_error *err) {
    if (!a->has_rounds != !b->has_rounds)
        return mn_fail(err, MN_EINVAL,
                       "tasks declare different plans: one has local steps, and another has not");
    for (size_t i = 0; i < MN_MIN(a->n_tensors, b->n_tensors); i++)
        MN_TRY(compare_tensors(i, a->tensors[i], b->tensors[i], err));
    if (a->n_tensors != b->n_tensors)
        return mn_fail(err, MN_EINVAL, "tasks declare different models: %zu tensors, and %zu",
                       a->n_tensors, b->n_tensors);
    for (size_t i = 0; i < MN_MIN(a->n_tables, b->n_tables); i++)
        MN_TRY(compare_tables(i, a->tables[i], b->tables[i], err));
    if (a->n_tables != b->n_tables)
        return mn_fail(err, MN_EINVAL, "tasks declare different models: %zu tables, and %zu",
                       a->n_tables, b->n_tables);
    if (!a->has_own_data != !b->has_own_data)
        return mn_fail(err, MN_EINVAL,
                       "tasks declare different plans: one has its own data, and in another the "
                       "tickets fix the data");
    if (a->first_iteration != b->first_iteration || a->end_iteration != b->end_iteration)
        return mn_fail(err, MN_EINVAL,
                       "tasks declare different iterations: %" PRIu64 " to %" PRIu64
                       ", and %" PRIu64 " to %" PRIu64,
                       a->first_iteration, a->end_iteration, b->first_iteration, b->end_iteration);
    const char *what = a->method != b->method  ? "optimizers"
                       : a->codec != b->codec  ? "codecs"
                       : !have_same_cuts(a, b) ? "cuts"
                                               : NULL;
    return what ? mn_fail(err, MN_EINVAL, "tasks declare different %s", what) : MN_OK;
}
