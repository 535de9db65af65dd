/* The CPU kernels against the reference loops, on sizes that leave vectors, tiles and threads'
 * shares partly filled. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/backend.h"
#include "lib/base/memory.h"
#include "support/nets.h"

#define ALONE(dims, type, rest)                                                                    \
    VARIABLE("x", dims) LAYER("y", type, "bottom: 'x' " rest) OBJECTIVE("y")

static void compare(const char *format, ...) MN_PRINTF(1, 2);

static void compare(const char *format, ...) {
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    mn_test_compare_back_ends(text);
}

/* Seeded, so that a failure repeats. */
struct dice {
    uint64_t key, throws;
};

static int roll(struct dice *dice, int least, int most) {
    return least + (int)(mn_random_bits(dice->key, dice->throws++) % (uint64_t)(most - least + 1));
}

#define CONVOLUTION(name, bottom)                                                                  \
    LAYER(name, "Convolution",                                                                     \
          "bottom: '" bottom "' convolution_param { num_output: %5$d kernel_size: [%6$d, %7$d] "   \
          "stride: %8$d pad: [%9$d, %10$d] dilation: %11$d group: %12$d bias_term: %13$d }")

struct convolution {
    int samples, inputs, height, width, outputs, kernel_h, kernel_w, stride, pad_h, pad_w;
    int dilation, groups, has_bias;
};

/* The input has two readers, so that one data gradient overwrites and the other adds. */
static void compare_convolution(struct convolution c) {
    compare(VARIABLE("x", "%1$d,%2$d,%3$d,%4$d") CONVOLUTION("y", "x") CONVOLUTION("z", "x")
                IN_PLACE("z", "ReLU", "") OBJECTIVE("y") OBJECTIVE("z"),
            c.samples, c.inputs * c.groups, c.height, c.width, c.outputs * c.groups, c.kernel_h,
            c.kernel_w, c.stride, c.pad_h, c.pad_w, c.dilation, c.groups, c.has_bias);
}

static void test_random_convolutions(void **state) {
    (void)state;
    struct dice dice = {.key = 1};
    for (int i = 0; i < 60; i++) {
        struct convolution c = {
            .dilation = i % 5 ? 1 : 2, .groups = i % 4 ? 1 : 2, .has_bias = i % 2};
        c.samples = roll(&dice, 1, 4);
        c.inputs = roll(&dice, 1, i % 3 ? 21 : 3);
        c.outputs = roll(&dice, 1, i % 7 ? 27 : 70);
        c.kernel_h = roll(&dice, 1, 4);
        c.kernel_w = roll(&dice, 1, 5);
        c.stride = roll(&dice, 0, 1) ? 1 : roll(&dice, 2, 3);
        c.pad_h = roll(&dice, 0, 2);
        c.pad_w = roll(&dice, 0, 2);
        c.height = c.kernel_h * c.dilation + roll(&dice, 0, 6);
        c.width = c.kernel_w * c.dilation + roll(&dice, 0, 6);
        compare_convolution(c);
    }
}

static void test_convolutions_of_common_nets(void **state) {
    (void)state;
    static const struct convolution cases[] = {
        {3, 1, 28, 28, 20, 5, 5, 1, 0, 0, 1, 1, 1},   {5, 20, 12, 12, 50, 5, 5, 1, 0, 0, 1, 1, 1},
        {2, 16, 14, 14, 16, 3, 3, 1, 1, 1, 1, 1, 0},  {4, 32, 7, 7, 48, 3, 3, 1, 1, 1, 1, 1, 0},
        {2, 17, 13, 10, 21, 3, 3, 1, 1, 0, 1, 2, 1},  {2, 16, 14, 14, 32, 3, 3, 2, 1, 1, 1, 1, 0},
        {1, 3, 35, 35, 24, 11, 11, 4, 0, 0, 1, 1, 1}, {2, 1, 9, 9, 1, 3, 3, 1, 1, 1, 1, 24, 1},
        {2, 130, 5, 6, 40, 3, 3, 1, 2, 2, 1, 1, 1},   {2, 300, 3, 3, 35, 1, 1, 1, 0, 0, 1, 1, 1},
        {2, 16, 11, 13, 24, 5, 5, 1, 2, 2, 1, 2, 1},
    };
    for (size_t i = 0; i < MN_COUNT(cases); i++) compare_convolution(cases[i]);
}

