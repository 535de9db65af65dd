#include "worker/engine/layers/common.h"

static int joined_shape(const struct mn_layer *layer, int axis, struct mn_shape *out,
                        struct mn_error *err) {
    *out = layer->bottoms[0].shape;
    for (size_t i = 1; i < layer->bottom_count; i++) {
        struct mn_shape shape = layer->bottoms[i].shape;
        int64_t size = shape.dims[axis];
        shape.dims[axis] = out->dims[axis];
        if (!mn_shape_equal(&shape, out))
            return mn_fail(err, MN_EINVAL, "\"%s\" (%s) and \"%s\" (%s) may differ only on axis %d",
                           layer->spec->bottom[0], mn_shape_text(&layer->bottoms[0].shape).text,
                           layer->spec->bottom[i], mn_shape_text(&layer->bottoms[i].shape).text,
                           axis);
        out->dims[axis] += size;
    }
    return mn_check_size(out, err);
}

int mn_plan_concat(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__ConcatParameter *settings =
        MN_OR_DEFAULT(layer->spec->concat_param, CAFFE__CONCAT_PARAMETER__INIT);
    if (settings->has_axis && settings->has_concat_dim)
        return mn_fail(err, MN_EINVAL, "give either axis or concat_dim, not both");
    int axis;
    struct mn_shape shape;
    MN_TRY(mn_find_axis(&layer->bottoms[0].shape,
                        settings->has_concat_dim ? (int64_t)settings->concat_dim : settings->axis,
                        &axis, err));
    MN_TRY(joined_shape(layer, axis, &shape, err));
    layer->tops[0] = layer->bottoms[0];
    if (layer->bottom_count == 1) return MN_OK;
    layer->tops[0] = mn_new_like(layer->graph, shape, layer->bottoms[0]);
    int64_t first = 0;
    for (size_t i = 0; i < layer->bottom_count; i++) {
        int64_t size = layer->bottoms[i].shape.dims[axis];
        mn_store(mn_slice(layer->tops[0], axis, first, size),
                 mn_read(layer->graph, layer->bottoms[i]));
        first += size;
    }
    return MN_OK;
}
