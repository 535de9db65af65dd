/* What a user is told about a layer that cannot work. */
#include "support/nets.h"

#define ON(dims, type, rest) DUMMY("x", dims, "") LAYER("y", type, "bottom: 'x' " rest)
#define ON_TWO(dims, other_dims, type, rest)                                                       \
    DUMMY("z", other_dims, "") ON(dims, type, "bottom: 'z' " rest)
#define ON_THREE(dims, other_dims, third_dims, type, rest)                                         \
    DUMMY("w", third_dims, "") ON_TWO(dims, other_dims, type, "bottom: 'w' " rest)
#define RESHAPE(settings) ON("2,3,4", "Reshape", "reshape_param { " settings " }")
#define WIDTH "recurrent_param { num_output: 5 }"
#define EXPOSED "recurrent_param { num_output: 5 expose_hidden: true }"

struct refusal {
    const char *net, *message;
};

#define REFUSE_ALL(...)                                                                            \
    const struct refusal cases[] = {__VA_ARGS__};                                                  \
    for (size_t i = 0; i < MN_COUNT(cases); i++)                                                   \
        mn_test_net_refused(cases[i].net, cases[i].message);                                       \
    (void)state

/* clang-format off */
static void test_element_wise_layers(void **state) {
    REFUSE_ALL(
        {ON("4", "PReLU", ""), "layer \"y\": \"x\" must have at least 2 axes, but is 4"},
        {ON("4", "Exp", "exp_param { base: 0 }"), "base must be positive, or -1 for e, not 0"},
        {ON("4", "Log", "log_param { base: -2 }"), "base must be positive, or -1 for e, not -2"},
        {ON("4", "Log", "log_param { base: 1 }"), "no logarithm to base 1"},
        {ON("2,3", "Bias", "bias_param { num_axes: 2 }"), "has no 2 axes from axis 1"},
        {ON_TWO("2,3", "2", "Bias", ""), "its second bottom is 2, but the first has 3 from axis 1"});
}

static void test_reshaping(void **state) {
    REFUSE_ALL(
        {RESHAPE("shape { dim: [5, -1] }"), "cannot reshape 24 values of its bottom, 2x3x4, to 5x-1"},
        {RESHAPE("shape { dim: [2, 3] }"), "cannot reshape 24 values"},
        {RESHAPE("shape { dim: [-1, -1] }"), "a single -1"},
        {RESHAPE("shape { dim: [0, 0, 0, 0] }"), "a dim of 0 copies axis 3"},
        {RESHAPE("shape { dim: [4294967296, 4294967296, -1] }"), "too large"},
        {RESHAPE("axis: -5"), "axis -5 and num_axes -1 do not fit its bottom, 2x3x4"},
        {RESHAPE("axis: 2 num_axes: 2"), "do not fit"},
        {RESHAPE("shape { dim: [1, 1, 1, 1, 1, 1] } num_axes: 0"), "more than 8 axes"},
        {ON("2,3,4", "Flatten", "flatten_param { axis: 2 end_axis: 0 }"), "comes before axis (2)"},
        {ON("2,3", "Tile", ""), "needs `tiles` of at least 1"},
        {ON("2,3", "Tile", "tile_param { tiles: 2000000000 }"), "too large"});
}

static void test_cutting(void **state) {
    REFUSE_ALL(
        {ON("2,3", "Slice", "top: 'b'"), "axis 1 of 2x3 does not divide evenly among 2 tops"},
        {ON("2,3", "Slice", "slice_param { slice_point: 1 }"), "one slice_point fewer"},
        {ON("2,3", "Slice", "top: 'b' slice_param { slice_point: 3 }"), "from 1 to 2"},
        {ON("2,3", "Slice", "top: 'b' top: 'c' slice_param { slice_point: [2, 1] }"), "above the one"},
        {ON("2,3", "Slice", "slice_param { axis: 0 slice_dim: 0 }"), "not both"},
        {ON_TWO("1,1,4,4", "1,1,3,3", "Crop", "crop_param { offset: 2 }"),
         "on axis 2, 1x1x3x3 at offset 2 does not fit inside 1x1x4x4"},
        {ON_TWO("1,1,4,4", "1,1,3,3", "Crop", "crop_param { offset: [0, 0, 0] }"),
         "offset is given 3 times, for 2 cropped axes"},
        {ON_TWO("1,1,4,4", "3,3", "Crop", ""), "\"z\" must have at least 4 axes"});
}

