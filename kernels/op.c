#include "kernels/op.h"

const char *mn_op_name(enum mn_op_kind kind) {
    static const char *const names[MN_OP_KIND_COUNT] = {
        [MN_OP_MAP] = "map",
        [MN_OP_SUM] = "sum",
        [MN_OP_GEMM] = "matrix product",
        [MN_OP_CONVOLUTION] = "convolution",
        [MN_OP_CONVOLUTION_DATA_GRADIENT] = "convolution data gradient",
        [MN_OP_CONVOLUTION_WEIGHT_GRADIENT] = "convolution weight gradient",
        [MN_OP_POOL] = "pooling",
        [MN_OP_POOL_GRADIENT] = "pooling gradient",
        [MN_OP_LRN] = "LRN",
        [MN_OP_LRN_GRADIENT] = "LRN gradient",
        [MN_OP_BATCH_NORM] = "batch norm",
        [MN_OP_BATCH_NORM_GRADIENT] = "batch norm gradient",
        [MN_OP_SOFTMAX] = "softmax",
        [MN_OP_TOP_K] = "top k",
        [MN_OP_GATHER] = "gather",
        [MN_OP_SCATTER] = "scatter",
        [MN_OP_CHECK] = "index check",
        [MN_OP_IMAGE] = "input transform",
        [MN_OP_GRADIENT_READY] = "gradient ready",
    };
    return names[kind];
}

struct mn_convolution_shapes mn_convolution_shapes(const struct mn_op *op) {
    return (struct mn_convolution_shapes){
        .x = &(op->kind == MN_OP_CONVOLUTION_DATA_GRADIENT ? op->out : op->in)[MN_X].shape,
        .w = &(op->kind == MN_OP_CONVOLUTION_WEIGHT_GRADIENT ? op->out : op->in)[MN_W].shape,
        .y = op->kind == MN_OP_CONVOLUTION ? &op->out[MN_Y].shape : &op->in[MN_DY].shape,
    };
}
