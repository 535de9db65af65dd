/* Softmax, LRN and batch norm. Where cuDNN computes the op it is the first candidate, and our own
 * kernels are the second. */
#include <stdlib.h>

#include "kernels/cuda/ops/ops.h"
#include "kernels/cuda/tuning.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum {
    CHANNEL_LANES = 32, /* a warp reads one line of the cache */
    TOTALS_LANES = 8,   /* leaves more threads to add up each channel's partial sums */
    LEAST_ROWS = 2 * MN_UNROLL,
};

static const float one = 1, zero = 0;

struct normalization {
    bool uses_cudnn;
    cudnnTensorDescriptor_t tensor, per_channel;
    cudnnLRNDescriptor_t lrn;
    float *ones, *zeros; /* for batch norm's absent operands */
};

void mn_release_normalization(void *state) {
    struct normalization *norm = state;
    if (norm->tensor) cudnnDestroyTensorDescriptor(norm->tensor);
    if (norm->per_channel) cudnnDestroyTensorDescriptor(norm->per_channel);
    if (norm->lrn) cudnnDestroyLRNDescriptor(norm->lrn);
    free(norm);
}

static void describe(struct mn_gpu *gpu, cudnnTensorDescriptor_t *out, cudnnTensorFormat_t format,
                     int64_t n, int64_t c, int64_t h) {
    if (MN_CUDNN(gpu, cudnnCreateTensorDescriptor(out)))
        MN_CUDNN(gpu, cudnnSetTensor4dDescriptor(*out, format, CUDNN_DATA_FLOAT, (int)n, (int)c,
                                                 (int)h, 1));
}

void mn_prepare_softmax(struct mn_bound_op *bound) {
    const int64_t *dims = bound->op->in[MN_X].shape.dims;
    struct normalization *norm = bound->state = mn_alloc(1, sizeof *norm);
    describe(bound->gpu, &norm->tensor, CUDNN_TENSOR_NCHW, dims[0], dims[1], dims[2]);
}

void mn_queue_softmax(const struct mn_bound_op *bound) {
    const struct normalization *norm = bound->state;
    MN_CUDNN(bound->gpu,
             cudnnSoftmaxForward(bound->gpu->cudnn, CUDNN_SOFTMAX_ACCURATE,
                                 CUDNN_SOFTMAX_MODE_CHANNEL, &one, norm->tensor, bound->in[MN_X],
                                 &zero, norm->tensor, bound->out[MN_Y]));
}

struct trial {
    const struct mn_bound_op *bound;
    mn_op_queuer *queue;
};

static bool select_candidate(void *context, int candidate) {
    struct normalization *norm = ((const struct trial *)context)->bound->state;
    norm->uses_cudnn = candidate == 0;
    return true;
}

static void queue_trial(void *context) {
    const struct trial *trial = context;
    trial->queue(trial->bound);
}

/* The rows become one channels-last image. */
static void offer_to_cudnn(struct mn_bound_op *bound, mn_op_queuer *queue, int size) {
    const struct mn_shape *shape = &bound->op->in[MN_X].shape;
    struct normalization *norm = bound->state;
    describe(bound->gpu, &norm->tensor, CUDNN_TENSOR_NHWC, 1, shape->dims[1], shape->dims[0]);
    struct mn_gpu_memory *memory = &bound->placement->memory;
    if (!mn_memory_check(memory) || !mn_memory_grow_workspace(memory, bound->workspace_bytes))
        return;
    char *problem = mn_format("%s of %s, window %d", mn_op_name(bound->op->kind),
                              mn_shape_text(shape).text, size);
    struct trial trial = {bound, queue};
    struct mn_contest contest = {problem, 2, select_candidate, queue_trial, &trial};
    if (!mn_tune(bound->gpu, &contest)) norm->uses_cudnn = false;
    free(problem);
}

