/* Convolution and its two gradients.
 *
 * cuDNN wants the filter in the images' layout, and in bfloat16 mode all three tensors in that
 * type. An operand that is not so already is staged: converted before the product, or after it if
 * it is the result. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/ops/engines.h"
#include "kernels/cuda/ops/ops.h"
#include "kernels/cuda/tuning.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"

enum { WIDEST_ALIGNMENT = 16, WORKSPACE_SHARE = 16 /* a plan may want 1/16 of the GPU's memory */ };

static const enum mn_role factors[] = {MN_X, MN_W, MN_Y};

/* The ways to put the op to cuDNN, in the order of preference when they are not timed. */
enum form {
    FUSED,  /* the engine does the bias, ReLU or accumulation too */
    PLAIN,  /* a kernel of ours does */
    PLANAR, /* so, on row-major images: without tensor cores, Winograd's method can repay that */
    DIRECT, /* cuDNN has nothing, and our own kernel runs */
};

struct convolution {
    struct mn_bound_op *bound;
    enum mn_role result;
    const struct mn_tensor *tensors[MN_CONVOLUTION_ROLES];
    float *addresses[MN_CONVOLUTION_ROLES];
    bool is_bf16;

    struct mn_engines *engines[DIRECT]; /* NULL for a form that does not apply */
    enum form form;

    /* The workspace holds the staged operands, then cuDNN's own. */
    size_t offsets[MN_CONVOLUTION_ROLES], staged_bytes;
    /* Weights are staged once a step, by the first op that reads them, and kept here instead. */
    void *filter;
    bool fills_filter;
};

static bool is_convolution(const struct mn_op *op) {
    return op->kind == MN_OP_CONVOLUTION || op->kind == MN_OP_CONVOLUTION_DATA_GRADIENT ||
           op->kind == MN_OP_CONVOLUTION_WEIGHT_GRADIENT;
}

static void find_operands(struct convolution *c, struct mn_bound_op *bound) {
    const struct mn_op *op = bound->op;
    c->bound = bound;
    c->result = op->kind == MN_OP_CONVOLUTION                 ? MN_Y
                : op->kind == MN_OP_CONVOLUTION_DATA_GRADIENT ? MN_X
                                                              : MN_W;
    for (enum mn_role role = MN_X; role <= MN_Y; role++) {
        enum mn_role source = role == MN_Y ? MN_DY : role;
        c->tensors[role] = role == c->result ? &op->out[role] : &op->in[source];
        c->addresses[role] = role == c->result ? bound->out[role] : (float *)bound->in[source];
    }
}

static int64_t channels_of(const struct convolution *c, enum mn_role role) {
    return c->tensors[role]->shape.dims[1];
}

static int64_t tap_count(const struct convolution *c) {
    const struct mn_shape *w = &c->tensors[MN_W]->shape;
    return (int64_t)mn_shape_span(w, 2, w->rank);
}

static bool has_epilogue(const struct convolution *c) {
    return c->addresses[MN_BIAS] || c->bound->op->relu || c->bound->op->accumulate;
}

static size_t staged_bytes_of(const struct convolution *c, enum mn_role role) {
    size_t bytes =
        mn_element_count(c->tensors[role]) * (c->is_bf16 ? sizeof(uint16_t) : sizeof(float));
    return mn_round_up(bytes, MN_ARENA_ALIGNMENT);
}

static bool needs_staging(const struct convolution *c, enum mn_role role, enum form form) {
    if (role == MN_BIAS || form == DIRECT) return false;
    if (form == PLANAR) return role != MN_W;
    if (role == MN_W) return c->is_bf16 || (tap_count(c) > 1 && channels_of(c, MN_W) > 1);
    return c->is_bf16 || (role == c->result && c->bound->op->accumulate && form == PLAIN);
}

static bool is_staged(const struct convolution *c, enum mn_role role) {
    return needs_staging(c, role, c->form);
}

