/* Pooling by Caffe's rules, which cuDNN's differ from. One thread to an element of the result. */
#pragma once

#include <float.h>

#include "kernels/cuda/kernels/common.cuh"
#include "kernels/pool_patch.h"

/* Calls visit(pixel, value) in row order. `x` is one channel of one image. */
template <typename Visit>
__device__ static inline void walk_patch(const mn_pool_args &args, const mn_patch &patch,
                                         const float *x, Visit visit) {
    for (int row = patch.top; row < patch.bottom; row++)
        for (int column = patch.left; column < patch.right; column++) {
            int pixel = row * args.x_width + column;
            visit(pixel, x[pixel * args.channels.value]);
        }
}

MN_KERNEL(pool, mn_pool_args) {
    uint32_t i = thread_number(), sample = i;
    if (i >= args.count) return;
    uint32_t channel = peel(sample, args.channels), column = peel(sample, args.columns);
    uint32_t row = peel(sample, args.rows);
    mn_patch patch = mn_pool_patch(&args.stencil, args.x_height, args.x_width, row, column);
    const float *x =
        args.from + sample * args.x_height * args.x_width * args.channels.value + channel;
    float total = 0, result = -FLT_MAX;
    int chosen = -1;
    walk_patch(args, patch, x, [&](int pixel, float value) {
        total += value;
        if (value > result) result = value, chosen = pixel;
    });
    if (args.pooling == MN_POOL_AVERAGE) result = total * patch.share;
    if (args.pooling == MN_POOL_STOCHASTIC) {
        float threshold = total * mn_draw(args.key, args.step->batch, i);
        total = result = 0, chosen = -1;
        walk_patch(args, patch, x, [&](int pixel, float value) {
            total += value;
            if (chosen < 0 && total >= threshold) result = value, chosen = pixel;
        });
    }
    args.to[i] = result;
    if (args.index) args.index[i] = (float)chosen;
}

/* The patches [first, end) on one axis that cover a position of the input. */
struct covering {
    int first, end;
};

__device__ static inline covering patches_over(const mn_stencil &stencil, int axis, int position,
                                               int patch_count) {
    int padded = position + stencil.pad[axis], stride = stencil.stride[axis];
    int first = padded < stencil.kernel[axis] ? 0 : (padded - stencil.kernel[axis]) / stride + 1;
    int end = padded / stride + 1;
    return {first, end < patch_count ? end : patch_count};
}

MN_KERNEL(pool_gradient, mn_pool_args) {
    uint32_t i = thread_number(), sample = i;
    if (i >= args.count) return;
    uint32_t channel = peel(sample, args.channels), column = peel(sample, args.columns);
    uint32_t row = peel(sample, args.rows);
    covering rows = patches_over(args.stencil, 0, row, args.y_height);
    covering columns = patches_over(args.stencil, 1, column, args.y_width);
    float total = 0, pixel = (float)(row * args.x_width + column);
    for (int r = rows.first; r < rows.end; r++)
        for (int c = columns.first; c < columns.end; c++) {
            uint32_t at =
                ((sample * args.y_height + r) * args.y_width + c) * args.channels.value + channel;
            if (args.pooling == MN_POOL_AVERAGE)
                total += args.from[at] *
                         mn_pool_patch(&args.stencil, args.x_height, args.x_width, r, c).share;
            else if (args.index[at] == pixel)
                total += args.from[at];
        }
    args.to[i] = total;
}
