/* Layers that published models take from forks of Caffe, with those forks' settings and blobs. */
#include <inttypes.h>

#include "worker/engine/layers/common.h"

/* SSD's. The axes that `order` leaves out come last, as they were. */
int mn_plan_permute(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__PermuteParameter *settings =
        MN_OR_DEFAULT(layer->spec->permute_param, CAFFE__PERMUTE_PARAMETER__INIT);
    struct mn_tensor x = layer->bottoms[0];
    uint32_t origins[MN_MAX_RANK];
    for (int axis = 0; axis < MN_MAX_RANK; axis++) origins[axis] = (uint32_t)axis;
    for (size_t i = 0; i < settings->n_order; i++) {
        int at = (int)i;
        while (at < x.shape.rank && origins[at] != settings->order[i]) at++;
        if (at >= x.shape.rank)
            return mn_fail(err, MN_EINVAL, "order names axis %u twice, or %s has no such axis",
                           settings->order[i], mn_shape_text(&layer->bottoms[0].shape).text);
        for (; at > (int)i; at--) {
            x = mn_swap_axes(x, at, at - 1);
            origins[at] = origins[at - 1];
        }
    }
    layer->tops[0] = mn_row_major(layer->graph, x);
    return MN_OK;
}

/* SSD's: x / sqrt(sum(x^2) + eps) times a learned scale, over a sample or over one place's
 * channels. */
int mn_plan_normalize(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__NormalizeParameter *settings =
        MN_OR_DEFAULT(layer->spec->norm_param, CAFFE__NORMALIZE_PARAMETER__INIT);
    struct mn_graph *graph = layer->graph;
    const struct mn_shape *shape = &layer->bottoms[0].shape;
    struct mn_tensor scale;
    MN_TRY(mn_layer_expect_rank(layer, 0, 2, 4, err));
    MN_TRY(mn_layer_param(layer, settings->channel_shared ? MN_SCALAR : MN_SHAPE(shape->dims[1]),
                          settings->scale_filler, 1, &scale, err));
    struct mn_term *x = mn_read(graph, layer->bottoms[0]);
    struct mn_tensor squares =
        mn_sum(mn_multiply(x, x), mn_axes(1, settings->across_spatial ? shape->rank : 2));
    struct mn_tensor norm =
        mn_map(mn_unary(MN_SQRT, mn_plus(mn_read(graph, squares), settings->eps)));
    layer->tops[0] = mn_map(mn_multiply(mn_divide(x, mn_read(graph, norm)),
                                        mn_read(graph, mn_align(scale, 1, shape->rank))));
    return MN_OK;
}

/* SENet's: a x + y, with one a for each channel of each sample. */
int mn_plan_axpy(struct mn_layer *layer, struct mn_error *err) {
    struct mn_graph *graph = layer->graph;
    const struct mn_shape *shape = &layer->bottoms[1].shape;
    MN_TRY(mn_layer_expect_rank(layer, 1, 2, MN_MAX_RANK, err));
    MN_TRY(mn_layer_expect_shape(layer, 2, *shape, "as the second bottom", err));
    struct mn_tensor a = layer->bottoms[0];
    while (a.shape.rank > 2 && a.shape.dims[a.shape.rank - 1] == 1) a.shape.rank--;
    struct mn_shape wanted = MN_SHAPE(shape->dims[0], shape->dims[1]);
    if (!mn_shape_equal(&a.shape, &wanted))
        return mn_layer_expect_shape(layer, 0, wanted, "samples and channels", err);
    struct mn_term *scaled =
        mn_multiply(mn_read(graph, layer->bottoms[1]), mn_read(graph, mn_align(a, 0, shape->rank)));
    layer->tops[0] = mn_map(mn_add(scaled, mn_read(graph, layer->bottoms[2])));
    return MN_OK;
}

/* ShuffleNet's: the channels, seen as [group, channels / group], are transposed. */
int mn_plan_shuffle_channel(struct mn_layer *layer, struct mn_error *err) {
    int64_t groups =
        layer->spec->shuffle_channel_param ? layer->spec->shuffle_channel_param->group : 1;
    struct mn_shape shape = layer->bottoms[0].shape;
    MN_TRY(mn_layer_expect_rank(layer, 0, 2, MN_MAX_RANK, err));
    if (!groups || shape.dims[1] % groups)
        return mn_fail(err, MN_EINVAL, "group (%" PRId64 ") must divide its %" PRId64 " channels",
                       groups, shape.dims[1]);
    struct mn_shape split = MN_SHAPE(shape.dims[0], groups, shape.dims[1] / groups,
                                     (int64_t)mn_shape_span(&shape, 2, shape.rank));
    struct mn_tensor x = mn_reshape(layer->graph, layer->bottoms[0], split);
    layer->tops[0] = mn_reshape(layer->graph, mn_swap_axes(x, 1, 2), shape);
    return MN_OK;
}

/* MobileNet's: a Convolution with a group and an output for each channel, whatever `group` says. */
int mn_plan_convolution_depthwise(struct mn_layer *layer, struct mn_error *err) {
    if (!layer->spec->convolution_param)
        return mn_fail(err, MN_EINVAL, "it needs a convolution_param");
    MN_TRY(mn_layer_expect_rank(layer, 0, 4, 4, err));
    Caffe__ConvolutionParameter settings = *layer->spec->convolution_param;
    uint32_t channels = (uint32_t)layer->bottoms[0].shape.dims[1];
    if (settings.has_num_output && settings.num_output != channels)
        return mn_fail(err, MN_EINVAL,
                       "num_output must be its %u channels; for more, use a "
                       "Convolution with group: %u",
                       channels, channels);
    settings.num_output = settings.group = channels;
    Caffe__LayerParameter spec = *layer->spec;
    spec.convolution_param = &settings;
    struct mn_layer grouped = *layer;
    grouped.spec = &spec;
    return mn_plan_convolution(&grouped, err);
}
