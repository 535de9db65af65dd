#include "worker/engine/net/term.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

static struct mn_term *new_term(struct mn_graph *graph, enum mn_function function) {
    struct mn_term *term = mn_alloc(1, sizeof *term);
    term->graph = graph;
    term->function = function;
    term->next = graph->terms;
    return graph->terms = term;
}

void mn_free_terms(struct mn_graph *graph) {
    while (graph->terms) {
        struct mn_term *next = graph->terms->next;
        free(graph->terms);
        graph->terms = next;
    }
}

static struct mn_term *new_leaf(struct mn_graph *graph, enum mn_function function,
                                struct mn_tensor tensor) {
    struct mn_term *term = new_term(graph, function);
    term->tensor = tensor;
    term->shape = tensor.shape;
    return term;
}

static bool has_operand(int function) {
    return function == MN_LOAD || function == MN_POSITION || function == MN_UNIFORM;
}

struct mn_term *mn_read(struct mn_graph *graph, struct mn_tensor x) {
    return new_leaf(graph, MN_LOAD, x);
}

struct mn_term *mn_number(struct mn_graph *graph, float number) {
    struct mn_term *term = new_term(graph, MN_CONSTANT);
    term->constant = number;
    return term;
}

struct mn_term *mn_coordinate(struct mn_graph *graph, struct mn_shape shape, int axis) {
    struct mn_tensor line = mn_tensor_row_major(&MN_SHAPE(shape.dims[axis]));
    return new_leaf(graph, MN_POSITION, mn_align(line, axis, shape.rank));
}

struct mn_term *mn_uniform(struct mn_graph *graph, struct mn_tensor model, uint64_t key) {
    if (mn_is_broadcast(&model)) model = mn_tensor_row_major(&model.shape);
    model.buffer = 0, model.offset = 0;
    struct mn_term *term = new_leaf(graph, MN_UNIFORM, model);
    term->key = key;
    return term;
}

static struct mn_shape common_shape(struct mn_shape a, struct mn_shape b) {
    if (a.rank == 0) return b;
    assert(b.rank == 0 || b.rank == a.rank);
    for (int axis = 0; axis < b.rank; axis++)
        if (a.dims[axis] == 1) a.dims[axis] = b.dims[axis];
    return a;
}

static struct mn_term *combine(enum mn_function function, struct mn_term *a, struct mn_term *b,
                               struct mn_term *c) {
    struct mn_term *term = new_term(a->graph, function), *arguments[3] = {a, b, c};
    for (int i = 0; i < 3 && arguments[i]; i++) {
        const struct mn_tensor *operand = &arguments[i]->tensor;
        term->arguments[i] = arguments[i];
        term->shape = common_shape(term->shape, arguments[i]->shape);
        if (mn_tensor_distinct_count(operand) > mn_tensor_distinct_count(&term->tensor))
            term->tensor = *operand;
    }
    return term;
}

struct mn_term *mn_unary(enum mn_function function, struct mn_term *a) {
    assert(mn_argument_count(function) == 1);
    return combine(function, a, NULL, NULL);
}

struct mn_term *mn_binary(enum mn_function function, struct mn_term *a, struct mn_term *b) {
    assert(mn_argument_count(function) == 2);
    return combine(function, a, b, NULL);
}

struct mn_term *mn_select(struct mn_term *condition, struct mn_term *yes, struct mn_term *no) {
    return combine(MN_SELECT, condition, yes, no);
}

struct mn_term *mn_with_slope(struct mn_term *value, struct mn_term *x, struct mn_term *slope) {
    return combine(MN_WITH_SLOPE, value, x, slope);
}

static bool is_number(const struct mn_term *term, float number) {
    return term->function == MN_CONSTANT && term->constant == number;
}

struct mn_term *mn_add(struct mn_term *a, struct mn_term *b) {
    return is_number(b, 0) ? a : mn_binary(MN_ADD, a, b);
}

struct mn_term *mn_subtract(struct mn_term *a, struct mn_term *b) {
    return mn_binary(MN_SUBTRACT, a, b);
}

struct mn_term *mn_multiply(struct mn_term *a, struct mn_term *b) {
    return is_number(b, 1) ? a : mn_binary(MN_MULTIPLY, a, b);
}

struct mn_term *mn_divide(struct mn_term *a, struct mn_term *b) {
    return mn_binary(MN_DIVIDE, a, b);
}

struct mn_term *mn_with_number(enum mn_function function, struct mn_term *a, float b) {
    return mn_binary(function, a, mn_number(a->graph, b));
}

struct mn_term *mn_plus(struct mn_term *a, float b) {
    return mn_add(a, mn_number(a->graph, b));
}

struct mn_term *mn_times(struct mn_term *a, float b) {
    return mn_multiply(a, mn_number(a->graph, b));
}

