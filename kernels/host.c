#include "kernels/host.h"

#include <stdlib.h>
#include <time.h>

#include "lib/base/memory.h"

struct mn_executable {
    const struct mn_program *program;
    struct mn_kernel *kernels;
    /* State, and a spare for each gradient. Only a step that accumulates touches the spares, so
     * they cost nothing otherwise. */
    char *memory;
    size_t memory_bytes;
    size_t *places;                      /* in `memory`, for each buffer */
    char **addresses;                    /* of each buffer in the current step */
    const struct mn_host_device *device; /* its scratch has the arena, and then the workspace */
    size_t workspace_at;
};

enum { PAGE_BYTES = 4096 };

void mn_host_device_clear(struct mn_host_device *device) {
    mn_pages_free(device->scratch, device->scratch_bytes);
}

static int reserve_scratch(struct mn_host_device *device, size_t bytes, struct mn_error *err) {
    if (device->scratch && bytes <= device->scratch_bytes) return MN_OK;
    char *larger = mn_pages_new(bytes, "the net's blobs", err);
    if (!larger) return MN_ENOMEM;
    mn_host_device_clear(device);
    device->scratch = larger;
    device->scratch_bytes = bytes;
    return MN_OK;
}

static void place_buffers(struct mn_executable *executable) {
    const struct mn_program *program = executable->program;
    size_t end = 0;
    for (size_t i = 1; i < program->buffer_count; i++) {
        const struct mn_buffer *buffer = &program->buffers[i];
        if (buffer->kind != MN_BUFFER_STATE && buffer->kind != MN_BUFFER_GRADIENT) continue;
        executable->places[i] = end;
        end += mn_round_up(buffer->bytes, MN_ARENA_ALIGNMENT);
    }
    executable->memory_bytes = end;
}

static int prepare(struct mn_executable *executable, struct mn_device *device,
                   struct mn_error *err) {
    const struct mn_program *program = executable->program;
    place_buffers(executable);
    executable->memory = mn_pages_new(executable->memory_bytes, "the net's state", err);
    if (!executable->memory) return MN_ENOMEM;
    size_t workspace_bytes = 0;
    for (size_t i = 0; i < program->op_count; i++) {
        const struct mn_op *op = &program->ops[i];
        struct mn_kernel *kernel = &executable->kernels[i];
        if (op->kind == MN_OP_GRADIENT_READY) continue;
        if (executable->device->choose(device, op, kernel, err) != MN_OK)
            return mn_error_prefix(err, "layer \"%s\": %s", program->layer_names[op->layer],
                                   mn_op_name(op->kind));
        workspace_bytes = MN_MAX(workspace_bytes, kernel->workspace_bytes);
    }
    executable->workspace_at = mn_round_up(program->arena_bytes, PAGE_BYTES);
    return reserve_scratch((struct mn_host_device *)device,
                           executable->workspace_at + workspace_bytes, err);
}

int mn_host_load(struct mn_device *device, const struct mn_program *program,
                 struct mn_executable **out, struct mn_error *err) {
    struct mn_executable *executable = mn_alloc(1, sizeof *executable);
    executable->device = (struct mn_host_device *)device;
    executable->program = program;
    executable->kernels = mn_alloc(program->op_count, sizeof *executable->kernels);
    executable->places = mn_alloc(program->buffer_count, sizeof *executable->places);
    executable->addresses = mn_alloc(program->buffer_count, sizeof *executable->addresses);
    int code = prepare(executable, device, err);
    if (code == MN_OK)
        *out = executable;
    else
        mn_host_unload(executable);
    return code;
}

void mn_host_unload(struct mn_executable *executable) {
    if (!executable) return;
    for (size_t i = 0; i < executable->program->op_count; i++)
        if (executable->kernels[i].release)
            executable->kernels[i].release(executable->kernels[i].state);
    mn_pages_free(executable->memory, executable->memory_bytes);
    free(executable->kernels);
    free(executable->places);
    free(executable->addresses);
    free(executable);
}

static void bind_buffers(struct mn_executable *executable, const struct mn_step *step) {
    for (size_t i = 1; i < executable->program->buffer_count; i++) {
        const struct mn_buffer *buffer = &executable->program->buffers[i];
        if (buffer->kind == MN_BUFFER_INPUT)
            executable->addresses[i] = (char *)step->inputs[buffer->index];
        else if (buffer->kind == MN_BUFFER_SCRATCH)
            executable->addresses[i] = executable->device->scratch + buffer->arena_offset;
        else if (!buffer->host || (buffer->kind == MN_BUFFER_GRADIENT && step->accumulate))
            executable->addresses[i] = executable->memory + executable->places[i];
        else
            executable->addresses[i] = buffer->host;
    }
}

/* Byte tensors always start at offset 0. */
static float *address(const struct mn_executable *executable, const struct mn_tensor *tensor) {
    if (!tensor->buffer) return NULL;
    return (float *)(executable->addresses[tensor->buffer] + tensor->offset * sizeof(float));
}

static void deliver(const struct mn_executable *executable, const struct mn_op *op,
                    const struct mn_step *step) {
    if (step->accumulate && op->in[MN_X].buffer) {
        const struct mn_buffer *buffer = &executable->program->buffers[op->in[MN_X].buffer];
        const float *fresh = address(executable, &op->in[MN_X]);
        float *total = buffer->host, keep = buffer->keep;
        size_t count = buffer->bytes / sizeof(float);
#pragma omp simd
        for (size_t i = 0; i < count; i++) total[i] = keep * total[i] + fresh[i];
    }
    if (step->on_gradient) step->on_gradient(step->context, op->param);
}

static double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void call_kernel(const struct mn_executable *executable, size_t index,
                        struct mn_call *call) {
    call->op = &executable->program->ops[index];
    call->state = executable->kernels[index].state;
    for (int role = 0; role < MN_ROLE_COUNT; role++) {
        call->in[role] = address(executable, &call->op->in[role]);
        call->out[role] = address(executable, &call->op->out[role]);
    }
    executable->kernels[index].run(call);
}

int mn_host_run(struct mn_executable *executable, const struct mn_step *step,
                struct mn_fault *fault, struct mn_error *err) {
    const struct mn_program *program = executable->program;
    bind_buffers(executable, step);
    struct mn_call call = {.batch = step->batch,
                           .workspace = executable->device->scratch + executable->workspace_at,
                           .thread_pool = executable->device->thread_pool,
                           .threads = executable->device->threads,
                           .fault = fault,
                           .err = err};
    err->code = MN_OK;
    double start = step->op_seconds ? now_seconds() : 0;
    for (size_t i = 0; i < step->first_op; i++)
        if (program->ops[i].kind == MN_OP_GRADIENT_READY)
            deliver(executable, &program->ops[i], step);
    for (size_t i = step->first_op; i < program->op_count && !fault->op; i++) {
        const struct mn_op *op = &program->ops[i];
        if (step->may_run && !step->may_run(step->gate, op)) break;
        if (op->kind == MN_OP_GRADIENT_READY)
            deliver(executable, op, step);
        else
            call_kernel(executable, i, &call);
        if (step->op_seconds) {
            double end = now_seconds();
            step->op_seconds[i] += end - start;
            start = end;
        }
        if (err->code != MN_OK)
            return mn_error_prefix(err, "layer \"%s\"", program->layer_names[op->layer]);
    }
    return MN_OK;
}