static void test_a_blank_background_convolves_to_exact_zeros(void **state) {
    (void)state;
    for (int kernel = 3; kernel <= 5; kernel += 2) {
        char text[1024];
        snprintf(text, sizeof text,
                 DUMMY("noise", "2,40,21,22", "type: 'uniform'") DUMMY(
                     "mask", "21,22", "type: 'uniform' min: -20") IN_PLACE("mask", "ReLU", "")
                     LAYER("x", "Scale", "bottom: 'noise' bottom: 'mask' scale_param { axis: 2 }")
                         LAYER("y", "Convolution",
                               "bottom: 'x' convolution_param { num_output: 36 group: 2 "
                               "kernel_size: %d pad: 1 weight_filler { type: 'uniform' } }"),
                 kernel);
        float *y[2];
        size_t count, zeros = 0;
        for (int i = 0; i < 2; i++) {
            struct mn_test_net net =
                mn_test_net_open(text, (struct mn_test_net_options){.on_reference = i});
            mn_test_net_run(&net, 0);
            y[i] = mn_test_net_blob(&net, "y", &count);
            mn_test_net_close(&net);
        }
        for (size_t i = 0; i < count; i++) {
            assert_int_equal(y[0][i] == 0, y[1][i] == 0);
            zeros += y[1][i] == 0;
        }
        assert_in_range(zeros, count / 10, count * 9 / 10);
        free(y[0]);
        free(y[1]);
    }
}

static void test_matrix_products(void **state) {
    (void)state;
    static const int sizes[][3] = {{1, 1, 1},      {1, 37, 19},    {7, 1, 33},    {13, 29, 1},
                                   {33, 700, 51},  {64, 130, 300}, {300, 17, 10}, {21, 1030, 259},
                                   {64, 300, 900}, {9, 1171, 1181}};
    for (size_t i = 0; i < 2 * MN_COUNT(sizes); i++)
        compare(
            ALONE("%d,%d", "InnerProduct", "inner_product_param { num_output: %d transpose: %d }")
                LAYER("z", "InnerProduct", "bottom: 'x' inner_product_param { num_output: 9 }")
                    IN_PLACE("z", "ReLU", "") OBJECTIVE("z"),
            sizes[i / 2][0], sizes[i / 2][1], sizes[i / 2][2], (int)(i % 2));
}

static void test_pooling(void **state) {
    (void)state;
    compare(ALONE("2,21,6,8", "Pooling",
                  "pooling_param { kernel_h: 3 kernel_w: 2 stride_h: 3 stride_w: 2 }"));
    compare(ALONE("2,21,3,5", "Pooling", "pooling_param { kernel_size: 2 stride: 2 }"));
    struct dice dice = {.key = 2};
    for (int i = 0; i < 30; i++) {
        int kernel = roll(&dice, 2, 4), channels = roll(&dice, 1, 37),
            stride = roll(&dice, 1, kernel);
        int height = roll(&dice, 4, i < 28 ? 9 : 60), width = roll(&dice, 4, i < 28 ? 9 : 60);
        compare(ALONE("3,%d,%d,%d", "Pooling",
                      "pooling_param { pool: %s kernel_size: %d stride: %d pad: %d }"),
                channels, height, width, i % 2 ? "MAX" : "AVE", kernel, stride,
                roll(&dice, 0, kernel - 1));
    }
}

#define RECTIFIED_AND_POOLED                                                                       \
    VARIABLE("x", "2,3,9,9")                                                                       \
    LAYER("c", "Convolution", "bottom: 'x' convolution_param { num_output: 18 kernel_size: 3 }")   \
    IN_PLACE("c", "ReLU", "")                                                                      \
    LAYER("y", "Pooling", "bottom: 'c' pooling_param { pool: %s kernel_size: 2 stride: 1 }")       \
    OBJECTIVE("y")

