/* Nets, solvers and rate schedules, read from files as a user writes them. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "support/unit.h"
#include "worker/engine/caffe/schedule.h"
#include "worker/engine/caffe/solver_spec.h"

#define CASES MN_SOURCE_DIR "/test/cases/"
#define SETTINGS " base_lr: 1 max_iter: 100 lr_policy: 'fixed' "

static const char staged_net[] =
    "layer { name: 'all' type: 'X' }\n"
    "layer { name: 'train' type: 'X' include { phase: TRAIN } }\n"
    "layer { name: 'either' type: 'X' include { stage: 'a' stage: 'b' } include { min_level: 2 } "
    "}\n"
    "layer { name: 'unless' type: 'X' exclude { phase: TEST not_stage: 'a' max_level: 0 } }\n";

static struct mn_net_spec *net_spec;
static struct mn_solver_spec *solver_spec;
static struct mn_error err;

static int free_specs(void **state) {
    (void)state;
    mn_net_spec_free(net_spec);
    mn_solver_spec_free(solver_spec);
    return 0;
}

static int read_net(const char *path) {
    Caffe__NetState state = CAFFE__NET_STATE__INIT;
    state.has_phase = true;
    state.phase = CAFFE__PHASE__TRAIN;
    mn_net_spec_free(net_spec);
    return mn_net_spec_read(path, &state, &net_spec, &err);
}

static const Caffe__NetParameter *net_of(const char *text) {
    assert_ok(read_net(mn_test_file("net.prototxt", text)), &err);
    return mn_net_spec_net(net_spec);
}

static int read_solver(const char *text, const char *override) {
    mn_test_file("staged.prototxt", staged_net);
    mn_solver_spec_free(solver_spec);
    return mn_solver_spec_read(mn_test_file("solver.prototxt", text), &override, override != NULL,
                               &solver_spec, &err);
}

static void assert_layers(const struct mn_net_spec *spec, const char *expected) {
    const Caffe__NetParameter *net = mn_net_spec_net(spec);
    char names[128] = "";
    for (size_t i = 0, used = 0; i < net->n_layer; i++)
        used += (size_t)snprintf(names + used, sizeof names - used, "%s%s", i ? " " : "",
                                 net->layer[i]->name);
    assert_string_equal(names, expected);
}

static void test_states_choose_the_layers(void **state) {
    (void)state;
    assert_ok(read_solver("net: 'staged.prototxt' test_iter: [1, 2, 3, 4] test_interval: 5"
                          " test_net_param { state { stage: 'a' } layer { name: 'inline' type: 'X'"
                          " include { stage: 'a' stage: 'b' } } } train_state { level: 2 }"
                          " test_state { stage: 'b' } test_state { } test_state { stage: 'a' }"
                          " test_state { stage: ['a', 'b'] }" SETTINGS,
                          NULL),
              &err);
    assert_layers(mn_solver_spec_train_net(solver_spec), "all train either unless");
    static const char *const expected[] = {"inline", "all", "all unless", "all either unless"};
    assert_int_equal(mn_solver_spec_test_net_count(solver_spec), MN_COUNT(expected));
    for (size_t i = 0; i < MN_COUNT(expected); i++)
        assert_layers(mn_solver_spec_test_net(solver_spec, i), expected[i]);
}

static void test_one_inline_net_serves_both_phases(void **state) {
    (void)state;
    assert_ok(read_solver("test_iter: 1 test_interval: 1" SETTINGS "net_param {\n"
                          " input: 'x' input_shape { dim: 1 }\n layers { name: 'r' type: RELU } }",
                          NULL),
              &err);
    const struct mn_net_spec *test = mn_solver_spec_test_net(solver_spec, 0);
    const Caffe__NetParameter *train = mn_net_spec_net(mn_solver_spec_train_net(solver_spec));
    assert_layers(test, "input r");
    assert_int_equal(train->layer[1]->phase, CAFFE__PHASE__TRAIN);
    assert_int_equal(mn_net_spec_net(test)->layer[1]->phase, CAFFE__PHASE__TEST);
    mn_error_set(&err, MN_EINVAL, "why");
    mn_net_spec_blame(test, mn_net_spec_net(test)->layer[1], &err);
    mn_test_assert_contains(err.text, "solver.prototxt:3:2: layer \"r\": why");
}

static void test_old_syntax_is_upgraded(void **state) {
    (void)state;
    const Caffe__NetParameter *net =
        net_of("input: 'a' input: 'b' input_dim: [1, 2, 3, 4, 5, 6, 7, 8]"
               "layers { type: DATA top: 'd' data_param { scale: 0.5 crop_size: 3 } }"
               "layers { type: SOFTMAX_LOSS bottom: 'd' loss_weight: 2 param: 'w' blobs_lr: [3, 4]"
               " weight_decay: 0 blob_share_mode: PERMISSIVE } layers { type: TANH include { "
               "phase: TEST } }");
    assert_int_equal(net->n_layer, 3);
    assert_string_equal(net->layer[0]->top[1], "b");
    assert_int_equal(net->layer[0]->input_param->shape[1]->dim[3], 8);
    assert_true(net->layer[1]->transform_param->scale == 0.5f);
    assert_int_equal(net->layer[1]->transform_param->crop_size, 3);
    const Caffe__LayerParameter *loss = net->layer[2];
    assert_string_equal(loss->type, "SoftmaxWithLoss");
    assert_string_equal(loss->param[0]->name, "w");
    assert_int_equal(loss->param[0]->share_mode, CAFFE__PARAM_SPEC__DIM_CHECK_MODE__PERMISSIVE);
    assert_true(loss->loss_weight[0] == 2 && loss->param[0]->decay_mult == 0);
    assert_true(loss->param[1]->lr_mult == 4 && loss->param[1]->decay_mult == 1);

    net = net_of("layer { type: 'BatchNorm' param { name: 'm' lr_mult: 1 } param { } param { } }");
    assert_true(net->layer[0]->param[0]->lr_mult == 0 && net->layer[0]->param[2]->decay_mult == 0);
    assert_string_equal(net->layer[0]->param[0]->name, "m");
}

static void test_wrong_nets_are_named(void **state) {
    (void)state;
    static const char *const texts[][2] = {
        {"layers { layer { name: 'c' } }", ":1:1: layer \"c\": Caffe's first (V0) syntax"},
        {"layer { type: 'X' } layers { }", "write them all in one of the two forms"},
        {"\nlayer { name: 'c' }", ":2:1: layer \"c\": the layer has no type"},
        {"input: 'a' input_dim: 1", "four input_dim"},
        {"layer { type: 'X' include { } exclude { } }", "not both"},
        {"layer { type: 'X' include { phase: TEST } }", "leave no layer in the TRAIN phase"},
        {"", "the net has no layers"},
        {"net: 'x'" SETTINGS,
         "is a solver definition, not a net definition; it goes with --solver"},
        {"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"},
    };
    for (size_t i = 0; i < MN_COUNT(texts); i++) {
        assert_int_equal(read_net(mn_test_file("net.prototxt", texts[i][0])), MN_EINVAL);
        mn_test_assert_contains(err.text, texts[i][1]);
    }
    static const char *const files[][2] = {
        {CASES "sgd-fixed/initial.caffemodel", "--weights"},
        {CASES "v1-syntax/initial.caffemodel", "--weights"},
        {CASES "sgd-fixed/expected.solverstate", "--snapshot"},
        {CASES "data/color-mean.binaryproto", "mean_file"},
        {CASES "data/color", "is an LMDB database"},
    };
    for (size_t i = 0; i < MN_COUNT(files); i++) {
        assert_int_equal(read_net(files[i][0]), MN_EINVAL);
        mn_test_assert_contains(err.text, files[i][1]);
    }
}

static void test_wrong_solvers_are_named(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"", "lr_policy=stpe", "--set lr_policy=stpe: unknown lr_policy \"stpe\"; did you mean"},
        {"", "lr_policy=", "lr_policy is missing"},
        {"", "base_lr=", "base_lr is missing"},
        {"", "base_lr=nan", "must be a finite number"},
        {"", "lr_policy=step", "needs a stepsize"},
        {"stepsize: 10", "lr_policy=step", "needs gamma"},
        {"gamma: -1 power: 0.5", "lr_policy=inv", "gives a rate of"},
        {"\n iter_size: 0", NULL, "solver.prototxt:2:2: iter_size must be 1 or more"},
        {"type: 'adam'", NULL, "did you mean \"Adam\"?"},
        {"type: 'SGD' solver_type: SGD", NULL, "cannot both be set"},
        {"solver_type: ADAGRAD momentum: 0.9", NULL, "the AdaGrad solver takes no momentum"},
        {"type: 'Adam' momentum2: 1", NULL, "momentum2 must be below 1"},
        {"regularization_type: 'none'", NULL, "the choices are L2, L1"},
        {"train_net: 'x'", NULL, "net and train_net both name the net"},
        {"", "net=", "names no net"},
        {"", "net=absent", "--set net=absent: cannot open absent"},
        {"test_iter: 1", NULL, "needs a test_interval"},
        {"test_net: 'x' test_interval: 1", NULL, "each test net needs one test_iter"},
        {"test_iter: [1, 1] test_interval: 1 test_state { }", NULL, "one test_state for each"},
    };
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        char *text = mn_format("net: 'staged.prototxt'" SETTINGS "%s", cases[i][0]);
        assert_int_not_equal(read_solver(text, cases[i][1]), MN_OK);
        mn_test_assert_contains(err.text, cases[i][2]);
        free(text);
    }
    assert_int_equal(read_solver(staged_net, NULL), MN_EINVAL);
    mn_test_assert_contains(err.text, "is a net definition, not a solver definition");
}

static void test_a_zero_interval_turns_tests_off(void **state) {
    (void)state;
    assert_ok(read_solver(
                  "net: 'staged.prototxt' test_iter: 1 test_interval: 9 solver_type: ADAM" SETTINGS,
                  "test_interval=0"),
              &err);
    assert_int_equal(mn_solver_spec_test_net_count(solver_spec), 0);
    assert_int_equal(mn_solver_spec_method(solver_spec),
                     CAFFE__SOLVER_PARAMETER__SOLVER_TYPE__ADAM);
}

static void test_rates(void **state) {
    (void)state;
    Caffe__SolverParameter solver = CAFFE__SOLVER_PARAMETER__INIT;
    solver.base_lr = 2;
    solver.gamma = 0.5f;
    solver.power = 2;
    solver.stepsize = 3;
    solver.max_iter = 8;
    solver.n_stepvalue = 3;
    solver.stepvalue = (int32_t[]){2, 2, 6};
    static const struct {
        char *policy;
        int iteration;
        float rate;
    } cases[] = {
        {"fixed", 7, 2},     {"step", 2, 2},      {"step", 6, 0.5f},      {"exp", 3, 0.25f},
        {"inv", 2, 0.5f},    {"poly", 6, 0.125f}, {"sigmoid", 3, 1},      {"sigmoid", 5, 1.462117f},
        {"multistep", 1, 2}, {"multistep", 2, 1}, {"multistep", 3, 0.5f}, {"multistep", 7, 0.25f}};
    struct mn_schedule_origin start = {0}, resumed = {.iteration = 7, .current_step = 1};
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        solver.lr_policy = cases[i].policy;
        assert_true(fabsf(mn_schedule_rate(&solver, start, cases[i].iteration) - cases[i].rate) <=
                    1e-6f);
    }
    assert_true(mn_schedule_rate(&solver, resumed, 7) == 0.5f);
    assert_int_equal(mn_schedule_current_step(&solver, start, 6), 2);
    solver.lr_policy = "step";
    assert_int_equal(mn_schedule_current_step(&solver, start, 6), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_states_choose_the_layers),
        cmocka_unit_test(test_one_inline_net_serves_both_phases),
        cmocka_unit_test(test_old_syntax_is_upgraded),
        cmocka_unit_test(test_wrong_nets_are_named),
        cmocka_unit_test(test_wrong_solvers_are_named),
        cmocka_unit_test(test_a_zero_interval_turns_tests_off),
        cmocka_unit_test(test_rates),
    };
    return cmocka_run_group_tests(tests, NULL, free_specs);
}
