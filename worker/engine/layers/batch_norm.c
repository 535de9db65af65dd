/* The blobs are decayed sums of means and of variances, and the weight that divides both. */
#include "worker/engine/layers/common.h"

struct sums {
    struct mn_tensor mean, variance, weight;
};

static struct mn_tensor by_stored_sums(struct mn_graph *graph, struct mn_tensor x,
                                       const struct sums *sums, float epsilon) {
    struct mn_term *weight = mn_read(graph, sums->weight);
    struct mn_term *share =
        mn_select(weight, mn_divide(mn_number(graph, 1), weight), mn_number(graph, 0));
    struct mn_term *variance = mn_multiply(mn_read(graph, sums->variance), share);
    struct mn_tensor mean = mn_map(mn_multiply(mn_read(graph, sums->mean), share));
    struct mn_tensor gain =
        mn_map(mn_divide(mn_number(graph, 1), mn_unary(MN_SQRT, mn_plus(variance, epsilon))));
    int rank = x.shape.rank, axis = rank > 1;
    struct mn_term *centred =
        mn_subtract(mn_read(graph, x), mn_read(graph, mn_align(mean, axis, rank)));
    return mn_map(mn_multiply(centred, mn_read(graph, mn_align(gain, axis, rank))));
}

int mn_plan_batch_norm(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__BatchNormParameter *settings =
        MN_OR_DEFAULT(layer->spec->batch_norm_param, CAFFE__BATCH_NORM_PARAMETER__INIT);
    struct mn_graph *graph = layer->graph;
    struct mn_tensor x = layer->bottoms[0];
    if (x.shape.rank == 0) return mn_fail(err, MN_EINVAL, "its bottom is a scalar");
    if (!(settings->eps >= 0)) return mn_fail(err, MN_EINVAL, "eps must not be negative");
    int64_t channels = x.shape.rank > 1 ? x.shape.dims[1] : 1;
    struct sums sums;
    MN_TRY(mn_layer_statistic(layer, MN_SHAPE(channels), &sums.mean, err));
    MN_TRY(mn_layer_statistic(layer, MN_SHAPE(channels), &sums.variance, err));
    MN_TRY(mn_layer_statistic(layer, MN_SHAPE(1), &sums.weight, err));
    if (settings->has_use_global_stats ? settings->use_global_stats : !layer->is_training) {
        layer->tops[0] = by_stored_sums(graph, x, &sums, settings->eps);
        return MN_OK;
    }
    struct mn_normalized batch = mn_batch_norm(graph, x, settings->eps);
    layer->tops[0] = batch.y;
    int64_t m = (int64_t)mn_shape_count(&x.shape) / channels;
    float keep = settings->moving_average_fraction, unbias = m > 1 ? (float)m / (float)(m - 1) : 1;
    mn_layer_update_statistic(layer, sums.mean, keep, mn_read(graph, batch.mean));
    mn_layer_update_statistic(layer, sums.variance, keep,
                              mn_times(mn_read(graph, batch.variance), unbias));
    mn_layer_update_statistic(layer, sums.weight, keep, mn_number(graph, 1));
    return MN_OK;
}
