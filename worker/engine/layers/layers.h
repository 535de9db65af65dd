/* The layer types. To add one, declare its planner here, and give it a row in layers.c. */
#pragma once

#include "worker/engine/net/layer.h"

mn_planner mn_plan_abs_val, mn_plan_accuracy, mn_plan_argmax, mn_plan_axpy, mn_plan_batch_norm,
    mn_plan_batch_reindex, mn_plan_bias, mn_plan_bnll, mn_plan_clip, mn_plan_concat,
    mn_plan_contrastive_loss, mn_plan_convolution, mn_plan_convolution_depthwise, mn_plan_crop,
    mn_plan_deconvolution, mn_plan_dropout, mn_plan_dummy_data, mn_plan_eltwise, mn_plan_elu,
    mn_plan_embed, mn_plan_euclidean_loss, mn_plan_exp, mn_plan_flatten, mn_plan_hdf5_output,
    mn_plan_hinge_loss, mn_plan_im2col, mn_plan_infogain_loss, mn_plan_inner_product, mn_plan_input,
    mn_plan_log, mn_plan_lrn, mn_plan_lstm, mn_plan_lstm_unit, mn_plan_multinomial_logistic_loss,
    mn_plan_mvn, mn_plan_normalize, mn_plan_parameter, mn_plan_permute, mn_plan_pooling,
    mn_plan_power, mn_plan_prelu, mn_plan_reduction, mn_plan_relu, mn_plan_reshape, mn_plan_rnn,
    mn_plan_scale, mn_plan_shuffle_channel, mn_plan_sigmoid, mn_plan_sigmoid_cross_entropy_loss,
    mn_plan_silence, mn_plan_slice, mn_plan_softmax, mn_plan_softmax_with_loss, mn_plan_split,
    mn_plan_spp, mn_plan_swish, mn_plan_tanh, mn_plan_threshold, mn_plan_tile;

/* An unknown or unsupported name fails with a suggestion. */
int mn_find_layer_type(const char *name, const struct mn_layer_type **out, struct mn_error *err);
