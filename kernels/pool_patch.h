/* The part of the input that one output of pooling covers, by Caffe's rules. For C and CUDA. */
#pragma once

#include "kernels/op.h"

struct mn_patch {
    int top, bottom, left, right; /* clipped to the input; the ends are exclusive */
    float share;                  /* of each element in the average */
};

MN_ANY_DEVICE static inline struct mn_patch
mn_pool_patch(const struct mn_stencil *stencil, int height, int width, int row, int column) {
    struct mn_patch patch;
    patch.top = row * stencil->stride[0] - stencil->pad[0];
    patch.left = column * stencil->stride[1] - stencil->pad[1];
    patch.bottom = patch.top + stencil->kernel[0];
    patch.right = patch.left + stencil->kernel[1];
    if (patch.bottom > height + stencil->pad[0]) patch.bottom = height + stencil->pad[0];
    if (patch.right > width + stencil->pad[1]) patch.right = width + stencil->pad[1];
    float area = (float)(patch.bottom - patch.top) * (float)(patch.right - patch.left);
    patch.share = area > 0 ? 1 / area : 0;
    if (patch.top < 0) patch.top = 0;
    if (patch.left < 0) patch.left = 0;
    if (patch.bottom > height) patch.bottom = height;
    if (patch.right > width) patch.right = width;
    return patch;
}
