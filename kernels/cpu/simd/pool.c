/* Pooling, a vector of channels at a time. Where the channels do not fill the last vector, it
 * overlaps the one before. */
#include <float.h>

#include "kernels/cpu/simd/vector.h"
#include "kernels/pool_patch.h"

struct geometry {
    int64_t channels;
    int height, width, rows, columns; /* of X, and of Y */
};

static struct geometry geometry_of(const struct mn_shape *x, const struct mn_shape *y) {
    return (struct geometry){x->dims[1], (int)x->dims[2], (int)x->dims[3], (int)y->dims[2],
                             (int)y->dims[3]};
}

/* `lanes` is MN_LANES, or the number of channels if that is less. */
MN_INLINE void pool_row(const struct mn_call *call, struct geometry g, int64_t line, int64_t lanes,
                        bool is_max) {
    const float *x = call->in[MN_X] + line / g.rows * g.height * g.width * g.channels;
    float *y = call->out[MN_Y], *indexes = call->out[MN_INDEX];
    struct mn_stencil stencil = call->op->stencil;
    for (int column = 0, row = (int)(line % g.rows); column < g.columns; column++) {
        struct mn_patch patch = mn_pool_patch(&stencil, g.height, g.width, row, column);
        for (int64_t next = 0; next < g.channels; next += lanes) {
            int64_t c = MN_MIN(next, g.channels - lanes);
            mn_vector result = mn_splat(is_max ? -FLT_MAX : 0), chosen = mn_splat(-1);
            for (int r = patch.top; r < patch.bottom; r++)
                for (int pixel = r * g.width + patch.left; pixel < r * g.width + patch.right;
                     pixel++) {
                    mn_vector value = mn_load_some(x + pixel * g.channels + c, lanes);
                    chosen = mn_blend(value > result, mn_splat((float)pixel), chosen);
                    result = is_max ? mn_blend(value > result, value, result) : result + value;
                }
            int64_t at = (line * g.columns + column) * g.channels + c;
            mn_save_some(y + at, is_max ? result : result * patch.share, lanes);
            if (is_max && indexes) mn_save_some(indexes + at, chosen, lanes);
        }
    }
}

static void pool_lines(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    struct geometry g = geometry_of(&call->op->in[MN_X].shape, &call->op->out[MN_Y].shape);
    bool is_max = call->op->pooling == MN_POOL_MAX;
    for (int64_t line = share.first; line < share.end; line++) {
        if (g.channels < MN_LANES)
            pool_row(call, g, line, g.channels, is_max);
        else if (is_max)
            pool_row(call, g, line, MN_LANES, true);
        else
            pool_row(call, g, line, MN_LANES, false);
    }
}

static void spread_averages(const struct mn_call *call, struct geometry g, const float *dy,
                            float *restrict dx) {
    for (int out = 0; out < g.rows * g.columns; out++, dy += g.channels) {
        struct mn_patch patch =
            mn_pool_patch(&call->op->stencil, g.height, g.width, out / g.columns, out % g.columns);
        for (int r = patch.top; r < patch.bottom; r++)
            for (int s = patch.left; s < patch.right; s++)
                for (int64_t c = 0; c < g.channels; c++)
                    dx[(r * g.width + s) * g.channels + c] += dy[c] * patch.share;
    }
}

/* Where patches overlap, a scalar step for each element of Y beats a vector step for each pixel of
 * its patch. */
static void route_to_chosen(struct geometry g, const float *dy, const float *indexes, float *dx) {
    for (int out = 0; out < g.rows * g.columns; out++, dy += g.channels, indexes += g.channels)
        for (int64_t c = 0; c < g.channels; c++) {
            int64_t pixel = (int64_t)indexes[c];
            if (pixel >= 0) dx[pixel * g.channels + c] += dy[c];
        }
}

/* Where each pixel of X lies in exactly one patch, it is written once and needs no clearing. */
static bool patches_tile_input(const struct mn_stencil *stencil, struct geometry g) {
    return !stencil->pad[0] && !stencil->pad[1] && stencil->kernel[0] == stencil->stride[0] &&
           stencil->kernel[1] == stencil->stride[1] &&
           g.height == (int64_t)g.rows * stencil->kernel[0] &&
           g.width == (int64_t)g.columns * stencil->kernel[1];
}

static void fill_patches(const struct mn_stencil *stencil, struct geometry g, const float *dy,
                         const float *indexes, float *dx) {
    int height = stencil->kernel[0], width = stencil->kernel[1];
    for (int top = 0; top < g.height; top += height)
        for (int left = 0; left < g.width; left += width, dy += g.channels, indexes += g.channels)
            for (int64_t next = 0; next < g.channels; next += MN_LANES) {
                int64_t c = MN_MIN(next, g.channels - MN_LANES);
                mn_vector gradient = mn_load(dy + c), chosen = mn_load(indexes + c);
                for (int first = top * g.width + left, r = 0; r < height; r++, first += g.width)
                    for (int pixel = first; pixel < first + width; pixel++)
                        mn_save(dx + pixel * g.channels + c,
                                mn_blend(chosen == (float)pixel, gradient, mn_splat(0)));
            }
}

static void spread_samples(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    struct geometry g = geometry_of(&call->op->out[MN_X].shape, &call->op->in[MN_DY].shape);
    int64_t x_size = g.channels * g.height * g.width, y_size = g.channels * g.rows * g.columns;
    bool is_tiled = call->op->pooling != MN_POOL_AVERAGE && g.channels >= MN_LANES &&
                    patches_tile_input(&call->op->stencil, g);
    for (int64_t sample = share.first; sample < share.end; sample++) {
        const float *dy = call->in[MN_DY] + sample * y_size;
        float *dx = call->out[MN_X] + sample * x_size;
        if (is_tiled) {
            fill_patches(&call->op->stencil, g, dy, call->in[MN_INDEX] + sample * y_size, dx);
            continue;
        }
        memset(dx, 0, x_size * sizeof *dx);
        if (call->op->pooling == MN_POOL_AVERAGE)
            spread_averages(call, g, dy, dx);
        else
            route_to_chosen(g, dy, call->in[MN_INDEX] + sample * y_size, dx);
    }
}

static void pool(const struct mn_call *call) {
    const int64_t *y = call->op->out[MN_Y].shape.dims;
    mn_divide_pass(call, &call->op->in[MN_X], y[0] * y[2], pool_lines);
}

static void pool_gradient(const struct mn_call *call) {
    const struct mn_tensor *x = &call->op->out[MN_X];
    mn_divide_pass(call, x, x->shape.dims[0], spread_samples);
}

bool MN_FOR_ISA(mn_choose_pool)(const struct mn_op *op, int threads, struct mn_kernel *kernel) {
    (void)threads;
    kernel->run = op->kind == MN_OP_POOL ? pool : pool_gradient;
    return op->kind != MN_OP_POOL || op->pooling != MN_POOL_STOCHASTIC;
}
