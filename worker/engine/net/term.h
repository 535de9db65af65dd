/* Element-wise formulas over tensors. A term computes nothing until it is mapped, summed or stored.
 * Operands broadcast as in mn_broadcast. Terms belong to their graph. */
#pragma once

#include "worker/engine/net/graph.h"

struct mn_term {
    struct mn_graph *graph;
    enum mn_function function;
    struct mn_term *arguments[3];
    float constant;
    uint64_t key;
    struct mn_shape shape;
    /* A leaf's operand. Elsewhere the largest one below, whose layout a result inherits. */
    struct mn_tensor tensor;
    uint64_t lowering; /* the last walk that met this term, and the value that it became there */
    int value;
    struct mn_term *next;
};

struct mn_term *mn_read(struct mn_graph *graph, struct mn_tensor x);
struct mn_term *mn_number(struct mn_graph *graph, float number);

/* Each element's index along `axis`. */
struct mn_term *mn_coordinate(struct mn_graph *graph, struct mn_shape shape, int axis);

/* A draw from [0, 1) for each element of a tensor like `model`, and new ones for each batch. */
struct mn_term *mn_uniform(struct mn_graph *graph, struct mn_tensor model, uint64_t key);

struct mn_term *mn_unary(enum mn_function function, struct mn_term *a);
struct mn_term *mn_binary(enum mn_function function, struct mn_term *a, struct mn_term *b);
struct mn_term *mn_select(struct mn_term *condition, struct mn_term *yes, struct mn_term *no);

/* Is `value`, but its whole derivative is `slope` by `x`. For the places where Caffe's gradient is
 * not the exact one, or where the exact one is better computed another way. */
struct mn_term *mn_with_slope(struct mn_term *value, struct mn_term *x, struct mn_term *slope);

struct mn_term *mn_add(struct mn_term *a, struct mn_term *b);
struct mn_term *mn_subtract(struct mn_term *a, struct mn_term *b);
struct mn_term *mn_multiply(struct mn_term *a, struct mn_term *b);
struct mn_term *mn_divide(struct mn_term *a, struct mn_term *b);

/* With a number as the second argument. Adding 0 and multiplying by 1 are free. */
struct mn_term *mn_with_number(enum mn_function function, struct mn_term *a, float b);
struct mn_term *mn_plus(struct mn_term *a, float b);
struct mn_term *mn_times(struct mn_term *a, float b);

/* Computes the term into a new tensor. A bare read is returned as it is. */
struct mn_tensor mn_map(struct mn_term *term);

/* Sums over each axis whose bit is set in `axes`; those keep size 1. */
struct mn_tensor mn_sum(struct mn_term *term, unsigned axes);

/* The bits of the axes [first, end). */
static inline unsigned mn_axes(int first, int end) {
    return (1U << end) - (1U << first);
}

/* Writes the term to a view, or adds it. It is summed over the axes on which `to` is broadcast. */
void mn_store(struct mn_tensor to, struct mn_term *term);
void mn_store_sum(struct mn_tensor to, struct mn_term *term, bool accumulate);

/* The rest serves the passes over a finished graph. */

/* Turns a map or a sum back into terms, one for each instruction, and returns the last. An entry of
 * `inputs`, which may itself be NULL, replaces the reads of that input. */
struct mn_term *mn_lift(struct mn_graph *graph, const struct mn_op *op,
                        struct mn_term *const *inputs, struct mn_term *terms[MN_MAX_INSTRUCTIONS]);

/* Makes the term the expression of `op`, whose Y is set; false if it does not fit in one op. Slopes
 * are left out once the graph has reached its backward pass. */
bool mn_lower(struct mn_term *term, struct mn_op *op);

void mn_free_terms(struct mn_graph *graph);
