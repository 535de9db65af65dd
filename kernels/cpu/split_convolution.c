/* Divides a convolution's batch among the thread pool, each part being a one-thread convolution by
 * oneDNN. Only where that would leave half the threads idle does oneDNN get OpenMP's threads
 * instead. */
#include <omp.h>
#include <stdlib.h>

#include "kernels/cpu/cpu.h"
#include "lib/base/memory.h"

enum { MOST_WEIGHT_BYTES = 128 << 20 /* over all the parts' copies */, PAGE_BYTES = 4096 };

struct part {
    struct mn_op op;
    struct mn_kernel kernel;
    int64_t first_sample;
    size_t workspace_at, sums_at; /* the latter: its gradients of W and the bias */
    struct mn_error error;
};

struct split {
    int count, inner_threads;
    size_t weight_count, bias_count; /* that are summed over the parts */
    struct part *parts;
};

static const enum mn_role images[] = {MN_X, MN_Y, MN_DY};

static int64_t sample_floats(const struct mn_tensor *image) {
    return (int64_t)mn_shape_span(&image->shape, 1, image->shape.rank);
}

static float *sums_of(const struct mn_call *call, const struct part *part) {
    return (float *)((char *)call->workspace + part->sums_at);
}

static void run_part(const void *context, struct mn_share share) {
    const struct mn_call *whole = context;
    const struct split *split = whole->state;
    struct part *part = &split->parts[share.index];
    struct mn_call call = *whole;
    call.op = &part->op;
    call.state = part->kernel.state;
    call.workspace = (char *)whole->workspace + part->workspace_at;
    call.err = &part->error;
    for (size_t i = 0; i < MN_COUNT(images); i++) {
        enum mn_role role = images[i];
        if (call.in[role]) call.in[role] += part->first_sample * sample_floats(&part->op.in[role]);
        if (call.out[role])
            call.out[role] += part->first_sample * sample_floats(&part->op.out[role]);
    }
    if (share.index > 0 && call.out[MN_W]) call.out[MN_W] = sums_of(whole, part);
    if (share.index > 0 && call.out[MN_BIAS])
        call.out[MN_BIAS] = sums_of(whole, part) + split->weight_count;
    part->error.code = MN_OK;
    part->kernel.run(&call);
}

static void add_parts(const struct mn_call *call, float *total, size_t at, struct mn_share share) {
    const struct split *split = call->state;
    for (int part = 1; part < split->count; part++) {
        const float *addend = sums_of(call, &split->parts[part]) + at;
#pragma omp simd
        for (int64_t i = share.first; i < share.end; i++) total[i] += addend[i];
    }
}

static void add_weights(const void *context, struct mn_share share) {
    const struct mn_call *call = context;
    add_parts(call, call->out[MN_W], 0, share);
}

static void run(const struct mn_call *call) {
    const struct split *split = call->state;
    omp_set_num_threads(split->inner_threads);
    mn_thread_pool_divide(call->thread_pool, split->count, split->count, run_part, call);
    omp_set_num_threads(1);
    /* OpenMP's idle threads would spin for milliseconds, on the cores that the thread pool needs.
     */
    if (split->inner_threads > 1) omp_pause_resource_all(omp_pause_soft);
    for (int i = 0; i < split->count; i++)
        if (split->parts[i].error.code != MN_OK) *call->err = split->parts[i].error;
    int64_t count = (int64_t)split->weight_count;
    mn_thread_pool_divide(call->thread_pool, count, mn_shares_for(call->threads, count),
                          add_weights, call);
    if (split->bias_count)
        add_parts(call, call->out[MN_BIAS], split->weight_count,
                  (struct mn_share){.end = (int64_t)split->bias_count});
}

static void release(void *state) {
    struct split *split = state;
    for (int i = 0; i < split->count; i++)
        if (split->parts[i].kernel.release)
            split->parts[i].kernel.release(split->parts[i].kernel.state);
    free(split->parts);
    free(split);
}

static int prepare_parts(const struct mn_cpu *cpu, const struct mn_op *op, struct mn_kernel *kernel,
                         struct mn_error *err) {
    struct split *split = kernel->state;
    int64_t samples = mn_convolution_shapes(op).x->dims[0];
    for (int index = 0; index < split->count; index++) {
        struct part *part = &split->parts[index];
        part->op = *op;
        part->first_sample = samples * index / split->count;
        int64_t size = samples * (index + 1) / split->count - part->first_sample;
        for (size_t i = 0; i < MN_COUNT(images); i++)
            part->op.in[images[i]].shape.dims[0] = part->op.out[images[i]].shape.dims[0] = size;
        MN_TRY(mn_dnnl_convolution(cpu, &part->op, &part->kernel, err));
        part->workspace_at = kernel->workspace_bytes;
        part->sums_at = part->workspace_at + part->kernel.workspace_bytes;
        size_t sums = index ? split->weight_count + split->bias_count : 0;
        kernel->workspace_bytes = mn_round_up(part->sums_at + sums * sizeof(float), PAGE_BYTES);
    }
    return MN_OK;
}

int mn_split_convolution(const struct mn_cpu *cpu, const struct mn_op *op, struct mn_kernel *kernel,
                         struct mn_error *err) {
    struct mn_convolution_shapes shapes = mn_convolution_shapes(op);
    size_t weight_count = mn_shape_count(shapes.w);
    int64_t count = MN_MIN(MN_MIN(cpu->host.threads, shapes.x->dims[0]),
                           (int64_t)(MOST_WEIGHT_BYTES / sizeof(float) / weight_count));
    bool uses_pool = 2 * count > cpu->host.threads;
    struct split *split = mn_alloc(1, sizeof *split);
    *split = (struct split){.count = uses_pool ? (int)count : 1,
                            .inner_threads = uses_pool ? 1 : cpu->host.threads};
    split->parts = mn_alloc((size_t)split->count, sizeof *split->parts);
    if (split->count > 1 && op->out[MN_W].buffer) split->weight_count = weight_count;
    if (split->count > 1 && op->out[MN_BIAS].buffer) split->bias_count = (size_t)shapes.y->dims[1];
    *kernel = (struct mn_kernel){.run = run, .state = split, .release = release};
    omp_set_num_threads(split->inner_threads);
    int code = prepare_parts(cpu, op, kernel, err);
    omp_set_num_threads(1);
    return code;
}
