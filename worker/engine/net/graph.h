/* A program under construction: its buffers, its ops, and views of its tensors.
 *
 * The backward pass is derived from the forward ops, which must keep two rules for that. An element
 * is written once, and not after it has been read (only sums and products may be added to). And no
 * view shows an element twice, other than by broadcasting.
 *
 * Failure is sticky: after a tensor that is too large, every call does nothing, and the planner
 * reports `error` once the layer returns. */
#pragma once

#include "kernels/backend.h"

#define MN_NO_TENSOR ((struct mn_tensor){0})
#define MN_SHAPE(...)                                                                              \
    ((struct mn_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#define MN_SCALAR ((struct mn_shape){0})

enum { MN_MAX_OPS = 1 << 17 };

struct mn_graph {
    struct mn_program program;
    size_t op_capacity;
    size_t layer; /* these two are stamped on new ops */
    bool is_backward;
    struct mn_term *terms; /* all of them, for freeing */
    size_t *hosts;         /* for each layer, the one whose op has taken over some of its work */
    uint64_t lowering;     /* numbers the walks over terms */
    struct mn_error error;
};

void mn_graph_init(struct mn_graph *graph);
void mn_graph_clear(struct mn_graph *graph);
void mn_graph_emit(struct mn_graph *graph, const struct mn_op *op);

static inline bool mn_graph_failed(const struct mn_graph *graph) {
    return graph->error.code != MN_OK;
}

static inline struct mn_buffer *mn_buffer_of(const struct mn_graph *graph,
                                             const struct mn_tensor *tensor) {
    return &graph->program.buffers[tensor->buffer];
}

/* Fails unless every dimension is positive and there are fewer than 2^31 elements. */
int mn_check_size(const struct mn_shape *shape, struct mn_error *err);

/* New buffers. `layout` is a dense view that has no buffer yet. */
struct mn_tensor mn_new_buffer(struct mn_graph *graph, enum mn_buffer_kind kind,
                               struct mn_tensor layout);
struct mn_tensor mn_new_tensor(struct mn_graph *graph, struct mn_shape shape); /* row-major */

/* With its axes in the same order in memory as those of `model`, which has the same rank. */
struct mn_tensor mn_new_like(struct mn_graph *graph, struct mn_shape shape, struct mn_tensor model);

/* Copies the values, which are in row-major order. */
struct mn_tensor mn_new_constant(struct mn_graph *graph, struct mn_shape shape,
                                 const float *values);

/* Zero at first, then what the previous pass stored in it. A store takes effect at the very end of
 * its pass. No gradient flows through. */
struct mn_tensor mn_new_state(struct mn_graph *graph, struct mn_shape shape);

/* A row-major copy of x, which each pass leaves in host memory. */
struct mn_tensor mn_new_output(struct mn_graph *graph, struct mn_tensor x);

/* Views, which cost nothing. */
struct mn_tensor mn_detach(struct mn_tensor x);
struct mn_tensor mn_slice(struct mn_tensor x, int axis, int64_t first, int64_t count);
struct mn_tensor mn_swap_axes(struct mn_tensor x, int a, int b);

/* Gives x the rank `rank` by adding axes of size 1, so that its first axis becomes `axis`. */
struct mn_tensor mn_align(struct mn_tensor x, int axis, int rank);

/* x is a scalar, or has the shape's rank and size 1 wherever it differs from it. */
struct mn_tensor mn_broadcast(struct mn_tensor x, struct mn_shape shape);
bool mn_is_broadcast(const struct mn_tensor *x);

/* Whether x shows every element of its buffer. */
bool mn_covers_buffer(const struct mn_graph *graph, const struct mn_tensor *x);

/* These return a view if they can, and otherwise emit a copy. */
struct mn_tensor mn_reshape(struct mn_graph *graph, struct mn_tensor x, struct mn_shape shape);
struct mn_tensor mn_row_major(struct mn_graph *graph, struct mn_tensor x);
struct mn_tensor mn_channels_last(struct mn_graph *graph, struct mn_tensor x);
struct mn_tensor mn_dense(struct mn_graph *graph, struct mn_tensor x); /* in any axis order */

/* The memory of a dense x, seen as a row-major tensor of another shape. */
struct mn_tensor mn_reinterpret(struct mn_tensor x, struct mn_shape shape);
