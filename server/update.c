#include "server/update.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "client/monsoon.h"
#include "kernels/optimizer.h"
#include "kernels/recipe.h"

/* docs/asynchrony.md has the measurements behind these. */
static const float norm_memory_updates = 100;
static const float harmless_distance = 0.01f; /* for one gradient to move a piece, in all */

static bool is_adaptive(const struct mn_job_rules *rules) {
    uint32_t method = rules->layout->model->method;
    return method != MONSOON_CAFFE_SGD && method != MONSOON_CAFFE_NESTEROV;
}

static size_t slot_arrays(const struct mn_job_rules *rules) {
    return rules->policy->slot_momentum ? rules->policy->workers : 0;
}

/* SGD's only state is its momentum, which the workers' own then replace. */
static size_t shared_arrays(const struct mn_job_rules *rules) {
    if (rules->policy->slot_momentum && !is_adaptive(rules)) return 0;
    return monsoon_state_count(rules->layout->model->method);
}

size_t mn_update_state_arrays(const struct mn_job_rules *rules) {
    return shared_arrays(rules) + slot_arrays(rules);
}

/* How many arrays, from number `index` on, stand for the solver's state `index`. */
static size_t copies(const struct mn_job_rules *rules) {
    return shared_arrays(rules) ? 1 : slot_arrays(rules);
}

void mn_update_read_state(const struct mn_job_rules *rules, const struct mn_chunk_values *values,
                          size_t index, float *out) {
    size_t count = values->count;
    memcpy(out, values->state + index * count, count * sizeof *out);
    for (size_t i = 1; i < copies(rules); i++) {
        float share = 1.0f / (float)(i + 1);
        mn_blend(count, 1 - share, out, share, values->state + (index + i) * count);
    }
}

void mn_update_write_state(const struct mn_job_rules *rules, struct mn_chunk_values *values,
                           size_t index, const float *in) {
    for (size_t i = 0; i < copies(rules); i++)
        memcpy(values->state + (index + i) * values->count, in, values->count * sizeof *in);
}

bool mn_update_measure(const struct mn_layout *layout, uint32_t chunk, const float *gradient,
                       double *squared_norms, uint32_t *bad_tensor) {
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, chunk, i, &piece); i++) {
        bool ignored = piece.tensor->rule == MONSOON_FROZEN;
        squared_norms[i] = ignored ? 0 : mn_squared_norm(piece.count, gradient + piece.offset);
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

static enum mn_optimizer optimizer_for(const struct mn_job_rules *rules) {
    switch ((enum monsoon_method)rules->layout->model->method) {
    case MONSOON_CAFFE_SGD:
        return rules->policy->slot_momentum ? MN_OPTIMIZER_NESTEROV : MN_OPTIMIZER_SGD;
    case MONSOON_CAFFE_NESTEROV: return MN_OPTIMIZER_NESTEROV;
    case MONSOON_CAFFE_ADAGRAD: return MN_OPTIMIZER_ADAGRAD;
    case MONSOON_CAFFE_RMSPROP: return MN_OPTIMIZER_RMSPROP;
    case MONSOON_CAFFE_ADADELTA: return MN_OPTIMIZER_ADADELTA;
    default: return MN_OPTIMIZER_ADAM;
    }
}

static float solvers_momentum(const struct mn_job_rules *rules, const Mn__Step *step) {
    bool has_one = !is_adaptive(rules) || rules->layout->model->method == MONSOON_CAFFE_ADAM;
    return has_one ? step->momentum : 0;
}

/* What the pieces of a chunk have in common. */
static struct mn_update update_for(const struct mn_job_rules *rules, const Mn__Step *step,
                                   const struct mn_chunk_values *values) {
    const Mn__Policy *policy = rules->policy;
    struct mn_update update = {.optimizer = optimizer_for(rules),
                               .momentum = step->momentum,
                               .square_decay = step->square_decay,
                               .epsilon = step->epsilon};
    double rate = step->rate;
    uint64_t updates = values->version - values->first_version + 1;
    if (updates < policy->warm_up_updates)
        rate *= (double)updates / (double)policy->warm_up_updates;
    if (update.optimizer == MN_OPTIMIZER_ADAM) {
        double t = (double)values->version + 1;
        double first_bias = policy->slot_momentum ? 1 : 1 - pow(step->momentum, t);
        rate *= sqrt(1 - pow(step->square_decay, t)) / first_bias;
    }
    float momentum = mn_recipe_momentum(policy->workers, solvers_momentum(rules, step));
    if (policy->slot_momentum && is_adaptive(rules)) {
        update.velocity_momentum = momentum;
        if (update.optimizer == MN_OPTIMIZER_ADADELTA)
            rate *= mn_recipe_adadelta_rate_scale(policy->workers);
    } else if (policy->slot_momentum && momentum > step->momentum) {
        /* A steady gradient moves the weights as far as it would under the solver's momentum. */
        update.momentum = momentum;
        rate *= (1.0 - momentum) / (1.0 - step->momentum);
    }
    update.rate = (float)rate;
    return update;
}

void mn_update_learned(const struct mn_job_rules *rules, struct mn_chunk_values *values,
                       const Mn__Step *step, const struct mn_gradient *gradient) {
    const Mn__Policy *policy = rules->policy;
    const struct mn_update common = update_for(rules, step, values);
    size_t shared = shared_arrays(rules);
    float *own =
        policy->slot_momentum ? values->state + (shared + gradient->rank) * values->count : NULL;
    float *first = shared ? values->state : own;
    float *second = shared == 2 ? values->state + values->count : NULL;

    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, values->chunk, i, &piece); i++) {
        if (piece.tensor->rule != MONSOON_LEARNED) continue;
        struct mn_update update = common;
        update.rate *= piece.tensor->rate_scale;
        update.gradient_scale = step->gradient_scale * gradient->scale;
        update.l2_decay = step->l2_decay * piece.tensor->decay_scale;
        update.l1_decay = step->l1_decay * piece.tensor->decay_scale;
        update.velocity = shared && own ? own + piece.offset : NULL;
        if (policy->spike_limit > 0) {
            float norm = fabsf(update.gradient_scale) * (float)sqrt(gradient->squared_norms[i]);
            /* Momentum carries a gradient 1 / (1 - momentum) times as far as the first step. */
            float reach =
                fabsf(step->rate * piece.tensor->rate_scale / (1 - solvers_momentum(rules, step)));
            update.gradient_scale *=
                hold_spike(&values->norms[i], norm, policy->spike_limit, harmless_distance / reach);
        }
        mn_optimizer_step(&update, piece.count, gradient->values + piece.offset,
                          values->weights + piece.offset, first + piece.offset,
                          second ? second + piece.offset : NULL);
    }
}

void mn_update_running(const struct mn_layout *layout, struct mn_chunk_values *values,
                       const float *contribution) {
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, values->chunk, i, &piece); i++)
        if (piece.tensor->rule == MONSOON_RUNNING)
            mn_blend(piece.count, piece.tensor->keep, values->weights + piece.offset, 1,
                     contribution + piece.offset);
}
