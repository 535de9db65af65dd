/* Two-dimensional convolution and its weight gradient as products with the image's patches, which
 * are read in place: one table gives each output pixel's corner, another each tap's offset from it.
 * A share is some whole samples. */
#include <stdlib.h>

#include "kernels/cpu/simd/product.h"

enum {
    BLOCK_PIXELS = 192,
    MOST_GROUP_FLOATS = 80 << 10,
    MOST_TABLE_ENTRIES = 1 << 20,
    MOST_WEIGHT_BYTES = 64 << 20, /* over all threads' copies */
};

/* The offsets are in floats, from the start of a part of the workspace. Going forward each thread
 * has a part, and all use the first one's weights. For the gradient each share has one. */
struct plan {
    int64_t samples, inputs, height, width; /* of X */
    int64_t padded_width, padded_floats;    /* 0 floats if there is no padding */
    int64_t pixels, taps;                   /* of Y; of a kernel, over its group's inputs */
    int64_t outputs, group_outputs, row_floats, group_floats;
    int threads;
    int64_t weights, image, panels, sums, part_floats;
    int32_t *pixel_offsets, *tap_offsets;
};

static float *begin_part(const struct mn_call *call, int part) {
    const struct plan *plan = call->state;
    float *own = (float *)call->workspace + part * plan->part_floats;
    memset(own + plan->image, 0, plan->padded_floats * sizeof *own);
    return own;
}

/* Returns the sample with its padding. `own` has been cleared there. */
static const float *read_sample(const struct mn_call *call, float *own, int64_t sample) {
    const struct plan *plan = call->state;
    int64_t row = plan->width * plan->inputs, stride = plan->padded_width * plan->inputs;
    const float *x = call->in[MN_X] + sample * plan->height * row;
    if (!plan->padded_floats) return x;
    const int *pad = call->op->stencil.pad;
    float *inside = own + plan->image + pad[0] * stride + pad[1] * plan->inputs;
    for (int64_t r = 0; r < plan->height; r++)
        memcpy(inside + r * stride, x + r * row, row * sizeof *x);
    return own + plan->image;
}

static void convolve_samples(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    const struct plan *plan = call->state;
    int groups = call->op->stencil.groups;
    const float *weights = (const float *)call->workspace + plan->weights;
    float *own = begin_part(call, share.thread);
    struct mn_block block = {.n = plan->group_outputs,
                             .k = plan->taps,
                             .steps = plan->tap_offsets,
                             .c_stride = plan->outputs,
                             .relu = call->op->relu};
    for (int64_t sample = share.first; sample < share.end; sample++) {
        const float *x = read_sample(call, own, sample);
        for (int64_t pixel = 0; pixel < plan->pixels; pixel += BLOCK_PIXELS)
            for (int group = 0; group < groups; group++) {
                int64_t first = group * plan->group_outputs;
                block.m = MN_MIN(BLOCK_PIXELS, plan->pixels - pixel);
                block.a = x + group * plan->inputs / groups;
                block.rows = plan->pixel_offsets + pixel;
                block.b = weights + group * plan->group_floats;
                block.c = call->out[MN_Y] + (sample * plan->pixels + pixel) * plan->outputs + first;
                block.bias = call->in[MN_BIAS] ? call->in[MN_BIAS] + first : NULL;
                mn_multiply_block(&block);
            }
    }
}

static void forward(const struct mn_call *call) {
    const struct plan *plan = call->state;
    for (int group = 0; group < call->op->stencil.groups; group++)
        mn_pack_panels((float *)call->workspace + plan->weights + group * plan->group_floats,
                       call->in[MN_W] + group * plan->group_outputs * plan->taps, plan->taps,
                       plan->group_outputs, 1, plan->taps);
    mn_divide_pass(call, &call->op->out[MN_Y], plan->samples, convolve_samples);
}

