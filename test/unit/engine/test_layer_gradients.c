/* Finite differences, as in test_layers.c, for the layers beyond those of a plain image net. */
#include "support/nets.h"

#define POSITIVE(dims, type, rest)                                                                 \
    VARIABLE("x", dims)                                                                            \
    IN_PLACE("x", "Sigmoid", "") LAYER("y", type, "bottom: 'x' " rest) OBJECTIVE("y")
#define WINDOWED(type, dims, settings) ALONE(dims, type, "convolution_param { " settings " }")
#define UNIFORM(name, dims, range) DUMMY(name, dims, "type: 'uniform' " range)
#define AGAINST(dims, target, type, rest)                                                          \
    VARIABLE("x", dims) target LAYER("y", type, "bottom: 'x' bottom: 't' " rest)

/* Three steps of two streams. The first step's cont is 0, so no pass depends on the one before. */
#define SEQUENCE(dims)                                                                             \
    VARIABLE("x", dims)                                                                            \
    DUMMY("start", "1,2", "value: 0")                                                              \
    UNIFORM("later", "2,2", "")                                                                    \
    IN_PLACE("later", "Threshold", "threshold_param { threshold: 0.2 }")                           \
    LAYER("cont", "Concat", "bottom: 'start' bottom: 'later' concat_param { axis: 0 }")
#define RECURRENT(type, rest, settings)                                                            \
    LAYER("y", type,                                                                               \
          "bottom: 'x' bottom: 'cont' " rest " recurrent_param { num_output: 3 " settings " }")    \
    OBJECTIVE("y")

/* clang-format off */
static void test_activations(void **state) {
    CHECK_ALL(
        ALONE("2,3,2,2", "AbsVal", ""),
        ALONE("2,3,2,2", "BNLL", ""),
        ALONE("2,3,2,2", "ELU", "elu_param { alpha: 0.7 }"),
        ALONE("2,3,2,2", "PReLU", ""),
        ALONE("2,5", "PReLU", "prelu_param { channel_shared: true }"),
        ALONE("2,3,2,2", "Sigmoid", ""),
        ALONE("2,3,2,2", "TanH", ""));
}

static void test_exp_log_and_power(void **state) {
    CHECK_ALL(
        ALONE("2,5", "Exp", "exp_param { base: 2 scale: -1.5 shift: 0.3 }"),
        POSITIVE("2,5", "Log", "log_param { base: 10 scale: 2 shift: 0.1 }"),
        ALONE("2,5", "Power", "power_param { scale: -2 shift: 1 }"),
        ALONE("2,5", "Power", "power_param { power: 2 scale: -2 shift: 1 }"),
        ALONE("2,5", "Power", "power_param { power: 3 }"),
        POSITIVE("2,5", "Power", "power_param { power: 0.5 }"),
        POSITIVE("2,5", "Power", "power_param { power: -1.3 shift: 0.5 }"));
}

static void test_bias_and_parameter(void **state) {
    CHECK_ALL(
        ALONE("2,3,2,2", "Bias", ""),
        ALONE("2,3,4", "Bias", "bias_param { num_axes: 0 }"),
        PAIR("2,3,2,4", "2,4", "Bias", "bias_param { axis: -2 }"),
        LAYER("y", "Parameter", "parameter_param { shape { dim: [2, 3] } }") OBJECTIVE("y"));
}

static void test_layers_that_move_values(void **state) {
    CHECK_ALL(
        ALONE("2,3,2,4", "Reshape", "reshape_param { shape { dim: [0, -1, 3] } }"),
        ALONE("2,3,2,4", "Flatten", "flatten_param { axis: 1 end_axis: 2 }"),
        ALONE("2,5,2,2", "Slice", "top: 'unused' top: 'w' slice_param { slice_point: [1, 3] }")
            OBJECTIVE("w") "layer { name: 's' type: 'Silence' bottom: 'unused' }",
        PAIR("2,3,5,4", "1,2,3,3", "Crop", "crop_param { axis: 1 offset: [1, 2, 0] }"),
        ALONE("2,3,2,2", "Tile", "tile_param { axis: 2 tiles: 3 }"),
        WINDOWED("Im2col", "2,2,5,4", "kernel_size: [3, 2] stride: 2 pad: 1 dilation: [1, 2]"),
        WINDOWED("Im2col", "1,2,3,3,3", "kernel_size: 2"),
        AGAINST("3,2,2,2", LABELS("t", "5", "3"), "BatchReindex", "") OBJECTIVE("y"),
        LABELS("t", "3,2", "4")
            LAYER("y", "Embed", "bottom: 't' embed_param { input_dim: 4 num_output: 3 }")
            OBJECTIVE("y"));
}

