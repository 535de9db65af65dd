/* Input and HDF5Output, by which blobs come from the net's user and go to a file. */
#include "worker/engine/layers/common.h"

int mn_plan_input(struct mn_layer *layer, struct mn_error *err) {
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

int mn_plan_hdf5_output(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__HDF5OutputParameter *settings = layer->spec->hdf5_output_param;
    if (!settings || !settings->file_name || !*settings->file_name)
        return mn_fail(err, MN_EINVAL, "hdf5_output_param needs a file_name");
    MN_TRY(mn_layer_expect_rank(layer, 0, 1, MN_MAX_RANK, err));
    MN_TRY(mn_layer_expect_rank(layer, 1, 1, MN_MAX_RANK, err));
    if (layer->bottoms[0].shape.dims[0] != layer->bottoms[1].shape.dims[0])
        return mn_fail(err, MN_EINVAL, "\"%s\" and \"%s\" must have as many samples",
                       layer->spec->bottom[0], layer->spec->bottom[1]);
    return mn_layer_sink(layer, settings->file_name, err);
}
