#include "worker/engine/layers/common.h"

int mn_plan_dropout(struct mn_layer *layer, struct mn_error *err) {
    float ratio =
        MN_OR_DEFAULT(layer->spec->dropout_param, CAFFE__DROPOUT_PARAMETER__INIT)->dropout_ratio;
    if (!(ratio >= 0 && ratio < 1))
        return mn_fail(err, MN_EINVAL, "dropout_ratio must be at least 0 and below 1, not %g",
                       ratio);
    struct mn_tensor x = layer->tops[0] = layer->bottoms[0];
    if (!layer->is_training || ratio == 0) return MN_OK;
    /* No mask is stored: the backward pass makes the same draws. */
    struct mn_term *is_dropped = mn_binary(MN_GREATER, mn_number(layer->graph, ratio),
                                           mn_uniform(layer->graph, x, layer->key));
    layer->tops[0] = mn_map(mn_select(is_dropped, mn_number(layer->graph, 0),
                                      mn_times(mn_read(layer->graph, x), 1 / (1 - ratio))));
    return MN_OK;
}