static void test_a_relu_before_a_pool(void **state) {
    (void)state;
    compare(RECTIFIED_AND_POOLED, "MAX");
    compare(RECTIFIED_AND_POOLED, "AVE");
    compare(RECTIFIED_AND_POOLED OBJECTIVE("c"), "MAX");
}

static void test_normalization(void **state) {
    (void)state;
    static const char *const shapes[] = {"3,1,5,7", "2,19,31,33", "5,300,3,2", "4,16,30,30"};
    for (size_t i = 0; i < MN_COUNT(shapes); i++) {
        compare(ALONE("%s", "LRN", "lrn_param { beta: %g }"), shapes[i], i % 2 ? 0.75 : 1.25);
        compare(ALONE("%s", "Softmax", "softmax_param { axis: %zu }"), shapes[i], i);
        compare(ALONE("%s", "BatchNorm", ""), shapes[i]);
        compare(VARIABLE("x", "%s") LAYER("b", "BatchNorm", "bottom: 'x'")
                    IN_PLACE("b", "Scale", "scale_param { bias_term: true }")
                        LAYER("y", "Eltwise", "bottom: 'x' bottom: 'b'") IN_PLACE("y", "ReLU", "")
                            OBJECTIVE("y"),
                shapes[i]);
    }
}

static void test_maps_and_sums(void **state) {
    (void)state;
    static const char *const shapes[] = {"3,5,7,2", "2,3,19,301", "40,257,2,2"};
    for (size_t i = 0; i < 4 * MN_COUNT(shapes); i++)
        compare(PLANAR_VARIABLE("z", "%1$s") VARIABLE("x", "%1$s") LAYER(
                    "y", "Eltwise", "bottom: 'x' bottom: 'z' eltwise_param { operation: PROD }")
                    IN_PLACE("y", "Scale", "scale_param { axis: %2$zu bias_term: true }")
                        IN_PLACE("y", "Dropout", "") OBJECTIVE("y"),
                shapes[i / 4], i % 4);
}

static void test_batch_norm_keeps_a_small_variance_beside_a_large_mean(void **state) {
    (void)state;
    struct mn_test_net net =
        mn_test_net_open(DUMMY("x", "8,3,40,40", "type: 'uniform' min: 4000 max: 4006")
                             LAYER("y", "BatchNorm", "bottom: 'x'"),
                         (struct mn_test_net_options){0});
    mn_test_net_run(&net, 0);
    mn_test_assert_close("variance", net.gradients.values[1], (float[]){3, 3, 3}, 3, 0.03);
    mn_test_net_close(&net);
}

/* Runs a program of one op, whose buffers are all the caller's. */
static void run_op(const struct mn_backend *backend, struct mn_op *op, void *const *arrays,
                   size_t count) {
    struct mn_buffer buffers[MN_ROLE_COUNT] = {0};
    for (size_t i = 0; i < count; i++)
        buffers[i + 1] = (struct mn_buffer){MN_BUFFER_OUTPUT, .host = arrays[i]};
    struct mn_program program = {1, op, count + 1, buffers, .layer_names = (const char *[]){"op"}};
    struct mn_device *device;
    struct mn_executable *executable;
    struct mn_error err;
    assert_ok(backend->open(&(struct mn_device_config){.threads = 1}, &device, &err), &err);
    assert_ok(backend->load(device, &program, &executable, &err), &err);
    assert_ok(backend->run(executable, &(struct mn_step){0}, &(struct mn_fault){0}, &err), &err);
    backend->unload(executable);
    backend->close(device);
}

static struct mn_tensor in_buffer(uint32_t buffer, struct mn_shape shape) {
    struct mn_tensor tensor = mn_tensor_row_major(&shape);
    tensor.buffer = buffer;
    return tensor;
}

