/* Each filler's statistics, as a parameter's first values and as a DummyData top. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "support/nets.h"

/* Both blobs are 50x20x4x4: 320 inputs to each output, and 800 outputs from each input. */
enum { COUNT = 16000, ROW = 320 };

struct filled {
    struct mn_test_net net;
    float *blobs[2];
};

static struct filled fill(const char *filler, uint64_t seed) {
    char text[1024];
    snprintf(text, sizeof text,
             DUMMY("x", "50,20,4,4", "%1$s") LAYER("y", "Convolution",
                                                   "bottom: 'x' convolution_param { num_output: 50 "
                                                   "kernel_size: 4 weight_filler { %1$s } }"),
             filler);
    struct mn_net_config config = {
        .seed = seed, .kept_blobs = (const char *[]){"x"}, .kept_blob_count = 1};
    struct filled filled = {
        .net = mn_test_net_open(text, (struct mn_test_net_options){.config = config})};
    size_t count;
    mn_test_net_run(&filled.net, 0);
    filled.blobs[0] = filled.net.weights.values[0];
    filled.blobs[1] = mn_test_net_blob(&filled.net, "x", &count);
    return filled;
}

static void clear(struct filled *filled) {
    free(filled->blobs[1]);
    mn_test_net_close(&filled->net);
}

static void test_moments(void **state) {
    (void)state;
    static const struct {
        const char *filler;
        double mean, variance, kurtosis;
    } cases[] = {
        {"value: 2.5", 2.5, 0, 0},
        {"type: 'uniform' min: -1 max: 5", 2, 3, 1.8},
        {"type: 'gaussian' mean: 1 std: 2", 1, 4, 3},
        {"type: 'gaussian' sparse: 25", 0, 0.5, 6},
        {"type: 'xavier'", 0, 1.0 / 320, 1.8},
        {"type: 'xavier' variance_norm: FAN_OUT", 0, 1.0 / 800, 1.8},
        {"type: 'msra'", 0, 2.0 / 320, 3},
        {"type: 'msra' variance_norm: AVERAGE", 0, 2.0 / 560, 3},
    };
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        struct filled filled = fill(cases[i].filler, 0);
        for (int blob = 0; blob < 2; blob++) {
            double moments[5] = {0}, variance = cases[i].variance;
            for (int j = 0; j < COUNT; j++)
                for (int n = 1; n <= 4; n++)
                    moments[n] += pow(filled.blobs[blob][j] - cases[i].mean, n) / COUNT;
            double fourth = cases[i].kurtosis * variance * variance;
            assert_true(fabs(moments[1]) <= 0.04 * sqrt(variance));
            assert_true(fabs(moments[2] - variance) <= 0.06 * variance);
            assert_true(fabs(moments[4] - fourth) <= 0.15 * fourth);
        }
        clear(&filled);
    }
}

static void test_unit_rows(void **state) {
    (void)state;
    struct filled filled = fill("type: 'positive_unitball'", 0);
    for (int row = 0; row < 2 * COUNT; row += ROW) {
        const float *values = filled.blobs[row / COUNT] + row % COUNT;
        double total = 0;
        for (int i = 0; i < ROW; i++) total += fabsf(values[i]);
        assert_true(fabs(total - 1) < 1e-5 && values[0] > 0 && values[0] != values[1]);
    }
    clear(&filled);
}

static void test_bilinear(void **state) {
    (void)state;
    static const float side[] = {0.25f, 0.75f, 0.75f, 0.25f};
    struct filled filled = fill("type: 'bilinear'", 0);
    for (int i = 0; i < 2 * COUNT; i++)
        assert_true(filled.blobs[i / COUNT][i % COUNT] == side[i % 4] * side[i / 4 % 4]);
    clear(&filled);
}

static void test_the_seed_alone_fixes_the_values(void **state) {
    (void)state;
    struct filled runs[] = {fill("type: 'msra'", 1), fill("type: 'msra'", 1),
                            fill("type: 'msra'", 2)};
    for (int blob = 0; blob < 2; blob++) {
        assert_memory_equal(runs[0].blobs[blob], runs[1].blobs[blob], COUNT * sizeof(float));
        assert_true(runs[0].blobs[blob][0] != runs[2].blobs[blob][0]);
    }
    for (size_t i = 0; i < MN_COUNT(runs); i++) clear(&runs[i]);
}

static void test_a_layer_may_list_its_own_values(void **state) {
    (void)state;
    struct mn_test_net net = mn_test_net_open(
        DUMMY("x", "1,2", "") IN_PLACE("x", "Scale", "blobs { shape { dim: 2 } data: [3, 4] }"),
        (struct mn_test_net_options){0});
    mn_test_assert_close("blob", net.weights.values[0], (float[]){3, 4}, 2, 0);
    mn_test_net_close(&net);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_moments),
        cmocka_unit_test(test_unit_rows),
        cmocka_unit_test(test_bilinear),
        cmocka_unit_test(test_the_seed_alone_fixes_the_values),
        cmocka_unit_test(test_a_layer_may_list_its_own_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