void mn_prepare_lrn(struct mn_bound_op *bound) {
    const struct mn_lrn *lrn = &bound->op->lrn;
    struct normalization *norm = bound->state = mn_alloc(1, sizeof *norm);
    if (lrn->size > CUDNN_LRN_MAX_N || lrn->size > bound->op->in[MN_X].shape.dims[1] ||
        !(lrn->beta >= CUDNN_LRN_MIN_BETA && lrn->k >= CUDNN_LRN_MIN_K))
        return;
    /* cuDNN divides alpha by the size itself. */
    if (MN_CUDNN(bound->gpu, cudnnCreateLRNDescriptor(&norm->lrn)) &&
        MN_CUDNN(bound->gpu, cudnnSetLRNDescriptor(norm->lrn, (unsigned)lrn->size, lrn->alpha,
                                                   lrn->beta, lrn->k)))
        offer_to_cudnn(bound, mn_queue_lrn, lrn->size);
}

void mn_queue_lrn(const struct mn_bound_op *bound) {
    struct mn_gpu *gpu = bound->gpu;
    const struct normalization *norm = bound->state;
    bool is_forward = bound->op->kind == MN_OP_LRN;
    struct mn_lrn_args args = {
        .x = bound->in[MN_X],
        .y = bound->in[MN_Y],
        .dy = bound->in[MN_DY],
        .out = bound->out[is_forward ? MN_Y : MN_X],
        .count = mn_element_count(&bound->op->in[MN_X]),
        .channels = mn_divisor_of(bound->op->in[MN_X].shape.dims[1]),
        .lrn = bound->op->lrn,
    };
    cudnnTensorDescriptor_t all = norm->tensor;
    if (norm->uses_cudnn && is_forward)
        MN_CUDNN(gpu,
                 cudnnLRNCrossChannelForward(gpu->cudnn, norm->lrn, CUDNN_LRN_CROSS_CHANNEL_DIM1,
                                             &one, all, args.x, &zero, all, args.out));
    else if (norm->uses_cudnn)
        MN_CUDNN(gpu, cudnnLRNCrossChannelBackward(
                          gpu->cudnn, norm->lrn, CUDNN_LRN_CROSS_CHANNEL_DIM1, &one, all, args.y,
                          all, args.dy, all, args.x, &zero, all, args.out));
    else if (is_forward)
        MN_LAUNCH(gpu, gpu->compute, lrn, mn_threads(args.count), args);
    else
        MN_LAUNCH(gpu, gpu->compute, lrn_gradient, mn_threads(args.count), args);
}

static struct mn_batch_norm_args batch_norm_args(const struct mn_bound_op *bound) {
    const struct mn_op *op = bound->op;
    struct mn_batch_norm_args args = {
        .sums = (double *)bound->placement->memory.workspace,
        .rows = (uint32_t)op->in[MN_X].shape.dims[0],
        .channels = (uint32_t)op->in[MN_X].shape.dims[1],
        .epsilon = op->epsilon,
        .relu = op->relu,
        .is_gradient = op->kind == MN_OP_BATCH_NORM_GRADIENT,
    };
    memcpy(args.in, bound->in, sizeof args.in);
    memcpy(args.out, bound->out, sizeof args.out);
    args.lanes = mn_lanes_for(args.channels, CHANNEL_LANES);
    uint32_t shares = args.rows / (MN_THREADS / args.lanes * LEAST_ROWS);
    args.splits = MN_MAX(1, MN_MIN(shares, MN_FULL_GRID / mn_divide_up(args.channels, args.lanes)));
    return args;
}

/* In float32, cuDNN's batch norm takes in neither a residual nor a ReLU. It needs two rows for its
 * unbiased variance, and always makes the gradient of X. */
static bool cudnn_has_batch_norm(const struct mn_bound_op *bound) {
    const struct mn_op *op = bound->op;
    return !op->relu && !bound->in[MN_RESIDUAL] && !bound->out[MN_RESIDUAL] &&
           op->in[MN_X].shape.dims[0] > 1 && op->epsilon >= CUDNN_BN_MIN_EPSILON &&
           (op->kind == MN_OP_BATCH_NORM || bound->out[MN_X]);
}

