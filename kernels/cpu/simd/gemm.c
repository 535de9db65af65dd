/* The forward pass of a wide inner product on a small batch. A general library first copies the
 * weights into its own layout, which for so few uses of each costs half as much as the arithmetic.
 * Here Y is found transposed, which puts W on the left, where it is read in place. */
#include <stdlib.h>

#include "kernels/cpu/simd/product.h"

enum {
    LEAST_BATCH = 8,
    MOST_BATCH = 64,
    LEAST_WEIGHTS = 1 << 18,
    DEPTH = 512, /* this much of X, packed, stays in the second-level cache */
    STRIP_ROWS = 12,
};

/* The workspace holds X's blocks, and then the transposed Y. */
struct plan {
    int64_t m, n, k, width; /* `width` is m in whole vectors */
    int32_t rows[STRIP_ROWS], steps[DEPTH];
};

static void write_result(const struct mn_call *call, struct mn_share columns, const float *result) {
    const struct plan *plan = call->state;
    const struct mn_op *op = call->op;
    for (int64_t j = columns.first; j < columns.end;
         j += MN_LANES, result += MN_LANES * plan->width) {
        int64_t lanes = columns.end - j;
        mn_vector bias =
            call->in[MN_BIAS] ? mn_load_some(call->in[MN_BIAS] + j, lanes) : mn_splat(0);
        for (int64_t i = 0; i < plan->m; i++) {
            float *y = call->out[MN_Y] + i * op->out[MN_Y].strides[0] + j;
            mn_vector value = mn_gather_some(result + i, plan->width, lanes) + bias;
            if (op->accumulate) value += mn_load_some(y, lanes);
            mn_save_some(y, op->relu ? mn_relu(value) : value, lanes);
        }
    }
}

static void pack_blocks(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    const struct plan *plan = call->state;
    const int64_t *strides = call->op->in[MN_X].strides;
    for (int64_t p = share.first * DEPTH; p < share.end * DEPTH; p += DEPTH)
        mn_pack_panels((float *)call->workspace + p * plan->width, call->in[MN_X] + p * strides[1],
                       MN_MIN(DEPTH, plan->k - p), plan->m, strides[1], strides[0]);
}

static void multiply_strips(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    const struct plan *plan = call->state;
    int64_t w_stride = call->op->in[MN_W].strides[1];
    struct mn_share columns = {.first = share.first * STRIP_ROWS,
                               .end = MN_MIN(share.end * STRIP_ROWS, plan->n)};
    float *packed = call->workspace, *result = packed + plan->k * plan->width;
    struct mn_block block = {
        .n = plan->width, .rows = plan->rows, .steps = plan->steps, .c_stride = plan->width};
    for (int64_t p = 0; p < plan->k; p += DEPTH) {
        block.k = MN_MIN(DEPTH, plan->k - p);
        block.b = packed + p * plan->width;
        block.accumulate = p > 0;
        for (int64_t j = columns.first; j < columns.end; j += STRIP_ROWS) {
            block.m = MN_MIN(STRIP_ROWS, columns.end - j);
            block.a = call->in[MN_W] + j * w_stride + p;
            block.c = result + j * plan->width;
            mn_multiply_block(&block);
        }
    }
    write_result(call, columns, result + columns.first * plan->width);
}

static void run(const struct mn_call *call) {
    const struct plan *plan = call->state;
    mn_divide_pass(call, &call->op->in[MN_X], (plan->k + DEPTH - 1) / DEPTH, pack_blocks);
    mn_divide_pass(call, &call->op->in[MN_W], (plan->n + STRIP_ROWS - 1) / STRIP_ROWS,
                   multiply_strips);
}

bool MN_FOR_ISA(mn_choose_gemm)(const struct mn_op *op, int threads, struct mn_kernel *kernel) {
    (void)threads;
    const struct mn_tensor *x = &op->in[MN_X], *w = &op->in[MN_W];
    int64_t m = x->shape.dims[0], k = x->shape.dims[1], n = w->shape.dims[1];
    if (m < LEAST_BATCH || m > MOST_BATCH || n < STRIP_ROWS || n * k < LEAST_WEIGHTS ||
        w->strides[1] == 1)
        return false;
    struct plan *plan = mn_alloc(1, sizeof *plan);
    *plan = (struct plan){m, n, k, .width = mn_whole_vectors(m)};
    for (int i = 0; i < STRIP_ROWS; i++) plan->rows[i] = (int32_t)(i * w->strides[1]);
    for (int p = 0; p < DEPTH; p++) plan->steps[p] = p;
    *kernel = (struct mn_kernel){run, plan, free,
                                 .workspace_bytes = (k + n) * plan->width * sizeof(float)};
    return true;
}
