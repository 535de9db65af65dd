/* Checks that many layers share. */
#include "worker/engine/net/layer.h"

#include <inttypes.h>

int mn_find_axis(const struct mn_shape *shape, int64_t axis, int *out, struct mn_error *err) {
    if (axis < -shape->rank || axis >= shape->rank)
        return mn_fail(err, MN_EINVAL, "a blob of shape %s has no axis %" PRId64,
                       mn_shape_text(shape).text, axis);
    *out = (int)(axis < 0 ? axis + shape->rank : axis);
    return MN_OK;
}

int mn_read_blob_shape(const Caffe__BlobShape *spec, struct mn_shape *out, struct mn_error *err) {
    *out = MN_SCALAR;
    if (!spec) return MN_OK;
    if (spec->n_dim > MN_MAX_RANK)
        return mn_fail(err, MN_EINVAL, "a shape has %zu axes; the limit is %d", spec->n_dim,
                       MN_MAX_RANK);
    for (; (size_t)out->rank < spec->n_dim; out->rank++)
        out->dims[out->rank] = spec->dim[out->rank];
    return mn_check_size(out, err);
}

int mn_layer_expect_equal_bottoms(const struct mn_layer *layer, struct mn_error *err) {
    const struct mn_shape *first = &layer->bottoms[0].shape;
    for (size_t i = 1; i < layer->bottom_count; i++)
        if (!mn_shape_equal(first, &layer->bottoms[i].shape))
            return mn_fail(err, MN_EINVAL,
                           "the shapes of \"%s\" (%s) and \"%s\" (%s) must be equal",
                           layer->spec->bottom[0], mn_shape_text(first).text,
                           layer->spec->bottom[i], mn_shape_text(&layer->bottoms[i].shape).text);
    return MN_OK;
}
