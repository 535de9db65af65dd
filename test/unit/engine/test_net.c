/* What a net promises its caller: which gradients, when, and the same each time. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/backend.h"
#include "lib/base/memory.h"
#include "support/nets.h"
#include "worker/engine/net/evaluation.h"

#define XAVIER "weight_filler { type: 'xavier' }"
#define DATA DUMMY("x", "8,3,16,16", "type: 'gaussian'") LABELS("label", "8", "5")
#define CONVOLUTION(name, bottom, rest)                                                            \
    LAYER(name, "Convolution",                                                                     \
          "bottom: '" bottom "' " rest                                                             \
          " convolution_param { num_output: 24 kernel_size: 3 pad: 1 " XAVIER " }")
#define SCORES(bottom, rest)                                                                       \
    LAYER("score", "InnerProduct",                                                                 \
          "bottom: '" bottom "' " rest " inner_product_param { num_output: 5 " XAVIER " }")        \
    LAYER("loss", "SoftmaxWithLoss", "bottom: 'score' bottom: 'label'")
#define NORMALIZED(blob)                                                                           \
    IN_PLACE(blob, "BatchNorm", "batch_norm_param { moving_average_fraction: 0.75 }")              \
    IN_PLACE(blob, "Scale", "scale_param { bias_term: true }")

static const char residual_net[] = DATA CONVOLUTION("a", "x", "") NORMALIZED("a")
    IN_PLACE("a", "ReLU", "") CONVOLUTION("b", "a", "") NORMALIZED("b")
        LAYER("sum", "Eltwise", "bottom: 'a' bottom: 'b'") IN_PLACE("sum", "ReLU", "")
            LAYER("pool", "Pooling", "bottom: 'sum' pooling_param { kernel_size: 2 stride: 2 }")
                IN_PLACE("pool", "Dropout", "") SCORES("pool", "");

static struct mn_test_net open_net(const char *text) {
    return mn_test_net_open(text, (struct mn_test_net_options){0});
}

static size_t size_of(const struct mn_test_net *net, size_t param) {
    return mn_shape_count(&net->table->params[param].shape);
}

static size_t count_ops(const struct mn_test_net *net, enum mn_op_kind kind) {
    const struct mn_program *program = mn_net_program(net->net);
    size_t count = 0;
    for (size_t i = 0; i < program->op_count; i++) count += program->ops[i].kind == kind;
    return count;
}

static void test_a_batch_gives_the_same_bits_whatever_ran_before(void **state) {
    (void)state;
    struct mn_test_net_options options = {.threads = 2, .config.seed = 5};
    struct mn_test_net first = mn_test_net_open(residual_net, options);
    struct mn_test_net second = mn_test_net_open(residual_net, options);
    float other = mn_test_net_run(&second, 3), loss = mn_test_net_run(&first, 7);
    assert_true(loss == mn_test_net_run(&second, 7) && loss != other);
    assert_memory_equal(first.gradients.pages, second.gradients.pages, first.gradients.bytes);
    mn_test_net_close(&first);
    mn_test_net_close(&second);
}

struct arrivals {
    struct mn_test_net *net, *whole;
    size_t left, announced;
};

static void count_gradient(void *context, size_t param) {
    (void)param;
    ((struct arrivals *)context)->announced++;
}

static bool bring_weights(void *context, size_t param) {
    struct arrivals *arrivals = context;
    if (arrivals->left == 0) return false;
    arrivals->left--;
    memcpy(arrivals->net->weights.values[param], arrivals->whole->weights.values[param],
           size_of(arrivals->net, param) * sizeof(float));
    return true;
}

/* Until its weights have come, a parameter holds NaN. */
static void test_a_pass_that_begins_early_gives_the_same_bits(void **state) {
    (void)state;
    struct mn_test_net whole = open_net(residual_net), net = open_net(residual_net);
    float expected = mn_test_net_run(&whole, 7), loss;
    size_t params = net.table->param_count, earlier_ops = 0;
    for (size_t count = 0; count <= params; count++) {
        mn_test_net_run(&net, 3);
        for (size_t i = 0; i < params; i++)
            memset(net.weights.values[i], 0xff, size_of(&net, i) * sizeof(float));
        struct arrivals arrivals = {&net, &whole, count, 0};
        struct mn_pass pass = {7,
                               .done_ops = mn_net_run_early(net.net, 7, bring_weights, &arrivals)};
        pass.on_gradient = count_gradient;
        pass.context = &arrivals;
        assert_true(pass.done_ops >= earlier_ops);
        earlier_ops = pass.done_ops;
        arrivals.left = params;
        for (size_t i = 0; i < params; i++) bring_weights(&arrivals, i);
        struct mn_error err;
        assert_ok(mn_net_run(net.net, &pass, &loss, &err), &err);
        assert_int_equal(arrivals.announced, params);
        assert_true(loss == expected);
        assert_memory_equal(net.gradients.pages, whole.gradients.pages, whole.gradients.bytes);
    }
    assert_true(net.device->is_gpu || earlier_ops > 8);
    mn_test_net_close(&whole);
    mn_test_net_close(&net);
}

