/* Exp, Log and Power: each is a function of shift + scale * x. */
#include "worker/engine/layers/common.h"

static struct mn_term *scaled(const struct mn_layer *layer, float scale, float shift) {
    return mn_plus(mn_times(mn_read(layer->graph, layer->bottoms[0]), scale), shift);
}

static int log_of_base(float base, float *out, struct mn_error *err) {
    *out = base == -1 ? 1 : logf(base);
    if (isfinite(*out)) return MN_OK;
    return mn_fail(err, MN_EINVAL, "base must be positive, or -1 for e, not %g", base);
}

int mn_plan_exp(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__ExpParameter *settings =
        MN_OR_DEFAULT(layer->spec->exp_param, CAFFE__EXP_PARAMETER__INIT);
    float log_base;
    MN_TRY(log_of_base(settings->base, &log_base, err));
    layer->tops[0] = mn_map(
        mn_unary(MN_EXP, scaled(layer, log_base * settings->scale, log_base * settings->shift)));
    return MN_OK;
}

int mn_plan_log(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__LogParameter *settings =
        MN_OR_DEFAULT(layer->spec->log_param, CAFFE__LOG_PARAMETER__INIT);
    float log_base;
    MN_TRY(log_of_base(settings->base, &log_base, err));
    if (log_base == 0) return mn_fail(err, MN_EINVAL, "there is no logarithm to base 1");
    layer->tops[0] = mn_map(
        mn_times(mn_unary(MN_LOG, scaled(layer, settings->scale, settings->shift)), 1 / log_base));
    return MN_OK;
}

int mn_plan_power(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    const Caffe__PowerParameter *settings =
        MN_OR_DEFAULT(layer->spec->power_param, CAFFE__POWER_PARAMETER__INIT);
    float power = settings->power;
    if (power * settings->scale == 0) {
        layer->tops[0] = mn_new_like(layer->graph, layer->bottoms[0].shape, layer->bottoms[0]);
        mn_store(layer->tops[0], mn_number(layer->graph, powf(settings->shift, power)));
        return MN_OK;
    }
    struct mn_term *y = scaled(layer, settings->scale, settings->shift);
    if (power == 2)
        y = mn_multiply(y, y);
    else if (power == 0.5f)
        y = mn_unary(MN_SQRT, y);
    else if (power != 1)
        y = mn_with_number(MN_POWER, y, power);
    layer->tops[0] = mn_map(y);
    return MN_OK;
}
