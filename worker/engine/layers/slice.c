#include <inttypes.h>

#include "worker/engine/layers/common.h"

int mn_plan_slice(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__SliceParameter *settings =
        MN_OR_DEFAULT(layer->spec->slice_param, CAFFE__SLICE_PARAMETER__INIT);
    struct mn_tensor x = layer->bottoms[0];
    if (settings->has_axis && settings->has_slice_dim)
        return mn_fail(err, MN_EINVAL, "give either axis or slice_dim, not both");
    int axis;
    MN_TRY(mn_find_axis(&x.shape,
                        settings->has_slice_dim ? (int64_t)settings->slice_dim : settings->axis,
                        &axis, err));
    int64_t size = x.shape.dims[axis], parts = (int64_t)layer->top_count, first = 0;
    size_t points = settings->n_slice_point;
    if (points && points != layer->top_count - 1)
        return mn_fail(err, MN_EINVAL, "give one slice_point fewer than there are tops, or none");
    if (!points && size % parts)
        return mn_fail(err, MN_EINVAL, "axis %d of %s does not divide evenly among %zu tops", axis,
                       mn_shape_text(&x.shape).text, layer->top_count);
    for (size_t i = 0; i < layer->top_count; i++) {
        int64_t end = !points ? first + size / parts : i < points ? settings->slice_point[i] : size;
        if (end <= first || end > size)
            return mn_fail(err, MN_EINVAL,
                           "each slice_point must be above the one before, and from 1 to %" PRId64,
                           size - 1);
        layer->tops[i] = mn_slice(x, axis, first, end - first);
        first = end;
    }
    return MN_OK;
}
