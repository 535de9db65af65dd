/* Maps and sums. The expression is interpreted over a tile of elements at a time, so that each
 * instruction is one vectorised loop. A tile is part of the last axis, or several short rows. */
#include "kernels/cpu/simd/exponential.h"

enum { TILE = 256 };

struct tiling {
    int64_t rows, columns;           /* the last two axes */
    int64_t tile_rows, tile_columns; /* of a whole tile */
    int64_t down, across, count;     /* tiles */
};

struct tile {
    int64_t plane, row, column;
    int rows, columns;
};

/* One operand's elements in a tile. */
struct view {
    int64_t first, row_stride, stride;
};

static struct tiling tiling_of(const struct mn_shape *shape) {
    struct tiling t = {.rows = shape->rank > 1 ? shape->dims[shape->rank - 2] : 1,
                       .columns = shape->dims[shape->rank - 1]};
    t.tile_columns = MN_MIN(t.columns, TILE);
    t.tile_rows = TILE / t.tile_columns;
    t.down = (t.rows + t.tile_rows - 1) / t.tile_rows;
    t.across = (t.columns + t.tile_columns - 1) / t.tile_columns;
    t.count = (int64_t)mn_shape_span(shape, 0, shape->rank - 2) * t.down * t.across;
    return t;
}

static struct tile tile_at(const struct tiling *t, int64_t index) {
    struct tile tile = {.plane = index / t->across / t->down,
                        .row = index / t->across % t->down * t->tile_rows,
                        .column = index % t->across * t->tile_columns};
    tile.rows = (int)MN_MIN(t->tile_rows, t->rows - tile.row);
    tile.columns = (int)MN_MIN(t->tile_columns, t->columns - tile.column);
    return tile;
}

MN_INLINE struct view view_of(const struct mn_tensor *x, const struct tile *tile) {
    int rank = x->shape.rank;
    struct view w = {0, rank > 1 ? x->strides[rank - 2] : 0, x->strides[rank - 1]};
    w.first = tile->row * w.row_stride + tile->column * w.stride;
    for (int64_t axis = rank - 3, plane = tile->plane; axis >= 0; plane /= x->shape.dims[axis--])
        w.first += plane % x->shape.dims[axis] * x->strides[axis];
    return w;
}

static bool is_contiguous(struct view w, const struct tile *tile) {
    return w.stride == 1 && (tile->rows == 1 || w.row_stride == tile->columns);
}

static const float *read_tile(const float *x, struct view w, const struct tile *tile,
                              float *restrict out) {
    x += w.first;
    if (is_contiguous(w, tile)) return x;
    float *row = out;
    for (int r = 0, n = tile->columns; r < tile->rows; r++, row += n, x += w.row_stride) {
        if (w.stride == 0)
            for (int i = 0; i < n; i++) row[i] = *x;
        else if (w.stride == 1)
            for (int i = 0; i < n; i++) row[i] = x[i];
        else
            for (int i = 0; i < n; i++) row[i] = x[i * w.stride];
    }
    return out;
}

static void number_tile(const struct mn_call *call, const struct mn_instruction *step,
                        const struct tile *tile, float *out) {
    const struct mn_tensor *operand = &call->op->in[step->operand];
    struct view w = view_of(operand, tile);
    uint64_t key = mn_random_key(step->key, call->batch);
    for (int r = 0, n = tile->columns; r < tile->rows; r++, out += n) {
        int32_t first = (int32_t)(operand->offset + w.first + r * w.row_stride);
        if (step->function == MN_POSITION)
            for (int i = 0; i < n; i++) out[i] = (float)(first + i * (int32_t)w.stride);
        else
            for (int i = 0; i < n; i++) out[i] = mn_random_uniform(key, first + i * w.stride);
    }
}

MN_INLINE float apply(int function, float a, float b, float c) {
    if (function == MN_EXP) return mn_exp(a);
    if (function == MN_SIGMOID) return 1 / (1 + mn_exp(-a));
    if (function == MN_TANH) return mn_tanh(a);
    return mn_apply(function, a, b, c);
}

/* `out` may be one of the arguments. */
MN_INLINE void apply_to_all(int function, const float *a, const float *b, const float *c,
                            float *out, int count) {
#pragma omp simd
    for (int i = 0; i < count; i++) out[i] = apply(function, a[i], b[i], c[i]);
}

