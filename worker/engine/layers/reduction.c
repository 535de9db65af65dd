/* Reduces all the axes from `axis` on. */
#include "worker/engine/layers/common.h"

int mn_plan_reduction(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__ReductionParameter *settings =
        MN_OR_DEFAULT(layer->spec->reduction_param, CAFFE__REDUCTION_PARAMETER__INIT);
    struct mn_shape shape = layer->bottoms[0].shape;
    int axis;
    MN_TRY(mn_find_axis(&shape, settings->axis, &axis, err));
    struct mn_term *x = mn_read(layer->graph, layer->bottoms[0]);
    float coefficient = settings->coeff;
    switch (settings->operation) {
    case CAFFE__REDUCTION_PARAMETER__REDUCTION_OP__ASUM: x = mn_unary(MN_ABS, x); break;
    case CAFFE__REDUCTION_PARAMETER__REDUCTION_OP__SUMSQ: x = mn_multiply(x, x); break;
    case CAFFE__REDUCTION_PARAMETER__REDUCTION_OP__MEAN:
        coefficient /= (float)mn_shape_span(&shape, axis, shape.rank);
        break;
    default: break;
    }
    struct mn_tensor sums = mn_sum(mn_times(x, coefficient), mn_axes(axis, shape.rank));
    shape.rank = axis;
    layer->tops[0] = mn_reinterpret(sums, shape);
    return MN_OK;
}