/* Adds each column's sum, for a matrix in panels. */
static void add_columns(float *sums, const float *panels, int64_t k, int64_t n) {
    for (int64_t column = 0, width; column < n; column += width, panels += k * width) {
        width = mn_panel_width(n - column);
        for (int64_t j = 0; j < width; j += MN_LANES) {
            mn_vector parts[4] = {0};
            int64_t p = 0;
            for (; p + 4 <= k; p += 4)
                for (int i = 0; i < 4; i++) parts[i] += mn_load(panels + (p + i) * width + j);
            for (; p < k; p++) parts[0] += mn_load(panels + p * width + j);
            mn_save(sums + column + j,
                    mn_load(sums + column + j) + (parts[0] + parts[1] + parts[2] + parts[3]));
        }
    }
}

/* Where a tap, numbered as in W, stands in the table. For the weight gradient the channels come
 * last, so that neighbouring rows of the product read the same cache lines. */
static int64_t place_of_tap(const struct mn_op *op, const struct plan *plan, int64_t tap) {
    int32_t area = op->stencil.kernel[0] * op->stencil.kernel[1], small = (int32_t)tap;
    if (op->kind == MN_OP_CONVOLUTION) return tap;
    return small % area * ((int32_t)plan->taps / area) + small / area;
}

static void gather_taps(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    const struct plan *plan = call->state;
    const float *first_part = call->workspace;
    for (int group = 0; group < call->op->stencil.groups; group++) {
        int64_t first = group * plan->group_outputs;
        for (int64_t tap = share.first; tap < share.end; tap++) {
            const float *sums = first_part + plan->weights + group * plan->group_floats +
                                place_of_tap(call->op, plan, tap) * plan->row_floats;
            for (int64_t i = 0; i < plan->group_outputs; i++)
                call->out[MN_W][(first + i) * plan->taps + tap] =
                    mn_total_of_shares(sums + i, plan->part_floats, plan->threads);
        }
        const float *sums = first_part + plan->sums + group * plan->row_floats;
        for (int64_t i = 0; call->out[MN_BIAS] && share.index == 0 && i < plan->group_outputs; i++)
            call->out[MN_BIAS][first + i] =
                mn_total_of_shares(sums + i, plan->part_floats, plan->threads);
    }
}

static void correlate_samples(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    float *own = begin_part(call, share.index);
    const struct plan *plan = call->state;
    int groups = call->op->stencil.groups;
    memset(own + plan->weights, 0, groups * plan->group_floats * sizeof *own);
    memset(own + plan->sums, 0, groups * plan->row_floats * sizeof *own);
    struct mn_block block = {.m = plan->taps,
                             .n = plan->row_floats,
                             .rows = plan->tap_offsets,
                             .b = own + plan->panels,
                             .c_stride = plan->row_floats,
                             .accumulate = true};
    for (int64_t sample = share.first; sample < share.end; sample++) {
        const float *x = read_sample(call, own, sample);
        for (int64_t pixel = 0; pixel < plan->pixels; pixel += BLOCK_PIXELS)
            for (int group = 0; group < groups; group++) {
                const float *dy = call->in[MN_DY] +
                                  (sample * plan->pixels + pixel) * plan->outputs +
                                  group * plan->group_outputs;
                block.k = MN_MIN(BLOCK_PIXELS, plan->pixels - pixel);
                block.a = x + group * plan->inputs / groups;
                block.steps = plan->pixel_offsets + pixel;
                block.c = own + plan->weights + group * plan->group_floats;
                mn_pack_panels(own + plan->panels, dy, block.k, plan->group_outputs, plan->outputs,
                               1);
                mn_multiply_block(&block);
                if (call->out[MN_BIAS])
                    add_columns(own + plan->sums + group * plan->row_floats, block.b, block.k,
                                block.n);
            }
    }
}

