#include "worker/engine/layers/common.h"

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

int mn_layer_expect_rank(const struct mn_layer *layer, size_t bottom, int least, int most,
                         struct mn_error *err) {
    const struct mn_shape *shape = &layer->bottoms[bottom].shape;
    if (shape->rank >= least && shape->rank <= most) return MN_OK;
    int limit = shape->rank < least ? least : most;
    const char *bound = least == most ? "" : shape->rank < least ? "at least " : "at most ";
    return mn_fail(err, MN_EINVAL, "\"%s\" must have %s%d ax%cs, but is %s",
                   layer->spec->bottom[bottom], bound, limit, limit == 1 ? 'i' : 'e',
                   mn_shape_text(shape).text);
}

int mn_layer_expect_shape(const struct mn_layer *layer, size_t bottom, struct mn_shape shape,
                          const char *meaning, struct mn_error *err) {
    const struct mn_shape *actual = &layer->bottoms[bottom].shape;
    if (mn_shape_equal(actual, &shape)) return MN_OK;
    return mn_fail(err, MN_EINVAL, "\"%s\" must be %s (%s), but is %s", layer->spec->bottom[bottom],
                   mn_shape_text(&shape).text, meaning, mn_shape_text(actual).text);
}

int mn_append_axis(struct mn_shape *shape, int64_t size, struct mn_error *err) {
    if (shape->rank == MN_MAX_RANK)
        return mn_fail(err, MN_EINVAL, "its top would have more than %d axes", MN_MAX_RANK);
    shape->dims[shape->rank++] = size;
    return MN_OK;
}

struct mn_tensor mn_as_rows(struct mn_graph *graph, struct mn_tensor x, int axis) {
    int64_t rows = (int64_t)mn_shape_span(&x.shape, 0, axis);
    return mn_reshape(graph, x, MN_SHAPE(rows, (int64_t)mn_shape_count(&x.shape) / rows));
}

struct mn_term *mn_softplus(struct mn_term *x) {
    struct mn_term *tail = mn_unary(MN_EXP, mn_unary(MN_NEGATE, mn_unary(MN_ABS, x)));
    return mn_add(mn_unary(MN_RELU, x), mn_unary(MN_LOG1P, tail));
}
