/* Losses on class scores and labels, other than SoftmaxWithLoss. */
#include <inttypes.h>
#include <stdlib.h>

#include "worker/engine/data/source_file.h"
#include "worker/engine/layers/labels.h"

/* Caffe raises probabilities to this before it takes their logarithm. */
static const float LEAST_PROBABILITY = 1e-20f;

/* For losses to which all the values of a sample are its classes: `*scores` is a matrix. */
static int read_samples(const struct mn_layer *layer, struct mn_term **scores,
                        struct mn_labels *labels, struct mn_error *err) {
    MN_TRY(mn_layer_expect_rank(layer, 0, 1, MN_MAX_RANK, err));
    struct mn_tensor bottoms[] = {mn_as_rows(layer->graph, layer->bottoms[0], 1),
                                  layer->bottoms[1]};
    struct mn_layer flattened = *layer;
    flattened.bottoms = bottoms;
    *scores = mn_read(layer->graph, bottoms[0]);
    return mn_read_labels(&flattened, 1, NULL, labels, err);
}

int mn_plan_hinge_loss(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__HingeLossParameter *settings =
        MN_OR_DEFAULT(layer->spec->hinge_loss_param, CAFFE__HINGE_LOSS_PARAMETER__INIT);
    struct mn_term *scores;
    struct mn_labels labels;
    MN_TRY(read_samples(layer, &scores, &labels, err));
    struct mn_term *against = mn_select(labels.is_label, mn_unary(MN_NEGATE, scores), scores);
    struct mn_term *loss = mn_unary(MN_RELU, mn_plus(against, 1));
    if (settings->norm == CAFFE__HINGE_LOSS_PARAMETER__NORM__L2) loss = mn_multiply(loss, loss);
    layer->tops[0] = mn_total(mn_divide(loss, labels.counted));
    return MN_OK;
}

int mn_plan_multinomial_logistic_loss(struct mn_layer *layer, struct mn_error *err) {
    struct mn_graph *graph = layer->graph;
    struct mn_term *scores;
    struct mn_labels labels;
    MN_TRY(read_samples(layer, &scores, &labels, err));
    struct mn_term *picked = mn_read(
        graph, mn_sum(mn_select(labels.is_label, scores, mn_number(graph, 0)), mn_axes(1, 2)));
    struct mn_term *p = mn_with_number(MN_MAXIMUM, picked, LEAST_PROBABILITY);
    struct mn_term *loss = mn_with_slope(mn_unary(MN_NEGATE, mn_unary(MN_LOG, p)), picked,
                                         mn_divide(mn_number(graph, -1), p));
    layer->tops[0] = mn_total(mn_divide(loss, labels.counted));
    return MN_OK;
}

static int load_gains(const struct mn_layer *layer, const char *source, struct mn_tensor *out,
                      struct mn_error *err) {
    if (!source)
        return mn_fail(err, MN_EINVAL,
                       "it needs its matrix, as infogain_loss_param's source or a third bottom");
    struct mn_shape shape;
    float *values = NULL;
    int code = mn_source_read_blob(source, mn_net_spec_path(layer->net_spec), &shape, &values, err);
    if (code == MN_OK) code = mn_check_size(&shape, err);
    if (code == MN_OK) *out = mn_new_constant(layer->graph, shape, values);
    free(values);
    return code;
}

/* The row of the matrix that each prediction's label names, laid along the class axis. */
static int read_gains(struct mn_layer *layer, const char *source, int axis, struct mn_tensor *out,
                      struct mn_error *err) {
    struct mn_graph *graph = layer->graph;
    const struct mn_shape *scores = &layer->bottoms[0].shape;
    int64_t classes = scores->dims[axis];
    struct mn_tensor matrix = mn_detach(layer->bottoms[layer->bottom_count - 1]);
    if (layer->bottom_count == 2) MN_TRY(load_gains(layer, source, &matrix, err));
    if ((int64_t)mn_shape_count(&matrix.shape) != classes * classes)
        return mn_fail(err, MN_EINVAL, "its matrix is %s, but there are %" PRId64 " classes",
                       mn_shape_text(&matrix.shape).text, classes);
    struct mn_tensor rows =
        mn_gather(graph, mn_reshape(graph, matrix, MN_SHAPE(classes, classes)), layer->bottoms[1]);
    int64_t outer = (int64_t)mn_shape_span(scores, 0, axis);
    rows = mn_reinterpret(rows, MN_SHAPE(outer, rows.shape.dims[0] / outer, classes));
    *out = mn_reshape(graph, mn_swap_axes(rows, 1, 2), *scores);
    return MN_OK;
}

int mn_plan_infogain_loss(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__InfogainLossParameter *settings =
        MN_OR_DEFAULT(layer->spec->infogain_loss_param, CAFFE__INFOGAIN_LOSS_PARAMETER__INIT);
    const Caffe__LossParameter *loss_settings =
        MN_OR_DEFAULT(layer->spec->loss_param, CAFFE__LOSS_PARAMETER__INIT);
    struct mn_graph *graph = layer->graph;
    struct mn_tensor scores = layer->bottoms[0], gains;
    struct mn_labels labels;
    MN_TRY(mn_read_labels(layer, settings->axis,
                          loss_settings->has_ignore_label ? &loss_settings->ignore_label : NULL,
                          &labels, err));
    MN_TRY(read_gains(layer, settings->source, labels.axis, &gains, err));
    struct mn_tensor probabilities = mn_softmax(graph, mn_detach(scores), labels.axis);
    if (layer->top_count > 1) layer->tops[1] = probabilities;

    struct mn_term *p = mn_read(graph, probabilities), *gain = mn_read(graph, gains);
    struct mn_term *row_sum = mn_read(graph, mn_sum(gain, 1U << labels.axis));
    struct mn_term *log_p = mn_unary(MN_LOG, mn_with_number(MN_MAXIMUM, p, LEAST_PROBABILITY));
    /* The slope is that of the whole row's sum, which is all that the gradient passes through. */
    struct mn_term *loss =
        mn_with_slope(mn_unary(MN_NEGATE, mn_multiply(gain, log_p)), mn_read(graph, scores),
                      mn_subtract(mn_multiply(p, row_sum), gain));
    struct mn_term *divisor =
        mn_loss_divisor(loss_settings, (int64_t)mn_shape_span(&scores.shape, 0, labels.axis),
                        labels.prediction_count, labels.counted);
    layer->tops[0] = mn_total(mn_divide(mn_multiply(loss, labels.counts), divisor));
    return MN_OK;
}
