#include "worker/engine/layers/layers.h"

#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/forks.h"
#include "worker/engine/data/feed.h"

/* The name, and the least and most bottoms and tops. */
static const struct mn_layer_type types[] = {
    {"AbsVal", {1, 1}, {1, 1}, .plan = mn_plan_abs_val},
    {"Accuracy", {2, 2}, {1, 2}, .plan = mn_plan_accuracy},
    {"ArgMax", {1, 1}, {1, 1}, .plan = mn_plan_argmax},
    {"Axpy", {3, 3}, {1, 1}, .plan = mn_plan_axpy},
    {"BatchNorm", {1, 1}, {1, 1}, .plan = mn_plan_batch_norm},
    {"BatchReindex", {2, 2}, {1, 1}, .plan = mn_plan_batch_reindex},
    {"Bias", {1, 2}, {1, 1}, .plan = mn_plan_bias},
    {"BNLL", {1, 1}, {1, 1}, .plan = mn_plan_bnll},
    {"Clip", {1, 1}, {1, 1}, .plan = mn_plan_clip},
    {"Concat", {1, MN_ANY_NUMBER}, {1, 1}, .plan = mn_plan_concat},
    {"ContrastiveLoss", {3, 3}, {1, 1}, .plan = mn_plan_contrastive_loss, .is_loss = true},
    {"Convolution", {1, MN_ANY_NUMBER}, {1, MN_ANY_NUMBER}, .plan = mn_plan_convolution},
    {"ConvolutionDepthwise", {1, 1}, {1, 1}, .plan = mn_plan_convolution_depthwise},
    {"Crop", {2, 2}, {1, 1}, .plan = mn_plan_crop},
    {"Deconvolution", {1, MN_ANY_NUMBER}, {1, MN_ANY_NUMBER}, .plan = mn_plan_deconvolution},
    {"Dropout", {1, 1}, {1, 1}, .plan = mn_plan_dropout},
    {"DummyData", {0, 0}, {1, MN_ANY_NUMBER}, .plan = mn_plan_dummy_data},
    {"Eltwise", {2, MN_ANY_NUMBER}, {1, 1}, .plan = mn_plan_eltwise},
    {"ELU", {1, 1}, {1, 1}, .plan = mn_plan_elu},
    {"Embed", {1, 1}, {1, 1}, .plan = mn_plan_embed},
    {"EuclideanLoss", {2, 2}, {1, 1}, .plan = mn_plan_euclidean_loss, .is_loss = true},
    {"Exp", {1, 1}, {1, 1}, .plan = mn_plan_exp},
    {"Flatten", {1, 1}, {1, 1}, .plan = mn_plan_flatten},
    {"HDF5Output", {2, 2}, {0, 0}, .plan = mn_plan_hdf5_output},
    {"HingeLoss", {2, 2}, {1, 1}, .plan = mn_plan_hinge_loss, .is_loss = true},
    {"Im2col", {1, 1}, {1, 1}, .plan = mn_plan_im2col},
    {"InfogainLoss", {2, 3}, {1, 2}, .plan = mn_plan_infogain_loss, .is_loss = true},
    {"InnerProduct", {1, 1}, {1, 1}, .plan = mn_plan_inner_product},
    {"Input", {0, 0}, {1, MN_ANY_NUMBER}, .plan = mn_plan_input},
    {"Log", {1, 1}, {1, 1}, .plan = mn_plan_log},
    {"LRN", {1, 1}, {1, 1}, .plan = mn_plan_lrn},
    {"LSTM", {2, 5}, {1, 3}, .plan = mn_plan_lstm},
    {"LSTMUnit", {3, 3}, {2, 2}, .plan = mn_plan_lstm_unit},
    {"MultinomialLogisticLoss",
     {2, 2},
     {1, 1},
     .plan = mn_plan_multinomial_logistic_loss,
     .is_loss = true},
    {"MVN", {1, 1}, {1, 1}, .plan = mn_plan_mvn},
    {"Normalize", {1, 1}, {1, 1}, .plan = mn_plan_normalize},
    {"Parameter", {0, 0}, {1, 1}, .plan = mn_plan_parameter},
    {"Permute", {1, 1}, {1, 1}, .plan = mn_plan_permute},
    {"Pooling", {1, 1}, {1, 2}, .plan = mn_plan_pooling},
    {"Power", {1, 1}, {1, 1}, .plan = mn_plan_power},
    {"PReLU", {1, 1}, {1, 1}, .plan = mn_plan_prelu},
    {"Reduction", {1, 1}, {1, 1}, .plan = mn_plan_reduction},
    {"ReLU", {1, 1}, {1, 1}, .plan = mn_plan_relu},
    {"Reshape", {1, 1}, {1, 1}, .plan = mn_plan_reshape},
    {"RNN", {2, 4}, {1, 2}, .plan = mn_plan_rnn},
    {"Scale", {1, 2}, {1, 1}, .plan = mn_plan_scale},
    {"ShuffleChannel", {1, 1}, {1, 1}, .plan = mn_plan_shuffle_channel},
    {"Sigmoid", {1, 1}, {1, 1}, .plan = mn_plan_sigmoid},
    {"SigmoidCrossEntropyLoss",
     {2, 2},
     {1, 1},
     .plan = mn_plan_sigmoid_cross_entropy_loss,
     .is_loss = true},
    {"Silence", {1, MN_ANY_NUMBER}, {0, 0}, .plan = mn_plan_silence},
    {"Slice", {1, 1}, {1, MN_ANY_NUMBER}, .plan = mn_plan_slice},
    {"Softmax", {1, 1}, {1, 1}, .plan = mn_plan_softmax},
    {"SoftmaxWithLoss", {2, 2}, {1, 2}, .plan = mn_plan_softmax_with_loss, .is_loss = true},
    {"Split", {1, 1}, {1, MN_ANY_NUMBER}, .plan = mn_plan_split},
    {"SPP", {1, 1}, {1, 1}, .plan = mn_plan_spp},
    {"Swish", {1, 1}, {1, 1}, .plan = mn_plan_swish},
    {"TanH", {1, 1}, {1, 1}, .plan = mn_plan_tanh},
    {"Threshold", {1, 1}, {1, 1}, .plan = mn_plan_threshold},
    {"Tile", {1, 1}, {1, 1}, .plan = mn_plan_tile},
};

