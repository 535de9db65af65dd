#include "worker/engine/net/operators.h"

#include <assert.h>

/* Gives axes of size 1 the strides that a matrix library expects. */
static bool has_rows(struct mn_tensor *matrix) {
    const int64_t *dims = matrix->shape.dims;
    if (dims[1] > 1 && matrix->strides[1] != 1) return false;
    if (dims[0] > 1 && matrix->strides[0] < dims[1]) return false;
    matrix->strides[1] = 1;
    if (dims[0] == 1) matrix->strides[0] = dims[1];
    return true;
}

static struct mn_tensor transposed(struct mn_tensor matrix) {
    return mn_swap_axes(matrix, 0, 1);
}

static struct mn_tensor as_matrix(struct mn_graph *graph, struct mn_tensor x) {
    struct mn_tensor columns = transposed(x);
    if (has_rows(&x)) return x;
    return has_rows(&columns) ? transposed(columns) : mn_row_major(graph, x);
}

static struct mn_op product_op(struct mn_graph *graph, struct mn_tensor y, struct mn_tensor x,
                               struct mn_tensor w) {
    struct mn_op op = {.kind = MN_OP_GEMM, .out[MN_Y] = y};
    op.in[MN_X] = as_matrix(graph, x);
    op.in[MN_W] = as_matrix(graph, w);
    return op;
}

struct mn_tensor mn_product(struct mn_graph *graph, struct mn_tensor x, struct mn_tensor w,
                            struct mn_tensor bias) {
    struct mn_tensor y = mn_new_tensor(graph, MN_SHAPE(x.shape.dims[0], w.shape.dims[1]));
    struct mn_op op = product_op(graph, y, x, w);
    op.in[MN_BIAS] = mn_row_major(graph, bias);
    mn_graph_emit(graph, &op);
    return y;
}

void mn_store_product(struct mn_graph *graph, struct mn_tensor to, struct mn_tensor x,
                      struct mn_tensor w, bool accumulate) {
    if (mn_graph_failed(graph)) return;
    struct mn_tensor columns = transposed(to);
    bool by_rows = has_rows(&to), by_columns = has_rows(&columns);
    assert(by_rows || by_columns);
    struct mn_op op = by_rows ? product_op(graph, to, x, w)
                              : product_op(graph, columns, transposed(w), transposed(x));
    op.accumulate = accumulate;
    mn_graph_emit(graph, &op);
}

static struct mn_tensor new_image(struct mn_graph *graph, struct mn_shape shape) {
    struct mn_error unused;
    if (mn_check_size(&shape, &unused) != MN_OK) return mn_new_tensor(graph, shape); /* fails */
    return mn_new_buffer(graph, MN_BUFFER_SCRATCH, mn_tensor_channels_last(&shape));
}

struct mn_tensor mn_convolve(struct mn_graph *graph, struct mn_tensor x, struct mn_tensor w,
                             struct mn_tensor bias, const struct mn_stencil *stencil,
                             struct mn_shape shape) {
    struct mn_op op = {.kind = MN_OP_CONVOLUTION, .stencil = *stencil};
    op.in[MN_X] = mn_channels_last(graph, x);
    op.in[MN_W] = mn_row_major(graph, w);
    op.in[MN_BIAS] = mn_row_major(graph, bias);
    op.out[MN_Y] = new_image(graph, shape);
    mn_graph_emit(graph, &op);
    return op.out[MN_Y];
}

struct mn_tensor mn_deconvolve(struct mn_graph *graph, struct mn_tensor x, struct mn_tensor w,
                               const struct mn_stencil *stencil, struct mn_shape shape) {
    struct mn_op op = {.kind = MN_OP_CONVOLUTION_DATA_GRADIENT, .stencil = *stencil};
    op.in[MN_DY] = mn_channels_last(graph, x);
    op.in[MN_W] = mn_row_major(graph, w);
    op.out[MN_X] = new_image(graph, shape);
    mn_graph_emit(graph, &op);
    return op.out[MN_X];
}

struct mn_picked mn_pool(struct mn_graph *graph, struct mn_tensor x, enum mn_pooling pooling,
                         const struct mn_stencil *stencil, struct mn_shape shape, uint64_t key) {
    struct mn_op op = {.kind = MN_OP_POOL, .stencil = *stencil, .pooling = pooling, .key = key};
    op.in[MN_X] = mn_channels_last(graph, x);
    op.out[MN_Y] = new_image(graph, shape);
    if (pooling != MN_POOL_AVERAGE) op.out[MN_INDEX] = mn_detach(new_image(graph, shape));
    if (pooling != MN_POOL_AVERAGE && mn_shape_span(&x.shape, 2, 4) > MN_LARGEST_EXACT_INDEX)
        mn_error_set(&graph->error, MN_EINVAL, "cannot pool %s: the limit is %d pixels an image",
                     mn_shape_text(&x.shape).text, MN_LARGEST_EXACT_INDEX);
    mn_graph_emit(graph, &op);
    return (struct mn_picked){op.out[MN_Y], op.out[MN_INDEX]};
}

