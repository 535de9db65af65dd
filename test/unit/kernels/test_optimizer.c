/* The servers' arithmetic and the codecs, against plain loops. */
#include <math.h>
#include <stdlib.h>

#include "kernels/codec.h"
#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"
#include "support/nets.h"
#include "support/unit.h"

enum { MOST = 4200, CODED = 4 * MN_CODEC_BLOCK };

/* Below, at and past each vector width, and past a block of the norm. */
static const size_t counts[] = {0, 1, 7, 16, 33, 127, MOST - 2};

static void fill(float *x, size_t count, uint64_t key, float low, float high) {
    for (size_t i = 0; i < count; i++) x[i] = low + (high - low) * mn_random_uniform(key, i);
}

struct arrays {
    float w[MOST], a[MOST], b[MOST], h[MOST];
};

/* The formulas of Caffe's solvers, for element i. */
static void plain_step(enum monsoon_method method, const struct mn_tensor_step *s, float g,
                       struct arrays *x, size_t i) {
    const struct monsoon_group *u = &s->numbers;
    double m = u->momentum, q = u->square_decay, e = u->epsilon, k = s->velocity_momentum;
    double w = x->w[i], a = x->a[i], b = x->b[i], move = 0;
    double d = s->gradient_scale * g + u->l2_decay * w + u->l1_decay * (double)((w > 0) - (w < 0));
    switch (method) {
    case MONSOON_CAFFE_SGD: move = a = m * a + u->rate * d; break;
    case MONSOON_CAFFE_NESTEROV:
        a = m * a + u->rate * d;
        move = (1 + m) * a - m * x->a[i];
        break;
    case MONSOON_CAFFE_ADAGRAD:
        a += d * d;
        move = u->rate * d / (sqrt(a) + e);
        break;
    case MONSOON_CAFFE_RMSPROP:
        a = q * a + (1 - q) * d * d;
        move = u->rate * d / (sqrt(a) + e);
        break;
    case MONSOON_CAFFE_ADADELTA:
        a = q * a + (1 - q) * d * d;
        move = d * sqrt((b + e) / (a + e));
        b = q * b + (1 - q) * move * move;
        move *= u->rate;
        break;
    default:
        if (!s->velocity) a = m * a + (1 - m) * d;
        b = q * b + (1 - q) * d * d;
        move = u->rate * (s->velocity ? d : a) / (sqrt(b) + e);
        break;
    }
    if (s->velocity) {
        double first = (1 + k - k * k / 4) * (1 - k), h = x->h[i]; /* for two workers */
        x->h[i] = (float)(h + (1 - k) * (move / u->rate - h) / 2);
        move = first * move + (1 - first) * u->rate * h;
    }
    x->w[i] = (float)(w - move), x->a[i] = (float)a, x->b[i] = (float)b;
}

/* Starts at element 1, off every alignment. What lies around the range must not change. */
static void check_steps(enum monsoon_method method, bool has_velocity, size_t count) {
    static struct arrays actual, expected;
    static float g[MOST];
    fill(actual.w, MOST, 1, -1, 1);
    fill(actual.a, MOST, 2, 0.1f, 1);
    fill(actual.b, MOST, 3, 0.1f, 1);
    fill(actual.h, MOST, 4, -1, 1);
    actual.w[1] = 0; /* whose sign is 0 */
    expected = actual;
    /* By so late an iteration, Adam has no bias to correct. */
    struct mn_tensor_step update = {.numbers = {.rate = 0.1f,
                                                .momentum = 0.9f,
                                                .square_decay = 0.95f,
                                                .epsilon = 0.01f,
                                                .l2_decay = 0.03f,
                                                .l1_decay = 0.02f},
                                    .rate_scale = 1,
                                    .gradient_scale = 0.5f,
                                    .iteration = 100000,
                                    .count = count,
                                    .gradient = g + 1,
                                    .weights = actual.w + 1,
                                    .state = {actual.a + 1, actual.b + 1},
                                    .velocity = has_velocity ? actual.h + 1 : NULL,
                                    .velocity_momentum = 0.8f,
                                    .workers = 2};
    for (uint64_t step = 0; step < 3; step++) {
        fill(g, MOST, 10 + step, -2, 2);
        mn_optimizer_of(method)->step(&update);
        for (size_t i = 1; i <= count; i++) plain_step(method, &update, g[i], &expected, i);
    }
    mn_test_assert_close("w", actual.w, expected.w, MOST, 1e-6);
    mn_test_assert_close("a", actual.a, expected.a, MOST, 1e-6);
    mn_test_assert_close("b", actual.b, expected.b, MOST, 1e-6);
    mn_test_assert_close("h", actual.h, expected.h, MOST, 1e-6);
}

static void test_every_optimizer_follows_its_formula(void **state) {
    (void)state;
    for (int method = MONSOON_CAFFE_SGD; method <= MONSOON_CAFFE_ADAM; method++)
        for (size_t i = 0; i < MN_COUNT(counts); i++) {
            check_steps(method, false, counts[i]);
            if (mn_optimizer_of(method)->is_adaptive) check_steps(method, true, counts[i]);
        }
}

/* A gap in the table would be a descriptor with no kernel. */
static void test_every_method_has_a_whole_descriptor(void **state) {
    (void)state;
    uint32_t method = 0;
    for (const struct mn_optimizer *optimizer; (optimizer = mn_optimizer_of(method)); method++) {
        assert_true(optimizer->step || optimizer->update_row);
        assert_true(optimizer->uses_groups || !optimizer->update_row);
        assert_in_range(optimizer->state_arrays, 0, MN_MAX_STATE_ARRAYS);
    }
    assert_true(method > MONSOON_FTRL);
}