static void test_reductions(void **state) {
    CHECK_ALL(
        VARIABLE("x", "2,3,2,2")
            LAYER("y", "Reduction", "bottom: 'x' loss_weight: 1 reduction_param { coeff: -2 }"),
        ALONE("2,3,2,2", "Reduction", "reduction_param { operation: ASUM axis: 1 }"),
        ALONE("2,3,2,2", "Reduction", "reduction_param { operation: SUMSQ axis: 2 }"),
        ALONE("2,3,2,2", "Reduction", "reduction_param { operation: MEAN axis: -1 }"),
        ALONE("2,3,3,2", "MVN", ""),
        ALONE("2,6", "MVN", "mvn_param { across_channels: true }"),
        ALONE("2,3,4", "MVN", "mvn_param { normalize_variance: false }"),
        ALONE("2,2,7,5", "SPP", "spp_param { pyramid_height: 2 }"),
        ALONE("1,2,8,7", "SPP", "spp_param { pyramid_height: 3 pool: AVE }"));
}

static void test_deconvolution(void **state) {
    CHECK_ALL(
        WINDOWED("Deconvolution", "2,3,3,2", "num_output: 2 kernel_size: 4 stride: 2 pad: 1"),
        WINDOWED("Deconvolution", "1,4,3,3", "num_output: 6 group: 2 kernel_size: 2 dilation: 2"),
        WINDOWED("Deconvolution", "2,2,4", "num_output: 3 kernel_size: 2 stride: 3 bias_term: false"),
        WINDOWED("Deconvolution", "1,2,2,3,2", "num_output: 2 kernel_size: 2 stride: [1, 2, 1]"));
}

static void test_convolution_kernel_may_overhang_by_less_than_a_stride(void **state) {
    CHECK_ALL(WINDOWED("Convolution", "2,2,2,5", "num_output: 3 kernel_size: 3 stride: 2"),
              WINDOWED("Convolution", "2,2,1,1", "num_output: 3 kernel_size: 5 stride: 3 pad: 1"));
}

static void test_recurrent_layers(void **state) {
    CHECK_ALL(
        SEQUENCE("3,2,4") RECURRENT("LSTM", "", ""),
        SEQUENCE("3,2,2,2") VARIABLE("s", "2,2,1,2") RECURRENT("LSTM", "bottom: 's'", ""),
        SEQUENCE("3,2,4") RECURRENT("RNN", "", ""),
        SEQUENCE("3,2,4") VARIABLE("s", "2,5") RECURRENT("RNN", "bottom: 's'", ""),
        VARIABLE("x", "3,2,4") DUMMY("cont", "3,2", "value: 1") UNIFORM("h", "1,2,3", "")
            RECURRENT("LSTM", "bottom: 'h' bottom: 'h' top: 'h3' top: 'c3'", "expose_hidden: true"),
        DUMMY("cont", "1,2", "value: 1")
            PAIR("1,2,3", "1,2,12", "LSTMUnit", "bottom: 'cont' top: 'h'") OBJECTIVE("h"));
}

static void test_losses(void **state) {
    CHECK_ALL(
        AGAINST("3,2,2,2", PLANAR_VARIABLE("t", "3,8"), "EuclideanLoss", "loss_weight: 0.5"),
        LABELS("similar", "6", "2") AGAINST("6,3", PLANAR_VARIABLE("t", "6,3"), "ContrastiveLoss",
            "bottom: 'similar' contrastive_loss_param { margin: 2 }"),
        LABELS("similar", "6", "2") AGAINST("6,3", PLANAR_VARIABLE("t", "6,3"), "ContrastiveLoss",
            "bottom: 'similar' contrastive_loss_param { margin: 2 legacy_version: true }"),
        AGAINST("3,2,2,2", UNIFORM("t", "3,8", ""), "SigmoidCrossEntropyLoss", ""),
        AGAINST("3,4", UNIFORM("t", "3,4", "min: -2"), "SigmoidCrossEntropyLoss",
            "loss_param { ignore_label: -1 normalization: VALID }"),
        AGAINST("4,3,1,2", LABELS("t", "4", "6"), "HingeLoss", ""),
        AGAINST("4,3", LABELS("t", "4", "3"), "HingeLoss", "hinge_loss_param { norm: L2 }"),
        AGAINST("4,3", LABELS("t", "4", "3") IN_PLACE("x", "Softmax", ""),
            "MultinomialLogisticLoss", ""),
        UNIFORM("gains", "3,3", "") AGAINST("2,3,2,2", LABELS("t", "2,4", "3"), "InfogainLoss",
            "bottom: 'gains' loss_param { ignore_label: 1 }"));
}
/* clang-format on */

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_activations),
        cmocka_unit_test(test_exp_log_and_power),
        cmocka_unit_test(test_bias_and_parameter),
        cmocka_unit_test(test_layers_that_move_values),
        cmocka_unit_test(test_reductions),
        cmocka_unit_test(test_deconvolution),
        cmocka_unit_test(test_convolution_kernel_may_overhang_by_less_than_a_stride),
        cmocka_unit_test(test_recurrent_layers),
        cmocka_unit_test(test_losses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
