/* Batch norm and its gradient, each in two passes: sums, then results. Several rows are taken as
 * one long line, with the per-channel values repeated to match, so that few channels still fill
 * the vectors. */
#include "kernels/cpu/simd/vector.h"

enum {
    LINE = 256,
    LINES_PER_FLUSH = 64, /* sums move from floats to doubles this often */
    CENTRE_SAMPLES = 16,
};

/* The workspace has one of these for each share, but all shares use the first's last four lines. */
struct scratch {
    int64_t rows, channels, width; /* `width` is a line's length: whole rows */
    double *totals;                /* two for each channel */
    float *first_sums, *second_sums, *centre, *gain, *slope, *shift; /* a line each */
};

static int64_t width_of(const struct mn_op *op) {
    int64_t channels = op->in[MN_X].shape.dims[1];
    return channels * MN_MAX(LINE / channels, 1);
}

static size_t bytes_per_share(const struct mn_op *op) {
    return mn_round_up(width_of(op), 16) * (2 * sizeof(double) + 6 * sizeof(float));
}

static int share_count(const struct mn_op *op, int threads) {
    const struct mn_shape *shape = &op->in[MN_X].shape;
    return (int)MN_MIN(mn_shares_for(threads, (int64_t)mn_shape_count(shape)), shape->dims[0]);
}

static struct scratch scratch_of(const struct mn_call *call, int share) {
    const int64_t *dims = call->op->in[MN_X].shape.dims;
    struct scratch s = {.rows = dims[0], .channels = dims[1], .width = width_of(call->op)};
    size_t line = mn_round_up(s.width, 16);
    s.totals = (double *)((char *)call->workspace + share * bytes_per_share(call->op));
    s.first_sums = (float *)(s.totals + 2 * line);
    s.second_sums = s.first_sums + line;
    float **common[] = {&s.centre, &s.gain, &s.slope, &s.shift};
    for (size_t i = 0; i < MN_COUNT(common); i++)
        *common[i] = (float *)((double *)call->workspace + 2 * line) + (2 + i) * line;
    return s;
}

static void divide_rows(const struct mn_call *call, mn_share_function *run) {
    mn_thread_pool_divide(call->thread_pool, call->op->in[MN_X].shape.dims[0],
                          share_count(call->op, call->threads), run, call);
}

static void repeat(const struct scratch *s, float *line) {
    for (int64_t i = s->channels; i < s->width; i++) line[i] = line[i - s->channels];
}

/* Adds up u and u (x - centre), where u is x - centre going forward, and dy going back. */
static void add_line(const struct mn_call *call, const struct scratch *s, int64_t first,
                     int64_t count) {
    const float *x = call->in[MN_X] + first, *centre = s->centre;
    const float *dy = call->in[MN_DY] ? call->in[MN_DY] + first : NULL;
    const float *y = call->in[MN_Y] ? call->in[MN_Y] + first : NULL;
    float *restrict sums = s->first_sums, *restrict products = s->second_sums;
#define ADD_ALL(term)                                                                              \
    _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {                                      \
        float u = (term);                                                                          \
        sums[i] += u;                                                                              \
        products[i] += u * (x[i] - centre[i]);                                                     \
    }
    if (!dy)
        ADD_ALL(x[i] - centre[i])
    else if (y)
        ADD_ALL(mn_apply(MN_SELECT, y[i] > 0, dy[i], 0))
    else
        ADD_ALL(dy[i])
}

static void add_share(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    struct scratch s = scratch_of(call, share.index);
    memset(s.totals, 0, 2 * s.channels * sizeof *s.totals);
    for (int64_t at = share.first * s.channels, end = share.end * s.channels; at < end;) {
        memset(s.first_sums, 0, s.width * sizeof(float));
        memset(s.second_sums, 0, s.width * sizeof(float));
        for (int line = 0; line < LINES_PER_FLUSH && at < end; line++, at += s.width)
            add_line(call, &s, at, MN_MIN(s.width, end - at));
        for (int64_t row = 0; row < s.width; row += s.channels)
            for (int64_t c = 0; c < s.channels; c++) {
                s.totals[c] += s.first_sums[row + c];
                s.totals[s.channels + c] += s.second_sums[row + c];
            }
    }
}

/* Leaves the sums over all rows in the first share's totals. */
static void add_all(const struct mn_call *call, const struct scratch *first) {
    repeat(first, first->centre);
    divide_rows(call, add_share);
    for (int share = 1; share < share_count(call->op, call->threads); share++) {
        const double *totals = scratch_of(call, share).totals;
        for (int64_t i = 0; i < 2 * first->channels; i++) first->totals[i] += totals[i];
    }
}

static double gain_of(const struct mn_call *call, int64_t c, double variance) {
    return (call->in[MN_W] ? call->in[MN_W][c] : 1) / sqrt(variance + call->op->epsilon);
}

