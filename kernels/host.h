/* Runs a program in host memory, one kernel for each op. Weights are read, and gradients and
 * outputs written, in the caller's own arrays. The CPU and reference back ends are built on it. */
#pragma once

#include "kernels/backend.h"

struct mn_thread_pool;

/* An op with its operands' addresses, offsets included; NULL where absent. */
struct mn_call {
    const struct mn_op *op;
    const float *in[MN_ROLE_COUNT];
    float *out[MN_ROLE_COUNT];
    uint64_t batch;
    void *state;                        /* the kernel's */
    void *workspace;                    /* page-aligned, and shared by all kernels */
    struct mn_thread_pool *thread_pool; /* these two are the device's */
    int threads;
    struct mn_fault *fault;
    struct mn_error *err; /* a kernel whose library fails sets this */
};

typedef void mn_kernel_function(const struct mn_call *call);

struct mn_kernel {
    mn_kernel_function *run;
    void *state;
    void (*release)(void *state); /* optional; called even if choosing the kernel failed */
    size_t workspace_bytes;
};

/* The start of such a back end's device. Only one program runs at a time, so all share one block
 * for their arenas and workspaces. */
struct mn_host_device {
    struct mn_device device;
    int (*choose)(struct mn_device *device, const struct mn_op *op, struct mn_kernel *kernel,
                  struct mn_error *err);
    struct mn_thread_pool *thread_pool; /* optional; see lib/base/thread_pool.h */
    int threads;
    char *scratch;
    size_t scratch_bytes;
};
void mn_host_device_clear(struct mn_host_device *device);

int mn_host_load(struct mn_device *device, const struct mn_program *program,
                 struct mn_executable **out, struct mn_error *err);
void mn_host_unload(struct mn_executable *executable);
int mn_host_run(struct mn_executable *executable, const struct mn_step *step,
                struct mn_fault *fault, struct mn_error *err);
