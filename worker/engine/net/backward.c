/* Derives the backward pass, op by op, in reverse. A buffer's gradient is a buffer of the same
 * size, so the gradient of a view is the same view of it. The first op to reach a gradient
 * overwrites it if it can; later ones add, which is all that fan-out and shared parameters need. */
#include <assert.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "worker/engine/net/operators.h"
#include "worker/engine/net/passes.h"
#include "worker/engine/net/term.h"

/* The chain rule inside one map or sum. */

static struct mn_term *only_if(struct mn_term *condition, struct mn_term *dy) {
    return mn_select(condition, dy, mn_number(dy->graph, 0));
}

static struct mn_term *unless(struct mn_term *condition, struct mn_term *dy) {
    return mn_select(condition, mn_number(dy->graph, 0), dy);
}

static struct mn_term *one_minus(struct mn_term *a) {
    return mn_subtract(mn_number(a->graph, 1), a);
}

static struct mn_term *power_slope(struct mn_term *base, struct mn_term *exponent) {
    struct mn_term *lowered = exponent->function == MN_CONSTANT
                                  ? mn_number(base->graph, exponent->constant - 1)
                                  : mn_plus(exponent, -1);
    return mn_multiply(mn_binary(MN_POWER, base, lowered), exponent);
}

/* The gradient of argument `which` of the term, whose value is y. NULL stands for zero. */
static struct mn_term *pass_back(const struct mn_term *term, int which, struct mn_term *y,
                                 struct mn_term *dy) {
    struct mn_term *a = term->arguments[0], *b = term->arguments[1];
    switch (term->function) {
    case MN_NEGATE: return mn_unary(MN_NEGATE, dy);
    case MN_ABS: return mn_multiply(dy, mn_unary(MN_SIGN, a));
    case MN_RELU: return only_if(mn_with_number(MN_GREATER, y, 0), dy);
    case MN_SQRT: return mn_divide(mn_times(dy, 0.5f), y);
    case MN_EXP: return mn_multiply(dy, y);
    case MN_LOG: return mn_divide(dy, a);
    case MN_LOG1P: return mn_divide(dy, mn_plus(a, 1));
    case MN_TANH: return mn_multiply(dy, one_minus(mn_multiply(y, y)));
    case MN_SIGMOID: return mn_multiply(dy, mn_multiply(y, one_minus(y)));
    case MN_COS: return mn_multiply(dy, mn_unary(MN_COS, mn_plus(a, (float)M_PI_2)));
    case MN_ADD: return dy;
    case MN_SUBTRACT: return which ? mn_unary(MN_NEGATE, dy) : dy;
    case MN_MULTIPLY: return mn_multiply(dy, which ? a : b);
    case MN_DIVIDE: return mn_divide(which ? mn_unary(MN_NEGATE, mn_multiply(dy, y)) : dy, b);
    case MN_POWER:
        return mn_multiply(dy, which ? mn_multiply(y, mn_unary(MN_LOG, a)) : power_slope(a, b));
    /* On a tie, the first argument gets the gradient. */
    case MN_MAXIMUM: return (which ? only_if : unless)(mn_binary(MN_GREATER, b, a), dy);
    case MN_MINIMUM: return (which ? only_if : unless)(mn_binary(MN_GREATER, a, b), dy);
    case MN_SELECT: return which ? (which == 1 ? only_if : unless)(a, dy) : NULL;
    case MN_WITH_SLOPE: return which == 1 ? mn_multiply(dy, term->arguments[2]) : NULL;
    default: return NULL;
    }
}

static void add_to(struct mn_term **total, struct mn_term *part) {
    if (part) *total = *total ? mn_add(*total, part) : part;
}

/* Sets gradients[i] to the term for input i's gradient at each element of the op, given Y's
 * gradient `dy`, or to NULL if Y does not depend on that input. */
