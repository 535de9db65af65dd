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

static float *state_of(const struct mn_chunk_values *values, const struct mn_piece *piece,
                       size_t index) {
    return values->state + index * values->count + piece->offset;
}

void mn_update_read_state(const struct mn_job_rules *rules, const struct mn_chunk_values *values,
                          size_t index, float *out) {
    memset(out, 0, values->count * sizeof *out);
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, values->chunk, i, &piece); i++) {
        float *place = out + piece.offset, scale = values->histories[i].moment_scale;
        if (index < values->optimizer_arrays)
            memcpy(place, state_of(values, &piece, index), piece.count * sizeof *out);
        if (index == 0 && scale != 0) {
            const float *squares = state_of(values, &piece, 1);
            for (size_t j = 0; j < piece.count; j++) place[j] *= scale * sqrtf(fabsf(squares[j]));
        }
        mn_optimizer_export_steps(mn_tensor_optimizer(rules->layout->model, piece.tensor), index,
                                  values->steps[i], piece.count, place);
    }
}

void mn_update_write_state(const struct mn_job_rules *rules, struct mn_chunk_values *values,
                           size_t index, const float *in) {
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, values->chunk, i, &piece); i++) {
        if (index < values->optimizer_arrays)
            memcpy(state_of(values, &piece, index), in + piece.offset, piece.count * sizeof *in);
        if (index == 0) values->histories[i].moment_scale = 0;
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
static float hold_spike(struct mn_piece_history *history, float norm, float limit,
                        float harmless_norm) {
    if (norm == 0) return 1;
    float most = MN_MAX(limit * history->mean_norm, harmless_norm);
    float held = history->norm_count > 0 ? MN_MIN(norm, most) : norm;
    history->norm_count = MN_MIN(history->norm_count + 1, norm_memory_updates);
    history->mean_norm += (held - history->mean_norm) / history->norm_count;
    return held / norm;
}

static double warmth(const Mn__Policy *policy, uint64_t updates) {
    return updates < policy->warm_up_updates ? (double)updates / (double)policy->warm_up_updates
                                             : 1;
}

static void limit_spike(struct mn_tensor_step *step, float limit, struct mn_piece_history *history,
                        double squared_norm) {
    float norm = fabsf(step->gradient_scale) * (float)sqrt(squared_norm);
    /* Momentum carries a gradient 1 / (1 - momentum) times as far as the first step. */
    float reach = (float)fabs(step->numbers.rate * step->rate_scale / (1 - step->numbers.momentum));
    step->gradient_scale *= hold_spike(history, norm, limit, harmless_distance / reach);
}

static void step_with_damping(const struct mn_optimizer *optimizer, struct mn_tensor_step *step,
                              const struct mn_job_rules *rules,
                              const struct mn_chunk_values *values, const struct mn_piece *piece,
                              float *memory) {
    const struct mn_layout *layout = rules->layout;
    size_t length = mn_piece_row_length(piece),
           first = mn_layout_chunk_offset(layout, values->chunk) + piece->offset -
                   layout->offsets[piece->tensor_index];
    /* No direction moves more slowly than under sync mode's average. */
    struct mn_damping damping = {.count = piece->count,
                                 .row_length = length,
                                 .first_column = length < piece->count ? first % length : 0,
                                 .weight = step->gradient_scale * step->gradient_scale,
                                 .least_kept = 1 / (float)step->workers,
                                 .memory = memory,
                                 .directions = mn_damped_directions(rules->policy)};
    float *room = mn_resize(NULL, piece->count, sizeof *room);
    if (optimizer->damps_moves) {
        /* Its division by the gradient's size would undo much of a cut in the gradient. */
        step->moves = room;
        damping.weight = 1;
        optimizer->step(step);
        mn_damp(&damping, step->moves, step->moves);
        mn_optimizer_take_moves(step);
    } else {
        mn_damp(&damping, step->gradient, room);
        step->gradient = room;
        optimizer->step(step);
    }
    free(room);
}

/* Adam's velocity is a mean of moves, which begins at rest whatever first moment was loaded. */
static void replace_first_moment(const struct mn_optimizer *optimizer,
                                 const struct mn_tensor_step *step,
                                 struct mn_piece_history *history) {
    if (history->moment_scale == 0) memset(step->velocity, 0, step->count * sizeof(float));
    double t = (double)(optimizer->uses_groups ? *step->steps : step->iteration) + 1;
    double bias = 1 - pow(step->numbers.square_decay, t);
    history->moment_scale = bias > 0 ? (float)(1 / sqrt(bias)) : 1;
}

void mn_update_learned(const struct mn_job_rules *rules, struct mn_chunk_values *values,
                       const Mn__Step *ticket_step, const struct mn_gradient *gradient) {
    const Mn__Policy *policy = rules->policy;
    size_t damping_end = 0;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, values->chunk, i, &piece); i++) {
        size_t damping_start = damping_end;
        damping_end += mn_piece_damping_values(policy, &piece);
        if (piece.tensor->rule != MONSOON_LEARNED || gradient->squared_norms[i] < 0) continue;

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
        assert(optimizer->state_arrays <= values->optimizer_arrays);
        for (size_t j = 0; j < optimizer->state_arrays; j++)
            step.state[j] = state_of(values, &piece, j);

        /* The recipe for asynchronous training; the policy turns each part on. */
        struct mn_piece_history *history = &values->histories[i];
        if (policy->slot_momentum) {
            step.velocity = state_of(
                values, &piece, mn_velocity_comes_first(optimizer) ? 0 : values->optimizer_arrays);
            step.velocity_momentum =
                mn_recipe_momentum(policy->workers, (float)step.numbers.momentum);
            if (optimizer->has_first_moment) replace_first_moment(optimizer, &step, history);
        }
        if (policy->spike_limit > 0 && optimizer->needs_spike_limit)
            limit_spike(&step, policy->spike_limit, history, gradient->squared_norms[i]);
        step.numbers.rate *= warmth(policy, gradient->iteration - values->first_iteration + 1);
        if (damping_end > damping_start && mn_recipe_damps(policy->workers, optimizer->damps_moves))
            step_with_damping(optimizer, &step, rules, values, &piece,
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

void mn_update_join(const struct mn_piece *piece, float *joined, const float *contribution,
                    size_t earlier) {
    uint32_t rule = piece->tensor->rule;
    joined += piece->offset;
    contribution += piece->offset;
    if (earlier == 0)
        memcpy(joined, contribution, piece->count * sizeof *joined);
    else if (rule == MONSOON_SHARED)
        join_mean(piece->count, joined, contribution, earlier);
    else if (rule != MONSOON_COPIED)
        mn_blend(piece->count, rule == MONSOON_RUNNING ? piece->tensor->keep : 1, joined, 1,
                 contribution);
}

void mn_update_unlearned(const struct mn_piece *piece, struct mn_chunk_values *values,
                         const float *joined, size_t count) {
    float *held = values->weights + piece->offset, keep = 1;
    joined += piece->offset;
    if (piece->tensor->rule >= MONSOON_SHARED) memcpy(held, joined, piece->count * sizeof *held);
    if (piece->tensor->rule != MONSOON_RUNNING) return;
    while (count-- > 0) keep *= piece->tensor->keep;
    mn_blend(piece->count, keep, held, 1, joined);
}
