/* A program with its buffers placed on the device: what the parts of an executable share. */
#pragma once

#include "kernels/cuda/memory.h"

struct mn_placement {
    struct mn_gpu *gpu;
    const struct mn_program *program;
    struct mn_gpu_memory memory;
    char **addresses; /* of each buffer, on the device */
    struct mn_host_array
        *arrays;                 /* for each buffer that comes from or goes to the caller's array */
    struct mn_step_values *step; /* on the device */
    uint64_t *fault;             /* pinned; see mn_check_args */
};