static void differentiate(struct mn_graph *graph, const struct mn_op *op, struct mn_term *dy,
                          struct mn_term *gradients[MN_ROLE_COUNT]) {
    struct mn_term *terms[MN_MAX_INSTRUCTIONS], *adjoints[MN_MAX_INSTRUCTIONS] = {0};
    mn_lift(graph, op, NULL, terms);
    for (int i = 0; i < MN_ROLE_COUNT; i++) gradients[i] = NULL;
    int last = op->expression.length - 1;
    adjoints[last] = dy;
    for (int i = last; i >= 0; i--) {
        const struct mn_instruction *step = &op->expression.code[i];
        if (!adjoints[i]) continue;
        if (step->function == MN_LOAD) add_to(&gradients[step->operand], adjoints[i]);
        /* Values inside the expression are computed again; a map's result is still in memory. */
        bool is_stored = i == last && op->kind == MN_OP_MAP;
        struct mn_term *y = is_stored ? mn_read(graph, op->out[MN_Y]) : terms[i];
        for (int which = 0; which < mn_argument_count(step->function); which++)
            add_to(&adjoints[step->arguments[which]], pass_back(terms[i], which, y, adjoints[i]));
    }
}

struct flow {
    bool is_wanted;  /* the buffer depends on a learned parameter */
    bool is_reached; /* its gradient has been written */
    uint32_t gradient;
    bool is_rectified; /* by the `relu` of the convolution that writes it */
    bool is_masked;    /* its gradient has passed that ReLU already */
    size_t readers;    /* through which a gradient can reach it */
};

struct backward {
    struct mn_graph *graph;
    struct flow *flows; /* for each buffer of the forward pass */
};

static bool wants(const struct backward *b, const struct mn_tensor *x) {
    return !x->detached && b->flows[x->buffer].is_wanted;
}

static struct mn_tensor gradient_of(const struct backward *b, struct mn_tensor x) {
    x.buffer = b->flows[x.buffer].gradient;
    return x;
}

/* Returns where x's gradient goes, and whether it must be added to what is there. */
static struct mn_tensor target(struct backward *b, struct mn_tensor x, bool *accumulate) {
    struct flow *flow = &b->flows[x.buffer];
    struct mn_shape flat = MN_SHAPE((int64_t)(mn_buffer_of(b->graph, &x)->bytes / sizeof(float)));
    if (!flow->gradient) flow->gradient = mn_new_tensor(b->graph, flat).buffer;
    *accumulate = flow->is_reached || !mn_covers_buffer(b->graph, &x);
    if (*accumulate && !flow->is_reached)
        mn_store(mn_reinterpret((struct mn_tensor){.buffer = flow->gradient}, flat),
                 mn_number(b->graph, 0));
    flow->is_reached = true;
    return gradient_of(b, x);
}

static void contribute(struct backward *b, struct mn_tensor x, struct mn_term *term) {
    if (!term || !wants(b, &x)) return;
    bool accumulate;
    struct mn_tensor to = target(b, x, &accumulate);
    mn_store_sum(to, term, accumulate);
}

static void contribute_product(struct backward *b, struct mn_tensor x, struct mn_tensor left,
                               struct mn_tensor right) {
    if (!wants(b, &x)) return;
    bool accumulate;
    struct mn_tensor to = target(b, x, &accumulate);
    mn_store_product(b->graph, to, left, right, accumulate);
}

/* Emits an op whose outputs name the forward tensors whose gradients they are. Those not wanted are
 * dropped, but for `required`. What the op cannot add by itself goes through a temporary. */
static void emit_gradients(struct backward *b, struct mn_op *op, enum mn_role required) {
    bool can_add = op->kind == MN_OP_CONVOLUTION_DATA_GRADIENT || op->kind == MN_OP_SCATTER;
    struct mn_tensor later[MN_ROLE_COUNT] = {0};
    bool is_needed = false;
    for (int role = 0; role < MN_ROLE_COUNT; role++) is_needed |= wants(b, &op->out[role]);
    if (!is_needed) return;
    for (int role = 0; role < MN_ROLE_COUNT; role++) {
        struct mn_tensor x = op->out[role];
        bool is_wanted = wants(b, &x);
        if (is_wanted &&
            (can_add || (!b->flows[x.buffer].is_reached && mn_covers_buffer(b->graph, &x)))) {
            op->out[role] = target(b, x, &op->accumulate);
        } else if (is_wanted || role == (int)required) {
            later[role] = x;
            x.offset = 0;
            op->out[role] = mn_new_buffer(b->graph, MN_BUFFER_SCRATCH, x);
        } else {
            op->out[role] = MN_NO_TENSOR;
        }
    }
    mn_graph_emit(b->graph, op);
    for (int role = 0; role < MN_ROLE_COUNT; role++)
        if (later[role].buffer) contribute(b, later[role], mn_read(b->graph, op->out[role]));
}