static void test_picking_and_pooling(void **state) {
    REFUSE_ALL(
        {ON("2,3,2", "ArgMax", "argmax_param { top_k: 7 }"), "top_k must be from 1 to 6, not 7"},
        {ON("2,3", "Reduction", "reduction_param { axis: 2 }"), "has no axis 2"},
        {ON("2", "Embed", "embed_param { num_output: 3 }"), "needs num_output and input_dim"},
        {ON_TWO("2,3", "2,1", "BatchReindex", ""), "\"z\" must have 1 axis, but is 2x1"},
        {ON("1,1,2,2,2", "MVN", ""), "at most 4 axes"},
        {ON("1,1,4,4", "SPP", ""), "needs a pyramid_height"},
        {ON("1,1,4,9", "SPP", "spp_param { pyramid_height: 9 }"), "a pyramid_height of at most 3"},
        {ON("1,1,2,2", "Im2col", "convolution_param { kernel_size: 3 }"), "its kernel spans 3"},
        {ON("1,1,2,2", "Deconvolution", "convolution_param { num_output: 1 kernel_size: 1 pad: 1 }"),
         "a pad of 1 leaves nothing of an output 2 wide"});
}

static void test_recurrent_layers(void **state) {
    REFUSE_ALL(
        {ON_TWO("3,2,4", "3,2", "LSTM", ""), "needs a num_output"},
        {ON_TWO("3,2,4", "2,3", "LSTM", WIDTH), "\"z\" must be 3x2 (steps x streams), but is 2x3"},
        {ON_TWO("3,2,4", "3,2", "LSTM", EXPOSED),
         "with expose_hidden, LSTM takes 4 or 5 bottoms and 3 tops"},
        {ON_TWO("3,2,4", "3,2", "RNN", "top: 'h' " WIDTH),
         "without expose_hidden, RNN takes 2 or 3 bottoms and 1 top"},
        {ON_THREE("3,2,4", "3,2", "3,2", "RNN", WIDTH), "a row for each of 2 streams"},
        {ON_THREE("3,2,4", "3,2", "2,5", "RNN", "top: 'h' " EXPOSED), "\"w\" must be 1x2x5"},
        {ON_THREE("1,2,3", "1,2,3", "1,2", "LSTMUnit", "top: 'h'"), "\"z\" must be 1x2x12"});
}

static void test_losses(void **state) {
    REFUSE_ALL(
        {ON_TWO("2,3", "3,2", "EuclideanLoss", ""), "must have as many samples, of the same size"},
        {ON_TWO("2,3", "2", "SigmoidCrossEntropyLoss", ""), "\"x\" (2x3) and \"z\" (2)"},
        {ON_THREE("2,3", "2,3", "3", "ContrastiveLoss", ""), "its 2 pairs need a label each"},
        {ON_TWO("2,3", "2,3", "HingeLoss", ""), "need 2 labels"},
        {ON_TWO("2,3", "3", "MultinomialLogisticLoss", ""), "need 2 labels"},
        {ON_TWO("2,3", "2", "InfogainLoss", ""), "it needs its matrix"},
        {ON_TWO("2,3", "2", "InfogainLoss", "infogain_loss_param { source: 'absent' }"), "absent"},
        {ON_THREE("2,3", "2", "2,2", "InfogainLoss", ""), "is 2x2, but there are 3 classes"});
}
/* clang-format on */

static void test_an_index_out_of_range_fails_the_pass(void **state) {
    (void)state;
    const char *const nets[] = {
        DUMMY("x", "2", "value: 3")
            LAYER("y", "Embed", "bottom: 'x' embed_param { input_dim: 3 num_output: 2 }"),
        DUMMY("z", "2", "value: 3") ON("3,2", "BatchReindex", "bottom: 'z'"),
    };
    for (size_t i = 0; i < MN_COUNT(nets); i++) {
        struct mn_test_net net = mn_test_net_open(nets[i], (struct mn_test_net_options){0});
        struct mn_error err;
        float loss;
        assert_int_equal(mn_net_run(net.net, &(struct mn_pass){0}, &loss, &err), MN_EINVAL);
        mn_test_assert_contains(err.text, "layer \"y\": index 3 in batch 0 is outside 0 to 2");
        mn_test_net_close(&net);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_element_wise_layers),
        cmocka_unit_test(test_reshaping),
        cmocka_unit_test(test_cutting),
        cmocka_unit_test(test_picking_and_pooling),
        cmocka_unit_test(test_recurrent_layers),
        cmocka_unit_test(test_losses),
        cmocka_unit_test(test_an_index_out_of_range_fails_the_pass),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
