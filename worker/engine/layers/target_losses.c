/* Losses that compare two blobs value by value. */
#include <inttypes.h>

#include "worker/engine/layers/labels.h"

/* The second bottom, in the shape of the first. */
static int read_target(const struct mn_layer *layer, struct mn_tensor *out, struct mn_error *err) {
    const struct mn_shape *a = &layer->bottoms[0].shape, *b = &layer->bottoms[1].shape;
    MN_TRY(mn_layer_expect_rank(layer, 0, 1, MN_MAX_RANK, err));
    if (b->rank == 0 || a->dims[0] != b->dims[0] || mn_shape_count(a) != mn_shape_count(b))
        return mn_fail(err, MN_EINVAL,
                       "\"%s\" (%s) and \"%s\" (%s) must have as many samples, of the same size",
                       layer->spec->bottom[0], mn_shape_text(a).text, layer->spec->bottom[1],
                       mn_shape_text(b).text);
    *out = mn_reshape(layer->graph, layer->bottoms[1], *a);
    return MN_OK;
}

static int read_squared_difference(const struct mn_layer *layer, struct mn_term **out,
                                   struct mn_error *err) {
    struct mn_tensor target;
    MN_TRY(read_target(layer, &target, err));
    struct mn_term *difference =
        mn_subtract(mn_read(layer->graph, layer->bottoms[0]), mn_read(layer->graph, target));
    *out = mn_multiply(difference, difference);
    return MN_OK;
}

static struct mn_tensor half_mean(struct mn_term *loss) {
    return mn_total(mn_times(loss, 0.5f / (float)loss->shape.dims[0]));
}

int mn_plan_euclidean_loss(struct mn_layer *layer, struct mn_error *err) {
    struct mn_term *squares;
    MN_TRY(read_squared_difference(layer, &squares, err));
    layer->tops[0] = half_mean(squares);
    return MN_OK;
}

/* The cost of a dissimilar pair, from its squared distance. */
static struct mn_term *repulsion(const Caffe__ContrastiveLossParameter *settings,
                                 struct mn_term *squared) {
    struct mn_term *margin = mn_number(squared->graph, settings->margin);
    if (settings->legacy_version) return mn_unary(MN_RELU, mn_subtract(margin, squared));
    struct mn_term *distance = mn_unary(MN_SQRT, squared);
    struct mn_term *gap = mn_unary(MN_RELU, mn_subtract(margin, distance));
    /* Caffe's 1e-4 keeps the gradient of an identical pair finite. */
    return mn_with_slope(mn_multiply(gap, gap), squared,
                         mn_unary(MN_NEGATE, mn_divide(gap, mn_plus(distance, 1e-4f))));
}

int mn_plan_contrastive_loss(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__ContrastiveLossParameter *settings =
        MN_OR_DEFAULT(layer->spec->contrastive_loss_param, CAFFE__CONTRASTIVE_LOSS_PARAMETER__INIT);
    struct mn_graph *graph = layer->graph;
    struct mn_term *squares;
    MN_TRY(read_squared_difference(layer, &squares, err));
    struct mn_tensor distances = mn_sum(squares, mn_axes(1, squares->shape.rank));
    struct mn_tensor labels = mn_detach(layer->bottoms[2]);
    if (mn_shape_count(&labels.shape) != mn_shape_count(&distances.shape))
        return mn_fail(err, MN_EINVAL, "its %" PRId64 " pairs need a label each, but \"%s\" is %s",
                       distances.shape.dims[0], layer->spec->bottom[2],
                       mn_shape_text(&labels.shape).text);
    struct mn_term *squared = mn_read(graph, distances);
    struct mn_term *is_similar =
        mn_unary(MN_TRUNCATE, mn_read(graph, mn_reshape(graph, labels, distances.shape)));
    layer->tops[0] = half_mean(mn_select(is_similar, squared, repulsion(settings, squared)));
    return MN_OK;
}

int mn_plan_sigmoid_cross_entropy_loss(struct mn_layer *layer, struct mn_error *err) {
    Caffe__LossParameter settings =
        *MN_OR_DEFAULT(layer->spec->loss_param, CAFFE__LOSS_PARAMETER__INIT);
    if (!settings.has_normalization && !settings.has_normalize)
        settings.normalization = CAFFE__LOSS_PARAMETER__NORMALIZATION_MODE__BATCH_SIZE;
    struct mn_graph *graph = layer->graph;
    struct mn_tensor targets;
    MN_TRY(read_target(layer, &targets, err));
    int64_t count = (int64_t)mn_shape_count(&targets.shape);
    struct mn_term *x = mn_read(graph, layer->bottoms[0]), *t = mn_read(graph, mn_detach(targets));
    struct mn_term *loss = mn_with_slope(mn_subtract(mn_softplus(x), mn_multiply(x, t)), x,
                                         mn_subtract(mn_unary(MN_SIGMOID, x), t));
    struct mn_term *counted = mn_number(graph, (float)count);
    if (settings.has_ignore_label) {
        struct mn_term *is_ignored =
            mn_with_number(MN_EQUAL, mn_unary(MN_TRUNCATE, t), (float)settings.ignore_label);
        loss = mn_select(is_ignored, mn_number(graph, 0), loss);
        counted = mn_read(graph, mn_total(mn_subtract(mn_number(graph, 1), is_ignored)));
    }
    struct mn_term *divisor = mn_loss_divisor(&settings, targets.shape.dims[0], count, counted);
    layer->tops[0] = mn_total(mn_divide(loss, divisor));
    return MN_OK;
}