/* Returns the tile's results, which the last instruction puts in `result` if it computes them. */
static const float *evaluate(const struct mn_call *call, const struct tile *tile,
                             float (*registers)[TILE], float *result) {
    const struct mn_expression *expression = &call->op->expression;
    const float *values[MN_MAX_INSTRUCTIONS], *value = values[0] = registers[0];
    int count = tile->rows * tile->columns;
    for (int i = 0; i < expression->length; i++) {
        const struct mn_instruction *step = &expression->code[i];
        float *out = result && i == expression->length - 1 ? result : registers[i];
        value = out;
        switch (step->function) {
        case MN_CONSTANT: value = registers[i]; break;
        case MN_LOAD:
            value = read_tile(call->in[step->operand], view_of(&call->op->in[step->operand], tile),
                              tile, out);
            break;
        case MN_POSITION:
        case MN_UNIFORM: number_tile(call, step, tile, out); break;
#define APPLY(code, argument_count, formula)                                                       \
    case code:                                                                                     \
        apply_to_all(code, values[step->arguments[0]], values[step->arguments[1]],                 \
                     values[step->arguments[2]], out, count);                                      \
        break;
            MN_FUNCTIONS(APPLY)
        default: break;
        }
        values[i] = value;
    }
    return value;
}

static void write_tile(float *y, struct view w, const struct tile *tile, const float *values) {
    for (int r = 0, n = tile->columns; r < tile->rows; r++, values += n, y += w.row_stride) {
        if (w.stride == 1)
            memmove(y, values, n * sizeof *y);
        else
            for (int i = 0; i < n; i++) y[i * w.stride] = values[i];
    }
}

static void add_tile(float *restrict y, struct view w, const struct tile *tile,
                     const float *values) {
    for (int r = 0, n = tile->columns; r < tile->rows; r++, values += n, y += w.row_stride) {
        if (w.stride == 0) {
            float total = 0;
#pragma omp simd reduction(+ : total)
            for (int i = 0; i < n; i++) total += values[i];
            *y += total;
        } else if (w.stride == 1) {
            for (int i = 0; i < n; i++) y[i] += values[i];
        } else {
            for (int i = 0; i < n; i++) y[i * w.stride] += values[i];
        }
    }
}

static void run_tiles(const struct mn_call *call, const struct tiling *tiling, int64_t first,
                      int64_t end) {
    const struct mn_op *op = call->op;
    _Alignas(64) float registers[MN_MAX_INSTRUCTIONS][TILE];
    memset(registers[0], 0, sizeof registers[0]); /* what unused arguments name */
    for (int i = 0; i < op->expression.length; i++)
        if (op->expression.code[i].function == MN_CONSTANT)
            for (int j = 0; j < TILE; j++) registers[i][j] = op->expression.code[i].constant;
    for (int64_t index = first; index < end; index++) {
        struct tile tile = tile_at(tiling, index);
        struct view w = view_of(&op->out[MN_Y], &tile);
        float *y = call->out[MN_Y] + w.first;
        bool is_direct = op->kind == MN_OP_MAP && is_contiguous(w, &tile);
        const float *values = evaluate(call, &tile, registers, is_direct ? y : NULL);
        if (op->kind == MN_OP_SUM)
            add_tile(y, w, &tile, values);
        else if (!is_direct || values != y)
            write_tile(y, w, &tile, values);
    }
}

static void clear(float *y, const struct mn_tensor *view, int axis) {
    int64_t stride = view->strides[axis], count = stride ? view->shape.dims[axis] : 1;
    if (axis + 1 < view->shape.rank)
        for (int64_t i = 0; i < count; i++) clear(y + i * stride, view, axis + 1);
    else
        for (int64_t i = 0; i < count; i++) y[i * stride] = 0;
}

/* Threads must not add to the same element, so they divide a sum only along a first axis that is
 * kept. */
static int64_t part_count(const struct mn_op *op, const struct tiling *tiling) {
    const struct mn_tensor *y = &op->out[MN_Y];
    if (op->kind == MN_OP_MAP) return tiling->count;
    return !y->strides[0] ? 1 : y->shape.rank > 2 ? y->shape.dims[0] : tiling->down;
}

static void run_parts(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    struct tiling tiling = tiling_of(&call->op->out[MN_Y].shape);
    int64_t tiles_per_part = tiling.count / part_count(call->op, &tiling);
    run_tiles(call, &tiling, share.first * tiles_per_part, share.end * tiles_per_part);
}

static void run(const struct mn_call *call) {
    const struct mn_tensor *y = &call->op->out[MN_Y];
    struct tiling tiling = tiling_of(&y->shape);
    if (call->op->kind == MN_OP_SUM && !call->op->accumulate) clear(call->out[MN_Y], y, 0);
    mn_divide_pass(call, y, part_count(call->op, &tiling), run_parts);
}

bool MN_FOR_ISA(mn_choose_map)(const struct mn_op *op, int threads, struct mn_kernel *kernel) {
    (void)op, (void)threads;
    kernel->run = run;
    return true;
}