static void weight_gradient(const struct mn_call *call) {
    const struct plan *plan = call->state;
    mn_thread_pool_divide(call->thread_pool, plan->samples, plan->threads, correlate_samples, call);
    mn_divide_pass(call, &call->op->out[MN_W], plan->taps, gather_taps);
}

static void release(void *state) {
    struct plan *plan = state;
    free(plan->pixel_offsets);
    free(plan->tap_offsets);
    free(plan);
}

static void make_tables(const struct mn_op *op, struct plan *plan) {
    const struct mn_stencil *stencil = &op->stencil;
    int64_t columns = mn_convolution_shapes(op).y->dims[3], row = plan->padded_width * plan->inputs;
    plan->pixel_offsets = mn_alloc(plan->pixels, sizeof(int32_t));
    plan->tap_offsets = mn_alloc(plan->taps, sizeof(int32_t));
    for (int64_t i = 0; i < plan->pixels; i++)
        plan->pixel_offsets[i] = (int32_t)(i / columns * stencil->stride[0] * row +
                                           i % columns * stencil->stride[1] * plan->inputs);
    for (int64_t i = 0; i < plan->taps; i++) {
        int64_t s = i % stencil->kernel[1], line = i / stencil->kernel[1],
                r = line % stencil->kernel[0];
        plan->tap_offsets[place_of_tap(op, plan, i)] =
            (int32_t)(r * stencil->dilation[0] * row + s * stencil->dilation[1] * plan->inputs +
                      line / stencil->kernel[0]);
    }
}

bool MN_FOR_ISA(mn_choose_direct)(const struct mn_op *op, int threads, struct mn_kernel *kernel) {
    struct mn_convolution_shapes shapes = mn_convolution_shapes(op);
    if (shapes.x->rank != 4 || op->kind == MN_OP_CONVOLUTION_DATA_GRADIENT) return false;
    const int64_t *x = shapes.x->dims;
    const int *pad = op->stencil.pad;
    int groups = op->stencil.groups;
    struct plan plan = {x[0],
                        x[1],
                        x[2],
                        x[3],
                        .padded_width = x[3] + 2 * (int64_t)pad[1],
                        .pixels = (int64_t)mn_shape_span(shapes.y, 2, 4),
                        .taps = (int64_t)mn_shape_span(shapes.w, 1, 4),
                        .outputs = shapes.y->dims[1],
                        .threads = threads};
    double padded_floats =
        (double)(x[2] + 2 * (int64_t)pad[0]) * (double)plan.padded_width * (double)x[1];
    plan.group_outputs = plan.outputs / groups;
    plan.row_floats = mn_whole_vectors(plan.group_outputs);
    plan.group_floats = plan.taps * plan.row_floats;
    if (plan.samples < plan.threads || plan.group_outputs < MN_LANES / 2 ||
        padded_floats > INT32_MAX || plan.pixels + plan.taps > MOST_TABLE_ENTRIES ||
        (double)plan.threads * groups * (double)plan.group_floats * sizeof(float) >
            MOST_WEIGHT_BYTES)
        return false;
    /* Every block of pixels passes over all the weights, which must therefore stay in cache. */
    if (plan.group_floats > MOST_GROUP_FLOATS) return false;
    if (pad[0] || pad[1]) plan.padded_floats = (int64_t)padded_floats;
    plan.weights = mn_reserve(&plan.part_floats, groups * plan.group_floats);
    plan.image = mn_reserve(&plan.part_floats, plan.padded_floats);
    plan.panels = mn_reserve(&plan.part_floats, BLOCK_PIXELS * plan.row_floats);
    plan.sums = mn_reserve(&plan.part_floats, groups * plan.row_floats);
    make_tables(op, &plan);
    *kernel =
        (struct mn_kernel){op->kind == MN_OP_CONVOLUTION ? forward : weight_gradient,
                           mn_copy_bytes(&plan, sizeof plan), release,
                           .workspace_bytes = plan.threads * plan.part_floats * sizeof(float)};
    return true;
}
