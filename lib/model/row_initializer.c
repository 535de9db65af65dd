/* Built without contraction into fused multiply-adds, and with no call to the C library's
 * logarithm or sine: that is what makes every clone, on every host, give the same bits. */
#include "lib/model/row_initializer.h"

#include <math.h>
#include <string.h>

#include "kernels/optimizers/optimizer.h"
#include "kernels/optimizers/optimizer_simd.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"

/* In (-1, 1), evenly about 0. */
static inline float draw(uint64_t key, uint32_t index) {
    uint32_t bits = mn_row_random_bits(key, index);
    return (float)((int32_t)(bits >> 7 | 1) - (1 << 24)) * 0x1p-24f;
}

/* For x in (0, 1): the exponent, and the series of 2 atanh s for the rest. */
static inline float logarithm(float x) {
    union {
        float value;
        int32_t bits;
    } rest = {x};
    int32_t exponent = (rest.bits - 0x3f3504f3) >> 23; /* leaves the rest within a root of 2 of 1 */
    rest.bits -= exponent * (1 << 23);
    float s = (rest.value - 1) / (rest.value + 1), q = s * s;
    return (float)exponent * 0.69314718f + 2 * s * (1 + q * (1.0f / 3 + q * (0.2f + q / 7)));
}

/* For x within a quarter turn of 0. */
static inline float sine(float x) {
    float q = x * x, tail = 1.0f / 5040 - q * (1.0f / 362880 - q * (1.0f / 39916800));
    return x * (1 - q * (1.0f / 6 - q * (1.0f / 120 - q * tail)));
}

MN_EVERY_WIDTH static void fill(uint32_t initializer, float scale, uint64_t key, size_t count,
                                float *w) {
    if (initializer == MONSOON_CONSTANT) {
        MN_FOR_EACH(i, count) w[i] = scale;
    } else if (initializer == MONSOON_UNIFORM) {
        MN_FOR_EACH(i, count) w[i] = scale * draw(key, (uint32_t)i);
    } else {
        MN_FOR_EACH(i, count) { /* Box and Muller */
            float radius = sqrtf(-2 * logarithm(fabsf(draw(key, 2 * (uint32_t)i))));
            w[i] = scale * radius * sine(1.57079633f * draw(key, 2 * (uint32_t)i + 1));
        }
    }
}

void mn_row_initialize(const Mn__Table *table, uint64_t id, float *weights) {
    fill(table->initializer, table->initial_scale, mn_random_key(table->seed, id), table->width,
         weights);
}

/* They come last in every method's state. */
static size_t first_square(const Mn__Table *table) {
    return (size_t)table->width * MN_MAX(mn_optimizer_of(table->method)->row_arrays, 1);
}

void mn_row_initialize_state(const Mn__Table *table, float *row) {
    size_t first = first_square(table), end = mn_table_row_values(table);
    float initial = mn_optimizer_of(table->method)->takes_initial_state ? table->initial_state : 0;
    memset(row + table->width, 0, (first - table->width) * sizeof *row);
    for (size_t i = first; i < end; i++) row[i] = initial;
}

bool mn_row_state_is_sound(const Mn__Table *table, const float *row) {
    bool is_sound = true;
    for (size_t i = first_square(table), end = mn_table_row_values(table); i < end; i++)
        is_sound &= row[i] >= 0;
    return is_sound;
}
