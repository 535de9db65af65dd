#include "kernels/cuda/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

enum {
    CUBLAS_WORKSPACE_BYTES = 32 << 20, /* what cuBLAS's manual advises from Hopper on */
    OLDEST_CAPABILITY = 75,
    TENSOR_FLOAT_CAPABILITY = 80,
    TIMED_LAUNCHES = 2,
};

static bool fail(struct mn_gpu *gpu, const char *call, const char *cause, const char *detail) {
    if (!mn_gpu_failed(gpu))
        mn_error_set(&gpu->error, MN_EDEVICE, "GPU %d: %.*s failed: %s%s%s", gpu->number,
                     (int)strcspn(call, "("), call, cause, *detail ? ": " : "", detail);
    return false;
}

bool mn_gpu_check_cuda(struct mn_gpu *gpu, cudaError_t status, const char *call) {
    if (status == cudaSuccess) return true;
    cudaGetLastError(); /* or a library would take it for its own */
    return fail(gpu, call, cudaGetErrorString(status), "");
}

bool mn_gpu_check_cudnn(struct mn_gpu *gpu, cudnnStatus_t status, const char *call) {
    if (status == CUDNN_STATUS_SUCCESS) return true;
    char detail[400] = "";
    cudnnGetLastErrorString(detail, sizeof detail);
    return fail(gpu, call, cudnnGetErrorString(status), detail);
}

bool mn_gpu_check_cublas(struct mn_gpu *gpu, cublasStatus_t status, const char *call) {
    return status == CUBLAS_STATUS_SUCCESS || fail(gpu, call, cublasGetStatusString(status), "");
}

int mn_gpu_take_error(struct mn_gpu *gpu, struct mn_error *err) {
    if (!mn_gpu_failed(gpu)) return MN_OK;
    *err = gpu->error;
    gpu->error.code = MN_OK;
    return err->code;
}

static int choose_gpu(struct mn_gpu *gpu, struct mn_error *err) {
    int count = 0, driver = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver && cudaDriverGetVersion(&driver) == cudaSuccess)
        return mn_fail(err, MN_EDEVICE,
                       "the NVIDIA driver is too old: it runs CUDA %d.%d, and this build needs %d",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status != cudaSuccess || count == 0)
        return mn_fail(err, MN_EDEVICE, "no GPU: %s", cudaGetErrorString(status));
    const char *rank_text = getenv("MONSOON_LOCAL_RANK");
    int64_t rank = 0;
    if (rank_text && (!mn_parse_integer(rank_text, &rank) || rank < 0))
        return mn_fail(err, MN_EINVAL, "MONSOON_LOCAL_RANK is \"%s\", not a number from 0 up",
                       rank_text);
    gpu->number = (int)(rank % count);
    MN_CUDA(gpu, cudaGetDeviceProperties(&gpu->properties, gpu->number));
    return mn_gpu_take_error(gpu, err);
}

static int check_capability(const struct mn_gpu *gpu, struct mn_error *err) {
    const struct cudaDeviceProp *properties = &gpu->properties;
    bool is_plain = gpu->config.precision == MN_PRECISION_F32;
    int needed = is_plain ? OLDEST_CAPABILITY : TENSOR_FLOAT_CAPABILITY;
    if (10 * properties->major + properties->minor >= needed) return MN_OK;
    return mn_fail(err, MN_EDEVICE,
                   "GPU %d (%s) has compute capability %d.%d, and --precision %s needs %d.%d",
                   gpu->number, properties->name, properties->major, properties->minor,
                   mn_precision_names[gpu->config.precision], needed / 10, needed % 10);
}

/* Transfers take few blocks, and go first, so that they do not queue behind a large kernel. */
static void make_streams(struct mn_gpu *gpu) {
    int ordinary = 0, urgent = 0;
    MN_CUDA(gpu, cudaDeviceGetStreamPriorityRange(&ordinary, &urgent));
    cudaStream_t *streams[] = {&gpu->compute, &gpu->upload, &gpu->download, &gpu->input};
    for (size_t i = 0; i < MN_COUNT(streams); i++)
        MN_CUDA(gpu, cudaStreamCreateWithPriority(streams[i], cudaStreamNonBlocking,
                                                  i == 0 ? ordinary : urgent));
    MN_CUDA(gpu, cudaEventCreateWithFlags(&gpu->edge, cudaEventDisableTiming));
    MN_CUDA(gpu, cudaEventCreateWithFlags(&gpu->started, cudaEventDefault));
    MN_CUDA(gpu, cudaEventCreateWithFlags(&gpu->stopped, cudaEventDefault));
}

/* With a workspace of ours, cuBLAS allocates nothing in a capture. Setting the stream resets it. */
static bool start_libraries(struct mn_gpu *gpu) {
    return MN_CUDNN(gpu, cudnnCreate(&gpu->cudnn)) &&
           MN_CUDNN(gpu, cudnnSetStream(gpu->cudnn, gpu->compute)) &&
           MN_CUBLAS(gpu, cublasCreate(&gpu->cublas)) &&
           MN_CUBLAS(gpu, cublasSetStream(gpu->cublas, gpu->compute)) &&
           MN_CUDA(gpu, cudaMalloc(&gpu->cublas_workspace, CUBLAS_WORKSPACE_BYTES)) &&
           MN_CUBLAS(
               gpu, cublasSetWorkspace(gpu->cublas, gpu->cublas_workspace, CUBLAS_WORKSPACE_BYTES));
}

