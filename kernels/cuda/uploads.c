#include "kernels/cuda/uploads.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"

struct bucket {
    size_t first_op; /* that reads any of it */
    struct mn_transfer_args transfer;
    cudaEvent_t arrived;
};

struct mn_uploads {
    struct mn_placement *placement;
    struct bucket *buckets;
    size_t bucket_count, next_bucket;
    bool has_weights;

    /* Two halves each. A batch goes from `pinned` to `landing` by itself, and the step starts by
     * copying it to the input buffers, whose addresses are frozen in the graph. */
    char *pinned, *landing;
    size_t half_bytes, half_offset; /* of the half that was filled last */
    size_t *input_offsets;          /* in a half, for each buffer */
    struct mn_transfer_args unpack;
    cudaEvent_t landed;
    bool has_upcoming;
    uint64_t upcoming_batch;
};

static void close_bucket(struct mn_uploads *uploads, struct mn_manifest *manifest) {
    struct mn_placement *placement = uploads->placement;
    if (!manifest->piece_count) return;
    struct bucket *bucket = &uploads->buckets[uploads->bucket_count++];
    bucket->transfer =
        mn_manifest_finish(manifest, &placement->memory, placement->step, MN_TRANSFER_WEIGHTS);
    MN_CUDA(placement->gpu, cudaEventCreateWithFlags(&bucket->arrived, cudaEventDisableTiming));
}

static void plan_weights(struct mn_uploads *uploads) {
    struct mn_placement *placement = uploads->placement;
    const struct mn_program *program = placement->program;
    uploads->buckets = mn_alloc(program->buffer_count, sizeof *uploads->buckets);
    bool *is_listed = mn_alloc(program->buffer_count, sizeof *is_listed);
    struct mn_manifest manifest = {0};
    size_t room = mn_bucket_bytes(program), filled = 0;
    for (size_t i = 0; i < program->op_count; i++)
        for (int role = 0; role < MN_ROLE_COUNT; role++) {
            uint32_t id = program->ops[i].in[role].buffer;
            const struct mn_buffer *buffer = &program->buffers[id];
            if (!id || buffer->kind != MN_BUFFER_WEIGHTS || is_listed[id]) continue;
            is_listed[id] = true;
            if (filled + buffer->bytes > room) close_bucket(uploads, &manifest), filled = 0;
            if (filled == 0) uploads->buckets[uploads->bucket_count].first_op = i;
            mn_manifest_add(&manifest, placement->arrays[id].mapped, placement->addresses[id],
                            buffer->bytes);
            filled += buffer->bytes;
        }
    close_bucket(uploads, &manifest);
    free(is_listed);
}

static bool is_input(const struct mn_buffer *buffer) {
    return buffer->kind == MN_BUFFER_INPUT && buffer->bytes;
}

static void plan_inputs(struct mn_uploads *uploads) {
    struct mn_placement *placement = uploads->placement;
    const struct mn_program *program = placement->program;
    uploads->input_offsets = mn_alloc(program->buffer_count, sizeof *uploads->input_offsets);
    for (size_t i = 1; i < program->buffer_count; i++) {
        if (!is_input(&program->buffers[i])) continue;
        uploads->input_offsets[i] = uploads->half_bytes;
        uploads->half_bytes += mn_round_up(program->buffers[i].bytes, MN_ARENA_ALIGNMENT);
    }
    if (!uploads->half_bytes) return;
    uploads->pinned = mn_memory_new_pinned(&placement->memory, 2 * uploads->half_bytes);
    uploads->landing = mn_memory_new(&placement->memory, 2 * uploads->half_bytes);
    if (!mn_memory_check(&placement->memory)) return;
    struct mn_manifest manifest = {0};
    for (size_t i = 1; i < program->buffer_count; i++)
        if (is_input(&program->buffers[i]))
            mn_manifest_add(&manifest, uploads->landing + uploads->input_offsets[i],
                            placement->addresses[i], program->buffers[i].bytes);
    uploads->unpack =
        mn_manifest_finish(&manifest, &placement->memory, placement->step, MN_TRANSFER_INPUTS);
    MN_CUDA(placement->gpu, cudaEventCreateWithFlags(&uploads->landed, cudaEventDisableTiming));
}

