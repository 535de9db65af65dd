/* The recipe for asynchronous training, on a chunk of two pieces. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/monsoon.h"
#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "scheduler/training/policy.h"
#include "server/dense/update.h"
#include "support/unit.h"

/* A third tensor only makes the model large enough for its first chunk to hold the other two. */
enum { PIECE = MN_CODEC_BLOCK, COUNT = 2 * PIECE, FILLING = 62 * COUNT };

struct rig {
    Mn__Policy policy;
    Mn__Step step;
    struct mn_layout *layout;
    struct mn_job_rules rules;
    struct mn_chunk_values values;
    float weights[COUNT];
    struct mn_piece_history histories[2];
    uint64_t steps[2], iteration;
};

static struct rig *open_rig(enum monsoon_method method, uint32_t workers, bool is_plain) {
    Mn__Tensor small = {MN_MESSAGE(tensor), .name = "small", .count = PIECE, .rate_scale = 1};
    Mn__Tensor large = {MN_MESSAGE(tensor), .name = "large", .count = FILLING};
    Mn__Tensor *tensors[] = {&small, &small, &large};
    Mn__Model model = {MN_MESSAGE(model), .n_tensors = 3, .tensors = tensors, .method = method};
    Mn__JobSpec spec = {MN_MESSAGE(job_spec), .workers = workers, .is_plain_async = is_plain};

    struct rig *rig = mn_alloc(1, sizeof *rig);
    struct mn_error err;
    assert_ok(mn_layout_new(&model, &rig->layout, &err), &err);
    assert_int_equal(mn_layout_chunk_values(rig->layout, 0), COUNT);
    rig->policy = mn_policy_choose(&spec, &model);
    rig->step = (Mn__Step){MN_MESSAGE(step),      .rate = 0.1f,     .momentum = 0.9f,
                           .square_decay = 0.99f, .epsilon = 1e-8f, .gradient_scale = 1};
    rig->rules = (struct mn_job_rules){.layout = rig->layout, .policy = &rig->policy};
    rig->values = (struct mn_chunk_values){
        .count = COUNT,
        .weights = rig->weights,
        .state = mn_alloc(mn_update_state_arrays(&rig->rules, 0) * COUNT, sizeof(float)),
        .optimizer_arrays = mn_optimizer_arrays(rig->layout, 0),
        .histories = rig->histories,
        .steps = rig->steps,
        .damping = mn_alloc(mn_update_damping_values(&rig->rules, 0), sizeof(float))};
    return rig;
}

static struct rig *open_warm_rig(enum monsoon_method method, uint32_t workers) {
    struct rig *rig = open_rig(method, workers, false);
    rig->policy.warm_up_updates = 0;
    return rig;
}

static void close_rig(struct rig *rig) {
    mn_layout_free(rig->layout);
    free(rig->values.state);
    free(rig->values.damping);
    free(rig);
}

/* Pushes a gradient with one value in each piece. Each piece's move is then in its first weight,
 * with the sign changed; the first piece's is returned. */
static float push_pair(struct rig *rig, float first, float second) {
    float gradient[COUNT] = {[0] = first, [PIECE] = second};
    double squared_norms[2];
    uint32_t bad_tensor;
    assert_true(mn_update_measure(rig->layout, 0, NULL, gradient, squared_norms, &bad_tensor));
    rig->weights[0] = rig->weights[PIECE] = 0;
    mn_update_learned(&rig->rules, &rig->values, &rig->step,
                      &(struct mn_gradient){gradient, squared_norms, 1, rig->iteration++});
    return -rig->weights[0];
}

static float push(struct rig *rig, float gradient) {
    return push_pair(rig, gradient, 0);
}

static void assert_near(double actual, double expected) {
    if (!(fabs(actual - expected) <= 1e-4 * fabs(expected)))
        fail_msg("%.8g is not %.8g", actual, expected);
}

/* At a rate of 0.1 and a momentum of 0.9: how far a gradient of 1 moves the weights at once. */
static double first_move(double workers) {
    return 0.1 * (1.9 - 0.405 * (1 - 1 / workers));
}

static float saved_state(struct rig *rig, size_t index) {
    float values[COUNT];
    mn_update_read_state(&rig->rules, &rig->values, index, values);
    return values[0];
}

static void test_one_worker_and_plain_async_get_caffes_step(void **state) {
    (void)state;
    for (uint32_t workers = 1; workers <= 2; workers++) {
        struct rig *rig = open_rig(MONSOON_CAFFE_SGD, workers, workers > 1);
        assert_near(push(rig, 1), 0.1);
        assert_near(push(rig, 100), 0.9 * 0.1 + 10);
        close_rig(rig);
    }
}

