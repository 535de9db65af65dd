/* Ops that pick and move elements. */
#include "kernels/cuda/ops/ops.h"
#include "lib/base/memory.h"

enum { SCATTER_THREADS = 1 << 15 }; /* each reads every index, so more would only add work */

void mn_queue_pool(const struct mn_bound_op *bound) {
    const struct mn_op *op = bound->op;
    bool is_forward = op->kind == MN_OP_POOL;
    const struct mn_tensor *x = is_forward ? &op->in[MN_X] : &op->out[MN_X];
    const struct mn_tensor *y = is_forward ? &op->out[MN_Y] : &op->in[MN_DY];
    const struct mn_tensor *to = is_forward ? y : x;
    struct mn_pool_args args = {
        .step = bound->placement->step,
        .from = bound->in[is_forward ? MN_X : MN_DY],
        .to = bound->out[is_forward ? MN_Y : MN_X],
        .index = is_forward ? bound->out[MN_INDEX] : (float *)bound->in[MN_INDEX],
        .count = mn_element_count(to),
        .channels = mn_divisor_of(to->shape.dims[1]),
        .rows = mn_divisor_of(to->shape.dims[2]),
        .columns = mn_divisor_of(to->shape.dims[3]),
        .x_height = (int)x->shape.dims[2],
        .x_width = (int)x->shape.dims[3],
        .y_height = (int)y->shape.dims[2],
        .y_width = (int)y->shape.dims[3],
        .stencil = op->stencil,
        .pooling = op->pooling,
        .key = op->key,
    };
    if (is_forward)
        MN_LAUNCH(bound->gpu, bound->gpu->compute, pool, mn_threads(args.count), args);
    else
        MN_LAUNCH(bound->gpu, bound->gpu->compute, pool_gradient, mn_threads(args.count), args);
}

void mn_queue_top_k(const struct mn_bound_op *bound) {
    const int64_t *dims = bound->op->in[MN_X].shape.dims;
    struct mn_top_k_args args = {
        .x = bound->in[MN_X],
        .y = bound->out[MN_Y],
        .index = bound->out[MN_INDEX],
        .lines = (uint32_t)(dims[0] * dims[2]),
        .classes = (uint32_t)dims[1],
        .inner = (uint32_t)dims[2],
        .k = (uint32_t)bound->op->out[MN_Y].shape.dims[1],
    };
    MN_LAUNCH(bound->gpu, bound->gpu->compute, top_k, mn_threads(args.lines), args);
}

static struct mn_rows_args rows_args(const struct mn_bound_op *bound, const struct mn_tensor *table,
                                     const struct mn_tensor *rows) {
    return (struct mn_rows_args){
        .index = bound->in[MN_INDEX],
        .index_count = (uint32_t)rows->shape.dims[0],
        .width = mn_divisor_of(rows->shape.dims[1]),
        .range.limit = table->shape.dims[0],
    };
}

void mn_queue_gather(const struct mn_bound_op *bound) {
    const struct mn_tensor *y = &bound->op->out[MN_Y];
    struct mn_rows_args args = rows_args(bound, &bound->op->in[MN_X], y);
    args.from = bound->in[MN_X];
    args.to = bound->out[MN_Y];
    MN_LAUNCH(bound->gpu, bound->gpu->compute, gather, mn_threads(mn_element_count(y)), args);
}

void mn_queue_scatter(const struct mn_bound_op *bound) {
    struct mn_gpu *gpu = bound->gpu;
    const struct mn_tensor *table = &bound->op->out[MN_X];
    struct mn_rows_args args = rows_args(bound, table, &bound->op->in[MN_DY]);
    args.from = bound->in[MN_DY];
    args.to = bound->out[MN_X];
    args.owners =
        mn_divisor_of(MN_MIN(args.range.limit, mn_divide_up(SCATTER_THREADS, args.width.value)));
    if (!bound->op->accumulate)
        MN_CUDA(gpu,
                cudaMemsetAsync(args.to, 0, mn_element_count(table) * sizeof(float), gpu->compute));
    MN_LAUNCH(gpu, gpu->compute, scatter, mn_threads((size_t)args.owners.value * args.width.value),
              args);
}

void mn_queue_check(const struct mn_bound_op *bound) {
    struct mn_check_args args = {
        .index = bound->in[MN_INDEX],
        .count = mn_element_count(&bound->op->in[MN_INDEX]),
        .op_number = (uint32_t)bound->number,
        .range = bound->op->range,
        .fault = bound->placement->fault,
    };
    MN_LAUNCH(bound->gpu, bound->gpu->compute, check, mn_threads(args.count), args);
}

void mn_queue_image(const struct mn_bound_op *bound) {
    const struct mn_op *op = bound->op;
    const int64_t *raw = op->in[MN_X].shape.dims, *cut = op->out[MN_Y].shape.dims;
    struct mn_image_args args = {
        .x = bound->in[MN_X],
        .mean = bound->in[MN_MEAN],
        .crops = (const int32_t *)bound->in[MN_INDEX],
        .y = bound->out[MN_Y],
        .count = mn_element_count(&op->out[MN_Y]),
        .raw_height = (uint32_t)raw[2],
        .raw_width = (uint32_t)raw[3],
        .channels = mn_divisor_of(cut[1]),
        .rows = mn_divisor_of(cut[2]),
        .columns = mn_divisor_of(cut[3]),
        .is_bytes = op->image.is_bytes,
        .scale = op->image.scale,
    };
    for (int axis = 0; axis < 3; axis++)
        args.mean_strides[axis] = (uint32_t)op->in[MN_MEAN].strides[axis];
    MN_LAUNCH(bound->gpu, bound->gpu->compute, image, mn_threads(args.count), args);
}
