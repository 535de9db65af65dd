#include "kernels/cuda/memory.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/log.h"
#include "lib/base/memory.h"

enum {
    LARGEST_PINNED_GAP = 256, /* the padding between neighbours in one mapping */
    BUS_BLOCKS = 64,          /* keep the host's bus full, and leave the GPU to the ops */
    BUCKET_COUNT = 16,
    SMALLEST_BUCKET_BYTES = 256 << 10,
};

/* CUDA pins a range only once, so executables that share host weights share its span. */
struct mn_pinned_span {
    struct mn_pinned_span *next;
    char *start, *end, *mapped;
    size_t users;
};

struct mn_owned_block {
    struct mn_owned_block *next;
    void *device, *pinned; /* one of these three */
    struct mn_pinned_span *span;
};

static void keep(struct mn_gpu_memory *memory, struct mn_owned_block block) {
    block.next = memory->blocks;
    memory->blocks = mn_alloc(1, sizeof block);
    *memory->blocks = block;
}

static void leave_span(struct mn_gpu *gpu, struct mn_pinned_span *span) {
    if (--span->users > 0) return;
    struct mn_pinned_span **link = &gpu->spans;
    while (*link != span) link = &(*link)->next;
    *link = span->next;
    cudaHostUnregister(span->start);
    free(span);
}

void mn_memory_release(struct mn_gpu_memory *memory) {
    cudaDeviceSynchronize();
    while (memory->blocks) {
        struct mn_owned_block *block = memory->blocks;
        memory->blocks = block->next;
        if (block->device) cudaFree(block->device);
        if (block->pinned) cudaFreeHost(block->pinned);
        if (block->span) leave_span(memory->gpu, block->span);
        free(block);
    }
    cudaFree(memory->workspace);
}

static void *allocate(struct mn_gpu *gpu, size_t bytes) {
    void *address = NULL;
    cudaError_t status = cudaMalloc(&address, bytes);
    if (status == cudaErrorMemoryAllocation)
        cudaGetLastError();
    else
        mn_gpu_check_cuda(gpu, status, "cudaMalloc");
    return status == cudaSuccess ? address : NULL;
}

void *mn_memory_new(struct mn_gpu_memory *memory, size_t bytes) {
    bool has_run_out = memory->wanted_bytes > memory->held_bytes;
    memory->wanted_bytes += bytes;
    void *address = has_run_out || bytes == 0 ? NULL : allocate(memory->gpu, bytes);
    if (!address) return NULL;
    memory->held_bytes += bytes;
    keep(memory, (struct mn_owned_block){.device = address});
    MN_CUDA(memory->gpu, cudaMemsetAsync(address, 0, bytes, memory->gpu->compute));
    return address;
}

void *mn_memory_copy(struct mn_gpu_memory *memory, const void *host, size_t bytes) {
    struct mn_gpu *gpu = memory->gpu;
    void *address = mn_memory_new(memory, bytes);
    if (!address) return NULL;
    MN_CUDA(gpu, cudaMemcpyAsync(address, host, bytes, cudaMemcpyHostToDevice, gpu->compute));
    MN_CUDA(gpu, cudaStreamSynchronize(gpu->compute));
    return address;
}

static void fail_for_room(struct mn_gpu_memory *memory, size_t workspace_bytes) {
    struct mn_gpu *gpu = memory->gpu;
    size_t free_bytes = 0, total_bytes = 0;
    if (mn_gpu_failed(gpu) || !MN_CUDA(gpu, cudaMemGetInfo(&free_bytes, &total_bytes))) return;
    mn_error_set(&gpu->error, MN_ENOMEM,
                 "GPU %d is out of memory: the net needs at least %.0f MB, and %.0f of %.0f MB are "
                 "free; use a smaller batch_size, and raise iter_size to make up for it",
                 gpu->number, (double)(memory->wanted_bytes + workspace_bytes) / 1e6,
                 (double)(free_bytes + memory->held_bytes + memory->workspace_bytes) / 1e6,
                 (double)total_bytes / 1e6);
}

bool mn_memory_check(struct mn_gpu_memory *memory) {
    if (memory->wanted_bytes > memory->held_bytes) fail_for_room(memory, memory->workspace_bytes);
    return !mn_gpu_failed(memory->gpu);
}

bool mn_memory_resize_workspace(struct mn_gpu_memory *memory, size_t bytes) {
    struct mn_gpu *gpu = memory->gpu;
    if (bytes == memory->workspace_bytes) return true;
    MN_CUDA(gpu, cudaStreamSynchronize(gpu->compute));
    MN_CUDA(gpu, cudaFree(memory->workspace));
    memory->workspace = bytes ? allocate(gpu, bytes) : NULL;
    memory->workspace_bytes = memory->workspace ? bytes : 0;
    if (memory->workspace_bytes < bytes) fail_for_room(memory, bytes);
    return !mn_gpu_failed(gpu);
}

bool mn_memory_grow_workspace(struct mn_gpu_memory *memory, size_t bytes) {
    return mn_memory_resize_workspace(memory, MN_MAX(bytes, memory->workspace_bytes));
}

void *mn_memory_new_pinned(struct mn_gpu_memory *memory, size_t bytes) {
    void *address = NULL;
    if (!MN_CUDA(memory->gpu, cudaHostAlloc(&address, bytes, cudaHostAllocMapped))) return NULL;
    keep(memory, (struct mn_owned_block){.pinned = address});
    return memset(address, 0, bytes);
}

