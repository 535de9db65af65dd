#include "worker/engine/layers/common.h"

int mn_plan_eltwise(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__EltwiseParameter *settings =
        MN_OR_DEFAULT(layer->spec->eltwise_param, CAFFE__ELTWISE_PARAMETER__INIT);
    enum mn_function function = MN_ADD;
    if (settings->operation == CAFFE__ELTWISE_PARAMETER__ELTWISE_OP__PROD) function = MN_MULTIPLY;
    if (settings->operation == CAFFE__ELTWISE_PARAMETER__ELTWISE_OP__MAX) function = MN_MAXIMUM;
    if (settings->n_coeff && settings->n_coeff != layer->bottom_count)
        return mn_fail(err, MN_EINVAL, "give coeff once for each bottom, or not at all");
    if (settings->n_coeff && function == MN_MULTIPLY)
        return mn_fail(err, MN_EINVAL, "PROD takes no coeff");
    MN_TRY(mn_layer_expect_equal_bottoms(layer, err));
    for (size_t i = 0; i < layer->bottom_count; i++) {
        struct mn_term *x = mn_read(layer->graph, layer->bottoms[i]);
        if (settings->n_coeff && function == MN_ADD) x = mn_times(x, settings->coeff[i]);
        if (i > 0) {
            /* Of two equal first bottoms Caffe's MAX picks the second; later, the earlier one. */
            struct mn_term *total = mn_read(layer->graph, layer->tops[0]);
            x = i == 1 && function == MN_MAXIMUM ? mn_binary(function, x, total)
                                                 : mn_binary(function, total, x);
        }
        layer->tops[0] = mn_map(x);
    }
    return MN_OK;
}
