/* Maps, sums and matrix products. */
#include <assert.h>

#include "kernels/cuda/ops/ops.h"
#include "lib/base/memory.h"
#include "lib/base/planted.h"

enum {
    WARP = 32,
    LEAST_WALK = 4 * MN_UNROLL, /* elements for each thread, below which a sum is not split */
};

/* Values share slots once they are dead, which keeps a thread's few in the first-level cache. */
static void assign_slots(const struct mn_expression *expression, struct mn_expression_args *args) {
    int last_use[MN_MAX_INSTRUCTIONS] = {0}, busy_until[MN_SLOT_COUNT] = {0};
    for (int i = 0; i < expression->length; i++)
        for (int k = 0; k < mn_argument_count(expression->code[i].function); k++)
            last_use[expression->code[i].arguments[k]] = i;
    args->expression = *expression;
    for (int i = 0; i < expression->length; i++) {
        for (int k = 0; k < mn_argument_count(expression->code[i].function); k++)
            args->expression.code[i].arguments[k] = args->slots[expression->code[i].arguments[k]];
        uint8_t slot = 0;
        while (slot < MN_SLOT_COUNT && busy_until[slot] > i) slot++;
        assert(slot < MN_SLOT_COUNT);
        args->slots[i] = slot;
        busy_until[slot] = last_use[i];
    }
}

static void add_axis(const struct mn_op *op, int axis, struct mn_expression_args *args) {
    const struct mn_tensor *y = &op->out[MN_Y];
    args->dims[args->rank] = mn_divisor_of(y->shape.dims[axis]);
    args->y_strides[args->rank] = (uint32_t)y->strides[axis];
    for (int i = 0; i < op->input_count; i++)
        args->in[i].strides[args->rank] = (uint32_t)op->in[i].strides[axis];
    args->rank++;
}

static struct mn_expression_args arguments_of(const struct mn_bound_op *bound) {
    const struct mn_op *op = bound->op;
    const struct mn_tensor *y = &op->out[MN_Y];
    struct mn_expression_args args = {.step = bound->placement->step,
                                      .kept_count = 1,
                                      .walked_count = 1,
                                      .y = bound->out[MN_Y],
                                      .accumulate = op->accumulate};
    assign_slots(&op->expression, &args);
    for (int i = 0; i < op->input_count; i++)
        args.in[i] = (struct mn_expression_operand){bound->in[i], .offset = op->in[i].offset};
    for (int axis = 0; op->kind == MN_OP_SUM && axis < y->shape.rank; axis++) {
        if (!y->strides[axis]) continue;
        add_axis(op, axis, &args);
        args.kept_count *= (uint32_t)y->shape.dims[axis];
    }
    args.kept_rank = args.rank;
    for (int axis = 0; axis < y->shape.rank; axis++) {
        if (op->kind == MN_OP_SUM && y->strides[axis]) continue;
        add_axis(op, axis, &args);
        args.walked_count *= (uint32_t)y->shape.dims[axis];
    }
    return args;
}

void mn_queue_map(const struct mn_bound_op *bound) {
    struct mn_expression_args args = arguments_of(bound);
    MN_LAUNCH(bound->gpu, bound->gpu->compute, map,
              mn_threads(mn_divide_up(args.walked_count, MN_UNROLL)), args);
}

/* An op over a dense [rows, columns], whose expression starts by loading it. */
static struct mn_op matrix_op(enum mn_op_kind kind, int64_t rows, int64_t columns) {
    struct mn_op op = {.kind = kind, .input_count = 1};
    op.expression = (struct mn_expression){1, {{.function = MN_LOAD}}};
    op.in[0] = op.out[MN_Y] = mn_tensor_row_major(&(struct mn_shape){2, {rows, columns}});
    return op;
}

static struct mn_bound_op bind_like(const struct mn_bound_op *other, const struct mn_op *op,
                                    const float *x, float *y) {
    return (struct mn_bound_op){
        .gpu = other->gpu, .placement = other->placement, .op = op, .in[0] = x, .out[MN_Y] = y};
}

void mn_prepare_sum(struct mn_bound_op *bound) {
    bound->workspace_bytes = MN_SUM_WORKSPACE_BYTES;
}

/* Returns into how many blocks each sum is split. */
static uint32_t queue_partial_sums(const struct mn_bound_op *bound, bool may_split) {
    const struct mn_tensor *y = &bound->op->out[MN_Y];
    struct mn_expression_args args = arguments_of(bound);
    uint32_t lanes = mn_lanes_for(mn_divide_up(args.walked_count, MN_UNROLL), MN_THREADS);
    args.kept_is_fastest = y->strides[y->shape.rank - 1] != 0;
    args.kept_lanes = MN_THREADS / lanes;
    if (args.kept_is_fastest)
        args.kept_lanes = MN_MAX(args.kept_lanes, mn_lanes_for(args.kept_count, WARP));
    args.partials = (float *)bound->placement->memory.workspace;
    dim3 grid = {mn_divide_up(args.kept_count, args.kept_lanes), 1, 1};
    uint32_t shares = args.walked_count / (MN_THREADS / args.kept_lanes * LEAST_WALK);
    if (may_split) grid.y = MN_MAX(1, MN_MIN(shares, MN_FULL_GRID / grid.x));
    MN_LAUNCH(bound->gpu, bound->gpu->compute, sum, grid, args);
    return grid.y;
}

