#include "worker/engine/net/graph.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/net/term.h"

void mn_graph_init(struct mn_graph *graph) {
    *graph = (struct mn_graph){0};
    MN_APPEND(graph->program.buffers, graph->program.buffer_count, (struct mn_buffer){0});
}

void mn_graph_clear(struct mn_graph *graph) {
    mn_free_terms(graph);
    for (size_t i = 1; i < graph->program.buffer_count; i++) {
        struct mn_buffer *buffer = &graph->program.buffers[i];
        if (buffer->kind == MN_BUFFER_CONSTANT) free(buffer->host);
    }
    free(graph->program.buffers);
    free(graph->program.ops);
    *graph = (struct mn_graph){0};
}

void mn_graph_emit(struct mn_graph *graph, const struct mn_op *op) {
    struct mn_program *program = &graph->program;
    if (mn_graph_failed(graph)) return;
    if (program->op_count == MN_MAX_OPS) {
        mn_error_set(&graph->error, MN_EINVAL, "a pass would take more than %d operations",
                     MN_MAX_OPS);
        return;
    }
    if (program->op_count == graph->op_capacity) {
        size_t capacity = MN_MAX(2 * graph->op_capacity, 32);
        struct mn_op *ops = reallocarray(program->ops, capacity, sizeof *ops);
        if (!ops) {
            mn_error_set(&graph->error, MN_ENOMEM, "out of memory for %zu operations", capacity);
            return;
        }
        program->ops = ops;
        graph->op_capacity = capacity;
    }
    struct mn_op *added = &program->ops[program->op_count++];
    *added = *op;
    added->layer = graph->layer;
    added->is_backward = graph->is_backward;
}

int mn_check_size(const struct mn_shape *shape, struct mn_error *err) {
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->dims[axis] < 1)
            return mn_fail(err, MN_EINVAL, "a blob of shape %s would be empty",
                           mn_shape_text(shape).text);
        if (shape->dims[axis] > INT32_MAX / count)
            return mn_fail(err, MN_EINVAL,
                           "a blob of shape %s is too large: the limit is %d values",
                           mn_shape_text(shape).text, INT32_MAX);
        count *= shape->dims[axis];
    }
    return MN_OK;
}

struct mn_tensor mn_new_buffer(struct mn_graph *graph, enum mn_buffer_kind kind,
                               struct mn_tensor layout) {
    struct mn_program *program = &graph->program;
    if (mn_graph_failed(graph) || mn_check_size(&layout.shape, &graph->error) != MN_OK)
        return (struct mn_tensor){.shape = layout.shape};
    struct mn_buffer buffer = {kind, mn_shape_count(&layout.shape) * sizeof(float), .keep = 1};
    if (kind == MN_BUFFER_INPUT) buffer.index = program->input_count++;
    layout.buffer = (uint32_t)program->buffer_count;
    MN_APPEND(program->buffers, program->buffer_count, buffer);
    return layout;
}

struct mn_tensor mn_new_tensor(struct mn_graph *graph, struct mn_shape shape) {
    return mn_new_buffer(graph, MN_BUFFER_SCRATCH, mn_tensor_row_major(&shape));
}

static struct mn_tensor layout_like(struct mn_shape shape, const struct mn_tensor *model) {
    struct mn_tensor layout = {.shape = shape};
    int order[MN_MAX_RANK] = {0};
    mn_tensor_axis_order(model, order);
    uint64_t stride = 1; /* unsigned, since the shape has yet to be checked */
    for (int place = shape.rank - 1; place >= 0; place--) {
        layout.strides[order[place]] = (int64_t)stride;
        stride *= (uint64_t)shape.dims[order[place]];
    }
    return layout;
}

struct mn_tensor mn_new_like(struct mn_graph *graph, struct mn_shape shape,
                             struct mn_tensor model) {
    assert(shape.rank == model.shape.rank);
    /* Where the model's strides leave the order open, one of the two usual layouts is meant. */
    struct mn_tensor rows = mn_tensor_row_major(&model.shape);
    if (mn_is_broadcast(&model) || mn_tensor_same_layout(&model, &rows))
        return mn_new_tensor(graph, shape);
    return mn_new_buffer(graph, MN_BUFFER_SCRATCH, layout_like(shape, &model));
}

struct mn_tensor mn_new_constant(struct mn_graph *graph, struct mn_shape shape,
                                 const float *values) {
    struct mn_tensor tensor = mn_new_buffer(graph, MN_BUFFER_CONSTANT, mn_tensor_row_major(&shape));
    if (mn_graph_failed(graph)) return tensor;
    struct mn_buffer *buffer = mn_buffer_of(graph, &tensor);
    buffer->host = malloc(buffer->bytes);
    if (buffer->host)
        memcpy(buffer->host, values, buffer->bytes);
    else
        mn_error_set(&graph->error, MN_ENOMEM, "out of memory for a blob of shape %s",
                     mn_shape_text(&shape).text);
    return tensor;
}

struct mn_tensor mn_new_state(struct mn_graph *graph, struct mn_shape shape) {
    return mn_detach(mn_new_buffer(graph, MN_BUFFER_STATE, mn_tensor_row_major(&shape)));
}