static void test_accumulating_adds_gradients_and_decays_statistics(void **state) {
    (void)state;
    struct mn_test_net both = open_net(residual_net), one = open_net(residual_net),
                       two = open_net(residual_net);
    struct mn_error err;
    float loss;
    mn_test_net_run(&one, 1), mn_test_net_run(&two, 2), mn_test_net_run(&both, 1);
    assert_ok(mn_net_run(both.net, &(struct mn_pass){.batch = 2, .accumulate = true}, &loss, &err),
              &err);
    for (size_t i = 0; i < both.table->param_count; i++) {
        float keep = both.table->params[i].is_statistic ? 0.75f : 1, *sum = one.gradients.values[i];
        for (size_t j = 0; j < size_of(&both, i); j++)
            sum[j] = keep * sum[j] + two.gradients.values[i][j];
        mn_test_assert_close(both.table->params[i].layer, both.gradients.values[i], sum,
                             size_of(&both, i), 1e-6);
    }
    assert_true(both.gradients.values[4][0] == 1.75f);
    mn_test_net_close(&both), mn_test_net_close(&one), mn_test_net_close(&two);
}

static void test_layers_that_share_statistics_update_them_in_turn(void **state) {
    (void)state;
#define SHARED_NORM(blob)                                                                          \
    IN_PLACE(blob, "BatchNorm",                                                                    \
             "param { name: 'm' } param { name: 'v' } param { name: 'w' } "                        \
             "batch_norm_param { moving_average_fraction: 0.5 }")
    struct mn_test_net net = open_net(DUMMY("a", "2,1", "value: 8") SHARED_NORM("a")
                                          DUMMY("b", "2,1", "value: 1") SHARED_NORM("b"));
    mn_test_net_run(&net, 0);
    assert_true(net.table->params[0].keep == 0.25f);
    assert_true(net.gradients.values[0][0] == 5 && net.gradients.values[2][0] == 1.5f);
    mn_test_net_close(&net);
}

struct receiver {
    struct mn_test_net *net, *expected;
    size_t calls[32], order[32], call_count;
};

static void spoil_param(void *context, size_t param) {
    struct receiver *receiver = context;
    struct mn_test_net *net = receiver->net;
    assert_memory_equal(net->gradients.values[param], receiver->expected->gradients.values[param],
                        size_of(net, param) * sizeof(float));
    for (size_t i = 0; i < size_of(net, param); i++)
        net->weights.values[param][i] = net->gradients.values[param][i] = NAN;
    receiver->calls[param]++;
    receiver->order[param] = receiver->call_count++;
}

static void test_a_parameter_is_finished_when_it_is_announced(void **state) {
    (void)state;
    const char *const nets[] = {
        residual_net,
        DATA CONVOLUTION("a", "x", "") CONVOLUTION("b", "a", "param { name: 'w' }")
            CONVOLUTION("frozen", "b", "param { lr_mult: 0 }")
                CONVOLUTION("c", "frozen", "param { name: 'w' }") CONVOLUTION("unused", "x", "")
                    SCORES("c", ""),
    };
    for (size_t n = 0; n < MN_COUNT(nets); n++) {
        struct mn_test_net net = open_net(nets[n]), expected = open_net(nets[n]);
        struct receiver receiver = {.net = &net, .expected = &expected};
        struct mn_pass pass = {.on_gradient = spoil_param, .context = &receiver};
        struct mn_error err;
        float right = mn_test_net_run(&expected, 0), loss;
        assert_ok(mn_net_run(net.net, &pass, &loss, &err), &err);
        assert_true(loss == right);
        for (size_t i = 0; i < net.table->param_count; i++) assert_int_equal(receiver.calls[i], 1);
        assert_true(receiver.order[net.table->param_count - 1] < receiver.order[0]);
        mn_test_net_close(&net), mn_test_net_close(&expected);
    }
}

