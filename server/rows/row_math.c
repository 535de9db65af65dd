/* Built without contraction into fused multiply-adds, and with no call to the C library's
 * logarithm or sine: that is what makes every clone, on every host, give the same bits. */
#include "server/rows/row_math.h"

#include <math.h>
#include <string.h>

#include "client/monsoon.h"
#include "kernels/optimizers/optimizer_simd.h"
#include "lib/base/random.h"

static inline uint32_t scramble(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352dU;
    bits = (bits ^ bits >> 15) * 0x846ca68bU;
    return bits ^ bits >> 16;
}

/* In (-1, 1), evenly about 0. Narrow multiplications are the ones that every CPU has in vectors. */
static inline float draw(uint64_t key, uint32_t index) {
    uint32_t bits = scramble(scramble((uint32_t)key + index * 0x9e3779b9U) ^ (uint32_t)(key >> 32));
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
    bool has_two = table->method == MONSOON_ADAM || table->method == MONSOON_FTRL;
    return (size_t)table->width * (1 + has_two);
}

void mn_row_initialize_state(const Mn__Table *table, float *row) {
    size_t first = first_square(table), end = mn_table_row_values(table);
    float initial = table->method == MONSOON_ADAM ? 0 : table->initial_state;
    memset(row + table->width, 0, (first - table->width) * sizeof *row);
    for (size_t i = first; i < end; i++) row[i] = initial;
}

bool mn_row_state_is_sound(const Mn__Table *table, const float *row) {
    bool is_sound = true;
    for (size_t i = first_square(table), end = mn_table_row_values(table); i < end; i++)
        is_sound &= row[i] >= 0;
    return is_sound;
}

struct mn_row_step mn_row_step_of(const Mn__Table *table, const Mn__Group *group,
                                  double gradient_scale, uint64_t count) {
    double rate = group->rate, t = (double)count;
    if (table->method == MONSOON_ADAGRAD || table->method == MONSOON_ROW_ADAGRAD)
        rate /= 1 + (t - 1) * group->rate_decay;
    if (table->method == MONSOON_ADAM)
        rate *= sqrt(1 - pow(group->square_decay, t)) / (1 - pow(group->momentum, t));
    bool decouples = group->decouples_decay && table->method != MONSOON_FTRL;
    return (struct mn_row_step){
        .method = table->method,
        .width = table->width,
        .gradient_scale = (float)(group->maximizes ? -gradient_scale : gradient_scale),
        .rate = (float)rate,
        .epsilon = (float)group->epsilon,
        .l2_decay = decouples ? 0 : (float)group->l2_decay,
        .l1_decay = (float)group->l1_decay,
        .keep = decouples ? (float)(1 - group->rate * group->l2_decay) : 1,
        .mean_weight = (float)(1 - group->momentum),
        .square_weight = (float)(1 - group->square_decay),
    };
}

static inline float descent(struct mn_row_step u, float g, float w) {
    return u.gradient_scale * g + u.l2_decay * w;
}

/* With no epsilon, a value that has only had zero gradients would give 0 / 0. */
static inline float ratio(float above, float below) {
    return below > 0 ? above / below : 0;
}

/* In a fixed number of lanes, whatever the vectors' width. */
__attribute__((always_inline)) static inline float
mean_square(struct mn_row_step u, const float *restrict g, const float *restrict w) {
    enum { LANES = 16 };
    float lanes[LANES] = {0}, sum = 0;
    size_t at = 0;
    for (; at + LANES <= u.width; at += LANES) {
        MN_FOR_EACH(i, LANES) {
            float d = descent(u, g[at + i], w[at + i]);
            lanes[i] += d * d;
        }
    }
    for (; at < u.width; at++) sum += descent(u, g[at], w[at]) * descent(u, g[at], w[at]);
    for (size_t i = 0; i < LANES; i++) sum += lanes[i];
    return sum / (float)u.width;
}

MN_EVERY_WIDTH static void update(const struct mn_row_step *step, const float *restrict g,
                                  float *restrict w, float *restrict a, float *restrict b) {
    const struct mn_row_step u = *step;
    switch (u.method) {
    case MONSOON_SGD:
        MN_FOR_EACH(i, u.width) w[i] = u.keep * w[i] - u.rate * descent(u, g[i], w[i]);
        break;
    case MONSOON_ADAGRAD:
        MN_FOR_EACH(i, u.width) {
            float d = descent(u, g[i], w[i]);
            a[i] += d * d;
            w[i] = u.keep * w[i] - u.rate * ratio(d, sqrtf(a[i]) + u.epsilon);
        }
        break;
    case MONSOON_ROW_ADAGRAD: {
        *a += mean_square(u, g, w);
        float rate = ratio(u.rate, sqrtf(*a) + u.epsilon);
        MN_FOR_EACH(i, u.width) w[i] = u.keep * w[i] - rate * descent(u, g[i], w[i]);
        break;
    }
    case MONSOON_ADAM:
        MN_FOR_EACH(i, u.width) {
            float d = descent(u, g[i], w[i]);
            a[i] += (d - a[i]) * u.mean_weight;
            b[i] += (d * d - b[i]) * u.square_weight;
            w[i] = u.keep * w[i] - u.rate * ratio(a[i], sqrtf(b[i]) + u.epsilon);
        }
        break;
    default: /* FTRL-proximal: the rate is its alpha, and epsilon its beta */
        if (u.rate <= 0) break;
        MN_FOR_EACH(i, u.width) {
            float d = u.gradient_scale * g[i], squares = b[i] + d * d, root = sqrtf(squares);
            a[i] += d - (root - sqrtf(b[i])) / u.rate * w[i];
            b[i] = squares;
            float move =
                ratio(copysignf(u.l1_decay, a[i]) - a[i], (u.epsilon + root) / u.rate + u.l2_decay);
            w[i] = fabsf(a[i]) > u.l1_decay ? move : 0;
        }
    }
}

void mn_row_update(const struct mn_row_step *step, const float *gradient, float *row) {
    size_t width = step->width;
    bool has_two = step->method == MONSOON_ADAM || step->method == MONSOON_FTRL;
    update(step, gradient, row, row + width, row + width + has_two * width);
}
