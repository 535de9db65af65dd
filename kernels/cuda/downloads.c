#include "kernels/cuda/downloads.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"

/* The gradients that become ready after the previous bucket's last op, up to this one's. */
struct bucket {
    size_t last_op;
    struct mn_gradient_args gradients;
    bool encodes;
    struct mn_transfer_args transfer;
    cudaEvent_t delivered;
};

struct mn_downloads {
    struct mn_placement *placement;
    struct bucket *buckets;
    size_t bucket_count, next_bucket;
    struct mn_transfer_args outputs;
};

/* A bucket being filled. */
struct load {
    struct mn_gradient_piece *pieces;
    size_t piece_count, bytes;
    struct mn_manifest manifest;
    bool encodes;
};

struct mn_host_array mn_gradient_destination(const struct mn_program *program,
                                             const struct mn_buffer *buffer) {
    if (!buffer->encoded) return (struct mn_host_array){buffer->host, .bytes = buffer->bytes};
    size_t bytes = mn_codec_bytes(program->encoding.codec, buffer->bytes / sizeof(float));
    return (struct mn_host_array){buffer->encoded, .bytes = bytes};
}

static void add_gradient(struct mn_placement *placement, struct load *load, uint32_t id) {
    struct mn_gpu_memory *memory = &placement->memory;
    const struct mn_buffer *buffer = &placement->program->buffers[id];
    const struct mn_encoding *encoding = &placement->program->encoding;
    const struct mn_host_array *destination = &placement->arrays[id];
    size_t count = buffer->bytes / sizeof(float);
    float *total = mn_memory_new(memory, buffer->bytes), *residual = NULL;
    char *encoded = buffer->encoded ? mn_memory_new(memory, destination->bytes) : NULL;
    if (buffer->encoded && encoding->carries_error)
        residual = mn_memory_new(memory, mn_codec_bytes(MN_CODEC_F32, count));
    if (memory->wanted_bytes > memory->held_bytes) return;
    size_t piece_count = load->piece_count + mn_divide_up(count, MN_PIECE_VALUES);
    load->pieces = mn_resize(load->pieces, piece_count, sizeof *load->pieces);
    for (size_t at = 0; at < count; at += MN_PIECE_VALUES)
        load->pieces[load->piece_count++] = (struct mn_gradient_piece){
            .fresh = (const float *)placement->addresses[id] + at,
            .total = total + at,
            .residual = residual ? residual + at : NULL,
            .encoded = encoded ? encoded + mn_codec_bytes(encoding->codec, at) : NULL,
            .count = (uint32_t)MN_MIN(count - at, (size_t)MN_PIECE_VALUES),
            .keep = buffer->keep,
        };
    mn_manifest_add(&load->manifest, encoded ? (void *)encoded : total, destination->mapped,
                    destination->bytes);
    load->bytes += buffer->bytes;
    load->encodes |= encoded != NULL;
}

static void close_bucket(struct mn_downloads *downloads, struct load *load, size_t last_op) {
    struct mn_placement *placement = downloads->placement;
    struct mn_gpu_memory *memory = &placement->memory;
    const struct mn_encoding *encoding = &placement->program->encoding;
    struct bucket *bucket = &downloads->buckets[downloads->bucket_count++];
    bucket->last_op = last_op;
    bucket->encodes = load->encodes;
    bucket->gradients = (struct mn_gradient_args){
        .step = placement->step,
        .pieces = mn_memory_copy(memory, load->pieces, load->piece_count * sizeof *load->pieces),
        .piece_count = (uint32_t)load->piece_count,
        .clip_norm = encoding->clip_norm,
        .codec = encoding->codec,
    };
    if (load->encodes && encoding->clip_norm > 0) {
        bucket->gradients.squares = mn_memory_new(memory, load->piece_count * sizeof(double));
        bucket->gradients.scale = mn_memory_new(memory, sizeof(float));
    }
    bucket->transfer =
        mn_manifest_finish(&load->manifest, memory, placement->step, MN_TRANSFER_GRADIENTS);
    MN_CUDA(placement->gpu, cudaEventCreateWithFlags(&bucket->delivered, cudaEventDisableTiming));
    free(load->pieces);
    *load = (struct load){0};
}

/* Clipping needs the norm of all gradients before any can leave, so they make one bucket. */
static void plan_gradients(struct mn_downloads *downloads) {
    const struct mn_program *program = downloads->placement->program;
    size_t room = program->encoding.clip_norm > 0 ? SIZE_MAX : mn_bucket_bytes(program), left = 0;
    for (size_t i = 0; i < program->op_count; i++)
        left += program->ops[i].kind == MN_OP_GRADIENT_READY;
    downloads->buckets = mn_alloc(left, sizeof *downloads->buckets);
    struct load load = {0};
    for (size_t i = 0; left > 0; i++) {
        const struct mn_op *op = &program->ops[i];
        if (op->kind != MN_OP_GRADIENT_READY) continue;
        if (op->in[MN_X].buffer) add_gradient(downloads->placement, &load, op->in[MN_X].buffer);
        if (--left == 0 || (load.bytes >= room && op[1].kind != MN_OP_GRADIENT_READY))
            close_bucket(downloads, &load, i);
    }
}

