/* Damping, on gradients whose strong directions are known. */
#include <math.h>
#include <stdlib.h>

#include "kernels/optimizers/damping.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "support/unit.h"

enum { LENGTH = 37, COUNT = 20 * LENGTH, FIRST_COLUMN = 5, WHOLE_ROW = LENGTH - FIRST_COLUMN };

static struct mn_damping new_damping(float least_kept) {
    return (struct mn_damping){
        COUNT, LENGTH,     FIRST_COLUMN,
        1,     least_kept, mn_alloc(mn_damping_values(LENGTH, 4), sizeof(float)),
        4};
}

/* Rows of noise, whose column 3 is `loudness` times as large as the others. */
static void teach(const struct mn_damping *damping, float size, float loudness) {
    float gradient[COUNT], damped[COUNT];
    for (uint64_t update = 0; update < 400; update++) {
        for (size_t i = 0; i < COUNT; i++) {
            float value = mn_random_bits(update, i) & 1 ? size : -size;
            gradient[i] = (FIRST_COLUMN + i) % LENGTH == 3 ? loudness * value : value;
        }
        mn_damp(damping, gradient, damped);
        for (size_t i = 0; i < COUNT; i++) assert_true(isfinite(damped[i]));
    }
}

static float kept_of(const struct mn_damping *damping, size_t column) {
    float gradient[COUNT] = {0}, damped[COUNT];
    gradient[WHOLE_ROW + column] = 1;
    struct mn_damping unheeded = *damping;
    unheeded.weight = 0;
    mn_damp(&unheeded, gradient, damped);
    return damped[WHOLE_ROW + column];
}

static void test_a_direction_keeps_the_inverse_of_its_strength_at_any_scale(void **state) {
    (void)state;
    const float sizes[] = {1e-12f, 1, 1e12f};
    for (size_t i = 0; i < MN_COUNT(sizes); i++) {
        struct mn_damping damping = new_damping(0.01f);
        teach(&damping, sizes[i], 4);
        assert_true(fabsf(16 * kept_of(&damping, 3) - 1) < 0.3f);
        assert_true(kept_of(&damping, 20) > 0.95f);
        free(damping.memory);
    }
}

static void test_it_damps_as_many_directions_as_it_keeps_but_the_last(void **state) {
    (void)state;
    const size_t ranks[] = {4, 6, MN_MOST_DAMPED_DIRECTIONS};
    for (size_t r = 0; r < MN_COUNT(ranks); r++) {
        struct mn_damping damping = {
            COUNT,   LENGTH, FIRST_COLUMN,
            1,       0.01f,  mn_alloc(mn_damping_values(LENGTH, ranks[r]), sizeof(float)),
            ranks[r]};
        float gradient[COUNT];
        for (uint64_t update = 0; update < 800; update++) {
            for (size_t i = 0; i < COUNT; i++) {
                float size = (FIRST_COLUMN + i) % LENGTH < ranks[r] - 1 ? 4 : 1;
                gradient[i] = mn_random_bits(update, i) & 1 ? size : -size;
            }
            mn_damp(&damping, gradient, gradient);
        }
        for (size_t column = 0; column < LENGTH; column++) {
            float kept = kept_of(&damping, column);
            assert_true(column < ranks[r] - 1 ? kept < 0.15f : kept > 0.9f);
        }
        free(damping.memory);
    }
}

static void test_no_direction_is_cut_below_the_floor(void **state) {
    (void)state;
    struct mn_damping damping = new_damping(0.125f);
    teach(&damping, 1, 100);
    assert_true(fabsf(kept_of(&damping, 3) - 0.125f) < 1e-3f);
    free(damping.memory);
}

static void test_it_learns_again_after_zeros_and_after_an_overflow(void **state) {
    (void)state;
    const float sizes[] = {0, 1e19f};
    for (size_t i = 0; i < MN_COUNT(sizes); i++) {
        struct mn_damping damping = new_damping(0.125f);
        teach(&damping, sizes[i], 1);
        assert_true(kept_of(&damping, 3) == 1);
        teach(&damping, 1, 100);
        assert_true(kept_of(&damping, 3) < 0.13f);
        free(damping.memory);
    }
}

static void test_a_steady_gradient_of_one_row_is_left_alone(void **state) {
    (void)state;
    struct mn_damping damping = new_damping(0.125f);
    damping.count = LENGTH;
    damping.first_column = 0;
    float gradient[LENGTH], damped[LENGTH];
    for (size_t i = 0; i < LENGTH; i++) gradient[i] = sinf((float)i + 1);
    for (int update = 0; update < 100; update++) {
        mn_damp(&damping, gradient, damped);
        assert_memory_equal(gradient, damped, sizeof gradient);
    }
    free(damping.memory);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_direction_keeps_the_inverse_of_its_strength_at_any_scale),
        cmocka_unit_test(test_it_damps_as_many_directions_as_it_keeps_but_the_last),
        cmocka_unit_test(test_no_direction_is_cut_below_the_floor),
        cmocka_unit_test(test_it_learns_again_after_zeros_and_after_an_overflow),
        cmocka_unit_test(test_a_steady_gradient_of_one_row_is_left_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
