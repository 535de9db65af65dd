/* Loading places the buffers, prepares each op, runs one step to warm the libraries up, and then
 * records the step, transfers included, as one CUDA graph. Running it is one launch. If the
 * recording fails, each step queues its calls anew. */
#include "kernels/cuda/executable.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/cuda/downloads.h"
#include "kernels/cuda/ops/ops.h"
#include "kernels/cuda/uploads.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/planted.h"

struct mn_executable {
    struct mn_placement placement;
    struct mn_bound_op *ops;
    struct mn_uploads *uploads;
    struct mn_downloads *downloads;
    struct mn_step_values *values; /* pinned; the graph starts by copying them to the device */
    cudaGraphExec_t graph;         /* NULL if the step could not be recorded */
    double *op_seconds;            /* while a step is being profiled */
};

static const struct mn_op_handler handlers[MN_OP_KIND_COUNT] = {
    [MN_OP_MAP] = {.queue = mn_queue_map},
    [MN_OP_SUM] = {.prepare = mn_prepare_sum, .queue = mn_queue_sum},
    [MN_OP_GEMM] = {.queue = mn_queue_gemm},
    [MN_OP_CONVOLUTION] = {mn_prepare_convolution, mn_queue_convolution, mn_release_convolution},
    [MN_OP_CONVOLUTION_DATA_GRADIENT] = {mn_prepare_convolution, mn_queue_convolution,
                                         mn_release_convolution},
    [MN_OP_CONVOLUTION_WEIGHT_GRADIENT] = {mn_prepare_convolution, mn_queue_convolution,
                                           mn_release_convolution},
    [MN_OP_POOL] = {.queue = mn_queue_pool},
    [MN_OP_POOL_GRADIENT] = {.queue = mn_queue_pool},
    [MN_OP_LRN] = {mn_prepare_lrn, mn_queue_lrn, mn_release_normalization},
    [MN_OP_LRN_GRADIENT] = {mn_prepare_lrn, mn_queue_lrn, mn_release_normalization},
    [MN_OP_BATCH_NORM] = {mn_prepare_batch_norm, mn_queue_batch_norm, mn_release_normalization},
    [MN_OP_BATCH_NORM_GRADIENT] = {mn_prepare_batch_norm, mn_queue_batch_norm,
                                   mn_release_normalization},
    [MN_OP_SOFTMAX] = {mn_prepare_softmax, mn_queue_softmax, mn_release_normalization},
    [MN_OP_TOP_K] = {.queue = mn_queue_top_k},
    [MN_OP_GATHER] = {.queue = mn_queue_gather},
    [MN_OP_SCATTER] = {.queue = mn_queue_scatter},
    [MN_OP_CHECK] = {.queue = mn_queue_check},
    [MN_OP_IMAGE] = {.queue = mn_queue_image},
};

static bool place_buffers(struct mn_placement *placement) {
    const struct mn_program *program = placement->program;
    struct mn_gpu_memory *memory = &placement->memory;
    char *arena = mn_memory_new(memory, program->arena_bytes);
    for (size_t i = 1; i < program->buffer_count; i++) {
        const struct mn_buffer *buffer = &program->buffers[i];
        if (buffer->kind == MN_BUFFER_SCRATCH)
            placement->addresses[i] = arena ? arena + buffer->arena_offset : NULL;
        else if (buffer->kind == MN_BUFFER_CONSTANT)
            placement->addresses[i] = mn_memory_copy(memory, buffer->host, buffer->bytes);
        else
            placement->addresses[i] = mn_memory_new(memory, mn_round_up(buffer->bytes, 4));
    }
    placement->step = mn_memory_new(memory, sizeof *placement->step);
    return mn_memory_check(memory);
}

/* Outputs lie among other things on the heap, which is better left unpinned. */
static bool reach_host_arrays(struct mn_placement *placement) {
    const struct mn_program *program = placement->program;
    for (size_t i = 1; i < program->buffer_count; i++) {
        const struct mn_buffer *buffer = &program->buffers[i];
        if (buffer->kind == MN_BUFFER_WEIGHTS)
            placement->arrays[i] = (struct mn_host_array){buffer->host, .bytes = buffer->bytes};
        if (buffer->kind == MN_BUFFER_GRADIENT)
            placement->arrays[i] = mn_gradient_destination(program, buffer);
    }
    mn_memory_pin(&placement->memory, placement->arrays, program->buffer_count);
    for (size_t i = 1; i < program->buffer_count; i++) {
        const struct mn_buffer *buffer = &program->buffers[i];
        if (buffer->kind != MN_BUFFER_OUTPUT || !buffer->bytes) continue;
        placement->arrays[i] = (struct mn_host_array){buffer->host, .bytes = buffer->bytes};
        mn_memory_stage(&placement->memory, &placement->arrays[i]);
    }
    placement->fault = mn_memory_new_pinned(&placement->memory, sizeof *placement->fault);
    return !mn_gpu_failed(placement->gpu);
}