/* A dense x as [outer, the axis, inner], in the order of its memory. */
static struct mn_tensor around_axis(struct mn_tensor x, int axis) {
    int64_t outer = 1, inner = 1;
    for (int other = 0; other < x.shape.rank; other++)
        if (other != axis)
            *(x.strides[other] < x.strides[axis] ? &inner : &outer) *= x.shape.dims[other];
    return mn_reinterpret(x, MN_SHAPE(outer, x.shape.dims[axis], inner));
}

struct mn_picked mn_top_k(struct mn_graph *graph, struct mn_tensor x, int axis, int64_t k) {
    struct mn_shape shape = x.shape;
    shape.dims[axis] = k;
    struct mn_picked top;
    top.values = mn_detach(mn_new_tensor(graph, shape));
    top.indexes = mn_detach(mn_new_tensor(graph, shape));
    int64_t outer = (int64_t)mn_shape_span(&shape, 0, axis);
    int64_t inner = (int64_t)mn_shape_span(&shape, axis + 1, shape.rank);
    struct mn_op op = {.kind = MN_OP_TOP_K};
    op.in[MN_X] = mn_reinterpret(mn_row_major(graph, mn_detach(x)),
                                 MN_SHAPE(outer, x.shape.dims[axis], inner));
    op.out[MN_Y] = mn_reinterpret(top.values, MN_SHAPE(outer, k, inner));
    op.out[MN_INDEX] = mn_reinterpret(top.indexes, MN_SHAPE(outer, k, inner));
    mn_graph_emit(graph, &op);
    return top;
}

/* Sets an op's X and Y, as [rows, channels], and returns Y in the shape of x. */
static struct mn_tensor across_channels(struct mn_graph *graph, struct mn_op *op,
                                        struct mn_tensor x) {
    int64_t channels = x.shape.rank > 1 ? x.shape.dims[1] : 1;
    struct mn_shape matrix = MN_SHAPE((int64_t)mn_shape_count(&x.shape) / channels, channels);
    struct mn_tensor y = new_image(graph, x.shape);
    op->in[MN_X] = mn_reinterpret(mn_channels_last(graph, x), matrix);
    op->out[MN_Y] = mn_reinterpret(y, matrix);
    return y;
}

struct mn_tensor mn_lrn(struct mn_graph *graph, struct mn_tensor x, struct mn_lrn lrn) {
    struct mn_op op = {.kind = MN_OP_LRN, .lrn = lrn};
    struct mn_tensor y = across_channels(graph, &op, x);
    mn_graph_emit(graph, &op);
    return y;
}

struct mn_normalized mn_batch_norm(struct mn_graph *graph, struct mn_tensor x, float epsilon) {
    struct mn_op op = {.kind = MN_OP_BATCH_NORM, .epsilon = epsilon};
    struct mn_tensor y = across_channels(graph, &op, x);
    struct mn_shape channels = MN_SHAPE(op.in[MN_X].shape.dims[1]);
    op.out[MN_MEAN] = mn_detach(mn_new_tensor(graph, channels));
    op.out[MN_VARIANCE] = mn_detach(mn_new_tensor(graph, channels));
    mn_graph_emit(graph, &op);
    return (struct mn_normalized){y, op.out[MN_MEAN], op.out[MN_VARIANCE]};
}

struct mn_tensor mn_softmax(struct mn_graph *graph, struct mn_tensor x, int axis) {
    x = mn_dense(graph, x);
    struct mn_tensor layout = x;
    layout.offset = 0, layout.detached = false;
    struct mn_tensor y = mn_new_buffer(graph, MN_BUFFER_SCRATCH, layout);
    struct mn_op op = {.kind = MN_OP_SOFTMAX};
    op.in[MN_X] = around_axis(x, axis);
    op.out[MN_Y] = around_axis(y, axis);
    mn_graph_emit(graph, &op);
    return y;
}

struct mn_tensor mn_gather(struct mn_graph *graph, struct mn_tensor x, struct mn_tensor indexes) {
    int64_t count = (int64_t)mn_shape_count(&indexes.shape);
    struct mn_op op = {.kind = MN_OP_GATHER};
    op.in[MN_X] = mn_row_major(graph, x);
    op.in[MN_INDEX] = mn_reinterpret(mn_row_major(graph, mn_detach(indexes)), MN_SHAPE(count));
    op.out[MN_Y] = mn_new_tensor(graph, MN_SHAPE(count, x.shape.dims[1]));
    mn_graph_emit(graph, &op);
    return op.out[MN_Y];
}