void mn_prepare_batch_norm(struct mn_bound_op *bound) {
    struct mn_batch_norm_args args = batch_norm_args(bound);
    struct normalization *norm = bound->state = mn_alloc(1, sizeof *norm);
    bound->workspace_bytes = (size_t)(args.splits + 1) * 2 * args.channels * sizeof(double);
    if (!cudnn_has_batch_norm(bound)) return;
    float *ones = mn_alloc(args.channels, sizeof *ones);
    for (uint32_t c = 0; c < args.channels; c++) ones[c] = 1;
    norm->ones = mn_memory_copy(&bound->placement->memory, ones, args.channels * sizeof *ones);
    norm->zeros = mn_memory_new(&bound->placement->memory, args.channels * sizeof *ones);
    free(ones);
    describe(bound->gpu, &norm->per_channel, CUDNN_TENSOR_NCHW, 1, args.channels, 1);
    offer_to_cudnn(bound, mn_queue_batch_norm, 0);
}

/* With a factor of 1, cuDNN's running statistics are the batch's, but the variance is unbiased.
 * They are cleared first, since it multiplies what was there by 0. */
static void queue_cudnn_batch_norm(const struct mn_bound_op *bound,
                                   const struct mn_batch_norm_args *args) {
    struct mn_gpu *gpu = bound->gpu;
    const struct normalization *norm = bound->state;
    const float *scale = args->in[MN_W] ? args->in[MN_W] : norm->ones;
    cudnnTensorDescriptor_t all = norm->tensor;
    if (args->is_gradient) {
        float *spare = (float *)args->sums;
        MN_CUDNN(gpu, cudnnBatchNormalizationBackward(
                          gpu->cudnn, CUDNN_BATCHNORM_SPATIAL, &one, &zero, &one, &zero, all,
                          args->in[MN_X], all, args->in[MN_DY], all, args->out[MN_X],
                          norm->per_channel, scale, args->out[MN_W] ? args->out[MN_W] : spare,
                          args->out[MN_BIAS] ? args->out[MN_BIAS] : spare + args->channels,
                          args->epsilon, NULL, NULL));
        return;
    }
    for (int role = MN_MEAN; role <= MN_VARIANCE; role++)
        MN_CUDA(gpu,
                cudaMemsetAsync(args->out[role], 0, args->channels * sizeof(float), gpu->compute));
    MN_CUDNN(gpu, cudnnBatchNormalizationForwardTraining(
                      gpu->cudnn, CUDNN_BATCHNORM_SPATIAL, &one, &zero, all, args->in[MN_X], all,
                      args->out[MN_Y], norm->per_channel, scale,
                      args->in[MN_BIAS] ? args->in[MN_BIAS] : norm->zeros, 1.0, args->out[MN_MEAN],
                      args->out[MN_VARIANCE], args->epsilon, NULL, NULL));
    mn_queue_scaling(bound, args->out[MN_VARIANCE], args->channels, (float)(1 - 1.0 / args->rows));
}

void mn_queue_batch_norm(const struct mn_bound_op *bound) {
    struct mn_gpu *gpu = bound->gpu;
    struct mn_batch_norm_args args = batch_norm_args(bound), totals = args;
    if (((const struct normalization *)bound->state)->uses_cudnn) {
        queue_cudnn_batch_norm(bound, &args);
        return;
    }
    totals.lanes = MN_MIN(args.lanes, (uint32_t)TOTALS_LANES);
    dim3 grid = {mn_divide_up(args.channels, args.lanes), args.splits, 1};
    dim3 totals_grid = {mn_divide_up(args.channels, totals.lanes), 1, 1};
    MN_LAUNCH(gpu, gpu->compute, batch_norm_partials, grid, args);
    MN_LAUNCH(gpu, gpu->compute, batch_norm_totals, totals_grid, totals);
    if (!args.is_gradient)
        MN_LAUNCH(gpu, gpu->compute, batch_norm, grid, args);
    else if (args.out[MN_X] || args.out[MN_RESIDUAL])
        MN_LAUNCH(gpu, gpu->compute, batch_norm_gradient, grid, args);
}
