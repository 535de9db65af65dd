#include "kernels/cpu/simd/exponential.h"

enum { COLUMNS = 128 };

static void along_row(const float *x, float *restrict y, int64_t classes) {
    float largest = x[0], total = 0;
#pragma omp simd reduction(max : largest)
    for (int64_t c = 0; c < classes; c++) largest = x[c] > largest ? x[c] : largest;
#pragma omp simd reduction(+ : total)
    for (int64_t c = 0; c < classes; c++) {
        y[c] = mn_exp(x[c] - largest);
        total += y[c];
    }
    for (int64_t c = 0; c < classes; c++) y[c] /= total;
}

/* For `count` neighbouring columns of a [classes, inner] matrix. */
static void down_columns(const float *x, float *restrict y, int64_t classes, int64_t inner,
                         int64_t count) {
    float largest[COLUMNS], totals[COLUMNS] = {0};
    memcpy(largest, x, count * sizeof *x);
    for (int64_t at = 0; at < classes * inner; at += inner)
        for (int64_t i = 0; i < count; i++) largest[i] = MN_MAX(x[at + i], largest[i]);
    for (int64_t at = 0; at < classes * inner; at += inner)
        for (int64_t i = 0; i < count; i++) {
            y[at + i] = mn_exp(x[at + i] - largest[i]);
            totals[i] += y[at + i];
        }
    for (int64_t at = 0; at < classes * inner; at += inner)
        for (int64_t i = 0; i < count; i++) y[at + i] /= totals[i];
}

static void run_share(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    const struct mn_shape *shape = &call->op->in[MN_X].shape;
    int64_t classes = shape->dims[1], inner = shape->dims[2];
    for (int64_t outer = share.first; outer < share.end; outer++) {
        const float *x = call->in[MN_X] + outer * classes * inner;
        float *y = call->out[MN_Y] + outer * classes * inner;
        if (inner == 1) along_row(x, y, classes);
        for (int64_t i = 0; inner > 1 && i < inner; i += COLUMNS)
            down_columns(x + i, y + i, classes, inner, MN_MIN(COLUMNS, inner - i));
    }
}

static void run(const struct mn_call *call) {
    const struct mn_tensor *x = &call->op->in[MN_X];
    mn_divide_pass(call, x, x->shape.dims[0], run_share);
}

bool MN_FOR_ISA(mn_choose_softmax)(const struct mn_op *op, int threads, struct mn_kernel *kernel) {
    (void)op, (void)threads;
    kernel->run = run;
    return true;
}
