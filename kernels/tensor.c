#include "kernels/tensor.h"

struct mn_tensor mn_tensor_row_major(const struct mn_shape *shape) {
    struct mn_tensor tensor = {.shape = *shape};
    for (int axis = 0; axis < shape->rank; axis++)
        tensor.strides[axis] = (int64_t)mn_shape_span(shape, axis + 1, shape->rank);
    return tensor;
}

struct mn_tensor mn_tensor_channels_last(const struct mn_shape *shape) {
    struct mn_tensor tensor = mn_tensor_row_major(shape);
    if (shape->rank < 3) return tensor;
    tensor.strides[1] = 1;
    for (int axis = 2; axis < shape->rank; axis++) tensor.strides[axis] *= shape->dims[1];
    return tensor;
}

bool mn_tensor_same_layout(const struct mn_tensor *a, const struct mn_tensor *b) {
    if (!mn_shape_equal(&a->shape, &b->shape)) return false;
    for (int axis = 0; axis < a->shape.rank; axis++)
        if (a->shape.dims[axis] > 1 && a->strides[axis] != b->strides[axis]) return false;
    return true;
}

bool mn_tensor_same_view(const struct mn_tensor *a, const struct mn_tensor *b) {
    return a->buffer == b->buffer && a->offset == b->offset && mn_tensor_same_layout(a, b);
}

size_t mn_tensor_distinct_count(const struct mn_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        if (tensor->strides[axis]) count *= (size_t)tensor->shape.dims[axis];
    return count;
}

void mn_tensor_axis_order(const struct mn_tensor *tensor, int order[MN_MAX_RANK]) {
    for (int axis = 0; axis < tensor->shape.rank; axis++) {
        int place = axis;
        for (; place > 0 && tensor->strides[order[place - 1]] < tensor->strides[axis]; place--)
            order[place] = order[place - 1];
        order[place] = axis;
    }
}

int64_t mn_tensor_locate(const struct mn_tensor *tensor, int64_t index) {
    int64_t position = 0;
    for (int axis = tensor->shape.rank - 1; axis >= 0; axis--) {
        position += index % tensor->shape.dims[axis] * tensor->strides[axis];
        index /= tensor->shape.dims[axis];
    }
    return position;
}
