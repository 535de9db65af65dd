/* Ops that pick and move elements. */
#include <string.h>

#include "kernels/reference/reference.h"

void mn_reference_top_k(const struct mn_call *call) {
    const int64_t *dims = call->op->in[MN_X].shape.dims;
    int64_t classes = dims[1], inner = dims[2], k = call->op->out[MN_Y].shape.dims[1];
    for (int64_t line = 0; line < dims[0] * inner; line++) {
        const float *x = call->in[MN_X] + line / inner * classes * inner + line % inner;
        int64_t first = line / inner * k * inner + line % inner;
        float *y = call->out[MN_Y] + first, *index = call->out[MN_INDEX] + first;
        for (int64_t c = 0; c < classes; c++) {
            int64_t place = c < k ? c : k;
            for (; place > 0 && x[c * inner] >= y[(place - 1) * inner]; place--) {
                if (place == k) continue;
                y[place * inner] = y[(place - 1) * inner];
                index[place * inner] = index[(place - 1) * inner];
            }
            if (place == k) continue;
            y[place * inner] = x[c * inner];
            index[place * inner] = (float)c;
        }
    }
}

void mn_reference_gather(const struct mn_call *call) {
    const int64_t *dims = call->op->out[MN_Y].shape.dims;
    struct mn_index_range range = {.limit = call->op->in[MN_X].shape.dims[0]};
    size_t row_bytes = (size_t)dims[1] * sizeof(float);
    for (int64_t i = 0; i < dims[0]; i++) {
        float index = call->in[MN_INDEX][i], *row = call->out[MN_Y] + i * dims[1];
        if (mn_index_is_valid(&range, index))
            memcpy(row, call->in[MN_X] + (int64_t)index * dims[1], row_bytes);
        else
            memset(row, 0, row_bytes);
    }
}

void mn_reference_scatter(const struct mn_call *call) {
    const int64_t *dims = call->op->in[MN_DY].shape.dims;
    const struct mn_shape *table = &call->op->out[MN_X].shape;
    struct mn_index_range range = {.limit = table->dims[0]};
    if (!call->op->accumulate) memset(call->out[MN_X], 0, mn_shape_count(table) * sizeof(float));
    for (int64_t i = 0, width = dims[1]; i < dims[0]; i++) {
        if (!mn_index_is_valid(&range, call->in[MN_INDEX][i])) continue;
        float *row = call->out[MN_X] + (int64_t)call->in[MN_INDEX][i] * width;
        const float *dy = call->in[MN_DY] + i * width;
#pragma omp simd
        for (int64_t j = 0; j < width; j++) row[j] += dy[j];
    }
}

void mn_reference_check(const struct mn_call *call) {
    for (int64_t i = 0; i < call->op->in[MN_INDEX].shape.dims[0]; i++)
        if (!mn_index_is_valid(&call->op->range, call->in[MN_INDEX][i])) {
            *call->fault = (struct mn_fault){call->op, call->in[MN_INDEX][i]};
            return;
        }
}

void mn_reference_image(const struct mn_call *call) {
    const struct mn_op *op = call->op;
    const int64_t *raw = op->in[MN_X].shape.dims, *cut = op->out[MN_Y].shape.dims;
    const int64_t *mean_strides = op->in[MN_MEAN].strides;
    int64_t count = (int64_t)mn_shape_count(&op->out[MN_Y].shape);
    for (int64_t i = 0; i < count; i++) {
        int64_t c = i % cut[1], w = i / cut[1] % cut[3], line = i / cut[1] / cut[3];
        int64_t n = line / cut[2];
        const int32_t *crop = (const int32_t *)call->in[MN_INDEX] + 3 * n;
        int64_t r = crop[0] + line % cut[2], s = crop[1] + (crop[2] ? cut[3] - 1 - w : w);
        int64_t at = ((n * raw[1] + c) * raw[2] + r) * raw[3] + s;
        float value =
            op->image.is_bytes ? (float)((const uint8_t *)call->in[MN_X])[at] : call->in[MN_X][at];
        if (call->in[MN_MEAN])
            value -=
                call->in[MN_MEAN][c * mean_strides[0] + r * mean_strides[1] + s * mean_strides[2]];
        call->out[MN_Y][i] = value * op->image.scale;
    }
}
