/* Values at the edges, and the places where Caffe's gradient is not the exact one. */
#include <math.h>
#include <stdlib.h>

#include "support/nets.h"

/* A parameter with the given values; the first layer's gradient is then the blob's. */
#define GIVEN(name, dims, values)                                                                  \
    LAYER(name, "Parameter",                                                                       \
          "parameter_param { shape { dim: [" dims "] } } "                                         \
          "blobs { shape { dim: [" dims "] } data: [" values "] }")
#define SUMMED(type, rest) LAYER("y", type, "bottom: 'x' loss_weight: 1 " rest)
#define VALUES(...)                                                                                \
    (const float[]) {                                                                              \
        __VA_ARGS__                                                                                \
    }

static void expect(const char *text, const float *y, const float *gradient) {
    struct mn_test_net net = mn_test_net_open(text, (struct mn_test_net_options){0});
    mn_test_net_run(&net, 0);
    size_t count;
    float *values = mn_test_net_blob(&net, "y", &count);
    mn_test_assert_close(text, values, y, count, 1e-5);
    mn_test_assert_close(text, net.gradients.values[0], gradient,
                         mn_shape_count(&net.table->params[0].shape), 1e-5);
    free(values);
    mn_test_net_close(&net);
}

/* clang-format off */
static void test_large_inputs_and_zero_stay_finite(void **state) {
    (void)state;
    expect(GIVEN("x", "3", "-200, 0, 200") SUMMED("BNLL", ""),
           VALUES(0, logf(2), 200), VALUES(0, 0.5f, 1));
    expect(GIVEN("x", "3", "-200, 0, 200") SUMMED("ELU", "elu_param { alpha: 2 }"),
           VALUES(-2, 0, 200), VALUES(0, 2, 1));
    expect(GIVEN("x", "1,3", "-200, 0, 200") DUMMY("t", "1,3", "value: 1")
           SUMMED("SigmoidCrossEntropyLoss", "bottom: 't'"),
           VALUES(200 + logf(2)), VALUES(-1, -0.5f, 0));
    expect(GIVEN("x", "2", "0, -2") SUMMED("Power", "power_param { power: 3 }"),
           VALUES(0, -8), VALUES(0, 12));
    expect(GIVEN("x", "2", "0, -2") SUMMED("Power", "power_param { power: 0 }"),
           VALUES(1, 1), VALUES(0, 0));
}

static void test_degenerate_inputs_have_caffes_gradient(void **state) {
    (void)state;
    expect(GIVEN("x", "1,1,2", "3, 3") SUMMED("MVN", ""), VALUES(0, 0), VALUES(0, 0));
    expect(GIVEN("x", "1,2", "0, 0") DUMMY("z", "1,2", "") DUMMY("similar", "1", "")
           SUMMED("ContrastiveLoss", "bottom: 'z' bottom: 'similar'"), VALUES(0.5f), VALUES(0, 0));
    expect(GIVEN("x", "1,2", "0, 1") DUMMY("t", "1", "") SUMMED("MultinomialLogisticLoss", "bottom: 't'"),
           VALUES(-logf(1e-20f)), VALUES(-1e20f, 0));
}

/* With y = (-1/2, 1/2) and dy = (1, 0): (dy - mean(dy) - y * mean(y * dy)) / 2. */
static void test_mvn_differentiates_as_if_eps_were_under_the_root(void **state) {
    (void)state;
    expect(GIVEN("x", "1,1,2", "-1, 1") IN_PLACE("x", "MVN", "mvn_param { eps: 1 }")
           SUMMED("Slice", "top: 'other' loss_weight: 0 slice_param { axis: 2 }"),
           VALUES(-0.5f), VALUES(0.1875f, -0.1875f));
}

#define RESHAPED GIVEN("w", "1,2", "1, 2")                                                         \
    LAYER("x", "Reshape", "bottom: 'w' reshape_param { shape { dim: [1, 2, 1] } }")

static void test_flatten_loses_a_reshapes_gradient_unless_they_are_split(void **state) {
    (void)state;
    expect(RESHAPED SUMMED("Flatten", ""), VALUES(1, 2), VALUES(0, 0));
    expect(RESHAPED IN_PLACE("x", "ReLU", "") SUMMED("Flatten", ""), VALUES(1, 2), VALUES(0, 0));
    expect(RESHAPED SUMMED("Flatten", "") LAYER("other", "TanH", "bottom: 'x'"),
           VALUES(1, 2), VALUES(1, 1));
}

static void test_an_overhanging_kernel_sees_zeros(void **state) {
    (void)state;
    expect(GIVEN("x", "1,1,2", "1, 2")
           SUMMED("Convolution", "convolution_param { num_output: 1 kernel_size: 3 stride: 2 "
                                 "bias_term: false } blobs { shape { dim: [1, 1, 3] } data: [3, 5, 7] }"),
           VALUES(13), VALUES(3, 5));
}

#define STEP(rest, settings) GIVEN("x", "1,1,1", "1") DUMMY("cont", "1,1", "value: 1")             \
    LAYER("y", "RNN", "bottom: 'x' bottom: 'cont' " rest " recurrent_param { num_output: 1 "       \
                      "weight_filler { value: 1 } " settings " }")

static void test_state_carries_over_unless_it_is_exposed(void **state) {
    (void)state;
    const char *const nets[] = {STEP("", ""), STEP("bottom: 'x' top: 'h'", "expose_hidden: true")};
    const float second_hidden[] = {tanhf(1 + tanhf(1)), tanhf(1 + 1)};
    for (size_t i = 0; i < MN_COUNT(nets); i++) {
        struct mn_test_net net = mn_test_net_open(nets[i], (struct mn_test_net_options){0});
        assert_int_equal(mn_net_carries_state(net.net), i == 0);
        mn_test_net_run(&net, 0);
        mn_test_net_run(&net, 1);
        size_t count;
        float *y = mn_test_net_blob(&net, "y", &count);
        mn_test_assert_close(nets[i], y, VALUES(tanhf(second_hidden[i])), count, 1e-6);
        free(y);
        mn_test_net_close(&net);
    }
}
/* clang-format on */

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_large_inputs_and_zero_stay_finite),
        cmocka_unit_test(test_degenerate_inputs_have_caffes_gradient),
        cmocka_unit_test(test_mvn_differentiates_as_if_eps_were_under_the_root),
        cmocka_unit_test(test_flatten_loses_a_reshapes_gradient_unless_they_are_split),
        cmocka_unit_test(test_an_overhanging_kernel_sees_zeros),
        cmocka_unit_test(test_state_carries_over_unless_it_is_exposed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