struct mn_downloads *mn_downloads_new(struct mn_placement *placement) {
    const struct mn_program *program = placement->program;
    struct mn_downloads *downloads = mn_alloc(1, sizeof *downloads);
    downloads->placement = placement;
    plan_gradients(downloads);
    struct mn_manifest manifest = {0};
    for (size_t i = 1; i < program->buffer_count; i++)
        if (program->buffers[i].kind == MN_BUFFER_OUTPUT)
            mn_manifest_add(&manifest, placement->addresses[i], placement->arrays[i].mapped,
                            program->buffers[i].bytes);
    downloads->outputs =
        mn_manifest_finish(&manifest, &placement->memory, placement->step, MN_TRANSFER_OUTPUTS);
    return downloads;
}

void mn_downloads_free(struct mn_downloads *downloads) {
    if (!downloads) return;
    for (size_t i = 0; i < downloads->bucket_count; i++)
        if (downloads->buckets[i].delivered) cudaEventDestroy(downloads->buckets[i].delivered);
    free(downloads->buckets);
    free(downloads);
}

void mn_downloads_queue_after(struct mn_downloads *downloads, size_t op) {
    struct mn_gpu *gpu = downloads->placement->gpu;
    struct bucket *bucket = &downloads->buckets[downloads->next_bucket];
    if (downloads->next_bucket == downloads->bucket_count || bucket->last_op != op) return;
    downloads->next_bucket++;
    mn_gpu_order(gpu, MN_PLANTED(gradient_sent_early) ? gpu->upload : gpu->compute, gpu->download);
    dim3 pieces = {bucket->gradients.piece_count, 1, 1};
    MN_LAUNCH(gpu, gpu->download, collect, pieces, bucket->gradients);
    if (bucket->gradients.scale)
        MN_LAUNCH(gpu, gpu->download, clip_scale, mn_threads(1), bucket->gradients);
    if (bucket->encodes) MN_LAUNCH(gpu, gpu->download, encode, pieces, bucket->gradients);
    mn_queue_transfer(gpu, gpu->download, bucket->transfer);
    /* Captured plainly, the event would be a mere edge of the graph, which no host can await. */
    unsigned flags = gpu->is_capturing ? cudaEventRecordExternal : cudaEventRecordDefault;
    MN_CUDA(gpu, cudaEventRecordWithFlags(bucket->delivered, gpu->download, flags));
}

void mn_downloads_queue_end(struct mn_downloads *downloads) {
    struct mn_gpu *gpu = downloads->placement->gpu;
    mn_queue_transfer(gpu, gpu->compute, downloads->outputs);
    if (downloads->bucket_count && !MN_PLANTED(stream_not_joined))
        mn_gpu_order(gpu, gpu->download, gpu->compute);
    downloads->next_bucket = 0;
}

static void unstage(const struct mn_host_array *array) {
    if (array->is_staged) memcpy(array->host, array->mapped, array->bytes);
}

void mn_downloads_receive_gradients(struct mn_downloads *downloads, const struct mn_step *step) {
    const struct mn_placement *placement = downloads->placement;
    if (mn_gpu_failed(placement->gpu)) return;
    for (size_t number = 0, i = 0; number < downloads->bucket_count; number++) {
        const struct bucket *bucket = &downloads->buckets[number];
        if (!MN_PLANTED(gradient_not_awaited) &&
            !MN_CUDA(placement->gpu, cudaEventSynchronize(bucket->delivered)))
            return;
        if (MN_PLANTED(host_reads_device_memory) && placement->step->is_partial) return;
        if (*(volatile uint64_t *)placement->fault) return;
        for (; i <= bucket->last_op; i++) {
            const struct mn_op *op = &placement->program->ops[i];
            if (op->kind != MN_OP_GRADIENT_READY) continue;
            if (!step->is_partial) unstage(&placement->arrays[op->in[MN_X].buffer]);
            if (step->on_gradient) step->on_gradient(step->context, op->param);
        }
    }
}

void mn_downloads_receive_outputs(struct mn_downloads *downloads) {
    const struct mn_placement *placement = downloads->placement;
    struct mn_gpu *gpu = placement->gpu;
    if (!MN_CUDA(gpu, cudaStreamSynchronize(gpu->compute))) return;
    for (size_t i = 1; i < placement->program->buffer_count; i++)
        if (placement->program->buffers[i].kind == MN_BUFFER_OUTPUT) unstage(&placement->arrays[i]);
}
