/* Convolutions by oneDNN. Blobs stay channels-last; only the weights, or their gradient, are
 * reordered to and from the layout that oneDNN prefers, in the workspace. */
#include <stdlib.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/dnnl_versions.h"
#include "lib/base/memory.h"

#define TRY(call) MN_TRY(mn_dnnl_check(call, "prepare it", err))

enum { PAGE_BYTES = 4096 };

enum operand { X, W, BIAS, Y, SCRATCHPAD, PLAIN_W, OPERAND_COUNT };

struct convolution {
    dnnl_stream_t stream;
    dnnl_primitive_t primitive, reorder;
    dnnl_memory_t memories[OPERAND_COUNT];
    size_t scratchpad_at, addend_at; /* in the workspace, which starts with the weights */
};

/* What is needed only while preparing. */
struct draft {
    struct mn_dnnl_problem problem;
    mn_dnnl_layout plain_w;
    dnnl_post_ops_t post_ops;
    dnnl_primitive_attr_t attr;
    dnnl_primitive_desc_t forward, wanted, reorder;
};

static void execute(const struct mn_call *call, dnnl_primitive_t primitive, int count,
                    const dnnl_exec_arg_t *arguments) {
    const struct convolution *c = call->state;
    mn_dnnl_check(dnnl_primitive_execute(primitive, c->stream, count, arguments), "convolve",
                  call->err);
    dnnl_stream_wait(c->stream);
}

static void reorder(const struct mn_call *call, enum operand from, enum operand to) {
    const struct convolution *c = call->state;
    execute(
        call, c->reorder, 2,
        (dnnl_exec_arg_t[]){{DNNL_ARG_FROM, c->memories[from]}, {DNNL_ARG_TO, c->memories[to]}});
}

static void run(const struct mn_call *call) {
    static const int names[][PLAIN_W] = {
        {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST, DNNL_ARG_SCRATCHPAD},
        {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, 0, DNNL_ARG_DIFF_DST, DNNL_ARG_SCRATCHPAD},
        {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_BIAS, DNNL_ARG_DIFF_DST,
         DNNL_ARG_SCRATCHPAD},
    };
    const struct convolution *c = call->state;
    const struct mn_op *op = call->op;
    char *workspace = call->workspace;
    float *addend = (float *)(workspace + c->addend_at);
    const void *addresses[OPERAND_COUNT] = {
        [X] = op->accumulate   ? addend
              : call->in[MN_X] ? call->in[MN_X]
                               : call->out[MN_X],
        [W] = workspace,
        [BIAS] = call->in[MN_BIAS] ? call->in[MN_BIAS] : call->out[MN_BIAS],
        [Y] = call->in[MN_DY] ? call->in[MN_DY] : call->out[MN_Y],
        [SCRATCHPAD] = workspace + c->scratchpad_at,
        [PLAIN_W] = call->in[MN_W] ? call->in[MN_W] : call->out[MN_W],
    };
    dnnl_exec_arg_t arguments[OPERAND_COUNT];
    int count = 0;
    for (int i = 0; i < OPERAND_COUNT; i++) {
        if (!c->memories[i]) continue;
        dnnl_memory_set_data_handle(c->memories[i], (void *)addresses[i]);
        if (i != PLAIN_W)
            arguments[count++] =
                (dnnl_exec_arg_t){names[op->kind - MN_OP_CONVOLUTION][i], c->memories[i]};
    }
    if (call->in[MN_W]) reorder(call, PLAIN_W, W);
    execute(call, c->primitive, count, arguments);
    if (call->out[MN_W]) reorder(call, W, PLAIN_W);
    if (!op->accumulate) return;
    float *dx = call->out[MN_X];
    size_t size = mn_shape_count(&op->out[MN_X].shape);
#pragma omp parallel for simd
    for (size_t i = 0; i < size; i++) dx[i] += addend[i];
}

static void release(void *state) {
    struct convolution *c = state;
    for (int i = 0; i < OPERAND_COUNT; i++)
        if (c->memories[i]) dnnl_memory_destroy(c->memories[i]);
    if (c->primitive) dnnl_primitive_destroy(c->primitive);
    if (c->reorder) dnnl_primitive_destroy(c->reorder);
    if (c->stream) dnnl_stream_destroy(c->stream);
    free(c);
}

static void state_problem(const struct mn_op *op, struct draft *draft) {
    static const dnnl_format_tag_t plain[] = {[4] = dnnl_abcd, dnnl_abcde, dnnl_abcdef};
    struct mn_convolution_shapes shapes = mn_convolution_shapes(op);
    struct mn_shape w = *shapes.w;
    if (op->stencil.groups > 1) {
        w = (struct mn_shape){w.rank + 1, {op->stencil.groups, w.dims[0] / op->stencil.groups}};
        for (int axis = 2; axis < w.rank; axis++) w.dims[axis] = shapes.w->dims[axis - 1];
    }
    struct mn_dnnl_problem *problem = &draft->problem;
    dnnl_format_tag_t channels_last = shapes.x->rank == 4 ? dnnl_nhwc : dnnl_ndhwc;
    problem->x = mn_dnnl_layout_new(shapes.x, channels_last);
    problem->y = mn_dnnl_layout_new(shapes.y, channels_last);
    problem->w = mn_dnnl_layout_new(&w, dnnl_format_tag_any);
    draft->plain_w = mn_dnnl_layout_new(&w, plain[w.rank]);
    if (op->in[MN_BIAS].buffer || op->out[MN_BIAS].buffer)
        problem->bias = mn_dnnl_layout_new(&(struct mn_shape){1, {shapes.y->dims[1]}}, dnnl_a);
    for (int i = 0; i < shapes.x->rank - 2; i++) {
        problem->strides[i] = op->stencil.stride[i];
        problem->dilations[i] = op->stencil.dilation[i] - 1;
        problem->padding[i] = op->stencil.pad[i];
    }
}