static void expect_gradients(const char *text, size_t data, size_t weights, bool first_is_written) {
    struct mn_test_net net = open_net(text);
    assert_int_equal(count_ops(&net, MN_OP_CONVOLUTION_DATA_GRADIENT), data);
    assert_int_equal(count_ops(&net, MN_OP_CONVOLUTION_WEIGHT_GRADIENT), weights);
    net.gradients.values[0][0] = 123;
    mn_test_net_run(&net, 0);
    assert_int_equal(net.gradients.values[0][0] != 123, first_is_written);
    mn_test_net_close(&net);
}

static void test_only_wanted_gradients_are_computed(void **state) {
    (void)state;
#define TWO_LAYERS(first, second)                                                                  \
    DATA CONVOLUTION("a", "x", first) CONVOLUTION("b", "a", second) SCORES("b", "")
#define FROZEN "param { lr_mult: 0 } param { lr_mult: 0 }"
    expect_gradients(TWO_LAYERS("", ""), 1, 2, true);
    expect_gradients(TWO_LAYERS(FROZEN, ""), 0, 1, false);
    expect_gradients(TWO_LAYERS("", FROZEN), 1, 1, true);
    expect_gradients(TWO_LAYERS("", "propagate_down: false"), 0, 1, false);
    expect_gradients("force_backward: true " TWO_LAYERS(FROZEN, "propagate_down: false"), 1, 2,
                     true);
}

static void test_element_wise_layers_are_fused(void **state) {
    (void)state;
    struct mn_test_net net = open_net(residual_net);
    const struct mn_program *program = mn_net_program(net.net);
    for (size_t i = 0; i < program->op_count; i++) {
        const char *layer = program->layer_names[program->ops[i].layer];
        assert_false(strstr(layer, "Scale") || strstr(layer, "ReLU") || strcmp(layer, "sum") == 0);
    }
    mn_test_net_close(&net);
}

static void test_a_forward_chain_needs_two_blobs(void **state) {
    (void)state;
    struct mn_test_net net = mn_test_net_open(
        DUMMY("x", "8,24,8,8", "") CONVOLUTION("a", "x", "") CONVOLUTION("b", "a", "")
            CONVOLUTION("c", "b", "") CONVOLUTION("d", "c", ""),
        (struct mn_test_net_options){.in_test_phase = true});
    assert_int_equal(mn_net_program(net.net)->arena_bytes, 2 * sizeof(float[8][24][8][8]));
    mn_test_net_close(&net);
}

static void test_a_kept_blob_survives_fusion(void **state) {
    (void)state;
    struct mn_test_net_options options = {
        .config = {.kept_blobs = (const char *[]){"b"}, .kept_blob_count = 1}};
    struct mn_test_net net = mn_test_net_open(residual_net, options);
    mn_test_net_run(&net, 0);
    size_t count;
    float *values = mn_test_net_blob(&net, "b", &count);
    double squares = 0;
    for (size_t i = 0; i < count; i++) squares += values[i] * values[i];
    assert_true(fabs(squares / (double)count - 1) < 1e-3);
    free(values);
    mn_test_net_close(&net);
}

static void test_dropout_keeps_the_mean_and_evaluation_averages(void **state) {
    (void)state;
    struct mn_test_net net = open_net(DUMMY("x", "2,3", "value: 2") IN_PLACE(
        "x", "Dropout", "dropout_param { dropout_ratio: 0.75 }"));
    struct mn_evaluation evaluation;
    struct mn_error err;
    assert_ok(mn_evaluate(net.net, 0, 4000, &evaluation, &err), &err);
    assert_int_equal(evaluation.scores[0].count, 6);
    for (size_t i = 0; i < 6; i++) assert_true(fabs(evaluation.scores[0].means[i] - 2) < 0.25);
    assert_true(evaluation.scores[0].means[0] != evaluation.scores[0].means[1]);
    mn_evaluation_clear(&evaluation);
    mn_test_net_close(&net);
}

static void test_a_label_out_of_range_names_the_layer(void **state) {
    (void)state;
    struct mn_test_net net =
        open_net(DUMMY("x", "2,3", "") DUMMY("label", "2", "value: 5") SCORES("x", ""));
    struct mn_error err;
    float loss;
    assert_int_equal(mn_net_run(net.net, &(struct mn_pass){.batch = 9}, &loss, &err), MN_EINVAL);
    mn_test_assert_contains(err.text, "layer \"loss\": label 5 in batch 9 is outside 0 to 4");
    mn_test_net_close(&net);
}

