#include "server/dense/update.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/optimizers/damping.h"
#include "kernels/optimizers/recipe.h"
#include "lib/base/memory.h"
#include "server/hyperparameters.h"

/* docs/asynchrony.md has the measurements behind these. */
static const float norm_memory_updates = 100;
static const float harmless_distance = 0.01f; /* for one gradient to move a piece, in all */

/* The arrays that stand for a piece's state `index`: `*count` of them, from the one returned. */
static float *find_state(const struct mn_job_rules *rules, const struct mn_chunk_values *values,
                         const struct mn_piece *piece, size_t index, size_t *count) {
    bool is_in_slots = index == 0 && mn_has_only_slots(rules, mn_tensor_method(rules->layout->model,
                                                                               piece->tensor));
    *count = is_in_slots ? mn_slot_state_arrays(rules) : 1;
    return values->state + (is_in_slots ? mn_shared_state_arrays(rules) : index) * values->count +
           piece->offset;
}

void mn_update_read_state(const struct mn_job_rules *rules, const struct mn_chunk_values *values,
                          size_t index, float *out) {
    memset(out, 0, values->count * sizeof *out);
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, values->chunk, i, &piece); i++) {
        size_t arrays;
        const float *state = find_state(rules, values, &piece, index, &arrays);
        float *place = out + piece.offset;
        memcpy(place, state, piece.count * sizeof *out);
        for (size_t j = 1; j < arrays; j++) {
            float share = 1.0f / (float)(j + 1);
            mn_blend(piece.count, 1 - share, place, share, state + j * values->count);
        }
        mn_optimizer_export_steps(mn_tensor_optimizer(rules->layout->model, piece.tensor), index,
                                  values->steps[i], piece.count, place);
    }
}

void mn_update_write_state(const struct mn_job_rules *rules, struct mn_chunk_values *values,
                           size_t index, const float *in) {
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, values->chunk, i, &piece); i++) {
        size_t arrays;
        float *state = find_state(rules, values, &piece, index, &arrays);
        for (size_t j = 0; j < arrays; j++)
            memcpy(state + j * values->count, in + piece.offset, piece.count * sizeof *in);
        mn_optimizer_import_steps(mn_tensor_optimizer(rules->layout->model, piece.tensor), index,
                                  &values->steps[i], piece.count, in + piece.offset);
    }
}

static int compare_tensors(const void *a, const void *b) {
    return (*(const uint32_t *)a > *(const uint32_t *)b) -
           (*(const uint32_t *)a < *(const uint32_t *)b);
}

static bool skips(const Mn__Step *step, uint32_t tensor) {
    return step && step->n_skipped &&
           bsearch(&tensor, step->skipped, step->n_skipped, sizeof tensor, compare_tensors);
}

bool mn_update_measure(const struct mn_layout *layout, uint32_t chunk, const Mn__Step *step,
                       const float *gradient, double *squared_norms, uint32_t *bad_tensor) {
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, chunk, i, &piece); i++) {
        if (piece.tensor->rule == MONSOON_FROZEN || skips(step, piece.tensor_index))
            squared_norms[i] = MN_ABSENT;
        else if (piece.tensor->rule >= MONSOON_SHARED) /* a mask may well hold infinities */
            squared_norms[i] = 0;
        else
            squared_norms[i] = mn_squared_norm(piece.count, gradient + piece.offset);
        if (isfinite(squared_norms[i])) continue;
        *bad_tensor = piece.tensor_index;
        return false;
    }
    return true;
}

/* The factor that holds a gradient to `limit` times the running mean of the held norms, but never
 * below `harmless_norm`: the mean grows slowly, and a net with tiny first weights needs its
 * gradients to grow ten thousandfold. A zero gradient says nothing about the size of the others
 * (most rows of an embedding get one), and would pull the mean down. */
static float hold_spike(struct mn_norm_history *history, float norm, float limit,
                        float harmless_norm) {
    if (norm == 0) return 1;
    float most = MN_MAX(limit * history->mean, harmless_norm);
    float held = history->count > 0 ? MN_MIN(norm, most) : norm;
    history->count = MN_MIN(history->count + 1, norm_memory_updates);
    history->mean += (held - history->mean) / history->count;
    return held / norm;
}

static double warmth(const Mn__Policy *policy, uint64_t updates) {
    return updates < policy->warm_up_updates ? (double)updates / (double)policy->warm_up_updates
                                             : 1;
}

static void limit_spike(struct mn_tensor_step *step, float limit, struct mn_norm_history *history,
                        double squared_norm) {
    float norm = fabsf(step->gradient_scale) * (float)sqrt(squared_norm);
    /* Momentum carries a gradient 1 / (1 - momentum) times as far as the first step. */
    float reach = (float)fabs(step->numbers.rate * step->rate_scale / (1 - step->numbers.momentum));
    step->gradient_scale *= hold_spike(history, norm, limit, harmless_distance / reach);
}