/* Byte tensors always start at offset 0. */
static float *address_of(const struct mn_placement *placement, const struct mn_tensor *tensor) {
    return tensor->buffer ? (float *)placement->addresses[tensor->buffer] + tensor->offset : NULL;
}

static void blame(const struct mn_bound_op *bound) {
    if (bound->gpu->error.code == MN_EDEVICE)
        mn_error_prefix(&bound->gpu->error, "layer \"%s\": %s",
                        bound->placement->program->layer_names[bound->op->layer],
                        mn_op_name(bound->op->kind));
}

static bool prepare_ops(struct mn_executable *executable) {
    struct mn_placement *placement = &executable->placement;
    size_t workspace_bytes = 0;
    for (size_t i = 0; i < placement->program->op_count; i++) {
        struct mn_bound_op *bound = &executable->ops[i];
        const struct mn_op *op = &placement->program->ops[i];
        *bound = (struct mn_bound_op){
            .gpu = placement->gpu, .placement = placement, .op = op, .number = i};
        for (int role = 0; role < MN_ROLE_COUNT; role++) {
            bound->in[role] = address_of(placement, &op->in[role]);
            bound->out[role] = address_of(placement, &op->out[role]);
        }
        if (handlers[op->kind].prepare) handlers[op->kind].prepare(bound);
        if (!mn_memory_check(&placement->memory)) {
            blame(bound);
            return false;
        }
        workspace_bytes = MN_MAX(workspace_bytes, bound->workspace_bytes);
    }
    return mn_memory_resize_workspace(&placement->memory, workspace_bytes);
}

static void queue_step(void *context) {
    struct mn_executable *executable = context;
    const struct mn_placement *placement = &executable->placement;
    struct mn_gpu *gpu = placement->gpu;
    MN_CUDA(gpu, cudaMemcpyAsync(placement->step, executable->values, sizeof *placement->step,
                                 cudaMemcpyHostToDevice, gpu->compute));
    if (MN_PLANTED(batch_frozen_by_capture))
        cudaMemsetAsync(placement->step, (int)executable->values->batch, 1, gpu->compute);
    if (MN_PLANTED(allocation_in_capture)) mn_memory_new(&executable->placement.memory, 4);
    mn_uploads_queue_start(executable->uploads);
    for (size_t i = 0; i < placement->program->op_count && !mn_gpu_failed(gpu); i++) {
        const struct mn_bound_op *bound = &executable->ops[i];
        if (bound->op->kind == MN_OP_GRADIENT_READY) {
            mn_downloads_queue_after(executable->downloads, i);
            continue;
        }
        mn_uploads_queue_wait(executable->uploads, i);
        if (executable->op_seconds) mn_gpu_start_clock(gpu);
        handlers[bound->op->kind].queue(bound);
        if (executable->op_seconds) executable->op_seconds[i] += mn_gpu_elapsed_seconds(gpu);
        if (mn_gpu_failed(gpu)) blame(bound);
    }
    mn_downloads_queue_end(executable->downloads);
}

/* The libraries load their kernels on first use, which a capture may not survive. This step
 * touches none of the caller's arrays, and what it leaves in the state is wiped. */
static bool warm_up(struct mn_executable *executable) {
    const struct mn_placement *placement = &executable->placement;
    struct mn_gpu *gpu = placement->gpu;
    *executable->values = (struct mn_step_values){.is_partial = true, .same_weights = true};
    queue_step(executable);
    for (size_t i = 1; i < placement->program->buffer_count; i++) {
        const struct mn_buffer *buffer = &placement->program->buffers[i];
        if (buffer->kind == MN_BUFFER_STATE && buffer->bytes)
            MN_CUDA(gpu, cudaMemsetAsync(placement->addresses[i], 0, buffer->bytes, gpu->compute));
    }
    MN_CUDA(gpu, cudaStreamSynchronize(gpu->compute));
    return !mn_gpu_failed(gpu);
}

/* A capture runs nothing, and ending it frees its streams, so its failure leaves the GPU as it was.
 * Warming up again shows that: an error that was not the capture's own comes back, and is final. */
