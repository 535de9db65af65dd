/* The input transform, a piece of one channel's row at a time. */
#include "kernels/cpu/simd/vector.h"

enum { PIECE = 256 };

/* `count` values from column s of row r of channel c of the record at `record`. */
static void read_piece(const struct mn_call *call, int64_t record, int64_t c, int64_t r, int64_t s,
                       int count, float *restrict values) {
    const struct mn_op *op = call->op;
    const int64_t *raw = op->in[MN_X].shape.dims, *strides = op->in[MN_MEAN].strides;
    int64_t at = ((record * raw[1] + c) * raw[2] + r) * raw[3] + s;
    const uint8_t *bytes = (const uint8_t *)call->in[MN_X];
    if (op->image.is_bytes)
        for (int i = 0; i < count; i++) values[i] = bytes[at + i];
    else
        memcpy(values, call->in[MN_X] + at, count * sizeof *values);
    if (call->in[MN_MEAN]) {
        const float *mean = call->in[MN_MEAN] + c * strides[0] + r * strides[1] + s * strides[2];
        for (int i = 0; i < count; i++) values[i] -= mean[i * strides[2]];
    }
    for (int i = 0; i < count; i++) values[i] *= op->image.scale;
}

static void cut_lines(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    const struct mn_shape *shape = &call->op->out[MN_Y].shape;
    int64_t channels = shape->dims[1], height = shape->dims[2], width = shape->dims[3];
    for (int64_t line = share.first; line < share.end; line++) {
        int64_t record = line / height;
        const int32_t *crop = (const int32_t *)call->in[MN_INDEX] + 3 * record;
        int64_t step = crop[2] ? -channels : channels;
        float *start = call->out[MN_Y] + (line * width + (crop[2] ? width - 1 : 0)) * channels;
        for (int64_t c = 0; c < channels; c++)
            for (int64_t w = 0; w < width; w += PIECE) {
                float values[PIECE], *y = start + c + w * step;
                int count = (int)MN_MIN(PIECE, width - w);
                read_piece(call, record, c, crop[0] + line % height, crop[1] + w, count,
                           step == 1 ? y : values);
                for (int i = 0; step != 1 && i < count; i++) y[i * step] = values[i];
            }
    }
}

static void run(const struct mn_call *call) {
    const struct mn_tensor *y = &call->op->out[MN_Y];
    mn_divide_pass(call, y, y->shape.dims[0] * y->shape.dims[2], cut_lines);
}

bool MN_FOR_ISA(mn_choose_image)(const struct mn_op *op, int threads, struct mn_kernel *kernel) {
    (void)op, (void)threads;
    kernel->run = run;
    return true;
}