static int describe(const struct mn_cpu *cpu, const struct mn_op *op, struct draft *draft,
                    struct mn_error *err) {
    TRY(dnnl_primitive_attr_create(&draft->attr));
    TRY(dnnl_primitive_attr_set_scratchpad_mode(draft->attr, dnnl_scratchpad_mode_user));
    if (op->relu) {
        TRY(dnnl_post_ops_create(&draft->post_ops));
        TRY(mn_dnnl_append_relu(draft->post_ops));
        TRY(dnnl_primitive_attr_set_post_ops(draft->attr, draft->post_ops));
    }
    if (op->kind != MN_OP_CONVOLUTION)
        TRY(mn_dnnl_describe(&draft->forward, cpu->engine, MN_OP_CONVOLUTION, &draft->problem, NULL,
                             NULL));
    TRY(mn_dnnl_describe(&draft->wanted, cpu->engine, op->kind, &draft->problem, draft->forward,
                         draft->attr));
    return MN_OK;
}

static size_t padded_bytes(mn_dnnl_layout layout) {
    return layout ? mn_round_up(dnnl_memory_desc_get_size(layout), PAGE_BYTES) : 0;
}

static int prepare(const struct mn_cpu *cpu, const struct mn_op *op, struct draft *draft,
                   struct mn_kernel *kernel, struct mn_error *err) {
    struct convolution *c = kernel->state;
    TRY(dnnl_stream_create(&c->stream, cpu->engine, dnnl_stream_default_flags));
    state_problem(op, draft);
    MN_TRY(describe(cpu, op, draft, err));
    bool writes_weights = op->kind == MN_OP_CONVOLUTION_WEIGHT_GRADIENT;
    mn_dnnl_layout layouts[OPERAND_COUNT] = {
        [X] = draft->problem.x,
        [W] = dnnl_primitive_desc_query_md(
            draft->wanted, writes_weights ? dnnl_query_diff_weights_md : dnnl_query_weights_md, 0),
        [BIAS] = draft->problem.bias,
        [Y] = draft->problem.y,
        [SCRATCHPAD] = dnnl_primitive_desc_query_md(draft->wanted, dnnl_query_scratchpad_md, 0),
        [PLAIN_W] = draft->plain_w,
    };
    for (int i = 0; i < OPERAND_COUNT; i++)
        if (padded_bytes(layouts[i]))
            TRY(dnnl_memory_create(&c->memories[i], layouts[i], cpu->engine, DNNL_MEMORY_NONE));
    TRY(dnnl_reorder_primitive_desc_create(&draft->reorder, layouts[writes_weights ? W : PLAIN_W],
                                           cpu->engine, layouts[writes_weights ? PLAIN_W : W],
                                           cpu->engine, NULL));
    TRY(dnnl_primitive_create(&c->reorder, draft->reorder));
    TRY(dnnl_primitive_create(&c->primitive, draft->wanted));
    c->scratchpad_at = padded_bytes(layouts[W]);
    c->addend_at = c->scratchpad_at + padded_bytes(layouts[SCRATCHPAD]);
    kernel->workspace_bytes = c->addend_at + (op->accumulate ? padded_bytes(layouts[X]) : 0);
    return MN_OK;
}

int mn_dnnl_convolution(const struct mn_cpu *cpu, const struct mn_op *op, struct mn_kernel *kernel,
                        struct mn_error *err) {
    struct convolution *c = mn_alloc(1, sizeof *c);
    *kernel = (struct mn_kernel){.run = run, .state = c, .release = release};
    struct draft draft = {0};
    int code = prepare(cpu, op, &draft, kernel, err);
    dnnl_primitive_desc_t descriptions[] = {draft.forward, draft.wanted, draft.reorder};
    for (size_t i = 0; i < MN_COUNT(descriptions); i++)
        if (descriptions[i]) dnnl_primitive_desc_destroy(descriptions[i]);
    mn_dnnl_layout layouts[] = {draft.problem.x, draft.problem.w, draft.problem.bias,
                                draft.problem.y, draft.plain_w};
    for (size_t i = 0; i < MN_COUNT(layouts); i++) mn_dnnl_layout_free(layouts[i]);
    if (draft.attr) dnnl_primitive_attr_destroy(draft.attr);
    if (draft.post_ops) dnnl_post_ops_destroy(draft.post_ops);
    return code;
}
