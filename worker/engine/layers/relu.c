#include "worker/engine/layers/layers.h"

static int plan(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    float slope = layer->spec->relu_param ? layer->spec->relu_param->negative_slope : 0;
    struct mn_term *x = mn_read(layer->graph, layer->bottoms[0]);
    layer->tops[0] =
        mn_map(slope == 0 ? mn_unary(MN_RELU, x)
                          : mn_select(mn_with_number(MN_GREATER, x, 0), x, mn_times(x, slope)));
    return MN_OK;
}

const struct mn_layer_type mn_relu_layer = {
    .name = "ReLU", .bottoms = {1, 1}, .tops = {1, 1}, .plan = plan};
