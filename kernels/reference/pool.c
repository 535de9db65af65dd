#include <float.h>
#include <string.h>

#include "kernels/pool_patch.h"
#include "kernels/reference/reference.h"

/* What one element of Y is pooled from: pixel p of its channel is at first + p * channels. */
struct source {
    struct mn_patch patch;
    int64_t first, channels, width;
};

static struct source source_of(const struct mn_op *op, const int64_t *x, const int64_t *y,
                               int64_t element) {
    int64_t pixel = element / y[1], sample = pixel / (y[2] * y[3]);
    return (struct source){
        .patch = mn_pool_patch(&op->stencil, x[2], x[3], pixel / y[3] % y[2], pixel % y[3]),
        .first = sample * x[1] * x[2] * x[3] + element % y[1],
        .channels = x[1],
        .width = x[3],
    };
}

struct scan {
    float total, largest;
    int64_t largest_at, reached_at; /* where the running total first reached the threshold */
};

static struct scan scan(const struct source *source, const float *x, float threshold) {
    struct scan found = {.largest = -FLT_MAX, .largest_at = -1, .reached_at = -1};
    for (int row = source->patch.top; row < source->patch.bottom; row++)
        for (int column = source->patch.left; column < source->patch.right; column++) {
            int64_t pixel = row * source->width + column;
            float value = x[source->first + pixel * source->channels];
            found.total += value;
            if (found.reached_at < 0 && found.total >= threshold) found.reached_at = pixel;
            if (value > found.largest) found.largest = value, found.largest_at = pixel;
        }
    return found;
}

void mn_reference_pool(const struct mn_call *call) {
    const struct mn_op *op = call->op;
    const float *x = call->in[MN_X];
    int64_t count = (int64_t)mn_shape_count(&op->out[MN_Y].shape);
    for (int64_t i = 0; i < count; i++) {
        struct source source = source_of(op, op->in[MN_X].shape.dims, op->out[MN_Y].shape.dims, i);
        struct scan found = scan(&source, x, 0);
        float value = found.largest;
        int64_t chosen = found.largest_at;
        if (op->pooling == MN_POOL_AVERAGE) value = found.total * source.patch.share;
        if (op->pooling == MN_POOL_STOCHASTIC) {
            chosen = scan(&source, x, found.total * mn_draw(op->key, call->batch, i)).reached_at;
            value = chosen < 0 ? 0 : x[source.first + chosen * source.channels];
        }
        call->out[MN_Y][i] = value;
        if (call->out[MN_INDEX]) call->out[MN_INDEX][i] = (float)chosen;
    }
}

void mn_reference_pool_gradient(const struct mn_call *call) {
    const struct mn_op *op = call->op;
    float *dx = call->out[MN_X];
    memset(dx, 0, mn_shape_count(&op->out[MN_X].shape) * sizeof *dx);
    int64_t count = (int64_t)mn_shape_count(&op->in[MN_DY].shape);
    for (int64_t i = 0; i < count; i++) {
        struct source source = source_of(op, op->out[MN_X].shape.dims, op->in[MN_DY].shape.dims, i);
        for (int row = source.patch.top; row < source.patch.bottom; row++)
            for (int column = source.patch.left; column < source.patch.right; column++) {
                int64_t pixel = row * source.width + column;
                float *out = &dx[source.first + pixel * source.channels];
                if (op->pooling == MN_POOL_AVERAGE)
                    *out += call->in[MN_DY][i] * source.patch.share;
                else if (call->in[MN_INDEX][i] == (float)pixel)
                    *out += call->in[MN_DY][i];
            }
    }
}