/* Stands for every type that reads through a feed. */
static const struct mn_layer_type feed_layer = {
    .name = "Data", .tops = {1, MN_ANY_NUMBER}, .plan = mn_layer_feed};

static const struct {
    const char *name, *way_out;
} refused[] = {
    {"Python", "express it with the built-in layers, or prepare its data beforehand"},
    {"WindowData", "cut the windows beforehand, and read them with a Data or ImageData layer"},
    {"Filter", "shapes are fixed before the first step, so mask with ignore_label instead"},
};

int mn_find_layer_type(const char *name, const struct mn_layer_type **out, struct mn_error *err) {
    static const char *const feed_names[] = {"Data", "ImageData", "HDF5Data", "MemoryData",
                                             "CoSData"};
    *out = &feed_layer;
    if (mn_feed_handles(name)) return MN_OK;
    for (size_t i = 0; i < MN_COUNT(types); i++) {
        *out = &types[i];
        if (strcmp(types[i].name, name) == 0) return MN_OK;
    }
    struct mn_suggestion suggestion = {.word = name};
    for (size_t i = 0; i < MN_COUNT(types); i++) mn_suggestion_offer(&suggestion, types[i].name);
    for (size_t i = 0; i < MN_COUNT(feed_names); i++)
        mn_suggestion_offer(&suggestion, feed_names[i]);
    for (size_t i = 0; i < MN_COUNT(refused); i++)
        if (strcmp(refused[i].name, name) == 0)
            return mn_fail(err, MN_EINVAL, "%s layers are not supported; %s", name,
                           refused[i].way_out);
    if (mn_fork_explain_type(name, err)) return MN_EINVAL;
    if (!suggestion.best)
        return mn_fail(
            err, MN_EINVAL,
            "unknown layer type \"%s\"; BVLC Caffe has none of that name, so it may be a fork's",
            name);
    return mn_fail(err, MN_EINVAL, "unknown layer type \"%s\"; did you mean %s?", name,
                   suggestion.best);
}