/* The two functions below return -1 when the op is full. */
static int find_input(struct mn_op *op, struct mn_tensor tensor) {
    tensor = mn_broadcast(tensor, op->out[MN_Y].shape);
    for (int i = 0; i < op->input_count; i++)
        if (mn_tensor_same_view(&op->in[i], &tensor) && op->in[i].detached == tensor.detached)
            return i;
    if (op->input_count == MN_ROLE_COUNT) return -1;
    op->in[op->input_count] = tensor;
    return op->input_count++;
}

static int find_instruction(struct mn_expression *expression, const struct mn_instruction *wanted) {
    for (int i = 0; i < expression->length; i++) {
        const struct mn_instruction *known = &expression->code[i];
        if (known->function == wanted->function && known->operand == wanted->operand &&
            known->key == wanted->key && memcmp(known->arguments, wanted->arguments, 3) == 0)
            return i;
    }
    if (expression->length == MN_MAX_INSTRUCTIONS) return -1;
    expression->code[expression->length] = *wanted;
    return expression->length++;
}

static int lower(struct mn_term *term, struct mn_op *op) {
    struct mn_graph *graph = term->graph;
    if (term->lowering == graph->lowering) return term->value;
    if (term->function == MN_WITH_SLOPE && graph->is_backward) return lower(term->arguments[0], op);
    struct mn_instruction instruction = {
        .function = (uint8_t)term->function, .constant = term->constant, .key = term->key};
    if (has_operand(term->function)) {
        int input = find_input(op, term->tensor);
        if (input < 0) return -1;
        instruction.operand = (uint32_t)input;
    }
    for (int i = 0; i < 3 && term->arguments[i]; i++) {
        int value = lower(term->arguments[i], op);
        if (value < 0) return -1;
        instruction.arguments[i] = (uint8_t)value;
    }
    term->lowering = graph->lowering;
    return term->value = find_instruction(&op->expression, &instruction);
}

bool mn_lower(struct mn_term *term, struct mn_op *op) {
    memset(op->in, 0, sizeof op->in);
    op->input_count = op->expression.length = 0;
    term->graph->lowering++;
    return lower(term, op) >= 0;
}

struct mn_term *mn_lift(struct mn_graph *graph, const struct mn_op *op,
                        struct mn_term *const *inputs, struct mn_term *terms[MN_MAX_INSTRUCTIONS]) {
    struct mn_term *term = NULL;
    for (int i = 0; i < op->expression.length; i++) {
        const struct mn_instruction *step = &op->expression.code[i];
        int count = mn_argument_count(step->function);
        if (count > 0) {
            term = combine(step->function, terms[step->arguments[0]],
                           count > 1 ? terms[step->arguments[1]] : NULL,
                           count > 2 ? terms[step->arguments[2]] : NULL);
        } else if (step->function == MN_CONSTANT) {
            term = mn_number(graph, step->constant);
        } else if (inputs && inputs[step->operand]) {
            term = inputs[step->operand];
        } else {
            term = new_leaf(graph, step->function, op->in[step->operand]);
            term->key = step->key;
        }
        terms[i] = term;
    }
    return term;
}

void mn_store_sum(struct mn_tensor to, struct mn_term *term, bool accumulate) {
    struct mn_graph *graph = term->graph;
    if (mn_graph_failed(graph)) return;
    struct mn_op op = {.accumulate = accumulate};
    op.out[MN_Y] = mn_broadcast(to, common_shape(to.shape, term->shape));
    op.kind = accumulate || mn_is_broadcast(&op.out[MN_Y]) ? MN_OP_SUM : MN_OP_MAP;
    if (mn_check_size(&op.out[MN_Y].shape, &graph->error) != MN_OK) return;
    if (!mn_lower(term, &op)) {
        /* Too long for one op: its arguments are computed first. */
        struct mn_term *parts[3] = {mn_read(graph, mn_map(term->arguments[0]))};
        for (int i = 1; i < 3 && term->arguments[i]; i++)
            parts[i] = mn_read(graph, mn_map(term->arguments[i]));
        mn_lower(combine(term->function, parts[0], parts[1], parts[2]), &op);
    }
    mn_graph_emit(graph, &op);
}

void mn_store(struct mn_tensor to, struct mn_term *term) {
    mn_store_sum(to, term, false);
}

struct mn_tensor mn_map(struct mn_term *term) {
    if (term->function == MN_LOAD) return term->tensor;
    struct mn_tensor y =
        mn_new_like(term->graph, term->shape, mn_broadcast(term->tensor, term->shape));
    mn_store(y, term);
    return y;
}

struct mn_tensor mn_sum(struct mn_term *term, unsigned axes) {
    struct mn_shape shape = term->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (axes >> axis & 1) shape.dims[axis] = 1;
    struct mn_tensor y = mn_new_tensor(term->graph, shape);
    mn_store(y, term);
    return y;
}
