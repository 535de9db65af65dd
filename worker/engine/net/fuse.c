/* Both fusions join a writer with the only reader of its result, which then needs no buffer. */
#include <stdlib.h>

#include "lib/base/memory.h"
#include "worker/engine/net/passes.h"
#include "worker/engine/net/term.h"

/* Forward expressions stay this short so that their derivatives still fit in one op. */
enum { FORWARD_INSTRUCTIONS = 28, FORWARD_INPUTS = 6 };

/* Counts of ops; the last of each. */
struct usage {
    size_t readers, writers, reader, writer;
};

static struct usage *find_usage(const struct mn_program *program) {
    struct usage *usage = mn_alloc(program->buffer_count, sizeof *usage);
    for (size_t i = 0; i < program->op_count; i++)
        for (int role = 0; role < MN_ROLE_COUNT; role++) {
            struct usage *read = &usage[program->ops[i].in[role].buffer];
            struct usage *written = &usage[program->ops[i].out[role].buffer];
            if (!read->readers || read->reader != i) read->readers++;
            read->reader = i;
            written->writers++;
            written->writer = i;
        }
    usage[0] = (struct usage){0};
    return usage;
}

static bool is_final_before(const struct usage *usage, const struct mn_tensor *x, size_t op) {
    return !usage[x->buffer].writers || usage[x->buffer].writer < op;
}

/* Whether one op writes the whole of a scratch buffer, through `x`. */
static bool is_temporary(const struct mn_graph *graph, const struct usage *usage,
                         const struct mn_tensor *x) {
    return mn_buffer_of(graph, x)->kind == MN_BUFFER_SCRATCH && usage[x->buffer].writers == 1 &&
           mn_covers_buffer(graph, x);
}

/* Whether `other` has one value for each of the channels, which are y's fastest axis. */
static bool is_per_channel(const struct mn_tensor *other, const struct mn_tensor *y,
                           int64_t channels) {
    for (int axis = 0; axis < y->shape.rank; axis++) {
        bool is_channel_axis = y->strides[axis] == 1 && y->shape.dims[axis] == channels;
        if (y->shape.dims[axis] > 1 && other->strides[axis] != is_channel_axis) return false;
    }
    return (int64_t)mn_tensor_distinct_count(other) == channels;
}

/* Batch norm applies its operands in the order W, BIAS, RESIDUAL. */
static bool absorb_operand(struct mn_op *norm, int function, const struct mn_tensor *y,
                           const struct mn_tensor *other) {
    struct mn_shape matrix = norm->out[MN_Y].shape;
    if (norm->in[MN_RESIDUAL].buffer) return false;
    if (function == MN_ADD && mn_tensor_same_layout(other, y)) {
        norm->in[MN_RESIDUAL] = mn_reinterpret(*other, matrix);
        return true;
    }
    if (norm->in[MN_BIAS].buffer || !is_per_channel(other, y, matrix.dims[1])) return false;
    if (function != MN_ADD && (function != MN_MULTIPLY || norm->in[MN_W].buffer)) return false;
    norm->in[function == MN_ADD ? MN_BIAS : MN_W] =
        mn_reinterpret(*other, MN_SHAPE(matrix.dims[1]));
    return true;
}

static void remove_fused(struct mn_graph *graph, struct mn_op *map, const struct mn_op *host) {
    map->kind = MN_OP_REMOVED;
    if (!graph->is_backward && map->layer != host->layer) graph->hosts[map->layer] = host->layer;
}

static bool absorb_reader(struct mn_graph *graph, struct usage *usage, size_t index) {
    struct mn_op *op = &graph->program.ops[index];
    struct mn_tensor *y = &op->out[MN_Y];
    if (op->relu || !is_temporary(graph, usage, y) || usage[y->buffer].readers != 1) return false;
    struct mn_op *map = &graph->program.ops[usage[y->buffer].reader];
    /* One function of its inputs, and no more. */
    if (map->kind != MN_OP_MAP || map->expression.length != map->input_count + 1) return false;
    int function = map->expression.code[map->input_count].function;
    int own = map->in[0].buffer == y->buffer ? 0 : 1;
    const struct mn_tensor *read = &map->in[own], *other = &map->in[1 - own];
    const struct mn_tensor *result = &map->out[MN_Y];
    if (map->input_count > 2 || read->detached || !mn_covers_buffer(graph, read) ||
        !mn_tensor_same_layout(read, result) || !is_temporary(graph, usage, result))
        return false;
    if (function == MN_RELU)
        op->relu = true;
    else if (op->kind != MN_OP_BATCH_NORM || !other->buffer ||
             !is_final_before(usage, other, index) || !absorb_operand(op, function, read, other))
        return false;
    y->buffer = result->buffer;
    usage[y->buffer].writer = index;
    remove_fused(graph, map, op);
    return true;
}

void mn_fuse_epilogues(struct mn_graph *graph) {
    struct usage *usage = find_usage(&graph->program);
    for (size_t i = 0; i < graph->program.op_count; i++) {
        enum mn_op_kind kind = graph->program.ops[i].kind;
        if (kind == MN_OP_CONVOLUTION || kind == MN_OP_GEMM || kind == MN_OP_BATCH_NORM)
            while (absorb_reader(graph, usage, i)) continue;
    }
    free(usage);
    mn_sweep(graph);
}

/* Moving a map down to its reader is safe if nothing writes its inputs after it. */
static bool inline_into(struct mn_graph *graph, const struct usage *usage, size_t index,
                        struct mn_op *reader) {
    const struct mn_op *map = &graph->program.ops[index];
    const struct mn_tensor *y = &map->out[MN_Y];
    for (int i = 0; i < map->input_count; i++)
        if (!is_final_before(usage, &map->in[i], index)) return false;
    struct mn_term *terms[MN_MAX_INSTRUCTIONS], *inputs[MN_ROLE_COUNT] = {0};
    struct mn_term *value = mn_lift(graph, map, NULL, terms);
    for (int i = 0; i < reader->input_count; i++) {
        if (reader->in[i].buffer != y->buffer) continue;
        /* A fill looks the same through any view. */
        bool is_same = !map->input_count || mn_tensor_same_view(&reader->in[i], y);
        if (!is_same || (reader->in[i].detached && !graph->is_backward)) return false;
        inputs[i] = value;
    }
    struct mn_op fused = *reader;
    if (!mn_lower(mn_lift(graph, reader, inputs, terms), &fused)) return false;
    if (!graph->is_backward &&
        (fused.expression.length > FORWARD_INSTRUCTIONS || fused.input_count > FORWARD_INPUTS))
        return false;
    /* An op may read the buffer that it writes only through the very same view. */
    for (int i = 0; i < map->input_count; i++)
        if (map->in[i].buffer == reader->out[MN_Y].buffer) return false;
    *reader = fused;
    return true;
}

void mn_fuse_maps(struct mn_graph *graph) {
    struct usage *usage = find_usage(&graph->program);
    for (size_t i = 0; i < graph->program.op_count; i++) {
        struct mn_op *map = &graph->program.ops[i];
        const struct usage *result = &usage[map->out[MN_Y].buffer];
        if (map->kind != MN_OP_MAP || !is_temporary(graph, usage, &map->out[MN_Y]) ||
            result->readers != 1)
            continue;
        /* What is left of the inputs' usage names this op, which comes after their writers: those
         * have been dealt with. */
        struct mn_op *reader = &graph->program.ops[result->reader];
        if (mn_has_expression(reader) && inline_into(graph, usage, i, reader))
            remove_fused(graph, map, reader);
        mn_free_terms(graph);
    }
    free(usage);
    mn_sweep(graph);
}
