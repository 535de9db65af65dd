/* Element-wise layers that bend their input. */
#include "worker/engine/layers/common.h"

static struct mn_term *input(const struct mn_layer *layer) {
    return mn_read(layer->graph, layer->bottoms[0]);
}

static int finish(struct mn_layer *layer, struct mn_term *y) {
    layer->tops[0] = mn_map(y);
    return MN_OK;
}

int mn_plan_abs_val(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    return finish(layer, mn_unary(MN_ABS, input(layer)));
}

int mn_plan_sigmoid(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    return finish(layer, mn_unary(MN_SIGMOID, input(layer)));
}

int mn_plan_tanh(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    return finish(layer, mn_unary(MN_TANH, input(layer)));
}

int mn_plan_bnll(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    struct mn_term *x = input(layer);
    return finish(layer, mn_with_slope(mn_softplus(x), x, mn_unary(MN_SIGMOID, x)));
}

int mn_plan_elu(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    float alpha = MN_OR_DEFAULT(layer->spec->elu_param, CAFFE__ELUPARAMETER__INIT)->alpha;
    struct mn_term *x = input(layer);
    /* The minimum keeps the branch not taken finite: its gradient is multiplied by zero. */
    struct mn_term *below = mn_plus(mn_unary(MN_EXP, mn_with_number(MN_MINIMUM, x, 0)), -1);
    return finish(layer, mn_select(mn_with_number(MN_GREATER, x, 0), x, mn_times(below, alpha)));
}

int mn_plan_swish(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    float beta = MN_OR_DEFAULT(layer->spec->swish_param, CAFFE__SWISH_PARAMETER__INIT)->beta;
    struct mn_term *x = input(layer);
    return finish(layer, mn_multiply(x, mn_unary(MN_SIGMOID, mn_times(x, beta))));
}

/* As in Caffe, a value on a bound still gets its gradient. */
int mn_plan_clip(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__ClipParameter *bounds = layer->spec->clip_param;
    if (!bounds || !bounds->has_min || !bounds->has_max)
        return mn_fail(err, MN_EINVAL, "clip_param needs both min and max");
    struct mn_term *capped = mn_with_number(MN_MINIMUM, input(layer), bounds->max);
    return finish(layer, mn_with_number(MN_MAXIMUM, capped, bounds->min));
}

int mn_plan_threshold(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    float threshold = layer->spec->threshold_param ? layer->spec->threshold_param->threshold : 0;
    struct mn_term *x = mn_read(layer->graph, mn_detach(layer->bottoms[0]));
    return finish(layer, mn_with_number(MN_GREATER, x, threshold));
}

int mn_plan_prelu(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__PReLUParameter *settings =
        MN_OR_DEFAULT(layer->spec->prelu_param, CAFFE__PRE_LUPARAMETER__INIT);
    const struct mn_shape *shape = &layer->bottoms[0].shape;
    struct mn_tensor slopes;
    MN_TRY(mn_layer_expect_rank(layer, 0, 2, MN_MAX_RANK, err));
    MN_TRY(mn_layer_param(layer, settings->channel_shared ? MN_SCALAR : MN_SHAPE(shape->dims[1]),
                          settings->filler, 0.25f, &slopes, err));
    struct mn_term *x = input(layer);
    struct mn_term *slope = mn_read(layer->graph, mn_align(slopes, 1, shape->rank));
    return finish(layer, mn_select(mn_with_number(MN_GREATER, x, 0), x, mn_multiply(x, slope)));
}

int mn_plan_relu(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    float slope = layer->spec->relu_param ? layer->spec->relu_param->negative_slope : 0;
    struct mn_term *x = input(layer);
    return finish(layer, slope == 0
                             ? mn_unary(MN_RELU, x)
                             : mn_select(mn_with_number(MN_GREATER, x, 0), x, mn_times(x, slope)));
}
