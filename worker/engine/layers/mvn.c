/* Normalizes each channel of each sample, or each whole sample. The top always has four axes. */
#include "worker/engine/layers/common.h"

static struct mn_term *mean_from(int axis, struct mn_term *term) {
    float share = 1 / (float)mn_shape_span(&term->shape, axis, 4);
    return mn_times(mn_read(term->graph, mn_sum(term, mn_axes(axis, 4))), share);
}

int mn_plan_mvn(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__MVNParameter *settings =
        MN_OR_DEFAULT(layer->spec->mvn_param, CAFFE__MVNPARAMETER__INIT);
    struct mn_graph *graph = layer->graph;
    MN_TRY(mn_layer_expect_rank(layer, 0, 0, 4, err));
    int axis = settings->across_channels ? 1 : 2;
    struct mn_term *x = mn_read(graph, mn_align(layer->bottoms[0], 0, 4));
    layer->tops[0] = mn_map(mn_subtract(x, mean_from(axis, x)));
    if (!settings->normalize_variance) return MN_OK;

    struct mn_term *centred = mn_read(graph, layer->tops[0]);
    struct mn_term *variance = mean_from(axis, mn_multiply(centred, centred));
    struct mn_term *spread = mn_plus(mn_unary(MN_SQRT, variance), settings->eps);
    /* Caffe differentiates as if eps were under the root, which keeps a flat channel finite. */
    struct mn_tensor divisor =
        mn_map(mn_with_slope(spread, variance, mn_divide(mn_number(graph, 0.5f), spread)));
    layer->tops[0] = mn_map(mn_divide(centred, mn_read(graph, divisor)));
    return MN_OK;
}
