/* What the program sees of the module. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/cuda/executable.h"
#include "kernels/cuda/gpu.h"
#include "kernels/cuda/memory.h"
#include "kernels/cuda_loader.h"
#include "lib/base/memory.h"

static const struct mn_backend backend;

static void close_gpu(struct mn_device *device) {
    mn_gpu_close((struct mn_gpu *)device);
    free(device);
}

static int open_gpu(const struct mn_device_config *config, struct mn_device **out,
                    struct mn_error *err) {
    struct mn_gpu *gpu = mn_alloc(1, sizeof *gpu);
    gpu->device = (struct mn_device){&backend, .is_gpu = true};
    int code = mn_gpu_open(config, gpu, err);
    if (code == MN_OK)
        *out = &gpu->device;
    else
        close_gpu(&gpu->device);
    return code;
}

static const struct mn_backend backend = {
    .encodes = true,
    .open = open_gpu,
    .close = close_gpu,
    .load = mn_cuda_load,
    .unload = mn_cuda_unload,
    .run = mn_cuda_run,
    .time_conversions = mn_cuda_time_conversions,
};

static struct mn_cuda_versions versions(void) {
    struct mn_cuda_versions found = {.cudnn = (int)cudnnGetVersion()};
    if (cudaRuntimeGetVersion(&found.runtime) != cudaSuccess) found.runtime = CUDART_VERSION;
    libraryPropertyType parts[] = {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL};
    for (size_t i = 0; i < MN_COUNT(parts); i++) {
        int part = 0;
        cublasGetProperty(parts[i], &part);
        found.cublas = 100 * found.cublas + part;
    }
    return found;
}

static int describe(int gpu, struct mn_gpu_info *out, struct mn_error *err) {
    struct cudaDeviceProp properties;
    cudaError_t status = cudaGetDeviceProperties(&properties, gpu);
    if (status != cudaSuccess) return mn_fail(err, MN_EDEVICE, "%s", cudaGetErrorString(status));
    *out = (struct mn_gpu_info){.capability_major = properties.major,
                                .capability_minor = properties.minor,
                                .memory_bytes = properties.totalGlobalMem};
    snprintf(out->name, sizeof out->name, "%s", properties.name);
    return MN_OK;
}

/* A driver may refuse the pages of a memory file, and pin any others. */
static int try_pinning(struct mn_error *err) {
    enum { BYTES = 4 << 20 };
    cudaError_t status = cudaSetDevice(0);
    if (status != cudaSuccess) return mn_fail(err, MN_EDEVICE, "%s", cudaGetErrorString(status));
    int fd = memfd_create("monsoon-pinning", MFD_CLOEXEC);
    void *pages = fd >= 0 && ftruncate(fd, BYTES) == 0
                      ? mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                      : MAP_FAILED;
    int code = pages == MAP_FAILED ? mn_fail_errno(err, "cannot map shared memory")
                                   : mn_memory_register(pages, BYTES, err);
    if (code == MN_OK) cudaHostUnregister(pages);
    if (pages != MAP_FAILED) munmap(pages, BYTES);
    if (fd >= 0) close(fd);
    return code;
}

__attribute__((visibility("default"))) const struct mn_cuda_module mn_cuda_module = {
    .version = MN_VERSION,
    .layout = MN_CUDA_MODULE_LAYOUT,
    .backend = &backend,
    .versions = versions,
    .describe = describe,
    .try_pinning = try_pinning,
};
