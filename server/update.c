#include "server/update.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "client/monsoon.h"
#include "kernels/optimizer.h"

static const float norm_memory_updates = 100;

static size_t momentum_arrays(const struct mn_job_rules *rules) {
    return rules->policy->slot_momentum ? rules->policy->workers : 1;
}

size_t mn_update_state_arrays(const struct mn_job_rules *rules) {
    return momentum_arrays(rules) + monsoon_state_count(rules->layout->model->method) - 1;
}

void mn_update_read_state(const struct mn_job_rules *rules, const struct mn_chunk_values *values,
                          size_t index, float *out) {
    size_t arrays = momentum_arrays(rules), count = values->count;
    memcpy(out, values->state + (index ? arrays : 0) * count, count * sizeof *out);
    for (size_t i = 1; index == 0 && i < arrays; i++) {
        float share = 1.0f / (float)(i + 1);
        mn_blend(count, 1 - share, out, share, values->state + i * count);
    }
}

void mn_update_write_state(const struct mn_job_rules *rules, struct mn_chunk_values *values,
                           size_t index, const float *in) {
    size_t arrays = momentum_arrays(rules);
    for (size_t i = index ? arrays : 0; i < arrays + index; i++)
        memcpy(values->state + i * values->count, in, values->count * sizeof *in);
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

/* The factor that holds a gradient to `limit` times the running mean of the held norms. A zero
 * gradient says nothing about the size of the others (most rows of an embedding get one), and
 * would pull the mean down until nothing got through. */
static float hold_spike(struct mn_norm_history *history, float norm, float limit) {
    if (norm == 0) return 1;
    float held = history->count > 0 ? MN_MIN(norm, limit * history->mean) : norm;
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

static float rate_for(const struct mn_job_rules *rules, const Mn__Step *step,
                      const struct mn_chunk_values *values) {
    const Mn__Model *model = rules->layout->model;
    double rate = step->rate;
    uint64_t updates = values->version - values->first_version + 1;
    if (updates < rules->policy->warm_up_updates)
        rate *= (double)updates / (double)rules->policy->warm_up_updates;
    if (model->method == MONSOON_CAFFE_ADAM) {
        double t = (double)values->version + 1;
        rate *= sqrt(1 - pow(step->square_decay, t)) / (1 - pow(step->momentum, t));
    }
    return (float)rate;
}

void mn_update_learned(const struct mn_job_rules *rules, struct mn_chunk_values *values,
                       const Mn__Step *step, const struct mn_gradient *gradient) {
    const Mn__Policy *policy = rules->policy;
    float rate = rate_for(rules, step, values);
    float *first = values->state + (policy->slot_momentum ? gradient->rank : 0) * values->count;
    float *second = values->state + momentum_arrays(rules) * values->count;
    bool has_second = monsoon_state_count(rules->layout->model->method) == 2;

    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(rules->layout, values->chunk, i, &piece); i++) {
        if (piece.tensor->rule != MONSOON_LEARNED) continue;
        struct mn_update update = {
            .optimizer = optimizer_for(rules),
            .rate = rate * piece.tensor->rate_scale,
            .momentum = step->momentum,
            .square_decay = step->square_decay,
            .epsilon = step->epsilon,
            .gradient_scale = step->gradient_scale * gradient->scale,
            .l2_decay = step->l2_decay * piece.tensor->decay_scale,
            .l1_decay = step->l1_decay * piece.tensor->decay_scale,
        };
        if (policy->spike_limit > 0) {
            float norm = fabsf(update.gradient_scale) * (float)sqrt(gradient->squared_norms[i]);
            update.gradient_scale *= hold_spike(&values->norms[i], norm, policy->spike_limit);
        }
        mn_optimizer_step(&update, piece.count, gradient->values + piece.offset,
                          values->weights + piece.offset, first + piece.offset,
                          has_second ? second + piece.offset : NULL);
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
