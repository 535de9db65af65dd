/* Matrix products by oneDNN. Each share is a band of Y, along its longer side. */
#include <stdatomic.h>
#include <string.h>

#include "kernels/cpu/cpu.h"
#include "lib/base/memory.h"

enum {
    BAND = 16,
    LEAST_SHARE_TERMS = 1 << 19,
    SHARES_PER_THREAD = 2, /* few, since each packs the whole of one operand */
};

struct product {
    const struct mn_call *call;
    bool is_by_rows;
    _Atomic dnnl_status_t *status;
};

static char transposition(const struct mn_tensor *matrix) {
    return matrix->strides[1] == 1 ? 'N' : 'T';
}

static int64_t leading_dimension(const struct mn_tensor *matrix) {
    return matrix->strides[matrix->strides[1] == 1 ? 0 : 1];
}

static void multiply_band(const void *context, struct mn_share share) {
    const struct product *product = context;
    const struct mn_call *call = product->call;
    const struct mn_op *op = call->op;
    const struct mn_tensor *x = &op->in[MN_X], *w = &op->in[MN_W];
    int64_t m = x->shape.dims[0], n = w->shape.dims[1], stride = op->out[MN_Y].strides[0];
    int64_t top = 0, left = 0;
    if (product->is_by_rows)
        top = share.first * BAND, m = MN_MIN(share.end * BAND, m) - top;
    else
        left = share.first * BAND, n = MN_MIN(share.end * BAND, n) - left;
    const float *bias = call->in[MN_BIAS];
    float *y = call->out[MN_Y] + top * stride + left;
    for (int64_t row = 0; bias && row < m; row++)
        memcpy(y + row * stride, bias + left, n * sizeof *y);
    dnnl_status_t status = dnnl_sgemm(transposition(x), transposition(w), m, n, x->shape.dims[1], 1,
                                      call->in[MN_X] + top * x->strides[0], leading_dimension(x),
                                      call->in[MN_W] + left * w->strides[1], leading_dimension(w),
                                      bias || op->accumulate, y, stride);
    if (status != dnnl_success) *product->status = status;
    for (int64_t row = 0; op->relu && row < m; row++, y += stride) {
#pragma omp simd
        for (int64_t i = 0; i < n; i++) y[i] = mn_apply(MN_RELU, y[i], 0, 0);
    }
}

void mn_dnnl_gemm(const struct mn_call *call) {
    const int64_t *x = call->op->in[MN_X].shape.dims, n = call->op->in[MN_W].shape.dims[1];
    _Atomic dnnl_status_t status = dnnl_success;
    struct product product = {call, x[0] >= n, &status};
    int64_t most = call->threads == 1 ? 1 : call->threads * SHARES_PER_THREAD;
    int64_t shares = MN_MAX(MN_MIN(x[0] * x[1] * n / LEAST_SHARE_TERMS, most), 1);
    mn_thread_pool_divide(call->thread_pool, (MN_MAX(x[0], n) + BAND - 1) / BAND, (int)shares,
                          multiply_band, &product);
    mn_dnnl_check(status, "multiply matrices", call->err);
}