static void test_the_momentum_is_the_mean_of_the_workers_in_nesterovs_form(void **state) {
    (void)state;
    struct rig *rig = open_warm_rig(MONSOON_CAFFE_SGD, 4);
    assert_near(push(rig, 1), first_move(4));
    assert_near(saved_state(rig, 0), 0.1 / 4);
    assert_near(push(rig, -1), (1 - first_move(4)) * 0.1 / 4 - first_move(4));

    /* It decays as much in a push from each worker as one process's does in a step. */
    mn_update_write_state(&rig->rules, &rig->values, 0, (float[COUNT]){2});
    for (int i = 0; i < 4; i++)
        assert_near(push(rig, 0), (1 - first_move(4)) * 2 * pow(1 - 0.1 / 4, i));
    close_rig(rig);
}

static void test_a_gradient_moves_the_weights_as_far_in_all_with_any_workers(void **state) {
    (void)state;
    for (uint32_t workers = 2; workers <= 128; workers *= 4) {
        struct rig *rig = open_warm_rig(MONSOON_CAFFE_SGD, workers);
        rig->policy.damps = false;
        double distance = push(rig, 1);
        for (uint32_t update = 0; update < 150 * workers; update++) distance += push(rig, 0);
        assert_near(distance, 0.1 / (1 - 0.9));
        close_rig(rig);
    }
}

static void test_the_rate_warms_up_from_where_the_job_starts(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_CAFFE_SGD, 2, false);
    rig->iteration = rig->values.first_iteration = 1000;
    for (int update = 1; update <= 60; update++) {
        mn_update_write_state(&rig->rules, &rig->values, 0, (float[COUNT]){0});
        assert_near(push(rig, 1), first_move(2) * MN_MIN(update / 50.0, 1));
    }
    close_rig(rig);
}

static void test_more_workers_raise_the_momentum_but_not_the_pace(void **state) {
    (void)state;
    const float momenta[] = {0, 0.5f, 0.9f};
    for (size_t i = 0; i < MN_COUNT(momenta); i++) {
        struct rig *rig = open_warm_rig(MONSOON_CAFFE_SGD, 16);
        rig->step.momentum = momenta[i];
        double pace = 0.1 / (1 - momenta[i]);
        assert_near(push(rig, 1), pace * first_move(16));
        for (int update = 0; update < 2000; update++) push(rig, 1);
        assert_near(push(rig, 1), pace);
        close_rig(rig);
    }
}

/* The same with no momentum from earlier pushes. */
static float push_at_rest(struct rig *rig, float first, float second) {
    mn_update_write_state(&rig->rules, &rig->values, 0, (float[COUNT]){0});
    return push_pair(rig, first, second);
}

static void test_a_spike_is_held_in_its_piece_alone(void **state) {
    (void)state;
    struct rig *rig = open_warm_rig(MONSOON_CAFFE_SGD, 4);
    for (int update = 0; update < 200; update++) push_pair(rig, 2, 2);
    for (int update = 0; update < 200; update++) push_pair(rig, 0, 0);
    assert_near(push_at_rest(rig, -1000, 2.5f), -first_move(4) * 3);
    assert_near(-rig->weights[PIECE], first_move(4) * 2.5);
    /* The mean took in the held norm, not the spike's. */
    assert_near(push_at_rest(rig, 1000, 0), first_move(4) * 1.5 * 2.01);
    close_rig(rig);
}

static void test_a_tiny_gradient_may_grow_at_once(void **state) {
    (void)state;
    struct rig *rig = open_warm_rig(MONSOON_CAFFE_SGD, 4);
    for (int update = 0; update < 200; update++) push(rig, 1e-7f);
    assert_near(push_at_rest(rig, 1e-3f, 0), first_move(4) * 1e-3);
    assert_near(push_at_rest(rig, 1000, 0), first_move(4) * 0.01);
    close_rig(rig);
}

/* With the same gradients, the recipe's moves are the plain solver's, through a momentum. */
static void test_adaptive_solvers_send_their_moves_through_the_momentum(void **state) {
    (void)state;
    for (int method = MONSOON_CAFFE_ADAGRAD; method <= MONSOON_CAFFE_ADAM; method++) {
        struct rig *plain = open_rig(method, 4, true), *rig = open_warm_rig(method, 4);
        plain->step.momentum = rig->step.momentum = 0;
        double velocity = 0;
        for (uint32_t update = 0; update < 12; update++) {
            float gradient = 1 + 0.01f * (float)update;
            double move = push(plain, gradient);
            if (method == MONSOON_CAFFE_ADADELTA) move *= 2.0 / 4;
            double first = 0.2 * (1.8 - 0.32 * 0.75);
            assert_near(push(rig, gradient), first * move + (1 - first) * velocity);
            velocity += 0.2 * (move - velocity) / 4;
        }
        for (size_t index = 0; index < monsoon_state_count(method); index++) {
            if (method != MONSOON_CAFFE_ADAM || index > 0)
                assert_near(saved_state(rig, index), saved_state(plain, index));
            mn_update_write_state(&rig->rules, &rig->values, index, (float[COUNT]){7});
            assert_near(saved_state(rig, index), 7);
        }
        close_rig(plain);
        close_rig(rig);
    }
}

