#include <string.h>

#include "kernels/cpu/cpu.h"

static char transposition(const struct mn_tensor *matrix) {
    return matrix->strides[1] == 1 ? 'N' : 'T';
}

static int64_t leading_dimension(const struct mn_tensor *matrix) {
    return matrix->strides[matrix->strides[1] == 1 ? 0 : 1];
}

void mn_dnnl_gemm(const struct mn_call *call) {
    const struct mn_op *op = call->op;
    const struct mn_tensor *x = &op->in[MN_X], *w = &op->in[MN_W];
    int64_t m = x->shape.dims[0], n = w->shape.dims[1], stride = op->out[MN_Y].strides[0];
    const float *bias = call->in[MN_BIAS];
    float *y = call->out[MN_Y];
    for (int64_t row = 0; bias && row < m; row++) memcpy(y + row * stride, bias, n * sizeof *y);
    dnnl_status_t status = dnnl_sgemm(transposition(x), transposition(w), m, n, x->shape.dims[1], 1,
                                      call->in[MN_X], leading_dimension(x), call->in[MN_W],
                                      leading_dimension(w), bias || op->accumulate, y, stride);
    mn_dnnl_check(status, "multiply matrices", call->err);
    for (int64_t row = 0; op->relu && row < m; row++, y += stride) {
#pragma omp simd
        for (int64_t i = 0; i < n; i++) y[i] = mn_apply(MN_RELU, y[i], 0, 0);
    }
}