static struct mn_engines *find_engines(const struct convolution *c, enum form form) {
    bool is_fused = form == FUSED;
    const struct mn_op *op = c->bound->op;
    struct mn_convolution_problem problem = {
        .kind = op->kind,
        .stencil = op->stencil,
        .is_planar = form == PLANAR,
        .is_bf16 = c->is_bf16,
        .accumulate = is_fused && op->accumulate,
        .has_bias = is_fused && c->addresses[MN_BIAS],
        .relu = is_fused && op->relu,
    };
    for (enum mn_role role = MN_X; role <= MN_Y; role++) {
        uintptr_t address = needs_staging(c, role, form) ? 0 : (uintptr_t)c->addresses[role];
        address |= WIDEST_ALIGNMENT;
        problem.alignments[role] = (int)(address & -address);
        problem.shapes[role] = c->tensors[role]->shape;
    }
    struct mn_shape *bias = &problem.shapes[MN_BIAS];
    *bias = problem.shapes[MN_Y];
    for (int axis = 0; axis < bias->rank; axis++)
        if (axis != 1) bias->dims[axis] = 1;
    return mn_engines_find(c->bound->gpu, &problem);
}

static void share_filter(struct convolution *c) {
    const struct mn_bound_op *bound = c->bound;
    const struct mn_tensor *w = c->tensors[MN_W];
    if (c->result == MN_W || !needs_staging(c, MN_W, PLAIN) ||
        bound->placement->program->buffers[w->buffer].kind != MN_BUFFER_WEIGHTS)
        return;
    for (const struct mn_bound_op *other = bound - bound->number; other < bound; other++) {
        const struct convolution *earlier = is_convolution(other->op) ? other->state : NULL;
        if (earlier && is_staged(earlier, MN_W) && earlier->filter &&
            earlier->is_bf16 == c->is_bf16 && mn_tensor_same_view(earlier->tensors[MN_W], w)) {
            c->filter = earlier->filter;
            return;
        }
    }
    c->filter = mn_memory_new(&bound->placement->memory, staged_bytes_of(c, MN_W));
    c->fills_filter = true;
}

static bool select_engine(void *context, int candidate) {
    struct convolution *c = context;
    struct mn_bound_op *bound = c->bound;
    for (c->form = FUSED; candidate >= mn_engines_count(c->engines[c->form]); c->form++)
        candidate -= mn_engines_count(c->engines[c->form]);
    c->staged_bytes = 0;
    for (size_t i = 0; i < MN_COUNT(factors); i++) {
        enum mn_role role = factors[i];
        c->offsets[role] = c->staged_bytes;
        if (is_staged(c, role) && !(role == MN_W && c->filter))
            c->staged_bytes += staged_bytes_of(c, role);
    }
    size_t bytes;
    if (!mn_engines_plan(c->engines[c->form], candidate, &bytes) ||
        bytes > bound->gpu->properties.totalGlobalMem / WORKSPACE_SHARE)
        return false;
    bound->workspace_bytes = MN_MAX(c->staged_bytes + bytes, (size_t)MN_SUM_WORKSPACE_BYTES);
    return mn_memory_grow_workspace(&bound->placement->memory, bound->workspace_bytes);
}

static void *staged_address(const struct convolution *c, enum mn_role role) {
    if (role == MN_W && c->filter) return c->filter;
    return c->bound->placement->memory.workspace + c->offsets[role];
}

static void queue_transposition(const struct convolution *c, enum mn_role role) {
    bool is_result = role == c->result;
    const struct mn_shape *shape = &c->tensors[role]->shape;
    uint32_t channels = (uint32_t)shape->dims[1],
             pixels = (uint32_t)mn_shape_span(shape, 2, shape->rank);
    struct mn_transpose_args args = {
        .from = is_result ? staged_address(c, role) : c->addresses[role],
        .to = is_result ? c->addresses[role] : staged_address(c, role),
        .rows = is_result ? channels : pixels,
        .columns = is_result ? pixels : channels,
        .accumulate = is_result && c->bound->op->accumulate,
    };
    args.row_tiles = mn_divisor_of(mn_divide_up(args.rows, MN_TILE));
    args.column_tiles = mn_divisor_of(mn_divide_up(args.columns, MN_TILE));
    dim3 grid = {(uint32_t)shape->dims[0] * args.row_tiles.value * args.column_tiles.value, 1, 1};
    MN_LAUNCH(c->bound->gpu, c->bound->gpu->compute, transpose, grid, args);
}