static void test_adams_own_momentum_holds_where_it_is_higher(void **state) {
    (void)state;
    struct rig *rig = open_warm_rig(MONSOON_CAFFE_ADAM, 2);
    assert_near(push(rig, 5), 0.1 * first_move(2));
    close_rig(rig);
}

static void test_adams_saved_first_moment_is_the_gradients_mean(void **state) {
    (void)state;
    struct rig *rig = open_warm_rig(MONSOON_CAFFE_ADAM, 2);
    mn_update_write_state(&rig->rules, &rig->values, 0, (float[COUNT]){1e6f});
    assert_near(push(rig, 5), 0.1 * first_move(2));
    assert_near(saved_state(rig, 0), 0.1 * 5 / 2);
    for (int update = 0; update < 300; update++) push(rig, 5);
    assert_near(saved_state(rig, 0), 5);
    close_rig(rig);
}

/* Returns the mean move of the first piece's weights in the last of many pushes. Its gradients are
 * noise around a steady direction, but one weight's is masked after a while. */
static double push_steadily(enum monsoon_method method, uint32_t workers, bool allows_damping) {
    struct rig *rig = open_warm_rig(method, workers);
    rig->policy.damps &= allows_damping;
    Mn__Group group = {MN_MESSAGE(group), .rate = 0.1, .square_decay = 0.99, .epsilon = 1e-8};
    rig->step.n_groups = 1;
    rig->step.groups = (Mn__Group *[]){&group};
    float gradient[COUNT] = {0};
    for (uint32_t update = 0; update < 1200; update++) {
        for (size_t i = 0; i < PIECE; i++)
            gradient[i] = mn_random_bits(update, i) & 1 ? 1.1f : 0.9f;
        if (update >= 100) gradient[0] = 0;
        memset(rig->weights, 0, sizeof rig->weights);
        struct mn_gradient pushed = {gradient, (double[]){PIECE, 0}, 1, update};
        mn_update_learned(&rig->rules, &rig->values, &rig->step, &pushed);
    }
    if (mn_optimizer_of(method)->damps_moves) assert_true(fabsf(rig->weights[0]) < 1e-12f);
    double sum = 0;
    for (size_t i = 1; i < PIECE; i++) sum -= rig->weights[i];
    close_rig(rig);
    return sum / (PIECE - 1);
}

static void test_from_three_workers_adam_takes_a_steady_direction_at_syncs_pace(void **state) {
    (void)state;
    for (int method = MONSOON_ADAM; method <= MONSOON_AMSGRAD; method++) {
        for (uint32_t workers = 2; workers <= 5; workers++) {
            double kept =
                push_steadily(method, workers, true) / push_steadily(method, workers, false);
            assert_true(fabs(kept - (workers > 2 ? 1.0 / workers : 1)) <= 0.01);
        }
    }
    assert_true(push_steadily(MONSOON_SGD, 4, true) == push_steadily(MONSOON_SGD, 4, false));
}

static void test_a_value_that_is_not_finite_names_its_tensor(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_CAFFE_SGD, 1, false);
    float gradient[COUNT] = {[COUNT - 1] = NAN};
    uint32_t bad_tensor = 0;
    assert_false(mn_update_measure(rig->layout, 0, NULL, gradient, (double[2]){0}, &bad_tensor));
    assert_int_equal(bad_tensor, 1);
    close_rig(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_one_worker_and_plain_async_get_caffes_step),
        cmocka_unit_test(test_the_momentum_is_the_mean_of_the_workers_in_nesterovs_form),
        cmocka_unit_test(test_a_gradient_moves_the_weights_as_far_in_all_with_any_workers),
        cmocka_unit_test(test_the_rate_warms_up_from_where_the_job_starts),
        cmocka_unit_test(test_more_workers_raise_the_momentum_but_not_the_pace),
        cmocka_unit_test(test_a_spike_is_held_in_its_piece_alone),
        cmocka_unit_test(test_a_tiny_gradient_may_grow_at_once),
        cmocka_unit_test(test_adaptive_solvers_send_their_moves_through_the_momentum),
        cmocka_unit_test(test_adams_own_momentum_holds_where_it_is_higher),
        cmocka_unit_test(test_adams_saved_first_moment_is_the_gradients_mean),
        cmocka_unit_test(test_from_three_workers_adam_takes_a_steady_direction_at_syncs_pace),
        cmocka_unit_test(test_a_value_that_is_not_finite_names_its_tensor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
