#include "worker/engine/layers/layers.h"

static int plan(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__InputParameter *settings = layer->spec->input_param;
    if (!settings || (settings->n_shape != 1 && settings->n_shape != layer->top_count))
        return mn_fail(err, MN_EINVAL, "input_param needs one shape, or one for each top");
    for (size_t i = 0; i < layer->top_count; i++) {
        struct mn_shape shape;
        MN_TRY(mn_read_blob_shape(settings->shape[settings->n_shape > 1 ? i : 0], &shape, err));
        mn_layer_input(layer, i, shape);
    }
    return MN_OK;
}

const struct mn_layer_type mn_input_layer = {
    .name = "Input", .tops = {1, MN_ANY_NUMBER}, .plan = plan};