/* To the staged form, or back if it is the result. Only a filter or a planar image is reordered. */
static void queue_conversion(const struct convolution *c, enum mn_role role) {
    if (c->form == PLANAR) {
        queue_transposition(c, role);
        return;
    }
    bool is_result = role == c->result;
    struct mn_divisor channels = mn_divisor_of(role == MN_W ? channels_of(c, MN_W) : 1);
    struct mn_divisor taps = mn_divisor_of(role == MN_W ? tap_count(c) : 1);
    struct mn_convert_args args = {
        .from = is_result ? staged_address(c, role) : c->addresses[role],
        .to = is_result ? c->addresses[role] : staged_address(c, role),
        .from_bf16 = c->is_bf16 && is_result,
        .to_bf16 = c->is_bf16 && !is_result,
        .count = mn_element_count(c->tensors[role]),
        .rows = is_result ? taps : channels,
        .columns = is_result ? channels : taps,
    };
    MN_LAUNCH(c->bound->gpu, c->bound->gpu->compute, convert, mn_threads(args.count), args);
}

/* In the plain form, this is also what brings a staged image back. */
static void queue_epilogue(const struct convolution *c) {
    bool unstages = c->form == PLAIN && is_staged(c, c->result);
    if (!unstages && !c->addresses[MN_BIAS] && !c->bound->op->relu) return;
    struct mn_epilogue_args args = {
        .product = unstages ? staged_address(c, c->result) : NULL,
        .is_bf16 = c->is_bf16,
        .accumulate = c->bound->op->accumulate,
        .relu = c->bound->op->relu,
        .bias = c->addresses[MN_BIAS],
        .y = c->addresses[c->result],
        .count = mn_element_count(c->tensors[c->result]),
        .row_stride = (uint32_t)channels_of(c, c->result),
        .columns = mn_divisor_of(channels_of(c, c->result)),
    };
    MN_LAUNCH(c->bound->gpu, c->bound->gpu->compute, epilogue, mn_threads(args.count), args);
}

static void stage_operands(const struct convolution *c) {
    for (size_t i = 0; i < MN_COUNT(factors); i++) {
        enum mn_role role = factors[i];
        bool is_ready = role == MN_W && c->filter && !c->fills_filter;
        if (is_staged(c, role) && role != c->result && !is_ready) queue_conversion(c, role);
    }
}

static void finish_result(const struct convolution *c) {
    if (is_staged(c, c->result) && (c->result == MN_W || c->form == PLANAR))
        queue_conversion(c, c->result);
    if (c->result != MN_W && c->form != FUSED) queue_epilogue(c);
}

static void queue_with_cudnn(void *context) {
    const struct convolution *c = context;
    void *addresses[MN_CONVOLUTION_ROLES] = {[MN_BIAS] = c->addresses[MN_BIAS]};
    for (size_t i = 0; i < MN_COUNT(factors); i++) {
        enum mn_role role = factors[i];
        addresses[role] = is_staged(c, role) ? staged_address(c, role) : c->addresses[role];
    }
    stage_operands(c);
    mn_engines_queue(c->engines[c->form], addresses,
                     c->bound->placement->memory.workspace + c->staged_bytes);
    finish_result(c);
}

void mn_queue_conversions(const struct mn_bound_op *bound) {
    const struct convolution *c = bound->state;
    stage_operands(c);
    if (is_staged(c, c->result)) finish_result(c);
}

static void queue_directly(const struct convolution *c) {
    struct mn_direct_convolution_args args = {
        .x = c->addresses[MN_X],
        .w = c->addresses[MN_W],
        .dy = c->addresses[MN_Y],
        .out = c->addresses[c->result],
        .target = c->result,
        .accumulate = c->bound->op->accumulate,
        .count = mn_element_count(c->tensors[c->result]),
        .stencil = c->bound->op->stencil,
    };
    int rank = c->tensors[MN_X]->shape.rank;
    int *dims[] = {args.x_dims, args.w_dims, args.y_dims};
    for (size_t i = 0; i < MN_COUNT(factors); i++)
        for (int axis = 0; axis < 5; axis++)
            dims[i][axis] = axis < rank ? (int)c->tensors[factors[i]]->shape.dims[axis] : 1;
    if (rank == 4) args.stencil.pad[2] = 0, args.stencil.stride[2] = args.stencil.dilation[2] = 1;
    MN_LAUNCH(c->bound->gpu, c->bound->gpu->compute, direct_convolution, mn_threads(args.count),
              args);
    queue_epilogue(c);
}

