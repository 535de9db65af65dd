/* Finding the NVIDIA driver and loading the CUDA module. No other code outside the module touches
 * CUDA, so a process that opens no GPU never pays for its libraries. */
#pragma once

#include "kernels/backend.h"

/* Versions are 1000 * major + 10 * minor for CUDA, and 10000 * major + 100 * minor + patch for the
 * libraries. */
struct mn_cuda_versions {
    int runtime, cublas, cudnn;
};

struct mn_gpu_info {
    char name[256];
    int capability_major, capability_minor;
    size_t memory_bytes;
};

/* Changes with the version, and with most changes to the structs that cross into the module. */
#define MN_CUDA_MODULE_LAYOUT                                                                      \
    (sizeof(struct mn_op) << 48 | sizeof(struct mn_buffer) << 36 |                                 \
     sizeof(struct mn_program) << 24 | sizeof(struct mn_step) << 12 |                              \
     (sizeof(struct mn_device) + sizeof(struct mn_backend) + sizeof(struct mn_cuda_module)))

/* The module's one export, named mn_cuda_module. */
struct mn_cuda_module {
    const char *version;
    uint64_t layout;
    const struct mn_backend *backend;
    struct mn_cuda_versions (*versions)(void);
    int (*describe)(int gpu, struct mn_gpu_info *out, struct mn_error *err);
    /* Whether the first GPU pins the kind of memory that a task shares with its servers. */
    int (*try_pinning)(struct mn_error *err);
};

struct mn_cuda_driver {
    int version; /* the newest CUDA that it runs; 0 if there is no driver */
    int gpu_count;
};

/* Fails, naming which is missing, unless there are a driver and a visible GPU. */
int mn_cuda_find_gpus(struct mn_cuda_driver *out, struct mn_error *err);

/* Loads MONSOON_CUDA_MODULE, or else libmonsoon_cuda.so from beside the program, for good. */
int mn_cuda_load_module(const struct mn_cuda_module **out, struct mn_error *err);
