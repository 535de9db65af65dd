/* Convolution and its gradients: one walk over every product, with three uses. */
#include <string.h>

#include "kernels/reference/reference.h"

/* The input pixel under `tap` when the kernel is at output `pixel`, or -1 in the padding. */
static int64_t source_pixel(const struct mn_convolution_shapes *c, const struct mn_stencil *stencil,
                            int64_t pixel, int64_t tap) {
    int64_t source = 0, stride = 1;
    for (int axis = c->x->rank - 1; axis >= 2; axis--) {
        int64_t at = pixel % c->y->dims[axis] * stencil->stride[axis - 2] +
                     tap % c->w->dims[axis] * stencil->dilation[axis - 2] - stencil->pad[axis - 2];
        if (at < 0 || at >= c->x->dims[axis]) return -1;
        pixel /= c->y->dims[axis];
        tap /= c->w->dims[axis];
        source += at * stride;
        stride *= c->x->dims[axis];
    }
    return source + pixel * stride; /* what is left of `pixel` is the sample */
}

/* Adds every product of two operands to the third, which is `target`. */
static void add_products(const struct mn_convolution_shapes *c, const struct mn_call *call,
                         enum mn_role target) {
    int64_t inputs = c->x->dims[1], outputs = c->y->dims[1], group_inputs = c->w->dims[1];
    int64_t pixels = (int64_t)mn_shape_count(c->y) / outputs;
    int64_t taps = (int64_t)mn_shape_span(c->w, 2, c->w->rank);
    const float *x = call->in[MN_X], *w = call->in[MN_W], *dy = call->in[MN_DY];
    float *out = call->out[target];
    for (int64_t pixel = 0; pixel < pixels; pixel++)
        for (int64_t tap = 0; tap < taps; tap++) {
            int64_t source = source_pixel(c, &call->op->stencil, pixel, tap);
            for (int64_t o = 0; source >= 0 && o < outputs; o++)
                for (int64_t i = 0; i < group_inputs; i++) {
                    int64_t group = o / (outputs / call->op->stencil.groups);
                    int64_t at_x = source * inputs + group * group_inputs + i;
                    int64_t at_w = (o * group_inputs + i) * taps + tap, at_y = pixel * outputs + o;
                    if (target == MN_Y) out[at_y] += x[at_x] * w[at_w];
                    if (target == MN_X) out[at_x] += dy[at_y] * w[at_w];
                    if (target == MN_W) out[at_w] += dy[at_y] * x[at_x];
                }
        }
}

void mn_reference_convolution(const struct mn_call *call) {
    struct mn_convolution_shapes c = mn_convolution_shapes(call->op);
    float *y = call->out[MN_Y];
    size_t count = mn_shape_count(c.y);
    for (size_t i = 0; i < count; i++)
        y[i] = call->in[MN_BIAS] ? call->in[MN_BIAS][i % (size_t)c.y->dims[1]] : 0;
    add_products(&c, call, MN_Y);
    for (size_t i = 0; call->op->relu && i < count; i++) y[i] = mn_apply(MN_RELU, y[i], 0, 0);
}

void mn_reference_convolution_data_gradient(const struct mn_call *call) {
    struct mn_convolution_shapes c = mn_convolution_shapes(call->op);
    if (!call->op->accumulate) memset(call->out[MN_X], 0, mn_shape_count(c.x) * sizeof(float));
    add_products(&c, call, MN_X);
}

void mn_reference_convolution_weight_gradient(const struct mn_call *call) {
    struct mn_convolution_shapes c = mn_convolution_shapes(call->op);
    memset(call->out[MN_W], 0, mn_shape_count(c.w) * sizeof(float));
    add_products(&c, call, MN_W);
    size_t count = mn_shape_count(c.y), outputs = (size_t)c.y->dims[1];
    for (size_t o = 0; call->out[MN_BIAS] && o < outputs; o++) {
        double total = 0;
        for (size_t i = o; i < count; i += outputs) total += call->in[MN_DY][i];
        call->out[MN_BIAS][o] = (float)total;
    }
}