static struct mn_tensor where_positive(struct backward *b, struct mn_tensor y,
                                       struct mn_tensor dy) {
    struct mn_term *is_open = mn_with_number(MN_GREATER, mn_read(b->graph, y), 0);
    struct mn_tensor masked = mn_new_buffer(b->graph, MN_BUFFER_SCRATCH, dy);
    mn_store(masked, mn_select(is_open, mn_read(b->graph, dy), mn_number(b->graph, 0)));
    return masked;
}

static struct mn_tensor before_relu(struct backward *b, const struct mn_op *op,
                                    struct mn_tensor dy) {
    if (!op->relu || b->flows[op->out[MN_Y].buffer].is_masked) return dy;
    return where_positive(b, op->out[MN_Y], dy);
}

static void reverse_expression(struct backward *b, const struct mn_op *op, struct mn_tensor dy) {
    struct mn_term *gradients[MN_ROLE_COUNT];
    differentiate(b->graph, op, mn_read(b->graph, dy), gradients);
    for (int i = 0; i < op->input_count; i++) contribute(b, op->in[i], gradients[i]);
}

static void reverse_product(struct backward *b, const struct mn_op *op, struct mn_tensor dy) {
    dy = before_relu(b, op, dy);
    contribute_product(b, op->in[MN_X], dy, mn_swap_axes(op->in[MN_W], 0, 1));
    contribute_product(b, op->in[MN_W], mn_swap_axes(op->in[MN_X], 0, 1), dy);
    contribute(b, mn_align(op->in[MN_BIAS], 1, 2), mn_read(b->graph, dy));
}

static void reverse_weights(struct backward *b, const struct mn_op *op, struct mn_tensor x,
                            struct mn_tensor dy) {
    struct mn_op weights = {.kind = MN_OP_CONVOLUTION_WEIGHT_GRADIENT, .stencil = op->stencil};
    weights.in[MN_X] = x, weights.in[MN_DY] = dy;
    weights.out[MN_W] = op->in[MN_W], weights.out[MN_BIAS] = op->in[MN_BIAS];
    emit_gradients(b, &weights, MN_W);
}

static void reverse_convolution(struct backward *b, const struct mn_op *op, struct mn_tensor dy) {
    dy = before_relu(b, op, dy);
    struct mn_op data = {.kind = MN_OP_CONVOLUTION_DATA_GRADIENT, .stencil = op->stencil};
    data.in[MN_DY] = dy, data.in[MN_W] = op->in[MN_W], data.out[MN_X] = op->in[MN_X];
    emit_gradients(b, &data, MN_X);
    reverse_weights(b, op, op->in[MN_X], dy);
}

static void reverse_deconvolution(struct backward *b, const struct mn_op *op, struct mn_tensor dy) {
    struct mn_op data = {.kind = MN_OP_CONVOLUTION, .stencil = op->stencil};
    data.in[MN_X] = dy, data.in[MN_W] = op->in[MN_W], data.out[MN_Y] = op->in[MN_DY];
    emit_gradients(b, &data, MN_Y);
    reverse_weights(b, op, dy, op->in[MN_DY]);
}

static void reverse_softmax(struct backward *b, const struct mn_op *op, struct mn_tensor gradient) {
    struct mn_term *y = mn_read(b->graph, op->out[MN_Y]), *dy = mn_read(b->graph, gradient);
    struct mn_term *dot = mn_read(b->graph, mn_sum(mn_multiply(dy, y), mn_axes(1, 2)));
    contribute(b, op->in[MN_X], mn_multiply(mn_subtract(dy, dot), y));
}

