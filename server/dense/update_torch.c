/* From a group's numbers to one pass of a PyTorch optimizer. */
#include <math.h>

#include "kernels/optimizers/optimizer_torch.h"
#include "kernels/optimizers/recipe.h"
#include "server/dense/update_parts.h"

static const Mn__Group *group_of(const struct mn_piece_update *piece) {
    return piece->step->groups[piece->tensor->group];
}

static float *state_array(const struct mn_piece_update *piece, size_t index) {
    return piece->state + index * piece->state_stride;
}

struct mn_pace mn_torch_pace(const struct mn_piece_update *piece) {
    uint32_t method = piece->method;
    bool has_momentum =
        method != MONSOON_SGD && method != MONSOON_ADAGRAD && method != MONSOON_RMSPROP;
    return (struct mn_pace){group_of(piece)->rate, has_momentum ? group_of(piece)->momentum : 0};
}

/* PyTorch does not dampen the gradient that starts a momentum. A momentum that has started but is
 * all zeros begins with -0, so that this outlasts a checkpoint with no state of its own. */
static bool has_started(const float *momentum, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (momentum[i] != 0 || signbit(momentum[i])) return true;
    return false;
}

/* These fill in what is particular to an optimizer, and return the factor on its rate. */

static double prepare_sgd(const struct mn_piece_update *piece, struct mn_torch_update *update) {
    const Mn__Group *group = group_of(piece);
    double momentum = mn_torch_pace(piece).momentum;
    update->intake = momentum != 0 ? (float)(1 - group->dampening) : 1;
    if (piece->own) {
        update->optimizer = MN_TORCH_NESTEROV;
        update->a = piece->own;
        update->momentum = mn_recipe_momentum(piece->rules->policy->workers, (float)momentum);
        return mn_recipe_rate_scale(update->momentum, (float)momentum);
    }
    if (momentum == 0) return 1;
    update->optimizer = group->is_nesterov ? MN_TORCH_NESTEROV : MN_TORCH_MOMENTUM;
    update->a = piece->state;
    if (group->dampening != 0 && !has_started(update->a, piece->count)) update->intake = 1;
    return 1;
}

static double prepare_adagrad(const struct mn_piece_update *piece, struct mn_torch_update *update) {
    double earlier_updates = (*state_array(piece, 1))++;
    update->optimizer = MN_TORCH_ADAGRAD;
    return 1 / (1 + earlier_updates * group_of(piece)->rate_decay);
}

static double prepare_rmsprop(const struct mn_piece_update *piece, struct mn_torch_update *update) {
    const Mn__Group *group = group_of(piece);
    update->optimizer = MN_TORCH_RMSPROP;
    if (piece->method == MONSOON_RMSPROP) return 1;
    if (group->momentum > 0) update->b = state_array(piece, 1);
    if (group->is_centered) update->c = state_array(piece, 2);
    /* The velocity is a mean of moves, where the momentum that it replaces is a sum. */
    return piece->own && group->momentum < 1 ? 1 / (1 - group->momentum) : 1;
}

static double prepare_adam(const struct mn_piece_update *piece, struct mn_torch_update *update) {
    const Mn__Group *group = group_of(piece);
    bool is_amsgrad = piece->method == MONSOON_AMSGRAD;
    double updates = ++*state_array(piece, is_amsgrad ? 3 : 2);
    update->optimizer = MN_TORCH_ADAM;
    update->b = state_array(piece, 1);
    update->c = is_amsgrad ? state_array(piece, 2) : NULL;
    update->intake = (float)(1 - group->momentum);
    update->root_scale = (float)(1 / sqrt(1 - pow(group->square_decay, updates)));
    return piece->own ? 1 : 1 / (1 - pow(group->momentum, updates));
}

static double prepare(const struct mn_piece_update *piece, struct mn_torch_update *update) {
    uint32_t method = piece->method;
    if (!mn_method_is_adaptive(method)) return prepare_sgd(piece, update);
    update->a = piece->state;
    update->velocity = piece->own;
    update->velocity_momentum =
        mn_recipe_momentum(piece->rules->policy->workers, (float)mn_torch_pace(piece).momentum);
    if (method == MONSOON_ADAGRAD) return prepare_adagrad(piece, update);
    bool is_adam = method == MONSOON_ADAM || method == MONSOON_AMSGRAD;
    return is_adam ? prepare_adam(piece, update) : prepare_rmsprop(piece, update);
}

void mn_update_as_torch(const struct mn_piece_update *piece) {
    const Mn__Group *group = group_of(piece);
    double rate = group->rate * piece->rate_scale;
    struct mn_torch_update update = {
        .optimizer = MN_TORCH_SGD,
        .keep = group->decouples_decay ? (float)(1 - rate * group->l2_decay) : 1,
        .momentum = (float)group->momentum,
        .epsilon = (float)group->epsilon,
        .square_decay = (float)group->square_decay,
        .square_intake = (float)(1 - group->square_decay),
        .gradient_scale = group->maximizes ? -piece->gradient_scale : piece->gradient_scale,
        .l2_decay = group->decouples_decay ? 0 : (float)group->l2_decay,
        .l1_decay = (float)group->l1_decay,
    };
    update.rate = (float)(rate * prepare(piece, &update));
    mn_torch_step(&update, piece->count, piece->gradient, piece->weights);
    bool is_momentum =
        update.optimizer == MN_TORCH_MOMENTUM || update.optimizer == MN_TORCH_NESTEROV;
    if (is_momentum && update.a[0] == 0) update.a[0] = -0.0f;
}
