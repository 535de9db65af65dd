#include "worker/engine/layers/common.h"

int mn_plan_inner_product(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__InnerProductParameter *settings = layer->spec->inner_product_param;
    if (!settings || !settings->num_output)
        return mn_fail(err, MN_EINVAL, "inner_product_param needs a num_output of at least 1");
    struct mn_shape shape = layer->bottoms[0].shape;
    int axis;
    MN_TRY(mn_find_axis(&shape, settings->axis, &axis, err));
    int64_t m = (int64_t)mn_shape_span(&shape, 0, axis), n = settings->num_output;
    int64_t k = (int64_t)mn_shape_span(&shape, axis, shape.rank);

    struct mn_tensor weights, bias = MN_NO_TENSOR;
    MN_TRY(mn_layer_param(layer, settings->transpose ? MN_SHAPE(k, n) : MN_SHAPE(n, k),
                          settings->weight_filler, 0, &weights, err));
    if (settings->bias_term)
        MN_TRY(mn_layer_param(layer, MN_SHAPE(n), settings->bias_filler, 0, &bias, err));
    if (!settings->transpose) weights = mn_swap_axes(weights, 0, 1);

    struct mn_tensor x = mn_reshape(layer->graph, layer->bottoms[0], MN_SHAPE(m, k));
    shape.rank = axis + 1;
    shape.dims[axis] = n;
    layer->tops[0] = mn_reshape(layer->graph, mn_product(layer->graph, x, weights, bias), shape);
    return MN_OK;
}