struct mn_tensor mn_new_output(struct mn_graph *graph, struct mn_tensor x) {
    struct mn_tensor copy = mn_new_buffer(graph, MN_BUFFER_OUTPUT, mn_tensor_row_major(&x.shape));
    mn_store(copy, mn_read(graph, x));
    return copy;
}

struct mn_tensor mn_detach(struct mn_tensor x) {
    x.detached = true;
    return x;
}

struct mn_tensor mn_slice(struct mn_tensor x, int axis, int64_t first, int64_t count) {
    assert(first >= 0 && first + count <= x.shape.dims[axis]);
    x.offset += first * x.strides[axis];
    x.shape.dims[axis] = count;
    return x;
}

struct mn_tensor mn_swap_axes(struct mn_tensor x, int a, int b) {
    struct mn_tensor swapped = x;
    swapped.shape.dims[a] = x.shape.dims[b], swapped.strides[a] = x.strides[b];
    swapped.shape.dims[b] = x.shape.dims[a], swapped.strides[b] = x.strides[a];
    return swapped;
}

struct mn_tensor mn_align(struct mn_tensor x, int axis, int rank) {
    assert(axis + x.shape.rank <= rank && rank <= MN_MAX_RANK);
    struct mn_tensor aligned = x;
    aligned.shape.rank = rank;
    for (int i = 0; i < rank; i++) {
        bool is_own = i >= axis && i < axis + x.shape.rank;
        aligned.shape.dims[i] = is_own ? x.shape.dims[i - axis] : 1;
        aligned.strides[i] = is_own ? x.strides[i - axis] : 0;
    }
    return aligned;
}

struct mn_tensor mn_broadcast(struct mn_tensor x, struct mn_shape shape) {
    if (x.shape.rank == 0) x = mn_align(x, 0, shape.rank);
    assert(x.shape.rank == shape.rank);
    for (int axis = 0; axis < shape.rank; axis++) {
        if (x.shape.dims[axis] == shape.dims[axis]) continue;
        assert(x.shape.dims[axis] == 1);
        x.strides[axis] = 0;
    }
    x.shape = shape;
    return x;
}

bool mn_is_broadcast(const struct mn_tensor *x) {
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (x->shape.dims[axis] > 1 && x->strides[axis] == 0) return true;
    return false;
}

bool mn_covers_buffer(const struct mn_graph *graph, const struct mn_tensor *x) {
    return mn_tensor_distinct_count(x) * sizeof(float) == mn_buffer_of(graph, x)->bytes;
}

struct mn_tensor mn_reinterpret(struct mn_tensor x, struct mn_shape shape) {
    struct mn_tensor view = mn_tensor_row_major(&shape);
    view.buffer = x.buffer, view.offset = x.offset, view.detached = x.detached;
    return view;
}

static struct mn_tensor in_layout(struct mn_graph *graph, struct mn_tensor x,
                                  struct mn_tensor layout) {
    if (mn_tensor_same_layout(&x, &layout)) {
        memcpy(x.strides, layout.strides, sizeof x.strides);
        return x;
    }
    struct mn_tensor copy = mn_new_buffer(graph, MN_BUFFER_SCRATCH, layout);
    mn_store(copy, mn_read(graph, x));
    return copy;
}

struct mn_tensor mn_row_major(struct mn_graph *graph, struct mn_tensor x) {
    return in_layout(graph, x, mn_tensor_row_major(&x.shape));
}

struct mn_tensor mn_channels_last(struct mn_graph *graph, struct mn_tensor x) {
    return in_layout(graph, x, mn_tensor_channels_last(&x.shape));
}

struct mn_tensor mn_dense(struct mn_graph *graph, struct mn_tensor x) {
    return in_layout(graph, x, layout_like(x.shape, &x));
}

/* From the last axis back, hands out the runs of x that are evenly spaced in memory. It fails if a
 * new axis would straddle two runs. */
static bool find_strides(const struct mn_tensor *x, struct mn_tensor *view) {
    int64_t left = 1, stride = 1; /* of the current run */
    int next = x->shape.rank - 1;
    for (int axis = view->shape.rank - 1; axis >= 0; axis--) {
        int64_t size = view->shape.dims[axis];
        for (; left % size != 0; next--) {
            if (x->shape.dims[next] == 1) continue;
            if (left == 1) stride = x->strides[next];
            if (x->strides[next] != stride * left) return false;
            left *= x->shape.dims[next];
        }
        view->strides[axis] = stride;
        stride *= size;
        left /= size;
    }
    return true;
}

struct mn_tensor mn_reshape(struct mn_graph *graph, struct mn_tensor x, struct mn_shape shape) {
    if (mn_graph_failed(graph)) return (struct mn_tensor){.shape = shape};
    assert(mn_shape_count(&shape) == mn_shape_count(&x.shape));
    struct mn_tensor view = mn_reinterpret(x, shape);
    return find_strides(&x, &view) ? view : mn_reinterpret(mn_row_major(graph, x), shape);
}