static void step_with_damping(const struct mn_optimizer *optimizer, struct mn_tensor_step *step,
                              const struct mn_layout *layout, const struct mn_chunk_values *values,
                              const struct mn_piece *piece, float *memory) {
    size_t length = mn_piece_row_length(piece),
           first = mn_layout_chunk_offset(layout, values->chunk) + piece->offset -
                   layout->offsets[piece->tensor_index];
    /* No direction moves more slowly than under sync mode's average. */
    struct mn_damping damping = {.count = piece->count,
                                 .row_length = length,
                                 .first_column = length < piece->count ? first % length : 0,
                                 .weight = step->gradient_scale * step->gradient_scale,
                                 .least_kept = 1 / (float)step->workers,
                                 .memory = memory};
    if (optimizer->damps_moves) {
        /* Its division by the gradient's size would undo much of a cut in the gradient. */
        step->moves = values->damping;
        damping.weight = 1;
        optimizer->step(step);
        mn_damp(&damping, step->moves, step->moves);
        mn_optimizer_take_moves(step);
    } else {
        mn_damp(&damping, step->gradient, values->damping);
        step->gradient = values->damping;
        optimizer->step(step);
    }
}

void mn_update_learned(const struct mn_job_rules *rules, struct mn_chunk_values *values,
                       const Mn__Step *ticket_step, const struct mn_gradient *gradient) {
    const Mn__Policy *policy = rules->policy;
    assert(gradient->rank < policy->workers);
    size_t shared = mn_shared_state_arrays(rules), damping_end = values->count;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, values->chunk, i, &piece); i++) {
        if (piece.tensor->rule != MONSOON_LEARNED) continue;
        size_t damping_start = damping_end;
        if (policy->damps) damping_end += mn_damping_values(mn_piece_row_length(&piece));
        if (gradient->squared_norms[i] < 0) continue;

        const struct mn_optimizer *optimizer =
            mn_tensor_optimizer(rules->layout->model, piece.tensor);
        struct mn_tensor_step step = {
            .numbers = mn_hyperparameters_of_tensor(ticket_step, piece.tensor, optimizer),
            .rate_scale = optimizer->uses_groups ? 1 : piece.tensor->rate_scale,
            .gradient_scale = ticket_step->gradient_scale * gradient->scale,
            .iteration = gradient->iteration,
            .count = piece.count,
            .gradient = gradient->values + piece.offset,
            .weights = values->weights + piece.offset,
            .steps = &values->steps[i],
            .workers = policy->workers,
        };
        float *state = values->state + piece.offset;
        for (size_t j = 0; j < MN_MIN(optimizer->state_arrays, shared); j++)
            step.state[j] = state + j * values->count;

        /* The recipe for asynchronous training; the policy turns each part on. */
        if (policy->slot_momentum) {
            step.velocity = state + (shared + gradient->rank) * values->count;
            step.velocity_momentum =
                mn_recipe_momentum(policy->workers, (float)step.numbers.momentum);
        }
        if (policy->spike_limit > 0 && optimizer->needs_spike_limit)
            limit_spike(&step, policy->spike_limit, &values->norms[i], gradient->squared_norms[i]);
        step.numbers.rate *= warmth(policy, gradient->iteration - values->first_iteration + 1);
        if (policy->damps && mn_recipe_damps(policy->workers, optimizer->damps_moves))
            step_with_damping(optimizer, &step, rules->layout, values, &piece,
                              values->damping + damping_start);
        else
            optimizer->step(&step);
    }
}

/* Where the contributions are equal, the mean is exactly that value. */
static void join_mean(size_t count, float *mean, const float *values, size_t earlier) {
    for (size_t i = 0; i < count; i++)
        if (isfinite(values[i] - mean[i])) mean[i] += (values[i] - mean[i]) / (float)(earlier + 1);
}

void mn_update_unlearned(const struct mn_piece *piece, struct mn_chunk_values *values,
                         const float *contribution, size_t earlier) {
    float *held = values->weights + piece->offset;
    contribution += piece->offset;
    if (piece->tensor->rule == MONSOON_RUNNING)
        mn_blend(piece->count, piece->tensor->keep, held, 1, contribution);
    else if (piece->tensor->rule >= MONSOON_SHARED && earlier == 0)
        memcpy(held, contribution, piece->count * sizeof *held);
    else if (piece->tensor->rule == MONSOON_SUMMED)
        mn_blend(piece->count, 1, held, 1, contribution);
    else if (piece->tensor->rule == MONSOON_SHARED)
        join_mean(piece->count, held, contribution, earlier);
}
