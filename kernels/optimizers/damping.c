/* Built as optimizer.c is, and for the same reason. */
#include "kernels/optimizers/damping.h"

#include <assert.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "kernels/optimizers/optimizer_simd.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"

enum { MOST = MN_MOST_DAMPED_DIRECTIONS, GRADIENTS_PER_REFRESH = 8, HEADER_VALUES = 16 };
static const float kept_at_refresh = 0.9f;

/* The memory's parts. The directions are orthonormal wherever something is cut. */
struct basis {
    size_t length, rank;
    float *cuts;      /* the share that each direction loses */
    float *countdown; /* of gradients, to the next refresh */
    float *directions;
    float *images; /* the decayed sum over rows x of (direction . x) x */
};

size_t mn_damping_values(size_t row_length, size_t directions) {
    return HEADER_VALUES + row_length * 2 * directions;
}

typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));

static inline float add_lanes(const eight *sums) {
    eight s = *sums;
    return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
}

/* The rank is a constant in these, so that their loops over it are unrolled. */
#define SPECIALISED __attribute__((always_inline)) static inline

/* Of `x` with each of the directions, which lie `stride` apart. */
SPECIALISED void project(size_t rank, size_t count, const float *x, const float *directions,
                         size_t stride, float *components) {
    eight sums[MOST];
    for (size_t j = 0; j < rank; j++) sums[j] = (eight){0};
    size_t whole = count - count % 8;
    for (size_t i = 0; i < whole; i += 8)
        _Pragma("GCC unroll 12") for (size_t j = 0; j < rank; j++) sums[j] +=
            *(const eight *)(x + i) * *(const eight *)(directions + j * stride + i);
    for (size_t j = 0; j < rank; j++) {
        components[j] = add_lanes(&sums[j]);
        for (size_t i = whole; i < count; i++) components[j] += x[i] * directions[j * stride + i];
    }
}

SPECIALISED void damp_rows_of_rank(size_t rank, struct mn_damping damping, struct basis basis,
                                   const float *gradient, float *damped) {
    size_t length = basis.length, column = damping.first_column;
    for (size_t at = 0, count; at < damping.count; at += count, column = 0) {
        count = MN_MIN(length - column, damping.count - at);
        const float *x = gradient + at, *u = basis.directions + column;
        float *image = basis.images + column, *out = damped + at;
        float components[MOST], cut[MOST], weighted[MOST];
        project(rank, count, x, u, length, components);
        for (size_t j = 0; j < rank; j++) {
            cut[j] = components[j] * basis.cuts[j];
            weighted[j] = components[j] * damping.weight;
        }
        MN_FOR_EACH(i, count) {
            float value = x[i], rest = value;
            _Pragma("GCC unroll 12") for (size_t j = 0; j < rank; j++) {
                image[j * length + i] += weighted[j] * value;
                rest -= cut[j] * u[j * length + i];
            }
            out[i] = rest;
        }
    }
}

MN_EVERY_WIDTH static void damp_rows(struct mn_damping damping, struct basis basis,
                                     const float *gradient, float *damped) {
    switch (basis.rank) {
    case 4: damp_rows_of_rank(4, damping, basis, gradient, damped); break;
    case 6: damp_rows_of_rank(6, damping, basis, gradient, damped); break;
    default: damp_rows_of_rank(MOST, damping, basis, gradient, damped);
    }
}

/* Makes a direction orthonormal to the earlier ones, and returns the length that it had left: 0 if
 * that was mere rounding. */
MN_EVERY_WIDTH static float orthonormalise(struct basis basis, size_t index) {
    size_t length = basis.length;
    float *v = basis.directions + index * length, components[MOST] = {0};
    /* An image is of the gradient's size squared, which may be too large or small to square. */
    float largest = 0;
    _Pragma("omp simd reduction(max : largest)") for (size_t i = 0; i < length; i++) largest =
        fabsf(v[i]) > largest ? fabsf(v[i]) : largest;
    if (!isnormal(largest)) return 0;
    MN_FOR_EACH(i, length) {
        v[i] /= largest;
    }
    project(index + 1, length, v, basis.directions, length, components);
    float before = components[index];
    for (int pass = 0; pass < 2 && index > 0; pass++) {
        for (size_t j = 0; j < index; j++) {
            MN_FOR_EACH(i, length) {
                v[i] -= components[j] * basis.directions[j * length + i];
            }
        }
        project(index + 1, length, v, basis.directions, length, components);
    }
    if (!(components[index] > 1e-10f * before)) return 0;
    float norm = sqrtf(components[index]);
    MN_FOR_EACH(i, length) {
        v[i] /= norm;
    }
    return norm * largest;
}

static void start_over(struct basis basis, size_t index) {
    size_t first = index * basis.length;
    float size = 1 / sqrtf((float)basis.length);
    for (size_t i = first; i < first + basis.length; i++) {
        basis.directions[i] = mn_random_bits(0, i) & 1 ? size : -size;
        basis.images[i] = 0;
    }
    basis.cuts[index] = 0;
}

/* Rows that span fewer directions than we keep are compared with the weakest that they have. */
static void refresh(struct basis basis, float least_kept) {
    float strengths[MOST];
    size_t found = 0;
    memcpy(basis.directions, basis.images, basis.rank * basis.length * sizeof(float));
    while (found < basis.rank && isnormal(strengths[found] = orthonormalise(basis, found))) found++;
    for (size_t j = 0; j < found; j++) {
        float kept = strengths[found - 1] / strengths[j];
        basis.cuts[j] = 1 - MN_MIN(MN_MAX(kept, least_kept), 1);
    }
    for (size_t j = found; j < basis.rank; j++) start_over(basis, j);
    MN_FOR_EACH(i, basis.rank * basis.length) {
        basis.images[i] *= kept_at_refresh;
    }
}

void mn_damp(const struct mn_damping *damping, const float *gradient, float *damped) {
    assert(damping->directions == 4 || damping->directions == 6 || damping->directions == MOST);
    float *memory = damping->memory, *directions = memory + HEADER_VALUES;
    struct basis basis = {damping->row_length,
                          damping->directions,
                          memory,
                          memory + MOST,
                          directions,
                          directions + damping->directions * damping->row_length};
    if (*basis.countdown <= 0) {
        refresh(basis, damping->least_kept);
        *basis.countdown = GRADIENTS_PER_REFRESH;
    }
    --*basis.countdown;
    damp_rows(*damping, basis, gradient, damped);
}