struct mn_uploads *mn_uploads_new(struct mn_placement *placement) {
    struct mn_uploads *uploads = mn_alloc(1, sizeof *uploads);
    uploads->placement = placement;
    plan_weights(uploads);
    plan_inputs(uploads);
    return uploads;
}

void mn_uploads_free(struct mn_uploads *uploads) {
    if (!uploads) return;
    for (size_t i = 0; i < uploads->bucket_count; i++)
        if (uploads->buckets[i].arrived) cudaEventDestroy(uploads->buckets[i].arrived);
    if (uploads->landed) cudaEventDestroy(uploads->landed);
    free(uploads->buckets);
    free(uploads->input_offsets);
    free(uploads);
}

/* The wait for the last bucket joins the upload stream again, as a capture demands. */
void mn_uploads_queue_start(struct mn_uploads *uploads) {
    struct mn_gpu *gpu = uploads->placement->gpu;
    if (uploads->bucket_count) mn_gpu_order(gpu, gpu->compute, gpu->upload);
    for (size_t i = 0; i < uploads->bucket_count; i++) {
        mn_queue_transfer(gpu, gpu->upload, uploads->buckets[i].transfer);
        MN_CUDA(gpu, cudaEventRecord(uploads->buckets[i].arrived, gpu->upload));
    }
    uploads->next_bucket = 0;
    mn_queue_transfer(gpu, gpu->compute, uploads->unpack);
}

void mn_uploads_queue_wait(struct mn_uploads *uploads, size_t op) {
    struct mn_gpu *gpu = uploads->placement->gpu;
    for (; uploads->next_bucket < uploads->bucket_count; uploads->next_bucket++) {
        const struct bucket *bucket = &uploads->buckets[uploads->next_bucket];
        if (bucket->first_op + MN_PLANTED(weights_not_awaited) > op) return;
        MN_CUDA(gpu, cudaStreamWaitEvent(gpu->compute, bucket->arrived, cudaEventWaitDefault));
    }
}

/* The other half is idle, or holds an upcoming batch that is not wanted. In that case its copy may
 * still be running, but this one follows it on the same stream. */
static void send_inputs(struct mn_uploads *uploads, const void *const *inputs) {
    struct mn_gpu *gpu = uploads->placement->gpu;
    const struct mn_program *program = uploads->placement->program;
    size_t half = uploads->half_offset = uploads->half_bytes - uploads->half_offset;
    for (size_t i = 1; i < program->buffer_count; i++)
        if (is_input(&program->buffers[i]))
            memcpy(uploads->pinned + half + uploads->input_offsets[i],
                   inputs[program->buffers[i].index], program->buffers[i].bytes);
    MN_CUDA(gpu, cudaMemcpyAsync(uploads->landing + half, uploads->pinned + half,
                                 uploads->half_bytes, cudaMemcpyHostToDevice, gpu->input));
    MN_CUDA(gpu, cudaEventRecord(uploads->landed, gpu->input));
}

void mn_uploads_begin_step(struct mn_uploads *uploads, const struct mn_step *step,
                           struct mn_step_values *values) {
    const struct mn_placement *placement = uploads->placement;
    struct mn_gpu *gpu = placement->gpu;
    if (uploads->half_bytes) {
        if (!uploads->has_upcoming || uploads->upcoming_batch != step->batch)
            send_inputs(uploads, step->inputs);
        uploads->has_upcoming = false;
        if (!MN_PLANTED(inputs_not_awaited))
            MN_CUDA(gpu, cudaStreamWaitEvent(gpu->compute, uploads->landed, cudaEventWaitDefault));
    }
    values->input_offset = uploads->half_offset;
    values->same_weights = uploads->has_weights && (step->same_weights || step->accumulate);
    uploads->has_weights = true;
    for (size_t i = 1; i < placement->program->buffer_count && !values->same_weights; i++) {
        const struct mn_host_array *array = &placement->arrays[i];
        if (array->is_staged && placement->program->buffers[i].kind == MN_BUFFER_WEIGHTS)
            memcpy(array->mapped, array->host, array->bytes);
    }
}

void mn_uploads_send_upcoming(struct mn_uploads *uploads, const struct mn_step *step) {
    if (!uploads->half_bytes || !step->take_upcoming) return;
    const void *const *inputs =
        step->take_upcoming(step->upcoming_context, &uploads->upcoming_batch);
    uploads->has_upcoming = inputs != NULL;
    if (inputs) send_inputs(uploads, inputs);
}