static void test_the_norm_sees_every_value(void **state) {
    (void)state;
    static float x[MOST];
    const float unsquarable[] = {NAN, -INFINITY, 1e30f};
    for (size_t i = 0; i < MN_COUNT(counts); i++) {
        size_t count = counts[i];
        fill(x, MOST, 1, -3, 3);
        double sum = 0;
        for (size_t j = 1; j <= count; j++) sum += (double)x[j] * x[j];
        assert_true(fabs(mn_squared_norm(count, x + 1) - sum) <= 1e-6 * sum);
        for (size_t j = 1; j <= count; j++) {
            x[j] = unsquarable[j % MN_COUNT(unsquarable)];
            assert_false(isfinite(mn_squared_norm(count, x + 1)));
            x[j] = 0;
        }
    }
}

static void test_blend(void **state) {
    (void)state;
    static float x[MOST], y[MOST], expected[MOST];
    fill(x, MOST, 1, -1, 1);
    for (size_t i = 0; i < MN_COUNT(counts); i++) {
        fill(y, MOST, 2, -1, 1);
        memcpy(expected, y, sizeof y);
        for (size_t j = 1; j <= counts[i]; j++) expected[j] = 0.25f * y[j] - 2 * x[j];
        mn_blend(counts[i], 0.25f, y + 1, -2, x + 1);
        assert_memory_equal(y, expected, sizeof y);
    }
}

/* The count ends within the last block. The buffer's size is exact, for the sanitizer. */
static void round_trip(enum mn_codec codec, const float *x, float *residual, float *out) {
    void *encoded = mn_alloc(mn_codec_bytes(codec, CODED - 5), 1);
    mn_codec_encode(codec, CODED - 5, x, residual, encoded);
    mn_codec_decode(codec, CODED - 5, encoded, out);
    free(encoded);
}

static void test_sizes_are_whole_blocks(void **state) {
    (void)state;
    assert_int_equal(mn_codec_bytes(MN_CODEC_F32, 65), 512);
    assert_int_equal(mn_codec_bytes(MN_CODEC_BF16, 64), 128);
    assert_int_equal(mn_codec_bytes(MN_CODEC_INT8, 1), 68);
}

static void test_bf16_rounds_to_eight_bits_with_ties_to_even(void **state) {
    (void)state;
    float x[CODED], out[CODED];
    fill(x, CODED, 1, -1, 1);
    for (int i = 0; i < CODED; i++) x[i] = ldexpf(x[i], i % 200 - 100);
    x[0] = 257, x[1] = 259, x[2] = -257.001f, x[3] = 0;
    round_trip(MN_CODEC_BF16, x, NULL, out);
    for (size_t i = 0; i < CODED; i++) {
        int exponent;
        float fraction = frexpf(x[i], &exponent);
        assert_true(out[i] == ldexpf(nearbyintf(fraction * 256), exponent - 8));
    }
}

static void test_int8_is_within_half_a_step_of_each_block(void **state) {
    (void)state;
    const float largest[] = {1e-20f, 0, 1, 1e20f};
    float x[CODED], out[CODED];
    for (size_t block = 0; block < MN_COUNT(largest); block++) {
        fill(x + block * MN_CODEC_BLOCK, MN_CODEC_BLOCK, block, -largest[block], largest[block]);
        x[block * MN_CODEC_BLOCK + block] = -largest[block];
    }
    round_trip(MN_CODEC_INT8, x, NULL, out);
    for (size_t i = 0; i < CODED; i++)
        assert_true(fabsf(out[i] - x[i]) <= 0.5001f * largest[i / MN_CODEC_BLOCK] / 127);
}

static void test_a_residual_delivers_what_rounding_drops(void **state) {
    (void)state;
    float x[CODED] = {127, 0.01f}, residual[CODED] = {0}, out[CODED], delivered = 0;
    round_trip(MN_CODEC_INT8, x, NULL, out);
    assert_true(out[1] == 0);
    for (int step = 0; step < 1000; step++) {
        round_trip(MN_CODEC_INT8, x, residual, out);
        delivered += out[1];
    }
    assert_true(delivered == 10);
}

static void test_no_codec_hides_a_value_that_is_not_finite(void **state) {
    (void)state;
    /* The last two are NaNs that careless rounding turns into zero or a number. */
    const uint32_t patterns[] = {0x7f800000, 0xff800000, 0x7fc00000, 0xffffffff, 0x7f800001};
    for (int codec = MN_CODEC_F32; codec <= MN_CODEC_INT8; codec++)
        for (size_t i = 0; i < MN_COUNT(patterns); i++) {
            float x[CODED] = {1}, out[CODED];
            memcpy(&x[70], &patterns[i], sizeof(float));
            round_trip(codec, x, NULL, out);
            assert_false(isfinite(out[70]));
            assert_true(out[0] == 1);
        }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_optimizer_follows_its_formula),
        cmocka_unit_test(test_every_method_has_a_whole_descriptor),
        cmocka_unit_test(test_the_norm_sees_every_value),
        cmocka_unit_test(test_blend),
        cmocka_unit_test(test_sizes_are_whole_blocks),
        cmocka_unit_test(test_bf16_rounds_to_eight_bits_with_ties_to_even),
        cmocka_unit_test(test_int8_is_within_half_a_step_of_each_block),
        cmocka_unit_test(test_a_residual_delivers_what_rounding_drops),
        cmocka_unit_test(test_no_codec_hides_a_value_that_is_not_finite),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
