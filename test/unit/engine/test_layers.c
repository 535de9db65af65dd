/* Each layer's gradient against finite differences, and the CPU against the reference. */
#include "lib/base/memory.h"
#include "support/nets.h"

#define SCORED(dims, label_dims, classes, rest)                                                    \
    VARIABLE("x", dims)                                                                            \
    LABELS("label", label_dims, classes)                                                           \
    LAYER("y", "SoftmaxWithLoss", "bottom: 'x' bottom: 'label' " rest)
#define CONVOLUTION(dims, settings) ALONE(dims, "Convolution", "convolution_param { " settings " }")
#define POOLING(dims, settings) ALONE(dims, "Pooling", "pooling_param { " settings " }")

/* clang-format off */
static void test_convolution(void **state) {
    CHECK_ALL(
        CONVOLUTION("2,3,6,5", "num_output: 4 kernel_size: 3"),
        CONVOLUTION("2,4,7,6", "num_output: 6 kernel_size: 3 group: 2 dilation: 2 pad: 1"),
        CONVOLUTION("1,2,7,8", "num_output: 3 kernel_h: 2 kernel_w: 3 stride_h: 3 stride_w: 2 "
                               "pad_h: 2 bias_term: false"),
        CONVOLUTION("2,3", "num_output: 2 kernel_size: 1"),
        CONVOLUTION("2,3,9", "num_output: 2 kernel_size: 4 stride: 2"),
        CONVOLUTION("2,2,4,3,5", "num_output: 3 kernel_size: [2, 3, 2] pad: [0, 1, 1] stride: 2"),
        CONVOLUTION("2,2,3,4,4", "num_output: 2 kernel_size: 2 axis: 2"),
        PAIR("1,2,4,4", "1,2,4,4", "Convolution",
             "top: 'y2' convolution_param { num_output: 2 kernel_size: 2 }") OBJECTIVE("y2"));
}

static void test_inner_product(void **state) {
    CHECK_ALL(
        ALONE("3,2,3,2", "InnerProduct", "inner_product_param { num_output: 5 }"),
        ALONE("3,4", "InnerProduct", "inner_product_param { num_output: 5 transpose: true }"),
        ALONE("2,3,2,4", "InnerProduct", "inner_product_param { num_output: 1 axis: -1 }"),
        ALONE("2,3", "InnerProduct", "inner_product_param { num_output: 2 axis: 0 bias_term: false }"),
        ALONE("4,1", "InnerProduct", "inner_product_param { num_output: 3 }"));
}

static void test_pooling(void **state) {
    CHECK_ALL(
        POOLING("2,3,6,5", "kernel_size: 3 stride: 2"),
        POOLING("1,9,5,5", "kernel_size: 3 stride: 2 pad: 1"),
        POOLING("2,3,6,5", "pool: AVE kernel_size: 3 stride: 2 pad: 1"),
        POOLING("1,2,5,7", "pool: AVE kernel_h: 2 kernel_w: 3 stride_h: 1 stride_w: 3"),
        POOLING("2,9,6,8", "kernel_size: 3 stride: 2 round_mode: FLOOR"),
        POOLING("2,3,6,8", "pool: AVE kernel_size: 3 stride: 2 pad: 1 ceil_mode: false"),
        POOLING("2,3,4,5", "pool: AVE global_pooling: true"),
        ALONE("1,2,4,4", "Pooling", "top: 'mask' pooling_param { kernel_size: 2 }"),
        POOLING("1,2,4,4", "pool: STOCHASTIC kernel_size: 2 stride: 2"));
}

static void test_element_wise_layers(void **state) {
    CHECK_ALL(
        ALONE("2,3,4", "ReLU", ""),
        ALONE("2,3,2,2", "ReLU", "relu_param { negative_slope: 0.2 }"),
        ALONE("2,3,4", "Swish", "swish_param { beta: 1.5 }"),
        ALONE("2,3,4", "Clip", "clip_param { min: -0.3 max: 0.4 }"),
        ALONE("2,3,2,2", "Dropout", "dropout_param { dropout_ratio: 0.3 }"),
        PAIR("2,3,2,2", "2,3,2,2", "Eltwise", "eltwise_param { coeff: [2, -0.5] }"),
        PAIR("2,3,2,2", "2,3,2,2", "Eltwise", "bottom: 'x' eltwise_param { operation: PROD }"),
        PAIR("2,3,2,2", "2,3,2,2", "Eltwise", "eltwise_param { operation: MAX }"));
}

static void test_layers_of_forks(void **state) {
    CHECK_ALL(
        ALONE("2,3,4,5", "Permute", "permute_param { order: [0, 2, 3, 1] }"),
        ALONE("2,6,2,3", "ShuffleChannel", "shuffle_channel_param { group: 2 }"),
        ALONE("2,3,2,2", "Normalize", ""),
        ALONE("2,3,2,2", "Normalize", "norm_param { across_spatial: false channel_shared: false }"),
        ALONE("2,3,5,4", "ConvolutionDepthwise", "convolution_param { kernel_size: 3 pad: 1 }"),
        VARIABLE("w", "2,3,2,4") PAIR("2,3,1,1", "2,3,2,4", "Axpy", "bottom: 'w'"));
}

