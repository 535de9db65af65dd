/* LRN across channels, a row at a time. Each thread has three rows of workspace; the terms to be
 * summed over the neighbourhood lie between zeros, so the edges need no care. */
#include "kernels/cpu/simd/vector.h"

struct rows {
    int64_t channels, reach;
    float *terms, *sums, *factors;
};

static int64_t reach_of(const struct mn_op *op) {
    return MN_MIN(op->lrn.size / 2, op->in[MN_X].shape.dims[1] - 1);
}

static size_t floats_per_thread(const struct mn_op *op) {
    return mn_round_up(3 * op->in[MN_X].shape.dims[1] + 2 * reach_of(op), 32);
}

static struct rows own_rows(const struct mn_call *call, int thread) {
    size_t size = floats_per_thread(call->op);
    float *start = memset((float *)call->workspace + thread * size, 0, size * sizeof *start);
    struct rows rows = {.channels = call->op->in[MN_X].shape.dims[1], .reach = reach_of(call->op)};
    rows.sums = start;
    rows.factors = rows.sums + rows.channels;
    rows.terms = rows.factors + rows.channels + rows.reach;
    return rows;
}

static void sum_neighbours(const struct rows *rows) {
    float *restrict sums = rows->sums;
    const float *terms = rows->terms;
    memcpy(sums, terms, rows->channels * sizeof *sums);
    for (int64_t shift = 1; shift <= rows->reach; shift++)
        for (int64_t c = 0; c < rows->channels; c++) sums[c] += terms[c - shift] + terms[c + shift];
}

/* Leaves the bases in `sums`, and base^-beta in `factors`. */
static void find_factors(const struct rows *rows, struct mn_lrn lrn, const float *x) {
    float *restrict bases = rows->sums, *restrict factors = rows->factors;
    int64_t channels = rows->channels;
    for (int64_t c = 0; c < channels; c++) rows->terms[c] = x[c] * x[c];
    sum_neighbours(rows);
    for (int64_t c = 0; c < channels; c++)
        bases[c] = lrn.k + lrn.alpha / (float)lrn.size * bases[c];
    if (lrn.beta == 0.75f)
        for (int64_t c = 0; c < channels; c++) factors[c] = 1 / sqrtf(bases[c] * sqrtf(bases[c]));
    else
        for (int64_t c = 0; c < channels; c++) factors[c] = powf(bases[c], -lrn.beta);
}

static void finish_gradient(const struct mn_call *call, const struct rows *rows, int64_t first) {
    const struct mn_lrn *lrn = &call->op->lrn;
    const float *x = call->in[MN_X] + first, *y = call->in[MN_Y] + first,
                *dy = call->in[MN_DY] + first;
    float *restrict dx = call->out[MN_X] + first,
                    scale = 2 * lrn->alpha * lrn->beta / (float)lrn->size;
    for (int64_t c = 0; c < rows->channels; c++) rows->terms[c] = dy[c] * y[c] / rows->sums[c];
    sum_neighbours(rows);
    for (int64_t c = 0; c < rows->channels; c++)
        dx[c] = dy[c] * rows->factors[c] - scale * x[c] * rows->sums[c];
}

static void run_share(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    struct rows rows = own_rows(call, share.thread);
    for (int64_t row = share.first; row < share.end; row++) {
        int64_t first = row * rows.channels;
        const float *x = call->in[MN_X] + first;
        find_factors(&rows, call->op->lrn, x);
        if (call->op->kind == MN_OP_LRN_GRADIENT) {
            finish_gradient(call, &rows, first);
            continue;
        }
        float *restrict y = call->out[MN_Y] + first;
        for (int64_t c = 0; c < rows.channels; c++) y[c] = x[c] * rows.factors[c];
    }
}

static void run(const struct mn_call *call) {
    const struct mn_tensor *x = &call->op->in[MN_X];
    mn_divide_pass(call, x, x->shape.dims[0], run_share);
}

bool MN_FOR_ISA(mn_choose_lrn)(const struct mn_op *op, int threads, struct mn_kernel *kernel) {
    kernel->run = run;
    kernel->workspace_bytes = threads * floats_per_thread(op) * sizeof(float);
    return true;
}
