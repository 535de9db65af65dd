/* What turns the forward ops that the layers emitted into a program, in the order of use. */
#pragma once

#include "worker/engine/net/graph.h"

/* Folds scales, shifts, residual sums and ReLUs into the op before them. */
void mn_fuse_epilogues(struct mn_graph *graph);

/* Computes a map that has one reader inside that reader. */
void mn_fuse_maps(struct mn_graph *graph);

/* A parameter's two buffers. */
struct mn_param_buffers {
    struct mn_tensor weights, gradient;
    bool is_learned;
};

/* Appends the ops that find the gradient of the scalar `loss` by each learned parameter, and no
 * others. */
void mn_add_backward(struct mn_graph *graph, struct mn_tensor loss,
                     const struct mn_param_buffers *params, size_t param_count);

/* Drops slopes and whatever no result depends on, and moves the stores of state to the end. */
void mn_prune(struct mn_graph *graph);

/* Inserts each parameter's MN_OP_GRADIENT_READY as early as it can stand. */
void mn_mark_gradients(struct mn_graph *graph, const struct mn_param_buffers *params,
                       size_t param_count);

/* Gives maps and sums the fewest axes, in the order of memory. */
void mn_simplify_loops(struct mn_graph *graph);

/* Places the scratch buffers in the arena, by their lifetimes. */
void mn_place_buffers(struct mn_graph *graph);

static inline bool mn_has_expression(const struct mn_op *op) {
    return op->kind == MN_OP_MAP || op->kind == MN_OP_SUM;
}

/* A pass removes an op by giving it this kind, and calls mn_sweep when it is done. */
#define MN_OP_REMOVED MN_OP_KIND_COUNT
void mn_sweep(struct mn_graph *graph);
