/* Reshape and Flatten: the same values under another shape. */
#include <inttypes.h>

#include "worker/engine/layers/common.h"

/* The top is the bottom with its axes [first, end) replaced by those of `middle`. */
static int replace_axes(struct mn_layer *layer, int first, int end, struct mn_shape middle,
                        struct mn_error *err) {
    struct mn_shape bottom = layer->bottoms[0].shape, top = bottom;
    top.rank = first;
    for (int i = 0; i < middle.rank; i++) MN_TRY(mn_append_axis(&top, middle.dims[i], err));
    for (int i = end; i < bottom.rank; i++) MN_TRY(mn_append_axis(&top, bottom.dims[i], err));
    layer->tops[0] = mn_reshape(layer->graph, layer->bottoms[0], top);
    return MN_OK;
}

/* A dim of 0 copies the bottom's, and one of -1 takes what is left of the axes [first, end). */
static int resolve_dims(const Caffe__BlobShape *spec, const struct mn_shape *bottom, int first,
                        int end, struct mn_shape *out, struct mn_error *err) {
    struct mn_shape written = MN_SCALAR;
    int inferred = -1;
    *out = MN_SCALAR;
    for (int i = 0; spec && (size_t)i < spec->n_dim; i++) {
        int64_t size = spec->dim[i];
        if (size < -1 || (size == -1 && inferred >= 0))
            return mn_fail(err, MN_EINVAL, "a dim must be positive, 0 to copy, or a single -1");
        if (size == 0 && first + i >= bottom->rank)
            return mn_fail(err, MN_EINVAL, "a dim of 0 copies axis %d, but its bottom is %s",
                           first + i, mn_shape_text(bottom).text);
        if (size == 0) size = bottom->dims[first + i];
        if (size == -1) inferred = i;
        MN_TRY(mn_append_axis(&written, size, err));
    }
    *out = written;
    if (inferred >= 0) out->dims[inferred] = 1;
    MN_TRY(mn_check_size(out, err));
    int64_t count = (int64_t)mn_shape_span(bottom, first, end);
    if (inferred >= 0) out->dims[inferred] = count / (int64_t)mn_shape_count(out);
    if ((int64_t)mn_shape_count(out) == count) return MN_OK;
    return mn_fail(err, MN_EINVAL, "cannot reshape %" PRId64 " values of its bottom, %s, to %s",
                   count, mn_shape_text(bottom).text, mn_shape_text(&written).text);
}

int mn_plan_reshape(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__ReshapeParameter *settings =
        MN_OR_DEFAULT(layer->spec->reshape_param, CAFFE__RESHAPE_PARAMETER__INIT);
    const struct mn_shape *bottom = &layer->bottoms[0].shape;
    /* Here an axis of -1 is the place after the last one. */
    int first = settings->axis < 0 ? bottom->rank + 1 + settings->axis : settings->axis;
    if (first < 0 || first > bottom->rank || settings->num_axes < -1 ||
        settings->num_axes > bottom->rank - first)
        return mn_fail(err, MN_EINVAL, "axis %d and num_axes %d do not fit its bottom, %s",
                       settings->axis, settings->num_axes, mn_shape_text(bottom).text);
    int end = settings->num_axes == -1 ? bottom->rank : first + settings->num_axes;
    struct mn_shape middle;
    MN_TRY(resolve_dims(settings->shape, bottom, first, end, &middle, err));
    return replace_axes(layer, first, end, middle, err);
}

int mn_plan_flatten(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__FlattenParameter *settings =
        MN_OR_DEFAULT(layer->spec->flatten_param, CAFFE__FLATTEN_PARAMETER__INIT);
    const struct mn_shape *bottom = &layer->bottoms[0].shape;
    int first, last;
    MN_TRY(mn_find_axis(bottom, settings->axis, &first, err));
    MN_TRY(mn_find_axis(bottom, settings->end_axis, &last, err));
    /* Flattening no axes is legal, and inserts one of size 1. */
    if (last + 1 < first)
        return mn_fail(err, MN_EINVAL, "end_axis (%d) comes before axis (%d)", last, first);
    return replace_axes(layer, first, last + 1,
                        MN_SHAPE((int64_t)mn_shape_span(bottom, first, last + 1)), err);
}
