/* One GPU: its streams, its libraries' handles, and the first error.
 *
 * Queuing work returns nothing. A failure is kept in `error`, later calls fail or do nothing that
 * matters, and whoever waits for the work reports it. */
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include "kernels/backend.h"
#include "kernels/cuda/kernels.h"

struct mn_gpu {
    struct mn_device device;
    struct mn_device_config config;
    int number; /* among the visible GPUs */
    struct cudaDeviceProp properties;
    /* Every op runs on `compute`, in order. The others only move weights, gradients and inputs. */
    cudaStream_t compute, upload, download, input;
    cudaEvent_t edge, started, stopped;
    bool is_capturing;
    cudnnHandle_t cudnn;
    cublasHandle_t cublas;
    void *cublas_workspace;
    struct mn_pinned_span *spans; /* host memory that executables have pinned, and may share */
    bool has_reported_staging, has_reported_no_graph; /* each is logged once */
    struct mn_error error;
};

int mn_gpu_open(const struct mn_device_config *config, struct mn_gpu *gpu, struct mn_error *err);
void mn_gpu_close(struct mn_gpu *gpu); /* also after a failed open */

/* These keep a failure, and evaluate to whether the call succeeded. */
#define MN_CUDA(gpu, call) mn_gpu_check_cuda(gpu, call, #call)
#define MN_CUDNN(gpu, call) mn_gpu_check_cudnn(gpu, call, #call)
#define MN_CUBLAS(gpu, call) mn_gpu_check_cublas(gpu, call, #call)
bool mn_gpu_check_cuda(struct mn_gpu *gpu, cudaError_t status, const char *call);
bool mn_gpu_check_cudnn(struct mn_gpu *gpu, cudnnStatus_t status, const char *call);
bool mn_gpu_check_cublas(struct mn_gpu *gpu, cublasStatus_t status, const char *call);

static inline bool mn_gpu_failed(const struct mn_gpu *gpu) {
    return gpu->error.code != MN_OK;
}

/* Moves the kept failure, if any, to `err`, and returns its code. */
int mn_gpu_take_error(struct mn_gpu *gpu, struct mn_error *err);

/* Queues mn_<name>_kernel. The operand of sizeof only checks the type of `args`. */
#define MN_LAUNCH(gpu, stream, name, grid, args)                                                   \
    ((void)sizeof(mn_##name##_kernel(args), 0),                                                    \
     mn_gpu_launch(gpu, stream, (const void *)mn_##name##_kernel, grid, &(args)))
void mn_gpu_launch(struct mn_gpu *gpu, cudaStream_t stream, const void *kernel, dim3 grid,
                   void *args);

static inline uint32_t mn_divide_up(size_t count, size_t share) {
    return (uint32_t)((count + share - 1) / share);
}

/* A grid with at least this many threads. */
static inline dim3 mn_threads(size_t count) {
    return (dim3){mn_divide_up(count, MN_THREADS), 1, 1};
}

/* What is queued on `then` from now on waits for what is on `first` by now. */
void mn_gpu_order(struct mn_gpu *gpu, cudaStream_t first, cudaStream_t then);

/* Records what `queue` puts on the compute stream, without running it. NULL on failure. */
cudaGraphExec_t mn_gpu_capture(struct mn_gpu *gpu, void (*queue)(void *context), void *context);

/* Times the work that is queued on the compute stream between the two calls, and waits for it. */
void mn_gpu_start_clock(struct mn_gpu *gpu);
double mn_gpu_elapsed_seconds(struct mn_gpu *gpu);

/* The seconds of the quickest of a few launches. INFINITY if the work cannot be captured. */
double mn_gpu_time_as_graph(struct mn_gpu *gpu, void (*queue)(void *context), void *context);