int mn_gpu_open(const struct mn_device_config *config, struct mn_gpu *gpu, struct mn_error *err) {
    gpu->config = *config;
    MN_TRY(choose_gpu(gpu, err));
    MN_TRY(check_capability(gpu, err));
    if (MN_CUDA(gpu, cudaSetDevice(gpu->number))) make_streams(gpu);
    if (mn_gpu_failed(gpu) || !start_libraries(gpu)) return mn_gpu_take_error(gpu, err);
    size_t cudnn = cudnnGetVersion();
    snprintf(gpu->device.description, sizeof gpu->device.description,
             "GPU %d (%s, %.0f GB, cuDNN %zu.%zu, %s)", gpu->number, gpu->properties.name,
             (double)gpu->properties.totalGlobalMem / 1e9, cudnn / 10000, cudnn / 100 % 100,
             mn_precision_names[config->precision]);
    return MN_OK;
}

void mn_gpu_close(struct mn_gpu *gpu) {
    if (gpu->cublas) cublasDestroy(gpu->cublas);
    if (gpu->cudnn) cudnnDestroy(gpu->cudnn);
    if (gpu->cublas_workspace) cudaFree(gpu->cublas_workspace);
    cudaEvent_t events[] = {gpu->edge, gpu->started, gpu->stopped};
    for (size_t i = 0; i < MN_COUNT(events); i++)
        if (events[i]) cudaEventDestroy(events[i]);
    cudaStream_t streams[] = {gpu->compute, gpu->upload, gpu->download, gpu->input};
    for (size_t i = 0; i < MN_COUNT(streams); i++)
        if (streams[i]) cudaStreamDestroy(streams[i]);
}

void mn_gpu_launch(struct mn_gpu *gpu, cudaStream_t stream, const void *kernel, dim3 grid,
                   void *args) {
    if (grid.x == 0 || mn_gpu_failed(gpu)) return;
    MN_CUDA(gpu, cudaLaunchKernel(kernel, grid, (dim3){MN_THREADS, 1, 1}, &args, 0, stream));
}

void mn_gpu_order(struct mn_gpu *gpu, cudaStream_t first, cudaStream_t then) {
    MN_CUDA(gpu, cudaEventRecord(gpu->edge, first));
    MN_CUDA(gpu, cudaStreamWaitEvent(then, gpu->edge, cudaEventWaitDefault));
}

/* The thread-local mode leaves the process's other threads free to make any call meanwhile. */
cudaGraphExec_t mn_gpu_capture(struct mn_gpu *gpu, void (*queue)(void *context), void *context) {
    if (!MN_CUDA(gpu, cudaStreamBeginCapture(gpu->compute, cudaStreamCaptureModeThreadLocal)))
        return NULL;
    gpu->is_capturing = true;
    queue(context);
    gpu->is_capturing = false;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t replay = NULL;
    MN_CUDA(gpu, cudaStreamEndCapture(gpu->compute, &graph));
    if (!mn_gpu_failed(gpu) &&
        MN_CUDA(gpu, cudaGraphInstantiate(&replay, graph, cudaGraphInstantiateFlagUseNodePriority)))
        MN_CUDA(gpu, cudaGraphUpload(replay, gpu->compute));
    if (graph) cudaGraphDestroy(graph);
    if (!mn_gpu_failed(gpu)) return replay;
    if (replay) cudaGraphExecDestroy(replay);
    return NULL;
}

void mn_gpu_start_clock(struct mn_gpu *gpu) {
    MN_CUDA(gpu, cudaEventRecord(gpu->started, gpu->compute));
}

double mn_gpu_elapsed_seconds(struct mn_gpu *gpu) {
    float elapsed_ms = 0;
    MN_CUDA(gpu, cudaEventRecord(gpu->stopped, gpu->compute));
    if (MN_CUDA(gpu, cudaEventSynchronize(gpu->stopped)))
        MN_CUDA(gpu, cudaEventElapsedTime(&elapsed_ms, gpu->started, gpu->stopped));
    return elapsed_ms / 1e3;
}

double mn_gpu_time_as_graph(struct mn_gpu *gpu, void (*queue)(void *context), void *context) {
    double best = INFINITY;
    cudaGraphExec_t graph = mn_gpu_capture(gpu, queue, context);
    for (int i = 0; graph && i < TIMED_LAUNCHES; i++) {
        mn_gpu_start_clock(gpu);
        MN_CUDA(gpu, cudaGraphLaunch(graph, gpu->compute));
        best = fmin(best, mn_gpu_elapsed_seconds(gpu));
    }
    if (graph) cudaGraphExecDestroy(graph);
    return best;
}
