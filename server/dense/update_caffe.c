/* From a step's numbers to one pass of a Caffe solver. */
#include <math.h>

#include "kernels/optimizers/optimizer.h"
#include "kernels/optimizers/recipe.h"
#include "server/dense/update_parts.h"

static enum mn_optimizer optimizer_for(const struct mn_piece_update *piece) {
    switch (piece->rules->layout->model->method) {
    case MONSOON_CAFFE_SGD: return piece->own ? MN_OPTIMIZER_NESTEROV : MN_OPTIMIZER_SGD;
    case MONSOON_CAFFE_NESTEROV: return MN_OPTIMIZER_NESTEROV;
    case MONSOON_CAFFE_ADAGRAD: return MN_OPTIMIZER_ADAGRAD;
    case MONSOON_CAFFE_RMSPROP: return MN_OPTIMIZER_RMSPROP;
    case MONSOON_CAFFE_ADADELTA: return MN_OPTIMIZER_ADADELTA;
    default: return MN_OPTIMIZER_ADAM;
    }
}

struct mn_pace mn_caffe_pace(const struct mn_piece_update *piece) {
    uint32_t method = piece->rules->layout->model->method;
    bool has_momentum = !mn_method_is_adaptive(method) || method == MONSOON_CAFFE_ADAM;
    return (struct mn_pace){(double)piece->step->rate * piece->tensor->rate_scale,
                            has_momentum ? piece->step->momentum : 0};
}

void mn_update_as_caffe(const struct mn_piece_update *piece) {
    const Mn__Step *step = piece->step;
    uint32_t method = piece->rules->layout->model->method, workers = piece->rules->policy->workers;
    struct mn_update update = {.optimizer = optimizer_for(piece),
                               .momentum = step->momentum,
                               .square_decay = step->square_decay,
                               .epsilon = step->epsilon,
                               .gradient_scale = piece->gradient_scale,
                               .l2_decay = step->l2_decay * piece->tensor->decay_scale,
                               .l1_decay = step->l1_decay * piece->tensor->decay_scale};
    double rate = step->rate * piece->rate_scale;
    if (update.optimizer == MN_OPTIMIZER_ADAM) {
        double t = (double)piece->version + 1;
        double first_bias = piece->own ? 1 : 1 - pow(step->momentum, t);
        rate *= sqrt(1 - pow(step->square_decay, t)) / first_bias;
    }
    float momentum = mn_recipe_momentum(workers, (float)mn_caffe_pace(piece).momentum);
    if (piece->own && mn_method_is_adaptive(method)) {
        update.velocity = piece->own;
        update.velocity_momentum = momentum;
        if (update.optimizer == MN_OPTIMIZER_ADADELTA)
            rate *= mn_recipe_adadelta_rate_scale(workers);
    } else if (piece->own && momentum > step->momentum) {
        update.momentum = momentum;
        rate *= mn_recipe_rate_scale(momentum, step->momentum);
    }
    update.rate = (float)rate * piece->tensor->rate_scale;
    bool has_second = monsoon_state_count(method) == 2;
    mn_optimizer_step(&update, piece->count, piece->gradient, piece->weights,
                      piece->state ? piece->state : piece->own,
                      has_second ? piece->state + piece->state_stride : NULL);
}
