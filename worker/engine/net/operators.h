/* The ops that are not element-wise, as functions on tensors. Each takes operands in any layout and
 * copies those that its op cannot read. Shapes must agree: checking them is the layer's job. An
 * optional operand is left out with MN_NO_TENSOR. */
#pragma once

#include "worker/engine/net/graph.h"

/* x[m,k] w[k,n] + bias[n]. Transpose an operand with mn_swap_axes. */
struct mn_tensor mn_product(struct mn_graph *graph, struct mn_tensor x, struct mn_tensor w,
                            struct mn_tensor bias);

/* Writes x w to a view that has stride 1 on one axis, or adds it. */
void mn_store_product(struct mn_graph *graph, struct mn_tensor to, struct mn_tensor x,
                      struct mn_tensor w, bool accumulate);

/* Rank 4 or 5; `shape` is the result's. */
struct mn_tensor mn_convolve(struct mn_graph *graph, struct mn_tensor x, struct mn_tensor w,
                             struct mn_tensor bias, const struct mn_stencil *stencil,
                             struct mn_shape shape);
struct mn_tensor mn_deconvolve(struct mn_graph *graph, struct mn_tensor x, struct mn_tensor w,
                               const struct mn_stencil *stencil, struct mn_shape shape);

struct mn_picked {
    struct mn_tensor values, indexes;
};

/* Rank 4. `key` is for stochastic pooling. An average has no indexes. */
struct mn_picked mn_pool(struct mn_graph *graph, struct mn_tensor x, enum mn_pooling pooling,
                         const struct mn_stencil *stencil, struct mn_shape shape, uint64_t key);

/* No gradient flows through it. */
struct mn_picked mn_top_k(struct mn_graph *graph, struct mn_tensor x, int axis, int64_t k);

/* Across axis 1. */
struct mn_tensor mn_lrn(struct mn_graph *graph, struct mn_tensor x, struct mn_lrn lrn);

/* For each index of axis 1, by this batch's statistics, which have rank 1. */
struct mn_normalized {
    struct mn_tensor y, mean, variance;
};
struct mn_normalized mn_batch_norm(struct mn_graph *graph, struct mn_tensor x, float epsilon);

struct mn_tensor mn_softmax(struct mn_graph *graph, struct mn_tensor x, int axis);

/* Rows of x[rows,width], one for each element of `indexes`. */
struct mn_tensor mn_gather(struct mn_graph *graph, struct mn_tensor x, struct mn_tensor indexes);