static void test_scale(void **state) {
    CHECK_ALL(
        ALONE("2,3,2,2", "Scale", "scale_param { bias_term: true }"),
        ALONE("2,3,2,4", "Scale", "scale_param { axis: -2 num_axes: 2 bias_term: true }"),
        ALONE("2,3", "Scale", "scale_param { num_axes: 0 }"),
        PAIR("2,3,2,2", "2,3", "Scale", "scale_param { axis: 0 bias_term: true }"));
}

static void test_normalization(void **state) {
    CHECK_ALL(
        ALONE("2,7,2,2", "LRN", "lrn_param { alpha: 2 k: 1.5 }"),
        ALONE("2,2,2,2", "LRN", "lrn_param { local_size: 7 beta: 0.4 }"),
        ALONE("1,2,4,5", "LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
        ALONE("3,2,3,2", "BatchNorm", ""),
        ALONE("7", "BatchNorm", ""),
        ALONE("3,2,3", "BatchNorm", "batch_norm_param { use_global_stats: true }"),
        ALONE("2,5,2,3", "Softmax", ""),
        ALONE("2,3,4,3", "Softmax", "softmax_param { axis: 2 }"));
}

static void test_concat_and_split(void **state) {
    CHECK_ALL(
        PAIR("2,3,2,2", "2,1,2,2", "Concat", "bottom: 'x'"),
        PAIR("2,3,2,2", "1,3,2,2", "Concat", "concat_param { concat_dim: 0 }"),
        PAIR("2,3", "2,4", "Concat", "concat_param { axis: -1 }"),
        ALONE("2,3", "Split", "top: 'y2'") OBJECTIVE("y2"));
}

static void test_softmax_loss(void **state) {
    CHECK_ALL(
        SCORED("4,5", "4", "5", ""),
        SCORED("2,3,2,2", "2,1,2,2", "3", "loss_weight: 3 loss_param { ignore_label: 1 }"),
        SCORED("2,3,4", "6", "4", "softmax_param { axis: 2 } loss_param { normalization: NONE }"),
        SCORED("2,3,2", "2,2", "3", "top: 'p' loss_param { normalize: false }"));
}

static void test_fused_residual_block(void **state) {
    CHECK_ALL(
        VARIABLE("x", "2,3,3,3")
        LAYER("a", "Convolution", "bottom: 'x' convolution_param { num_output: 3 kernel_size: 1 }")
        IN_PLACE("a", "ReLU", "")
        LAYER("b", "Convolution", "bottom: 'a' convolution_param { num_output: 3 kernel_size: 3 pad: 1 }")
        IN_PLACE("b", "BatchNorm", "") IN_PLACE("b", "Scale", "scale_param { bias_term: true }")
        LAYER("y", "Eltwise", "bottom: 'a' bottom: 'b'") IN_PLACE("y", "ReLU", "") OBJECTIVE("y"),

        /* The residual is the batch norm's own input. */
        VARIABLE("x", "4,3") LAYER("b", "BatchNorm", "bottom: 'x'")
        LAYER("y", "Eltwise", "bottom: 'b' bottom: 'x'") IN_PLACE("y", "Scale", "") OBJECTIVE("y"),

        /* The residual is made after the first batch norm, and the scale is not by channel. */
        VARIABLE("x", "2,2,2,2") LAYER("a", "BatchNorm", "bottom: 'x'")
        LAYER("b", "ReLU", "bottom: 'x'") IN_PLACE("b", "BatchNorm", "")
        IN_PLACE("b", "Scale", "scale_param { axis: 3 }")
        LAYER("y", "Eltwise", "bottom: 'a' bottom: 'b'") OBJECTIVE("y"));
}

#define SHARING(name, bottom, type, settings)                                                      \
    LAYER(name, type, "bottom: '" bottom "' param { name: 'w' share_mode: PERMISSIVE } "           \
                      "param { name: 'b' } " settings)

static void test_shared_parameters_and_fan_out(void **state) {
    CHECK_ALL(
        VARIABLE("x", "2,2,4,4")
        SHARING("a", "x", "Convolution", "convolution_param { num_output: 2 kernel_size: 2 }")
        SHARING("b", "x", "Convolution", "convolution_param { num_output: 2 kernel_size: 2 stride: 2 }")
        SHARING("c", "b", "InnerProduct", "inner_product_param { num_output: 2 }")
        LAYER("d", "Pooling", "bottom: 'x' pooling_param { kernel_size: 2 }")
        LAYER("e", "LRN", "bottom: 'x'")
        OBJECTIVE("a") OBJECTIVE("c") OBJECTIVE("d") OBJECTIVE("e"));
}

#define LINK IN_PLACE("x", "Scale", "scale_param { bias_term: true }")                             \
             IN_PLACE("x", "ReLU", "relu_param { negative_slope: 0.9 }")

static void test_chain_too_long_for_one_map(void **state) {
    CHECK_ALL(VARIABLE("x", "2,3") LINK LINK LINK LINK LINK LINK LINK LINK OBJECTIVE("x"));
}
/* clang-format on */

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_convolution),
        cmocka_unit_test(test_inner_product),
        cmocka_unit_test(test_pooling),
        cmocka_unit_test(test_element_wise_layers),
        cmocka_unit_test(test_layers_of_forks),
        cmocka_unit_test(test_scale),
        cmocka_unit_test(test_normalization),
        cmocka_unit_test(test_concat_and_split),
        cmocka_unit_test(test_softmax_loss),
        cmocka_unit_test(test_fused_residual_block),
        cmocka_unit_test(test_shared_parameters_and_fan_out),
        cmocka_unit_test(test_chain_too_long_for_one_map),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
