#include <inttypes.h>

#include "worker/engine/layers/labels.h"

/* Whether fewer than k classes come before the label; of equal scores, the higher class is first.
 * A label whose score is NaN is never right. */
static struct mn_term *is_in_top(const struct mn_labels *labels, struct mn_term *score, float k) {
    struct mn_graph *graph = score->graph;
    unsigned class_axis = 1U << labels->axis;
    struct mn_term *own =
        mn_read(graph, mn_sum(mn_select(labels->is_label, score, mn_number(graph, 0)), class_axis));
    struct mn_term *is_ahead = mn_select(mn_binary(MN_EQUAL, score, own),
                                         mn_binary(MN_GREATER, labels->classes, labels->label),
                                         mn_binary(MN_GREATER, score, own));
    struct mn_term *rank = mn_read(graph, mn_sum(is_ahead, class_axis));
    return mn_multiply(mn_binary(MN_GREATER, mn_number(graph, k), rank),
                       mn_binary(MN_EQUAL, own, own));
}

static struct mn_tensor ratio(struct mn_tensor part, struct mn_term *whole) {
    return mn_map(mn_divide(mn_read(whole->graph, part), mn_with_number(MN_MAXIMUM, whole, 1)));
}

int mn_plan_accuracy(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__AccuracyParameter *settings =
        MN_OR_DEFAULT(layer->spec->accuracy_param, CAFFE__ACCURACY_PARAMETER__INIT);
    struct mn_graph *graph = layer->graph;
    struct mn_tensor scores = mn_detach(layer->bottoms[0]);
    struct mn_labels labels;
    MN_TRY(mn_read_labels(layer, settings->axis,
                          settings->has_ignore_label ? &settings->ignore_label : NULL, &labels,
                          err));
    int64_t classes = scores.shape.dims[labels.axis];
    if (settings->top_k < 1 || settings->top_k > classes)
        return mn_fail(err, MN_EINVAL, "top_k is %u, but there are %" PRId64 " classes",
                       settings->top_k, classes);
    struct mn_term *is_right = mn_multiply(
        is_in_top(&labels, mn_read(graph, scores), (float)settings->top_k), labels.counts);
    layer->tops[0] = ratio(mn_total(is_right), labels.counted);
    if (layer->top_count == 1) return MN_OK;

    unsigned other_axes = mn_axes(0, scores.shape.rank) & ~(1U << labels.axis);
    struct mn_tensor right = mn_sum(mn_multiply(labels.is_label, is_right), other_axes);
    struct mn_tensor seen = mn_sum(mn_multiply(labels.is_label, labels.counts), other_axes);
    layer->tops[1] = mn_reshape(graph, ratio(right, mn_read(graph, seen)), MN_SHAPE(classes));
    return MN_OK;
}
