/* How each kind of op is put on the compute stream. */
#pragma once

#include "kernels/cuda/placement.h"

/* An op with its operands' addresses, offsets included; NULL where absent. An executable keeps them
 * in one array, in the program's order. */
struct mn_bound_op {
    struct mn_gpu *gpu;
    struct mn_placement *placement;
    const struct mn_op *op;
    size_t number;
    const float *in[MN_ROLE_COUNT];
    float *out[MN_ROLE_COUNT];
    void *state;
    size_t workspace_bytes;
};

/* Preparing may allocate, and run the op on its buffers. Queuing may be captured, so it must
 * neither allocate nor wait. It runs while loading and profiling, and in each step that has no
 * graph. */
typedef void mn_op_preparer(struct mn_bound_op *bound);
typedef void mn_op_queuer(const struct mn_bound_op *bound);

struct mn_op_handler {
    mn_op_preparer *prepare; /* optional */
    mn_op_queuer *queue;
    void (*release)(void *state); /* if preparing set one */
};

mn_op_preparer mn_prepare_sum, mn_prepare_convolution, mn_prepare_lrn, mn_prepare_batch_norm,
    mn_prepare_softmax;
mn_op_queuer mn_queue_map, mn_queue_sum, mn_queue_gemm, mn_queue_convolution, mn_queue_pool,
    mn_queue_lrn, mn_queue_batch_norm, mn_queue_softmax, mn_queue_top_k, mn_queue_gather,
    mn_queue_scatter, mn_queue_check, mn_queue_image;
mn_op_queuer mn_queue_conversions; /* of a convolution, without the product itself */
void mn_release_convolution(void *state);
void mn_release_normalization(void *state);

/* What any sum may use of the workspace. */
enum { MN_SUM_WORKSPACE_BYTES = MN_FULL_GRID * MN_THREADS * (int)sizeof(float) };

/* sums[column] = the sum of x[:, column], for a dense x. Uses the workspace. */
void mn_queue_column_sums(const struct mn_bound_op *bound, const float *x, int64_t rows,
                          int64_t columns, float *sums);

void mn_queue_scaling(const struct mn_bound_op *bound, float *x, int64_t count, float factor);

static inline uint32_t mn_element_count(const struct mn_tensor *tensor) {
    return (uint32_t)mn_shape_count(&tensor->shape);
}

/* The least power of two that reaches `count`, but no more than `most`. */
static inline uint32_t mn_lanes_for(uint32_t count, uint32_t most) {
    uint32_t lanes = 1;
    while (lanes < count && lanes < most) lanes *= 2;
    return lanes;
}
