/* Channel c * taps + t of the top is what tap t of a convolution's kernel would see of channel c.
 * Each tap is one strided copy, since a view must not show an element twice. */
#include "lib/base/memory.h"
#include "worker/engine/layers/convolution.h"

static struct mn_tensor every_nth(struct mn_tensor x, int axis, int64_t first, int64_t step,
                                  int64_t count) {
    x = mn_slice(x, axis, first, count);
    x.strides[axis] *= step;
    return x;
}

/* Adds to `y` the part of the tap's view that is not padding. */
static void copy_tap(struct mn_graph *graph, struct mn_tensor x, struct mn_tensor y,
                     const struct mn_stencil *stencil, int64_t tap) {
    for (int axis = x.shape.rank - 1; axis >= 2; axis--) {
        int i = axis - 2;
        int64_t stride = stencil->stride[i];
        int64_t shift = tap % stencil->kernel[i] * stencil->dilation[i] - stencil->pad[i];
        int64_t first = shift < 0 ? (stride - 1 - shift) / stride : 0;
        int64_t end =
            MN_MIN((x.shape.dims[axis] - shift + stride - 1) / stride, y.shape.dims[axis]);
        if (end <= first) return;
        x = every_nth(x, axis, first * stride + shift, stride, end - first);
        y = mn_slice(y, axis, first, end - first);
        tap /= stencil->kernel[i];
    }
    mn_store_sum(y, mn_read(graph, x), true);
}

int mn_plan_im2col(struct mn_layer *layer, struct mn_error *err) {
    struct mn_graph *graph = layer->graph;
    const struct mn_shape *bottom = &layer->bottoms[0].shape;
    struct mn_convolution_geometry geometry;
    MN_TRY(mn_read_convolution_geometry(layer->spec->convolution_param, bottom, &geometry, err));
    const int *sides = geometry.stencil.kernel;
    struct mn_shape kernel = MN_SHAPE(sides[0], sides[1], sides[2]), result;
    MN_TRY(mn_check_size(&kernel, err));
    int64_t taps = (int64_t)mn_shape_count(&kernel), channels = geometry.input.dims[1];
    MN_TRY(mn_convolved_shape(&geometry, channels * taps, &result, err));

    struct mn_tensor x = mn_reshape(graph, layer->bottoms[0], geometry.input);
    struct mn_tensor y = mn_new_tensor(graph, result);
    mn_store(y, mn_number(graph, 0));
    for (int64_t tap = 0; tap < taps && !mn_graph_failed(graph); tap++)
        copy_tap(graph, x, every_nth(y, 1, tap, taps, channels), &geometry.stencil, tap);
    layer->tops[0] = mn_reinterpret(y, mn_convolution_top_shape(&geometry, bottom, &result));
    return MN_OK;
}