static void test_vectorised_functions_match_the_c_library(void **state) {
    (void)state;
    enum { COUNT = 4003 };
    static float x[COUNT] = {NAN, INFINITY, -INFINITY}, y[COUNT];
    for (int i = 3; i < COUNT; i++) x[i] = (i % 2 ? 1e-6f : -1e-6f) * powf(1.0048f, (float)i);
    static const uint8_t functions[] = {MN_EXP, MN_TANH, MN_SIGMOID};
    for (size_t f = 0; f < MN_COUNT(functions); f++) {
        struct mn_op op = {.kind = MN_OP_MAP, .input_count = 1};
        op.expression =
            (struct mn_expression){2, {{.function = MN_LOAD}, {.function = functions[f]}}};
        op.in[0] = in_buffer(1, (struct mn_shape){1, {COUNT}});
        op.out[MN_Y] = in_buffer(2, op.in[0].shape);
        run_op(&mn_cpu_backend, &op, (void *[]){x, y}, 2);
        assert_true(isnan(y[0]));
        for (int i = 1; i < COUNT; i++) {
            float right = mn_apply(functions[f], x[i], 0, 0);
            if (y[i] != right && !(fabsf(y[i] - right) <= 1e-6f * fabsf(right) + 1e-37f))
                fail_msg("function %d of %g is %.9g, not %.9g", functions[f], x[i], y[i], right);
        }
    }
}

static void test_input_transform(void **state) {
    (void)state;
    enum { HEIGHT = 4, WIDTH = 270, MOST = 2 * 3 * HEIGHT * WIDTH };
    static float raw[MOST], mean[MOST], results[2][MOST];
    static uint8_t bytes[MOST];
    int32_t crops[] = {1, 3, 0, 0, 5, 1};
    for (int i = 0; i < MOST; i++) raw[i] = bytes[i] = (uint8_t)(i * 37), mean[i] = (float)(i % 11);
    for (int variant = 0; variant < 12; variant++) {
        int64_t channels = variant % 2 ? 3 : 1;
        struct mn_op op = {.kind = MN_OP_IMAGE, .image = {variant / 2 % 2, 0.5f}};
        op.in[MN_X] = in_buffer(1, (struct mn_shape){4, {2, channels, HEIGHT, WIDTH}});
        op.in[MN_INDEX] = in_buffer(2, (struct mn_shape){2, {2, 3}});
        if (variant >= 4)
            op.in[MN_MEAN] = in_buffer(3, (struct mn_shape){3, {channels, HEIGHT, WIDTH}});
        if (variant >= 8) memcpy(op.in[MN_MEAN].strides, (int64_t[]){1, 0, 0}, 3 * sizeof(int64_t));
        op.out[MN_Y] =
            mn_tensor_channels_last(&(struct mn_shape){4, {2, channels, HEIGHT - 1, WIDTH - 5}});
        op.out[MN_Y].buffer = 4;
        for (int i = 0; i < 2; i++)
            run_op(i ? &mn_cpu_backend : &mn_reference_backend, &op,
                   (void *[]){op.image.is_bytes ? (void *)bytes : raw, crops, mean, results[i]}, 4);
        mn_test_assert_close("image", results[1], results[0], mn_shape_count(&op.out[MN_Y].shape),
                             0);
        /* The second record is mirrored: it starts with the last value of its first row. */
        float first = raw[channels * HEIGHT * WIDTH + WIDTH - 1];
        if (variant < 4)
            assert_true(results[0][mn_shape_count(&op.out[MN_Y].shape) / 2] == first / 2);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_random_convolutions),
        cmocka_unit_test(test_convolutions_of_common_nets),
        cmocka_unit_test(test_a_blank_background_convolves_to_exact_zeros),
        cmocka_unit_test(test_matrix_products),
        cmocka_unit_test(test_pooling),
        cmocka_unit_test(test_a_relu_before_a_pool),
        cmocka_unit_test(test_normalization),
        cmocka_unit_test(test_maps_and_sums),
        cmocka_unit_test(test_batch_norm_keeps_a_small_variance_beside_a_large_mean),
        cmocka_unit_test(test_vectorised_functions_match_the_c_library),
        cmocka_unit_test(test_input_transform),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