static void record_step(struct mn_executable *executable) {
    struct mn_gpu *gpu = executable->placement.gpu;
    struct mn_error failure;
    executable->graph = mn_gpu_capture(gpu, queue_step, executable);
    if (mn_gpu_take_error(gpu, &failure) == MN_OK || !warm_up(executable)) return;
    if (!gpu->has_reported_no_graph)
        mn_log("%s; the step runs without a CUDA graph, which is slower", failure.text);
    gpu->has_reported_no_graph = true;
}

static void prepare(struct mn_executable *executable) {
    struct mn_placement *placement = &executable->placement;
    if (!place_buffers(placement) || !reach_host_arrays(placement)) return;
    executable->values = mn_memory_new_pinned(&placement->memory, sizeof *executable->values);
    executable->downloads = mn_downloads_new(placement);
    executable->uploads = mn_uploads_new(placement);
    if (mn_memory_check(&placement->memory) && prepare_ops(executable) && warm_up(executable))
        record_step(executable);
}

int mn_cuda_load(struct mn_device *device, const struct mn_program *program,
                 struct mn_executable **out, struct mn_error *err) {
    struct mn_gpu *gpu = (struct mn_gpu *)device;
    struct mn_executable *executable = mn_alloc(1, sizeof *executable);
    executable->placement = (struct mn_placement){
        .gpu = gpu,
        .program = program,
        .memory.gpu = gpu,
        .addresses = mn_alloc(program->buffer_count, sizeof(char *)),
        .arrays = mn_alloc(program->buffer_count, sizeof(struct mn_host_array)),
    };
    executable->ops = mn_alloc(program->op_count, sizeof *executable->ops);
    prepare(executable);
    int code = mn_gpu_take_error(gpu, err);
    if (code == MN_OK)
        *out = executable;
    else
        mn_cuda_unload(executable);
    return code;
}

void mn_cuda_unload(struct mn_executable *executable) {
    if (!executable) return;
    struct mn_placement *placement = &executable->placement;
    mn_memory_release(&placement->memory);
    if (executable->graph) cudaGraphExecDestroy(executable->graph);
    for (size_t i = 0; i < placement->program->op_count; i++)
        if (executable->ops[i].state)
            handlers[executable->ops[i].op->kind].release(executable->ops[i].state);
    mn_uploads_free(executable->uploads);
    mn_downloads_free(executable->downloads);
    free(placement->addresses);
    free(placement->arrays);
    free(executable->ops);
    free(executable);
}

int mn_cuda_run(struct mn_executable *executable, const struct mn_step *step,
                struct mn_fault *fault, struct mn_error *err) {
    const struct mn_placement *placement = &executable->placement;
    struct mn_gpu *gpu = placement->gpu;
    int64_t start_us = mn_now_us();
    *placement->fault = 0;
    *executable->values = (struct mn_step_values){
        .batch = step->batch, .accumulate = step->accumulate, .is_partial = step->is_partial};
    mn_uploads_begin_step(executable->uploads, step, executable->values);
    executable->op_seconds = step->op_seconds;
    if (step->op_seconds || !executable->graph)
        queue_step(executable);
    else
        MN_CUDA(gpu, cudaGraphLaunch(executable->graph, gpu->compute));
    if (step->launch_seconds) *step->launch_seconds += (double)(mn_now_us() - start_us) / 1e6;
    /* Getting the next batch may take a while, for which no push should wait. */
    if (!step->on_gradient) mn_uploads_send_upcoming(executable->uploads, step);
    mn_downloads_receive_gradients(executable->downloads, step);
    if (step->on_gradient) mn_uploads_send_upcoming(executable->uploads, step);
    mn_downloads_receive_outputs(executable->downloads);
    uint64_t word = *placement->fault;
    if (word) {
        uint32_t bits = (uint32_t)word;
        fault->op = &placement->program->ops[(word >> 32) - 1];
        memcpy(&fault->value, &bits, sizeof bits);
    }
    return mn_gpu_take_error(gpu, err);
}

static void queue_conversions(void *context) {
    const struct mn_executable *executable = context;
    for (size_t i = 0; i < executable->placement.program->op_count; i++)
        if (handlers[executable->ops[i].op->kind].queue == mn_queue_convolution)
            mn_queue_conversions(&executable->ops[i]);
}

int mn_cuda_time_conversions(struct mn_executable *executable, double *seconds,
                             struct mn_error *err) {
    struct mn_gpu *gpu = executable->placement.gpu;
    *seconds = mn_gpu_time_as_graph(gpu, queue_conversions, executable);
    return mn_gpu_take_error(gpu, err);
}