static char *describe_problem(const struct convolution *c) {
    const struct mn_op *op = c->bound->op;
    char *text = NULL;
    size_t bytes;
    FILE *stream = open_memstream(&text, &bytes);
    if (!stream) abort();
    fprintf(stream, "%s of %s by %s", mn_op_name(op->kind),
            mn_shape_text(&c->tensors[MN_X]->shape).text,
            mn_shape_text(&c->tensors[MN_W]->shape).text);
    for (int i = 0; i < c->tensors[MN_X]->shape.rank - 2; i++)
        fprintf(stream, ", stride %d pad %d dilation %d", op->stencil.stride[i], op->stencil.pad[i],
                op->stencil.dilation[i]);
    fprintf(stream, "%s%s%s", c->addresses[MN_BIAS] ? ", bias" : "", op->relu ? ", ReLU" : "",
            op->accumulate ? ", accumulating" : "");
    for (enum form form = FUSED; form < DIRECT; form++) {
        fprintf(stream, "\nengines of form %d:", (int)form);
        for (int i = 0; i < mn_engines_count(c->engines[form]); i++)
            fprintf(stream, " %d", (int)mn_engine_id(c->engines[form], i));
    }
    fclose(stream);
    return text;
}

void mn_prepare_convolution(struct mn_bound_op *bound) {
    struct convolution *c = bound->state = mn_alloc(1, sizeof *c);
    find_operands(c, bound);
    c->is_bf16 = bound->gpu->config.precision == MN_PRECISION_BF16;
    c->engines[PLAIN] = find_engines(c, PLAIN);
    if (c->is_bf16 && mn_engines_count(c->engines[PLAIN]) == 0) {
        mn_engines_free(c->engines[PLAIN]);
        c->is_bf16 = false;
        c->engines[PLAIN] = find_engines(c, PLAIN);
    }
    /* In bfloat16, the kernel that widens the result does the rest for nothing. */
    bool may_fuse = has_epilogue(c) && !c->is_bf16;
    /* The engines whose ReLU keeps NaN are low in cuDNN's ranking, and use no tensor cores. So one
     * is taken only if timing shows it to be the fastest. */
    if (bound->op->relu && bound->gpu->config.deterministic) may_fuse = false;
    if (may_fuse) c->engines[FUSED] = find_engines(c, FUSED);
    if (bound->gpu->config.precision == MN_PRECISION_F32 && tap_count(c) > 1)
        c->engines[PLANAR] = find_engines(c, PLANAR);
    share_filter(c);
    if (!mn_memory_check(&bound->placement->memory)) return;
    char *problem = describe_problem(c);
    int count = 0;
    for (enum form form = FUSED; form < DIRECT; form++) count += mn_engines_count(c->engines[form]);
    struct mn_contest contest = {problem, count, select_engine, queue_with_cudnn, c};
    if (!mn_tune(bound->gpu, &contest) && !mn_gpu_failed(bound->gpu)) {
        c->form = DIRECT;
        bound->workspace_bytes = MN_SUM_WORKSPACE_BYTES;
        mn_log("layer \"%s\": no cuDNN engine runs this %s; using a slow kernel",
               bound->placement->program->layer_names[bound->op->layer],
               mn_op_name(bound->op->kind));
    }
    free(problem);
}

void mn_queue_convolution(const struct mn_bound_op *bound) {
    struct convolution *c = bound->state;
    if (c->form != DIRECT)
        queue_with_cudnn(c);
    else
        queue_directly(c);
    int64_t channels = channels_of(c, MN_Y);
    if (bound->out[MN_BIAS])
        mn_queue_column_sums(bound, c->addresses[MN_Y],
                             mn_element_count(c->tensors[MN_Y]) / channels, channels,
                             bound->out[MN_BIAS]);
}

void mn_release_convolution(void *state) {
    struct convolution *c = state;
    for (enum form form = FUSED; form < DIRECT; form++) mn_engines_free(c->engines[form]);
    free(c);
}
