#include <float.h>

#include "worker/engine/layers/labels.h"

static int softmax_axis(const struct mn_layer *layer) {
    return MN_OR_DEFAULT(layer->spec->softmax_param, CAFFE__SOFTMAX_PARAMETER__INIT)->axis;
}

int mn_plan_softmax(struct mn_layer *layer, struct mn_error *err) {
    int axis;
    MN_TRY(mn_find_axis(&layer->bottoms[0].shape, softmax_axis(layer), &axis, err));
    layer->tops[0] = mn_softmax(layer->graph, layer->bottoms[0], axis);
    return MN_OK;
}

int mn_plan_softmax_with_loss(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__LossParameter *settings =
        MN_OR_DEFAULT(layer->spec->loss_param, CAFFE__LOSS_PARAMETER__INIT);
    struct mn_graph *graph = layer->graph;
    struct mn_tensor scores = layer->bottoms[0];
    struct mn_labels labels;
    MN_TRY(mn_read_labels(layer, softmax_axis(layer),
                          settings->has_ignore_label ? &settings->ignore_label : NULL, &labels,
                          err));
    struct mn_tensor probabilities = mn_softmax(graph, mn_detach(scores), labels.axis);
    if (layer->top_count > 1) layer->tops[1] = probabilities;

    /* The two slopes multiply to p - [class is the label], which stays exact when p is tiny. */
    struct mn_term *p = mn_read(graph, probabilities);
    struct mn_term *if_label = mn_with_slope(
        mn_multiply(p, labels.is_label), mn_read(graph, scores), mn_subtract(p, labels.is_label));
    struct mn_term *picked = mn_read(graph, mn_sum(if_label, 1U << labels.axis));
    struct mn_term *surprise =
        mn_unary(MN_NEGATE, mn_unary(MN_LOG, mn_with_number(MN_MAXIMUM, picked, FLT_MIN)));
    struct mn_term *loss = mn_with_slope(surprise, picked, mn_number(graph, 1));
    struct mn_term *divisor =
        mn_loss_divisor(settings, (int64_t)mn_shape_span(&scores.shape, 0, labels.axis),
                        labels.prediction_count, labels.counted);
    layer->tops[0] = mn_total(mn_divide(mn_multiply(loss, labels.counts), divisor));
    return MN_OK;
}
