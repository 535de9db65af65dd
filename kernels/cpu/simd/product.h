/* The one inner loop of our convolutions: a small matrix product, held in registers. The left
 * matrix is read through two tables of offsets, so it can be an image's patches without being
 * copied. */
#pragma once

#include "kernels/cpu/simd/vector.h"

#define mn_multiply_block MN_FOR_ISA(mn_multiply_block)
#define mn_pack_panels MN_FOR_ISA(mn_pack_panels)

/* c[i * c_stride + j] (+)= sum over p of a[rows[i] + steps[p]] * b[p,j], + bias[j], then `relu`. */
struct mn_block {
    int64_t m, n, k;
    const float *a;
    const int32_t *rows, *steps;
    const float *b;   /* its rows are padded to whole vectors */
    int64_t b_stride; /* or 0, if b is in panels */
    float *c;
    int64_t c_stride;
    const float *bias; /* optional */
    bool accumulate, relu;
    bool is_large; /* b and c are not in cache, so they are fetched ahead */
};

void mn_multiply_block(const struct mn_block *block);

static inline int64_t mn_whole_vectors(int64_t count) {
    return (count + MN_LANES - 1) / MN_LANES * MN_LANES;
}

/* A matrix in panels is cut into strips of columns, each stored row by row. This is the width of
 * the strip that starts with `left` columns to go: three vectors, but never one after three. */
static inline int64_t mn_panel_width(int64_t left) {
    int64_t vectors = mn_whole_vectors(left) / MN_LANES;
    return MN_LANES * (vectors == 4 ? 2 : MN_MIN(vectors, 3));
}

/* Puts from[p * row_stride + j * column_stride], for p < k and j < n, in panels. */
void mn_pack_panels(float *to, const float *from, int64_t k, int64_t n, int64_t row_stride,
                    int64_t column_stride);

/* An odd number of cache lines, so that rows this far apart do not evict one another. */
static inline int64_t mn_spread_stride(int64_t floats) {
    return ((floats + 15) / 16 | 1) * 16;
}

/* Hands out the parts of a workspace, in floats. Walking it from 0 gives its size. */
static inline int64_t mn_reserve(int64_t *end, int64_t floats) {
    int64_t start = *end;
    *end += (floats + 15) / 16 * 16;
    return start;
}
