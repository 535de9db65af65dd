/* The layer types. To add one, define its struct mn_layer_type and name it here. */
#pragma once

#include "worker/engine/net/layer.h"

/* clang-format off */
#define MN_LAYER_TYPES(F) \
    F(abs_val) \
    F(accuracy) \
    F(argmax) \
    F(axpy) \
    F(batch_norm) \
    F(batch_reindex) \
    F(bias) \
    F(bnll) \
    F(clip) \
    F(concat) \
    F(contrastive_loss) \
    F(convolution) \
    F(convolution_depthwise) \
    F(crop) \
    F(deconvolution) \
    F(dropout) \
    F(dummy_data) \
    F(eltwise) \
    F(elu) \
    F(embed) \
    F(euclidean_loss) \
    F(exp) \
    F(flatten) \
    F(hdf5_output) \
    F(hinge_loss) \
    F(im2col) \
    F(infogain_loss) \
    F(inner_product) \
    F(input) \
    F(log) \
    F(lrn) \
    F(lstm) \
    F(lstm_unit) \
    F(multinomial_logistic_loss) \
    F(mvn) \
    F(normalize) \
    F(parameter) \
    F(permute) \
    F(pooling) \
    F(power) \
    F(prelu) \
    F(reduction) \
    F(relu) \
    F(reshape) \
    F(rnn) \
    F(scale) \
    F(shuffle_channel) \
    F(sigmoid) \
    F(sigmoid_cross_entropy_loss) \
    F(silence) \
    F(slice) \
    F(softmax) \
    F(softmax_with_loss) \
    F(split) \
    F(spp) \
    F(swish) \
    F(tanh) \
    F(threshold) \
    F(tile)
/* clang-format on */

#define MN_DECLARE_LAYER_TYPE(name) extern const struct mn_layer_type mn_##name##_layer;
MN_LAYER_TYPES(MN_DECLARE_LAYER_TYPE)
#undef MN_DECLARE_LAYER_TYPE

/* An unknown or unsupported name fails with a suggestion. */
int mn_find_layer_type(const char *name, const struct mn_layer_type **out, struct mn_error *err);
