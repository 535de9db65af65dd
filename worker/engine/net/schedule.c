/* The passes that settle which ops run, in what order, and over which loops. */
#include <stdlib.h>

#include "lib/base/memory.h"
#include "worker/engine/net/passes.h"
#include "worker/engine/net/term.h"

void mn_sweep(struct mn_graph *graph) {
    struct mn_program *program = &graph->program;
    size_t kept = 0;
    for (size_t i = 0; i < program->op_count; i++) {
        if (program->ops[i].kind == MN_OP_REMOVED) continue;
        if (kept != i) program->ops[kept] = program->ops[i];
        kept++;
    }
    program->op_count = kept;
}

/* Also turns a sum over no axis into a map, if what it adds to fits in. */
static void drop_slopes(struct mn_graph *graph, struct mn_op *op) {
    struct mn_term *terms[MN_MAX_INSTRUCTIONS], *term = mn_lift(graph, op, NULL, terms);
    struct mn_term *total = op->accumulate ? mn_add(mn_read(graph, op->out[MN_Y]), term) : term;
    if (!mn_is_broadcast(&op->out[MN_Y]) && mn_lower(total, op)) {
        op->kind = MN_OP_MAP;
        op->accumulate = false;
    } else {
        mn_lower(term, op);
    }
    mn_free_terms(graph);
}

static void postpone_state(struct mn_graph *graph) {
    for (size_t i = 0, count = graph->program.op_count; i < count; i++) {
        struct mn_op op = graph->program.ops[i];
        if (mn_buffer_of(graph, &op.out[MN_Y])->kind != MN_BUFFER_STATE) continue;
        graph->program.ops[i].kind = MN_OP_REMOVED;
        graph->layer = op.layer;
        mn_graph_emit(graph, &op);
        if (!mn_graph_failed(graph))
            graph->program.ops[graph->program.op_count - 1].is_backward = op.is_backward;
    }
}

void mn_prune(struct mn_graph *graph) {
    struct mn_program *program = &graph->program;
    graph->is_backward = true;
    postpone_state(graph);
    bool *is_needed = mn_alloc(program->buffer_count, sizeof *is_needed);
    for (size_t i = 1; i < program->buffer_count; i++)
        is_needed[i] = program->buffers[i].kind != MN_BUFFER_SCRATCH;
    for (size_t i = program->op_count; i-- > 0;) {
        struct mn_op *op = &program->ops[i];
        bool is_live = op->kind == MN_OP_CHECK;
        for (int role = 0; role < MN_ROLE_COUNT; role++) is_live |= is_needed[op->out[role].buffer];
        if (!is_live) op->kind = MN_OP_REMOVED;
        if (op->kind == MN_OP_REMOVED) continue;
        if (mn_has_expression(op)) drop_slopes(graph, op);
        if (op->kind == MN_OP_POOL && !is_needed[op->out[MN_INDEX].buffer])
            op->out[MN_INDEX] = MN_NO_TENSOR;
        for (int role = 0; role < MN_ROLE_COUNT; role++)
            if (op->in[role].buffer) is_needed[op->in[role].buffer] = true;
    }
    free(is_needed);
    mn_sweep(graph);
}

struct mark {
    size_t place; /* the number of ops that come before it */
    size_t param;
    bool has_gradient;
};

static int by_place(const void *left, const void *right) {
    const struct mark *a = left, *b = right;
    if (a->place != b->place) return a->place < b->place ? -1 : 1;
    return (a->param > b->param) - (a->param < b->param);
}

static void find_marks(const struct mn_graph *graph, struct mark *marks, size_t param_count) {
    for (size_t i = 0; i < param_count; i++) marks[i].param = i;
    for (size_t i = 0; i < graph->program.op_count; i++)
        for (int slot = 0; slot < 2 * MN_ROLE_COUNT; slot++) {
            const struct mn_buffer *buffer =
                mn_buffer_of(graph, mn_operand(&graph->program.ops[i], slot));
            if (buffer->kind != MN_BUFFER_WEIGHTS && buffer->kind != MN_BUFFER_GRADIENT) continue;
            marks[buffer->index].place = i + 1;
            marks[buffer->index].has_gradient |= buffer->kind == MN_BUFFER_GRADIENT;
        }
    qsort(marks, param_count, sizeof *marks, by_place);
}

void mn_mark_gradients(struct mn_graph *graph, const struct mn_param_buffers *params,
                       size_t param_count) {
    struct mark *marks = mn_alloc(param_count, sizeof *marks);
    find_marks(graph, marks, param_count);
    size_t unmoved = graph->program.op_count;
    struct mn_op ready = {.kind = MN_OP_GRADIENT_READY, .is_backward = true};
    for (size_t i = 0; i < param_count; i++) mn_graph_emit(graph, &ready); /* makes room */
    struct mn_op *ops = graph->program.ops;
    for (size_t i = param_count; i-- > 0 && !mn_graph_failed(graph);) {
        for (; unmoved > marks[i].place; unmoved--) ops[unmoved + i] = ops[unmoved - 1];
        ready.param = marks[i].param;
        ready.layer = unmoved ? ops[unmoved - 1].layer : 0;
        ready.in[MN_X] = marks[i].has_gradient ? params[ready.param].gradient : MN_NO_TENSOR;
        ops[unmoved + i] = ready;
    }
    free(marks);
}

static void simplify(struct mn_op *op) {
    struct mn_tensor *operands[MN_ROLE_COUNT + 1] = {&op->out[MN_Y]};
    struct mn_tensor before[MN_ROLE_COUNT + 1] = {op->out[MN_Y]};
    int count = op->input_count + 1, largest = 0;
    for (int i = 1; i < count; i++) {
        operands[i] = &op->in[i - 1];
        before[i] = *operands[i];
        if (mn_tensor_distinct_count(&before[i]) > mn_tensor_distinct_count(&before[largest]))
            largest = i;
    }
    int order[MN_MAX_RANK];
    mn_tensor_axis_order(&before[largest], order);
    struct mn_shape shape = {0};
    for (int place = 0; place < before[0].shape.rank; place++) {
        int axis = order[place];
        int64_t size = before[0].shape.dims[axis];
        if (size == 1) continue;
        bool merges = shape.rank > 0;
        for (int i = 0; merges && i < count; i++)
            merges = operands[i]->strides[shape.rank - 1] == before[i].strides[axis] * size;
        if (!merges) shape.dims[shape.rank++] = 1;
        shape.dims[shape.rank - 1] *= size;
        for (int i = 0; i < count; i++)
            operands[i]->strides[shape.rank - 1] = before[i].strides[axis];
    }
    for (int i = 0; i < count; i++) {
        operands[i]->shape = shape.rank ? shape : MN_SHAPE(1);
        if (!shape.rank) operands[i]->strides[0] = 1;
    }
}

void mn_simplify_loops(struct mn_graph *graph) {
    for (size_t i = 0; i < graph->program.op_count; i++)
        if (mn_has_expression(&graph->program.ops[i])) simplify(&graph->program.ops[i]);
}
