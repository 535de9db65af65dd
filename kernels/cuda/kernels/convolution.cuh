/* What comes before and after a library's product, and a convolution for when cuDNN has none. */
#pragma once

#include "kernels/cuda/kernels/common.cuh"

__device__ static inline float read_number(const void *data, bool is_bf16, uint32_t index) {
    if (!is_bf16) return ((const float *)data)[index];
    uint32_t bits = (uint32_t)((const uint16_t *)data)[index] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

MN_KERNEL(convert, mn_convert_args) {
    uint32_t i = thread_number(), outer = i;
    if (i >= args.count) return;
    uint32_t row = peel(outer, args.rows), column = peel(outer, args.columns);
    uint32_t source = (outer * args.rows.value + row) * args.columns.value + column;
    float value = read_number(args.from, args.from_bf16, source);
    if (args.to_bf16)
        ((uint16_t *)args.to)[i] = mn_bf16_encode(value);
    else
        ((float *)args.to)[i] = value;
}

/* Through shared memory, so that both the reads and the writes are of neighbours. */
MN_KERNEL(transpose, mn_transpose_args) {
    __shared__ float tile[MN_TILE][MN_TILE + 1];
    uint32_t outer = blockIdx.x, left = peel(outer, args.column_tiles) * MN_TILE;
    uint32_t top = peel(outer, args.row_tiles) * MN_TILE, base = outer * args.rows * args.columns;
    uint32_t lane = threadIdx.x % MN_TILE;
    for (uint32_t line = threadIdx.x / MN_TILE; line < MN_TILE; line += MN_THREADS / MN_TILE)
        if (top + line < args.rows && left + lane < args.columns)
            tile[line][lane] = args.from[base + (top + line) * args.columns + left + lane];
    __syncthreads();
    for (uint32_t line = threadIdx.x / MN_TILE; line < MN_TILE; line += MN_THREADS / MN_TILE) {
        if (left + line >= args.columns || top + lane >= args.rows) continue;
        float *out = args.to + base + (left + line) * args.rows + top + lane;
        *out = args.accumulate ? *out + tile[lane][line] : tile[lane][line];
    }
}

MN_KERNEL(epilogue, mn_epilogue_args) {
    uint32_t i = thread_number(), row = i;
    if (i >= args.count) return;
    uint32_t column = peel(row, args.columns);
    float *y = args.y + row * args.row_stride + column;
    float value = args.product ? read_number(args.product, args.is_bf16, i) : *y;
    if (args.accumulate) value += *y;
    if (args.bias) value += args.bias[column];
    *y = args.relu ? mn_apply(MN_RELU, value, 0, 0) : value;
}

/* Takes the kernel's `tap` at `pixel` of the output to the input's pixel, or (`backward`) from the
 * input to the output. Pixels are counted over the batch. Returns -1 where there is none. */
__device__ static inline int pixel_across(const mn_direct_convolution_args &args, int pixel,
                                          int tap, bool backward) {
    const int *from = backward ? args.x_dims : args.y_dims;
    const int *to = backward ? args.y_dims : args.x_dims;
    int found = 0, span = 1;
    for (int axis = 4; axis >= 2; axis--) {
        int64_t at = pixel % from[axis], stride = args.stencil.stride[axis - 2];
        int64_t shift = (int64_t)(tap % args.w_dims[axis]) * args.stencil.dilation[axis - 2] -
                        args.stencil.pad[axis - 2];
        if (backward && (at - shift) % stride != 0) return -1;
        at = backward ? (at - shift) / stride : at * stride + shift;
        if (at < 0 || at >= to[axis]) return -1;
        found += (int)at * span;
        span *= to[axis];
        pixel /= from[axis];
        tap /= args.w_dims[axis];
    }
    return pixel * span + found;
}

MN_KERNEL(direct_convolution, mn_direct_convolution_args) {
    if (thread_number() >= args.count) return;
    int i = (int)thread_number(), inputs = args.x_dims[1], outputs = args.y_dims[1];
    int group_inputs = args.w_dims[1], group_outputs = outputs / args.stencil.groups;
    int taps = args.w_dims[2] * args.w_dims[3] * args.w_dims[4];
    double total = args.accumulate ? args.out[i] : 0;
    if (args.target == MN_W) {
        int o = i / taps / group_inputs;
        int c = o / group_outputs * group_inputs + i / taps % group_inputs;
        int pixels = args.y_dims[0] * args.y_dims[2] * args.y_dims[3] * args.y_dims[4];
        for (int pixel = 0; pixel < pixels; pixel++) {
            int source = pixel_across(args, pixel, i % taps, false);
            if (source >= 0) total += args.dy[pixel * outputs + o] * args.x[source * inputs + c];
        }
    } else if (args.target == MN_Y) {
        int o = i % outputs, first = o / group_outputs * group_inputs;
        for (int tap = 0; tap < taps; tap++) {
            int source = pixel_across(args, i / outputs, tap, false);
            for (int c = 0; source >= 0 && c < group_inputs; c++)
                total += args.x[source * inputs + first + c] *
                         args.w[(o * group_inputs + c) * taps + tap];
        }
    } else {
        int c = i % group_inputs, first = i % inputs / group_inputs * group_outputs;
        for (int tap = 0; tap < taps; tap++) {
            int pixel = pixel_across(args, i / inputs, tap, true);
            for (int o = first; pixel >= 0 && o < first + group_outputs; o++)
                total += args.dy[pixel * outputs + o] * args.w[(o * group_inputs + c) * taps + tap];
        }
    }
    args.out[i] = (float)total;
}