#define BAD(type, rest) DATA LAYER("y", type, "bottom: 'x' " rest)

static void test_bad_nets_are_refused(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {BAD("Convolutoin", ""), "net.prototxt:3:"},
        {BAD("Relu", ""), "layer \"y\": unknown layer type \"Relu\"; did you mean ReLU?"},
        {BAD("Python", ""), "Python layers are not supported"},
        {BAD("Eltwise", "bottom: 'labl'"), "bottom \"labl\"; did you mean \"label\"?"},
        {BAD("Eltwise", "bottom: 'label'"), "(8x3x16x16) and \"label\" (8) must be equal"},
        {BAD("Eltwise", ""), "Eltwise takes at least 2 bottoms, not 1"},
        {BAD("Split", "top: 'label'"), "\"label\" is already taken"},
        {BAD("ReLU", "param { lr_mult: 1 }"), "1 `param` entries, but only 0 blobs"},
        {BAD("ReLU", "loss_weight: [1, 1]"), "loss_weight once for each top"},
        {BAD("Convolution", "convolution_param { num_output: 2 }"), "needs a kernel_size"},
        {BAD("Convolution", "convolution_param { num_output: 2 kernel_size: 17 }"), "spans 17"},
        {BAD("Convolution", "convolution_param { num_output: 2 kernel_size: 1 stride: 0 }"),
         "stride must be from 1"},
        {BAD("Convolution", "convolution_param { num_output: 2 kernel_size: 1 group: 2 }"),
         "group (2) must divide"},
        {BAD("Convolution", "convolution_param { num_output: 2 kernel_size: 1 pad: 16000000 }"),
         "is too large"},
        {BAD("InnerProduct", "inner_product_param { num_output: 4000000000 }"), "is too large"},
        {BAD("InnerProduct", "inner_product_param { num_output: 2 axis: 4 }"), "has no axis 4"},
        {BAD("InnerProduct",
             "inner_product_param { num_output: 2 weight_filler { type: 'xaver' } }"),
         "did you mean xavier?"},
        {BAD("Pooling", "pooling_param { kernel_size: 2 pad: 2 }"), "pad must be smaller"},
        {BAD("Pooling", "pooling_param { kernel_size: 20 }"), "kernel is too large"},
        {BAD("Pooling", "pooling_param { kernel_size: 16000000 pad: 15000000 }"), "is too large"},
        {BAD("BatchNorm", "param { lr_mult: 1 }"), "lr_mult must be 0"},
        {BAD("Dropout", "dropout_param { dropout_ratio: 1 }"), "below 1"},
        {BAD("SoftmaxWithLoss", "bottom: 'label'"), "need 2048 labels"},
        {DUMMY("x", "4,0", ""), "would be empty"},
        {DUMMY("x", "1,1,1,1,1,1,1,1,1", ""), "the limit is 8"},
        {DUMMY("x", "4611686018427387904,4611686018427387904", ""), "is too large"},
        {DATA CONVOLUTION("a", "x", "param { name: 'w' }")
             CONVOLUTION("b", "a", "param { name: 'w' }"),
         "cannot share \"w\": it is 24x24x3x3 here, but 24x3x3x3 in layer \"a\""},
        {DATA CONVOLUTION("a", "x", "param { name: 'w' lr_mult: 1 }")
             CONVOLUTION("b", "x", "param { name: 'w' lr_mult: 2 }"),
         "lr_mult is 2 here, but 1"},
    };
    for (size_t i = 0; i < MN_COUNT(cases); i++) mn_test_net_refused(cases[i][0], cases[i][1]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_batch_gives_the_same_bits_whatever_ran_before),
        cmocka_unit_test(test_a_pass_that_begins_early_gives_the_same_bits),
        cmocka_unit_test(test_accumulating_adds_gradients_and_decays_statistics),
        cmocka_unit_test(test_layers_that_share_statistics_update_them_in_turn),
        cmocka_unit_test(test_a_parameter_is_finished_when_it_is_announced),
        cmocka_unit_test(test_only_wanted_gradients_are_computed),
        cmocka_unit_test(test_element_wise_layers_are_fused),
        cmocka_unit_test(test_a_forward_chain_needs_two_blobs),
        cmocka_unit_test(test_a_kept_blob_survives_fusion),
        cmocka_unit_test(test_dropout_keeps_the_mean_and_evaluation_averages),
        cmocka_unit_test(test_a_label_out_of_range_names_the_layer),
        cmocka_unit_test(test_bad_nets_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