void mn_memory_stage(struct mn_gpu_memory *memory, struct mn_host_array *array) {
    array->mapped = mn_memory_new_pinned(memory, mn_round_up(array->bytes, sizeof(float)));
    array->is_staged = true;
}

static char *end_of(const struct mn_host_array *array) {
    return (char *)array->host + array->bytes;
}

static bool join_span(struct mn_gpu_memory *memory, struct mn_host_array *array) {
    for (struct mn_pinned_span *span = memory->gpu->spans; span; span = span->next) {
        if ((char *)array->host < span->start || end_of(array) > span->end) continue;
        span->users++;
        keep(memory, (struct mn_owned_block){.span = span});
        array->mapped = span->mapped + ((char *)array->host - span->start);
        return true;
    }
    return false;
}

int mn_memory_register(void *start, size_t bytes, struct mn_error *err) {
    cudaError_t status = cudaHostRegister(start, bytes, cudaHostRegisterMapped);
    if (status == cudaSuccess) return MN_OK;
    cudaGetLastError();
    return mn_fail(err, MN_EDEVICE,
                   "cannot pin memory (%s), so each step makes two more copies of the model",
                   cudaGetErrorString(status));
}

static void pin_span(struct mn_gpu *gpu, char *start, char *end) {
    void *mapped = NULL;
    struct mn_error refusal;
    if (mn_memory_register(start, (size_t)(end - start), &refusal) != MN_OK) {
        if (!gpu->has_reported_staging) mn_log("GPU %d: %s", gpu->number, refusal.text);
        gpu->has_reported_staging = true;
        return;
    }
    MN_CUDA(gpu, cudaHostGetDevicePointer(&mapped, start, 0));
    struct mn_pinned_span *span = mn_alloc(1, sizeof *span);
    *span = (struct mn_pinned_span){gpu->spans, start, end, mapped, 0};
    gpu->spans = span;
}

static int by_address(const void *left, const void *right) {
    const char *a = (*(struct mn_host_array *const *)left)->host;
    const char *b = (*(struct mn_host_array *const *)right)->host;
    return (a > b) - (a < b);
}

void mn_memory_pin(struct mn_gpu_memory *memory, struct mn_host_array *arrays, size_t count) {
    struct mn_host_array **loose = mn_alloc(count, sizeof *loose);
    size_t loose_count = 0;
    for (size_t i = 0; i < count; i++)
        if (arrays[i].bytes && !join_span(memory, &arrays[i])) loose[loose_count++] = &arrays[i];
    qsort(loose, loose_count, sizeof *loose, by_address);
    for (size_t first = 0, next = 0; first < loose_count;) {
        char *start = loose[first]->host, *end = start;
        for (; next < loose_count && (char *)loose[next]->host - end <= LARGEST_PINNED_GAP; next++)
            end = MN_MAX(end, end_of(loose[next]));
        pin_span(memory->gpu, start, end);
        for (; first < next; first++)
            if (!join_span(memory, loose[first])) mn_memory_stage(memory, loose[first]);
    }
    free(loose);
}

void mn_manifest_add(struct mn_manifest *manifest, const void *from, void *to, size_t bytes) {
    size_t words = mn_divide_up(bytes, sizeof(float));
    size_t count = manifest->piece_count + mn_divide_up(words, MN_PIECE_VALUES);
    manifest->pieces = mn_resize(manifest->pieces, count, sizeof *manifest->pieces);
    for (size_t at = 0; at < words; at += MN_PIECE_VALUES)
        manifest->pieces[manifest->piece_count++] = (struct mn_transfer_piece){
            .from = (const char *)from + at * sizeof(float),
            .to = (char *)to + at * sizeof(float),
            .words = (uint32_t)MN_MIN(words - at, (size_t)MN_PIECE_VALUES),
        };
}

struct mn_transfer_args mn_manifest_finish(struct mn_manifest *manifest,
                                           struct mn_gpu_memory *memory,
                                           const struct mn_step_values *step,
                                           enum mn_transfer_kind kind) {
    size_t count = manifest->piece_count;
    struct mn_transfer_piece *pieces =
        mn_memory_copy(memory, manifest->pieces, count * sizeof *pieces);
    free(manifest->pieces);
    *manifest = (struct mn_manifest){0};
    return (struct mn_transfer_args){step, pieces, (uint32_t)count, kind};
}

void mn_queue_transfer(struct mn_gpu *gpu, cudaStream_t stream, struct mn_transfer_args transfer) {
    uint32_t most = transfer.kind == MN_TRANSFER_INPUTS ? MN_FULL_GRID : BUS_BLOCKS;
    dim3 grid = {MN_MIN(transfer.piece_count, most), 1, 1};
    MN_LAUNCH(gpu, stream, transfer, grid, transfer);
}

size_t mn_bucket_bytes(const struct mn_program *program) {
    size_t bytes = 0;
    for (size_t i = 1; i < program->buffer_count; i++)
        if (program->buffers[i].kind == MN_BUFFER_WEIGHTS) bytes += program->buffers[i].bytes;
    return MN_MAX(bytes / BUCKET_COUNT, (size_t)SMALLEST_BUCKET_BYTES);
}
