#include "worker/engine/layers/common.h"

enum { LARGEST_SIZE = 1 << 24 };

/* Caffe ignores k here. */
static struct mn_tensor within_channel(struct mn_graph *graph, struct mn_tensor bottom,
                                       struct mn_lrn lrn) {
    struct mn_stencil stencil = {.kernel = {lrn.size, lrn.size},
                                 .stride = {1, 1},
                                 .pad = {lrn.size / 2, lrn.size / 2},
                                 .dilation = {1, 1},
                                 .groups = 1};
    struct mn_term *x = mn_read(graph, bottom);
    struct mn_tensor squares = mn_map(mn_multiply(x, x));
    struct mn_tensor mean =
        mn_pool(graph, squares, MN_POOL_AVERAGE, &stencil, bottom.shape, 0).values;
    struct mn_term *base = mn_plus(mn_times(mn_read(graph, mean), lrn.alpha), 1);
    return mn_map(mn_multiply(x, mn_with_number(MN_POWER, base, -lrn.beta)));
}

int mn_plan_lrn(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__LRNParameter *settings =
        MN_OR_DEFAULT(layer->spec->lrn_param, CAFFE__LRNPARAMETER__INIT);
    struct mn_tensor x = layer->bottoms[0];
    if (settings->local_size % 2 == 0 || settings->local_size > LARGEST_SIZE)
        return mn_fail(err, MN_EINVAL, "local_size must be odd and below %d, not %u", LARGEST_SIZE,
                       settings->local_size);
    if (x.shape.rank != 4)
        return mn_fail(err, MN_EINVAL, "LRN needs a bottom with 4 axes, not %s",
                       mn_shape_text(&x.shape).text);
    struct mn_lrn lrn = {(int)settings->local_size, settings->alpha, settings->beta, settings->k};
    bool is_within = settings->norm_region == CAFFE__LRNPARAMETER__NORM_REGION__WITHIN_CHANNEL;
    layer->tops[0] = (is_within ? within_channel : mn_lrn)(layer->graph, x, lrn);
    return MN_OK;
}
