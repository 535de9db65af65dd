/* What a server sets aside for a model, whatever its shape and its workers. */
#include "lib/base/memory.h"
#include "lib/model/footprint.h"
#include "scheduler/training/policy.h"
#include "support/unit.h"

enum { VALUES = 1 << 26, WORKER_BYTES = 11 << 20 };

struct job {
    enum monsoon_method method;
    uint64_t row_length; /* 0 for no shape */
    uint32_t workers;
    bool is_sync, has_own_data;
};

/* Returns the bytes, with no followers. */
static size_t measure(struct job job, size_t *damping_values) {
    uint64_t shape[] = {VALUES / MN_MAX(job.row_length, 1), job.row_length};
    Mn__Tensor *tensor = &(Mn__Tensor){MN_MESSAGE(tensor), .name = "all", .count = VALUES,
                                       .n_shape = job.row_length ? 2 : 0, .shape = shape};
    Mn__Model model = {MN_MESSAGE(model),     .n_tensors = 1,
                       .tensors = &tensor,    .method = job.method,
                       .end_iteration = 1000, .has_own_data = job.has_own_data};
    Mn__JobSpec spec = {MN_MESSAGE(job_spec), .workers = job.workers, .is_sync = job.is_sync};
    struct mn_layout *layout;
    struct mn_error err;
    assert_ok(mn_layout_new(&model, &layout, &err), &err);
    Mn__Policy policy = mn_policy_choose(&spec, &model);
    mn_limit_damping(layout, &policy);
    struct mn_job_rules rules = {layout, &policy};
    size_t bytes = mn_backlog_bytes(&policy, VALUES * sizeof(float)) +
                   mn_queue_bytes(&policy, VALUES * sizeof(float), false);
    *damping_values = 0;
    for (uint32_t chunk = 0; chunk < layout->dense_chunk_count; chunk++) {
        bytes += mn_chunk_storage_values(&rules, chunk) * sizeof(float);
        *damping_values += mn_update_damping_values(&rules, chunk);
    }
    mn_layout_free(layout);
    return bytes;
}

static void check_multiple(enum monsoon_method method, size_t multiple) {
    const uint64_t row_lengths[] = {0, 512, 8192, 32768};
    for (size_t i = 0; i < 4 * MN_COUNT(row_lengths); i++) {
        for (uint32_t workers = 1; workers <= MN_MAX_WORKERS; workers *= 4) {
            struct job job = {method, row_lengths[i / 4], workers, i & 1, i & 2};
            size_t times = job.is_sync ? multiple + 3 : multiple;
            assert_in_range(measure(job, &(size_t){0}), 0,
                            times * VALUES * sizeof(float) + workers * (size_t)WORKER_BYTES);
        }
    }
}

static void test_momentum_takes_five_times_the_model_adam_seven_and_sync_three_more(void **state) {
    (void)state;
    check_multiple(MONSOON_CAFFE_SGD, 5);
    check_multiple(MONSOON_MOMENTUM_SGD, 5);
    check_multiple(MONSOON_CAFFE_ADAM, 7);
    check_multiple(MONSOON_ADAM, 7);
}

static void test_only_rows_whose_directions_would_not_fit_go_undamped(void **state) {
    (void)state;
    size_t values;
    measure((struct job){MONSOON_MOMENTUM_SGD, 4096, .workers = 8}, &values);
    assert_in_range(values, VALUES / 4, VALUES / 2);
    measure((struct job){MONSOON_MOMENTUM_SGD, 4096, .workers = 64}, &values);
    assert_in_range(values, VALUES / 4, VALUES / 2);
    measure((struct job){MONSOON_MOMENTUM_SGD, 0, .workers = 8}, &values);
    assert_int_equal(values, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_momentum_takes_five_times_the_model_adam_seven_and_sync_three_more),
        cmocka_unit_test(test_only_rows_whose_directions_would_not_fit_go_undamped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
