#include "worker/engine/layers/labels.h"

#include <inttypes.h>

int mn_read_labels(struct mn_layer *layer, int axis, const int32_t *ignored, struct mn_labels *out,
                   struct mn_error *err) {
    struct mn_graph *graph = layer->graph;
    struct mn_shape scores = layer->bottoms[0].shape, predictions = scores;
    struct mn_tensor labels = mn_detach(layer->bottoms[1]);
    MN_TRY(mn_find_axis(&scores, axis, &out->axis, err));
    predictions.dims[out->axis] = 1;
    out->prediction_count = (int64_t)mn_shape_count(&predictions);
    if (mn_shape_count(&labels.shape) != mn_shape_count(&predictions))
        return mn_fail(err, MN_EINVAL,
                       "scores of shape %s need %" PRId64 " labels, but \"%s\" is %s",
                       mn_shape_text(&scores).text, out->prediction_count, layer->spec->bottom[1],
                       mn_shape_text(&labels.shape).text);
    struct mn_index_range range = {scores.dims[out->axis], ignored != NULL,
                                   ignored ? (float)*ignored : 0, "label"};
    if (range.limit > MN_LARGEST_EXACT_INDEX)
        return mn_fail(err, MN_EINVAL, "labels are floats, which number at most %d classes",
                       MN_LARGEST_EXACT_INDEX);
    mn_layer_check_indexes(layer, labels, range);

    out->classes = mn_coordinate(graph, scores, out->axis);
    out->label = mn_unary(MN_TRUNCATE, mn_read(graph, mn_reshape(graph, labels, predictions)));
    out->is_label = mn_binary(MN_EQUAL, out->classes, out->label);
    out->counts = mn_number(graph, 1);
    out->counted = mn_number(graph, (float)out->prediction_count);
    if (!ignored) return MN_OK;
    out->counts = mn_subtract(out->counts, mn_with_number(MN_EQUAL, out->label, range.ignored));
    out->counted = mn_read(graph, mn_total(out->counts));
    return MN_OK;
}

struct mn_term *mn_loss_divisor(const Caffe__LossParameter *settings, int64_t batch_size,
                                int64_t prediction_count, struct mn_term *counted) {
    Caffe__LossParameter__NormalizationMode mode = settings->normalization;
    if (!settings->has_normalization && settings->has_normalize && !settings->normalize)
        mode = CAFFE__LOSS_PARAMETER__NORMALIZATION_MODE__BATCH_SIZE;
    switch (mode) {
    case CAFFE__LOSS_PARAMETER__NORMALIZATION_MODE__FULL:
        return mn_number(counted->graph, (float)prediction_count);
    case CAFFE__LOSS_PARAMETER__NORMALIZATION_MODE__BATCH_SIZE:
        return mn_number(counted->graph, (float)batch_size);
    case CAFFE__LOSS_PARAMETER__NORMALIZATION_MODE__NONE: return mn_number(counted->graph, 1);
    default: return mn_with_number(MN_MAXIMUM, counted, 1);
    }
}

struct mn_tensor mn_total(struct mn_term *term) {
    return mn_reinterpret(mn_sum(term, mn_axes(0, term->shape.rank)), MN_SCALAR);
}
