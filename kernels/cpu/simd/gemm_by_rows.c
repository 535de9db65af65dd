/* A small batch times a wide W that lies row by row, as in an inner product's data gradient. With
 * AVX2, oneDNN copies such a W in narrow columns and waits for memory for longer than it computes.
 * Here a block of W is read along its rows, and used while it is in the second-level cache. */
#include <stdlib.h>

#include "kernels/cpu/simd/product.h"

enum {
    LEAST_BATCH = 8,
    MOST_BATCH = 64,
    LEAST_WEIGHTS = 1 << 20,
    DEPTH = 128,
    BAND = 48 * MN_LANES, /* columns; in whole panels */
    ROWS_AHEAD = 2,
};

/* The workspace holds a block for each thread. */
struct plan {
    int32_t rows[MOST_BATCH], steps[DEPTH];
};

static void pack_block(float *to, const float *from, int64_t stride, const struct mn_block *block) {
    for (int64_t p = 0; p < block->k; p++, from += stride) {
        for (int64_t j = 0; j < block->n; j += MN_LINE_FLOATS)
            mn_prefetch(from, ROWS_AHEAD * stride + j);
        for (int64_t column = 0, width; column < block->n; column += width) {
            width = mn_panel_width(block->n - column);
            for (int64_t j = 0; j < width; j += MN_LANES)
                mn_save(to + column * block->k + p * width + j,
                        mn_load_some(from + column + j, block->n - column - j));
        }
    }
}

static void multiply_bands(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    const struct plan *plan = call->state;
    const struct mn_op *op = call->op;
    const struct mn_tensor *x = &op->in[MN_X], *w = &op->in[MN_W];
    int64_t k = w->shape.dims[0], n = w->shape.dims[1], stride = w->strides[0];
    float *packed = (float *)call->workspace + (int64_t)share.thread * DEPTH * BAND;
    struct mn_block block = {.m = x->shape.dims[0],
                             .rows = plan->rows,
                             .steps = plan->steps,
                             .b = packed,
                             .c_stride = op->out[MN_Y].strides[0]};
    for (int64_t left = share.first * BAND; left < MN_MIN(share.end * BAND, n); left += BAND) {
        block.n = MN_MIN(BAND, n - left);
        block.c = call->out[MN_Y] + left;
        for (int64_t p = 0; p < k; p += DEPTH) {
            block.k = MN_MIN(DEPTH, k - p);
            block.a = call->in[MN_X] + p;
            block.bias = p == 0 && call->in[MN_BIAS] ? call->in[MN_BIAS] + left : NULL;
            block.accumulate = p > 0 || op->accumulate;
            block.relu = op->relu && p + block.k == k;
            pack_block(packed, call->in[MN_W] + p * stride + left, stride, &block);
            mn_multiply_block(&block);
        }
    }
}

static void run(const struct mn_call *call) {
    const struct mn_tensor *w = &call->op->in[MN_W];
    mn_divide_pass(call, w, (w->shape.dims[1] + BAND - 1) / BAND, multiply_bands);
}

bool MN_FOR_ISA(mn_choose_gemm_by_rows)(const struct mn_op *op, int threads,
                                        struct mn_kernel *kernel) {
    const struct mn_tensor *x = &op->in[MN_X], *w = &op->in[MN_W];
    int64_t m = x->shape.dims[0], k = x->shape.dims[1], n = w->shape.dims[1];
    bool has_avx2 = MN_LANES == 8, has_a_band_each = n >= (int64_t)threads * BAND;
    if (!has_avx2 || !has_a_band_each || m < LEAST_BATCH || m > MOST_BATCH ||
        n * k < LEAST_WEIGHTS || w->strides[1] != 1 || x->strides[1] != 1 ||
        m * x->strides[0] > INT32_MAX)
        return false;
    struct plan *plan = mn_alloc(1, sizeof *plan);
    for (int i = 0; i < m; i++) plan->rows[i] = (int32_t)(i * x->strides[0]);
    for (int p = 0; p < DEPTH; p++) plan->steps[p] = p;
    *kernel = (struct mn_kernel){run, plan, free,
                                 .workspace_bytes = (size_t)threads * DEPTH * BAND * sizeof(float)};
    return true;
}