/* For ops that have a gradient op of their own, with the same settings. */
static void reverse_paired(struct backward *b, const struct mn_op *op, struct mn_tensor dy,
                           enum mn_op_kind kind) {
    struct mn_op pair = *op;
    pair.kind = kind;
    for (int role = 0; role < MN_ROLE_COUNT; role++) {
        pair.out[role] = op->in[role];
        if (op->out[role].buffer) pair.in[role] = op->out[role];
    }
    pair.in[MN_DY] = dy;
    /* An operand that is listed is kept in memory until then. */
    pair.in[MN_BIAS] = pair.in[MN_RESIDUAL] = MN_NO_TENSOR;
    if (kind == MN_OP_POOL_GRADIENT || kind == MN_OP_SCATTER) pair.in[MN_X] = MN_NO_TENSOR;
    if (kind != MN_OP_LRN_GRADIENT && !op->relu) pair.in[MN_Y] = MN_NO_TENSOR;
    emit_gradients(b, &pair, MN_ROLE_COUNT);
}

/* A maximum is positive just where the ReLU before it was open, so the mask can go on the small
 * side of the pool, and the large blob need not be kept. */
static void reverse_pool(struct backward *b, const struct mn_op *op, struct mn_tensor dy) {
    struct flow *input = &b->flows[op->in[MN_X].buffer];
    if (op->pooling == MN_POOL_MAX && input->is_rectified && input->readers == 1 &&
        wants(b, &op->in[MN_X])) {
        input->is_masked = true;
        dy = where_positive(b, op->out[MN_Y], dy);
    }
    reverse_paired(b, op, dy, MN_OP_POOL_GRADIENT);
}

static const struct mn_tensor *result_of(const struct mn_op *op) {
    return &op->out[op->kind == MN_OP_CONVOLUTION_DATA_GRADIENT ? MN_X : MN_Y];
}

static void reverse(struct backward *b, const struct mn_op *op) {
    struct mn_tensor dy = gradient_of(b, *result_of(op));
    switch (op->kind) {
    case MN_OP_MAP:
    case MN_OP_SUM: reverse_expression(b, op, dy); break;
    case MN_OP_GEMM: reverse_product(b, op, dy); break;
    case MN_OP_CONVOLUTION: reverse_convolution(b, op, dy); break;
    case MN_OP_CONVOLUTION_DATA_GRADIENT: reverse_deconvolution(b, op, dy); break;
    case MN_OP_SOFTMAX: reverse_softmax(b, op, dy); break;
    case MN_OP_POOL: reverse_pool(b, op, dy); break;
    case MN_OP_LRN: reverse_paired(b, op, dy, MN_OP_LRN_GRADIENT); break;
    case MN_OP_BATCH_NORM: reverse_paired(b, op, dy, MN_OP_BATCH_NORM_GRADIENT); break;
    case MN_OP_GATHER: reverse_paired(b, op, dy, MN_OP_SCATTER); break;
    default: assert(op->kind == MN_OP_IMAGE || op->kind == MN_OP_TOP_K);
    }
}

void mn_add_backward(struct mn_graph *graph, struct mn_tensor loss,
                     const struct mn_param_buffers *params, size_t param_count) {
    struct backward b = {graph, mn_alloc(graph->program.buffer_count, sizeof *b.flows)};
    for (size_t i = 0; i < param_count; i++)
        b.flows[params[i].weights.buffer] =
            (struct flow){.is_wanted = params[i].is_learned, .gradient = params[i].gradient.buffer};
    size_t forward_count = graph->program.op_count;
    for (size_t i = 0; i < forward_count; i++) {
        const struct mn_op *op = &graph->program.ops[i];
        for (int role = 0; role < MN_ROLE_COUNT && result_of(op)->buffer; role++)
            b.flows[result_of(op)->buffer].is_wanted |= wants(&b, &op->in[role]);
        for (int role = 0; role < MN_ROLE_COUNT; role++)
            b.flows[op->in[role].buffer].readers += !op->in[role].detached;
        b.flows[result_of(op)->buffer].is_rectified = op->kind == MN_OP_CONVOLUTION && op->relu;
    }
    graph->is_backward = true;
    contribute(&b, loss, mn_number(graph, 1));
    for (size_t i = forward_count; i-- > 0 && !mn_graph_failed(graph);) {
        struct mn_op op = graph->program.ops[i]; /* a copy, since the list may move */
        graph->layer = op.layer;
        if (b.flows[result_of(&op)->buffer].is_reached) reverse(&b, &op);
        mn_free_terms(graph);
    }
    free(b.flows);
}