void mn_queue_sum(const struct mn_bound_op *bound) {
    uint32_t splits = queue_partial_sums(bound, true);
    if (splits == 1) return;
    /* The partial sums are dense: the kept axes, then the splits. At least one axis was summed
     * over, so the rank does not grow. */
    const struct mn_tensor *y = &bound->op->out[MN_Y];
    struct mn_op op = matrix_op(MN_OP_SUM, 1, 1);
    struct mn_tensor *totals = &op.out[MN_Y];
    *totals = (struct mn_tensor){0};
    for (int axis = 0; axis < y->shape.rank; axis++) {
        if (!y->strides[axis]) continue;
        totals->strides[totals->shape.rank] = y->strides[axis];
        totals->shape.dims[totals->shape.rank++] = y->shape.dims[axis];
    }
    totals->shape.dims[totals->shape.rank++] = splits;
    op.in[0] = mn_tensor_row_major(&totals->shape);
    op.accumulate = bound->op->accumulate;
    struct mn_bound_op rest =
        bind_like(bound, &op, (float *)bound->placement->memory.workspace, bound->out[MN_Y]);
    queue_partial_sums(&rest, false);
}

void mn_queue_column_sums(const struct mn_bound_op *bound, const float *x, int64_t rows,
                          int64_t columns, float *sums) {
    struct mn_op op = matrix_op(MN_OP_SUM, rows, columns);
    op.out[MN_Y].strides[0] = 0;
    struct mn_bound_op sum = bind_like(bound, &op, x, sums);
    mn_queue_sum(&sum);
}

void mn_queue_scaling(const struct mn_bound_op *bound, float *x, int64_t count, float factor) {
    struct mn_op op = matrix_op(MN_OP_MAP, 1, count);
    op.expression.code[1] = (struct mn_instruction){.function = MN_CONSTANT, .constant = factor};
    op.expression.code[2] = (struct mn_instruction){.function = MN_MULTIPLY, .arguments = {0, 1}};
    op.expression.length = 3;
    struct mn_bound_op map = bind_like(bound, &op, x, x);
    mn_queue_map(&map);
}

/* cuBLAS reads columns, so to it a matrix that lies in rows is that matrix's transpose. */
struct blas_matrix {
    cublasOperation_t operation;
    int leading;
};

static struct blas_matrix transpose_of(const struct mn_tensor *matrix) {
    if (matrix->strides[1] == 1 && matrix->strides[0] >= matrix->shape.dims[1])
        return (struct blas_matrix){CUBLAS_OP_N, (int)(MN_PLANTED(leading_dimension_swapped)
                                                           ? matrix->shape.dims[0]
                                                           : matrix->strides[0])};
    return (struct blas_matrix){CUBLAS_OP_T, (int)matrix->strides[1]};
}

/* As Y' = W' X'. */
void mn_queue_gemm(const struct mn_bound_op *bound) {
    static const cublasComputeType_t arithmetic[] = {
        [MN_PRECISION_F32] = CUBLAS_COMPUTE_32F,
        [MN_PRECISION_TF32] = CUBLAS_COMPUTE_32F_FAST_TF32,
        [MN_PRECISION_BF16] = CUBLAS_COMPUTE_32F_FAST_16BF,
    };
    struct mn_gpu *gpu = bound->gpu;
    const struct mn_op *op = bound->op;
    const struct mn_tensor *y = &op->out[MN_Y];
    struct blas_matrix x = transpose_of(&op->in[MN_X]), w = transpose_of(&op->in[MN_W]);
    int m = (int)y->shape.dims[0], n = (int)y->shape.dims[1], k = (int)op->in[MN_X].shape.dims[1];
    int y_leading = m > 1 ? (int)y->strides[0] : n;
    float one = 1, kept = op->accumulate ? 1 : 0;
    MN_CUBLAS(gpu, cublasGemmEx(gpu->cublas, w.operation, x.operation, n, m, k, &one,
                                bound->in[MN_W], CUDA_R_32F, w.leading, bound->in[MN_X], CUDA_R_32F,
                                x.leading, &kept, bound->out[MN_Y], CUDA_R_32F, y_leading,
                                arithmetic[gpu->config.precision], CUBLAS_GEMM_DEFAULT));
    if (!bound->in[MN_BIAS] && !op->relu) return;
    struct mn_epilogue_args args = {.relu = op->relu,
                                    .bias = bound->in[MN_BIAS],
                                    .y = bound->out[MN_Y],
                                    .count = mn_element_count(y),
                                    .row_stride = (uint32_t)y_leading,
                                    .columns = mn_divisor_of(n)};
    MN_LAUNCH(gpu, gpu->compute, epilogue, mn_threads(args.count), args);
}