static void normalize_line(const struct mn_call *call, const struct scratch *s, int64_t first,
                           int64_t count) {
    const float *x = call->in[MN_X] + first, *centre = s->centre, *gain = s->gain,
                *shift = s->shift;
    const float *residual = call->in[MN_RESIDUAL] ? call->in[MN_RESIDUAL] + first : NULL;
    float *restrict y = call->out[MN_Y] + first, floor = call->op->relu ? 0 : -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        float value = (x[i] - centre[i]) * gain[i] + shift[i];
        if (residual) value += residual[i];
        y[i] = value < floor ? floor : value;
    }
}

static void normalize_share(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    struct scratch s = scratch_of(call, share.index);
    for (int64_t at = share.first * s.channels, end = share.end * s.channels; at < end;
         at += s.width)
        normalize_line(call, &s, at, MN_MIN(s.width, end - at));
}

static void forward(const struct mn_call *call) {
    struct scratch s = scratch_of(call, 0);
    /* Sums about a rough mean, so that the variance does not vanish in a subtraction. */
    int64_t samples = MN_MIN(s.rows, CENTRE_SAMPLES);
    memset(s.centre, 0, s.channels * sizeof(float));
    for (int64_t i = 0; i < samples; i++) {
        const float *row = call->in[MN_X] + (i * s.rows / samples) * s.channels;
        for (int64_t c = 0; c < s.channels; c++) s.centre[c] += row[c] / (float)samples;
    }
    add_all(call, &s);
    for (int64_t c = 0; c < s.channels; c++) {
        double offset = s.totals[c] / (double)s.rows;
        double variance = s.totals[s.channels + c] / (double)s.rows - offset * offset;
        if (variance < 0) variance = 0;
        s.centre[c] = (float)(s.centre[c] + offset);
        s.gain[c] = (float)gain_of(call, c, variance);
        s.shift[c] = call->in[MN_BIAS] ? call->in[MN_BIAS][c] : 0;
        call->out[MN_MEAN][c] = s.centre[c];
        call->out[MN_VARIANCE][c] = (float)variance;
    }
    repeat(&s, s.centre), repeat(&s, s.gain), repeat(&s, s.shift);
    divide_rows(call, normalize_share);
}

static void gradient_line(const struct mn_call *call, const struct scratch *s, int64_t first,
                          int64_t count) {
    const float *x = call->in[MN_X] + first, *dy = call->in[MN_DY] + first;
    float *restrict passed =
        call->out[MN_RESIDUAL] ? call->out[MN_RESIDUAL] + first : s->first_sums;
    if (call->op->relu) {
        const float *y = call->in[MN_Y] + first;
        for (int64_t i = 0; i < count; i++) passed[i] = mn_apply(MN_SELECT, y[i] > 0, dy[i], 0);
    } else {
        memcpy(passed, dy, count * sizeof *dy);
    }
    if (!call->out[MN_X]) return;
    float *restrict dx = call->out[MN_X] + first;
    const float *centre = s->centre, *gain = s->gain, *slope = s->slope, *shift = s->shift;
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        dx[i] = passed[i] * gain[i] + (x[i] - centre[i]) * slope[i] + shift[i];
}

static void gradient_share(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    struct scratch s = scratch_of(call, share.index);
    for (int64_t at = share.first * s.channels, end = share.end * s.channels; at < end;
         at += s.width)
        gradient_line(call, &s, at, MN_MIN(s.width, end - at));
}

static void backward(const struct mn_call *call) {
    struct scratch s = scratch_of(call, 0);
    memcpy(s.centre, call->in[MN_MEAN], s.channels * sizeof(float));
    add_all(call, &s);
    for (int64_t c = 0; c < s.channels; c++) {
        double variance = call->in[MN_VARIANCE][c], gain = gain_of(call, c, variance);
        double deviation = sqrt(variance + call->op->epsilon);
        double dbias = s.totals[c], dw = s.totals[s.channels + c] / deviation;
        s.gain[c] = (float)gain;
        s.slope[c] = (float)(-gain * dw / deviation / (double)s.rows);
        s.shift[c] = (float)(-gain * dbias / (double)s.rows);
        if (call->out[MN_W]) call->out[MN_W][c] = (float)dw;
        if (call->out[MN_BIAS]) call->out[MN_BIAS][c] = (float)dbias;
    }
    repeat(&s, s.gain), repeat(&s, s.slope), repeat(&s, s.shift);
    divide_rows(call, gradient_share);
}

bool MN_FOR_ISA(mn_choose_batch_norm)(const struct mn_op *op, int threads,
                                      struct mn_kernel *kernel) {
    kernel->run = op->kind == MN_OP_BATCH_NORM ? forward : backward;
    kernel->workspace_bytes = share_count(op, threads) * bytes_per_share(op);
    return true;
}
