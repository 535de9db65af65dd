/* A learned blob as a top. It has no filler, and starts as zeros. */
#include "worker/engine/layers/common.h"

int mn_plan_parameter(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__ParameterParameter *settings = layer->spec->parameter_param;
    struct mn_shape shape;
    MN_TRY(mn_read_blob_shape(settings ? settings->shape : NULL, &shape, err));
    return mn_layer_param(layer, shape, NULL, 0, &layer->tops[0], err);
}
