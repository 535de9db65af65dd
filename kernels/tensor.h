/* A tensor is a strided view of one of a program's buffers. Its shape is in Caffe's order
 * (N, C, spatial...) whatever the layout: the layout is in the strides. */
#pragma once

#include "lib/base/shape.h"

/* Elements are floats unless an op says otherwise. A view has fewer than 2^31 elements, and so has
 * its buffer. The stride of an axis of size 1 means nothing. */
struct mn_tensor {
    uint32_t buffer; /* an index into the program's buffers; 0 means that the operand is absent */
    bool detached;   /* for the planner alone: no gradient flows back through this view */
    int64_t offset;  /* in elements, as are the strides, which are never negative */
    struct mn_shape shape;
    int64_t strides[MN_MAX_RANK];
};

/* Dense views, of no buffer yet. Channels-last moves axis 1 innermost (NHWC, NDHWC). */
struct mn_tensor mn_tensor_row_major(const struct mn_shape *shape);
struct mn_tensor mn_tensor_channels_last(const struct mn_shape *shape);

/* Whether shapes and strides agree; buffers and offsets may differ. */
bool mn_tensor_same_layout(const struct mn_tensor *a, const struct mn_tensor *b);
bool mn_tensor_same_view(const struct mn_tensor *a, const struct mn_tensor *b);

/* The elements that it shows, each counted once however it is broadcast. */
size_t mn_tensor_distinct_count(const struct mn_tensor *tensor);

/* Lists the axes from the largest stride to the smallest. */
void mn_tensor_axis_order(const struct mn_tensor *tensor, int order[MN_MAX_RANK]);

/* Where the element that is number `index` in row-major order lies, counted from `offset`. */
int64_t mn_tensor_locate(const struct mn_tensor *tensor, int64_t index);
