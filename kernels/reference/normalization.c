/* LRN, batch norm and softmax. */
#include "kernels/reference/reference.h"
#include "lib/base/memory.h"

/* The elements [first, end) of the same row that lie within the LRN neighbourhood of element i. */
struct neighbours {
    int64_t first, end;
};

static struct neighbours neighbours_of(const struct mn_op *op, int64_t i) {
    int64_t channels = op->in[MN_X].shape.dims[1], row = i - i % channels, half = op->lrn.size / 2;
    return (struct neighbours){MN_MAX(row, i - half), MN_MIN(row + channels, i + half + 1)};
}

static double lrn_base(const struct mn_call *call, int64_t i) {
    struct neighbours near = neighbours_of(call->op, i);
    double total = 0;
    for (int64_t j = near.first; j < near.end; j++) total += pow(call->in[MN_X][j], 2.0);
    return call->op->lrn.k + call->op->lrn.alpha * total / call->op->lrn.size;
}

void mn_reference_lrn(const struct mn_call *call) {
    int64_t count = (int64_t)mn_shape_count(&call->op->in[MN_X].shape);
    for (int64_t i = 0; i < count; i++)
        call->out[MN_Y][i] = call->in[MN_X][i] * pow(lrn_base(call, i), -call->op->lrn.beta);
}

void mn_reference_lrn_gradient(const struct mn_call *call) {
    const struct mn_lrn *lrn = &call->op->lrn;
    const float *x = call->in[MN_X], *y = call->in[MN_Y], *dy = call->in[MN_DY];
    int64_t count = (int64_t)mn_shape_count(&call->op->in[MN_X].shape);
    for (int64_t i = 0; i < count; i++) {
        struct neighbours near = neighbours_of(call->op, i);
        double total = 0;
        for (int64_t j = near.first; j < near.end; j++) total += dy[j] * y[j] / lrn_base(call, j);
        call->out[MN_X][i] = dy[i] * pow(lrn_base(call, i), -lrn->beta) -
                             2.0 * lrn->alpha * lrn->beta / lrn->size * x[i] * total;
    }
}

void mn_reference_batch_norm(const struct mn_call *call) {
    const struct mn_op *op = call->op;
    int64_t rows = op->in[MN_X].shape.dims[0], channels = op->in[MN_X].shape.dims[1];
    const float *x = call->in[MN_X];
    for (int64_t c = 0; c < channels; c++) {
        double mean = 0, variance = 0;
        for (int64_t r = 0; r < rows; r++) mean += x[r * channels + c] / (double)rows;
        for (int64_t r = 0; r < rows; r++) variance += pow(x[r * channels + c] - mean, 2) / rows;
        call->out[MN_MEAN][c] = (float)mean;
        call->out[MN_VARIANCE][c] = (float)variance;
        for (int64_t i = c; i < rows * channels; i += channels) {
            double y = (x[i] - mean) / sqrt(variance + op->epsilon);
            if (call->in[MN_W]) y *= call->in[MN_W][c];
            if (call->in[MN_BIAS]) y += call->in[MN_BIAS][c];
            if (call->in[MN_RESIDUAL]) y += call->in[MN_RESIDUAL][i];
            call->out[MN_Y][i] = op->relu && y < 0 ? 0 : (float)y;
        }
    }
}

static float gradient_before_relu(const struct mn_call *call, int64_t i) {
    return !call->op->relu || call->in[MN_Y][i] > 0 ? call->in[MN_DY][i] : 0;
}

void mn_reference_batch_norm_gradient(const struct mn_call *call) {
    const struct mn_op *op = call->op;
    int64_t rows = op->in[MN_X].shape.dims[0], channels = op->in[MN_X].shape.dims[1];
    const float *x = call->in[MN_X];
    for (int64_t c = 0; c < channels; c++) {
        double mean = call->in[MN_MEAN][c], dw = 0, dbias = 0;
        double deviation = sqrt((double)call->in[MN_VARIANCE][c] + op->epsilon);
        for (int64_t i = c; i < rows * channels; i += channels) {
            dbias += gradient_before_relu(call, i);
            dw += gradient_before_relu(call, i) * (x[i] - mean) / deviation;
        }
        if (call->out[MN_W]) call->out[MN_W][c] = (float)dw;
        if (call->out[MN_BIAS]) call->out[MN_BIAS][c] = (float)dbias;
        double gain = (call->in[MN_W] ? call->in[MN_W][c] : 1) / deviation;
        for (int64_t i = c; i < rows * channels; i += channels) {
            float dy = gradient_before_relu(call, i);
            if (call->out[MN_RESIDUAL]) call->out[MN_RESIDUAL][i] = dy;
            if (call->out[MN_X])
                call->out[MN_X][i] = gain * (dy - (dbias + dw * (x[i] - mean) / deviation) / rows);
        }
    }
}

void mn_reference_softmax(const struct mn_call *call) {
    const int64_t *dims = call->op->in[MN_X].shape.dims;
    int64_t classes = dims[1], inner = dims[2];
    for (int64_t line = 0; line < dims[0] * inner; line++) {
        int64_t first = line / inner * classes * inner + line % inner;
        const float *x = call->in[MN_X] + first;
        double largest = x[0], total = 0;
        for (int64_t c = 0; c < classes; c++) largest = fmax(largest, x[c * inner]);
        for (int64_t c = 0; c < classes; c++) total += exp(x[c * inner] - largest);
        for (int64_t c = 0; c < classes; c++)
            call->out[MN_Y][first + c * inner] = exp(x[c * inner] - largest) / total;
    }
}
