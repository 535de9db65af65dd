/* The transpose of a convolution, with weights [inputs, outputs / group, kernel...]. */
#include <inttypes.h>

#include "worker/engine/layers/convolution.h"
#include "worker/engine/layers/layers.h"

static int spread_shape(const struct mn_convolution_geometry *geometry, int64_t channels,
                        struct mn_shape *out, struct mn_error *err) {
    const struct mn_stencil *stencil = &geometry->stencil;
    *out = geometry->input;
    out->dims[1] = channels;
    for (int i = 0; i < out->rank - 2; i++) {
        int64_t size = (out->dims[2 + i] - 1) * stencil->stride[i] +
                       (int64_t)(stencil->kernel[i] - 1) * stencil->dilation[i] + 1;
        out->dims[2 + i] = size - 2 * (int64_t)stencil->pad[i];
        if (out->dims[2 + i] < 1)
            return mn_fail(err, MN_EINVAL,
                           "a pad of %d leaves nothing of an output %" PRId64 " wide",
                           stencil->pad[i], size);
    }
    return mn_check_size(out, err);
}

static int plan(struct mn_layer *layer, struct mn_error *err) {
    struct mn_graph *graph = layer->graph;
    struct mn_convolution_geometry geometry;
    struct mn_shape result;
    struct mn_tensor weights, bias;
    MN_TRY(mn_convolution_setup(layer, &geometry, err));
    int64_t outputs = layer->spec->convolution_param->num_output;
    MN_TRY(spread_shape(&geometry, outputs, &result, err));
    MN_TRY(mn_convolution_params(layer, &geometry, geometry.input.dims[1],
                                 outputs / geometry.stencil.groups, &weights, &bias, err));
    struct mn_shape top = mn_convolution_top_shape(&geometry, &layer->bottoms[0].shape, &result);
    for (size_t i = 0; i < layer->bottom_count; i++) {
        struct mn_tensor x = mn_reshape(graph, layer->bottoms[i], geometry.input);
        struct mn_tensor y = mn_deconvolve(graph, x, weights, &geometry.stencil, result);
        if (bias.buffer)
            y = mn_map(mn_add(mn_read(graph, y), mn_read(graph, mn_align(bias, 1, result.rank))));
        layer->tops[i] = mn_reshape(graph, y, top);
    }
    return MN_OK;
}

const struct mn_layer_type mn_deconvolution_layer = {.name = "Deconvolution",
                                                     .bottoms = {1, MN_ANY_NUMBER},
                                                     .tops = {1, MN_ANY_NUMBER},
                                                     .plan = plan};
