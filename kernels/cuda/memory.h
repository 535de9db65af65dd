/* All the device and pinned memory of one executable, which is released together. */
#pragma once

#include "kernels/cuda/gpu.h"

struct mn_gpu_memory {
    struct mn_gpu *gpu;
    struct mn_owned_block *blocks;
    size_t wanted_bytes, held_bytes; /* without the workspace; they differ once memory runs out */
    /* For one op at a time. It moves while the ops are being prepared. */
    char *workspace;
    size_t workspace_bytes;
};

/* Waits for the GPU first. */
void mn_memory_release(struct mn_gpu_memory *memory);

/* Zeroed, in the order of the compute stream. When memory runs out this returns NULL but goes on
 * counting, so that mn_memory_check can name the whole need. */
void *mn_memory_new(struct mn_gpu_memory *memory, size_t bytes);
void *mn_memory_copy(struct mn_gpu_memory *memory, const void *host, size_t bytes);

/* Fails the GPU if memory has run out. Returns whether the GPU is still well. */
bool mn_memory_check(struct mn_gpu_memory *memory);

/* These fail the GPU at once if there is no room. */
bool mn_memory_grow_workspace(struct mn_gpu_memory *memory, size_t bytes);
bool mn_memory_resize_workspace(struct mn_gpu_memory *memory, size_t bytes);

/* Zeroed host memory, which kernels reach at the same address. Fails the GPU if there is none. */
void *mn_memory_new_pinned(struct mn_gpu_memory *memory, size_t bytes);

/* A caller's array, made reachable by kernels. */
struct mn_host_array {
    void *host;
    size_t bytes;   /* 0 for none */
    char *mapped;   /* the address for kernels */
    bool is_staged; /* `mapped` is a pinned copy, and the host must move the bytes */
};

/* Pins a range until cudaHostUnregister. A refusal does not fail the GPU. */
int mn_memory_register(void *start, size_t bytes, struct mn_error *err);

/* Pins the arrays where they lie. Stages those that the driver will not pin, and logs that. */
void mn_memory_pin(struct mn_gpu_memory *memory, struct mn_host_array *arrays, size_t count);
void mn_memory_stage(struct mn_gpu_memory *memory, struct mn_host_array *array);

/* A list of copies for one launch of the transfer kernel. */
struct mn_manifest {
    struct mn_transfer_piece *pieces;
    size_t piece_count;
};

/* Rounds `bytes` up to whole words. */
void mn_manifest_add(struct mn_manifest *manifest, const void *from, void *to, size_t bytes);

/* Moves the list to the device, and leaves it empty. */
struct mn_transfer_args mn_manifest_finish(struct mn_manifest *manifest,
                                           struct mn_gpu_memory *memory,
                                           const struct mn_step_values *step,
                                           enum mn_transfer_kind kind);

void mn_queue_transfer(struct mn_gpu *gpu, cudaStream_t stream, struct mn_transfer_args transfer);

/* Weights and gradients travel in about this many bytes at a time: few enough launches to cost
 * little, and enough to overlap the computation. */
size_t mn_bucket_bytes(const struct mn_program *program);
