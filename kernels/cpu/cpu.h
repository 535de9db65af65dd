/* The CPU back end: oneDNN for matrix products and convolutions, our own SIMD code for the rest.
 * The choice of a kernel follows from shape, processor and thread count, never from timing, and
 * work is cut into shares in a fixed way, so every run gives the same bits.
 *
 * Each share has its own partial sums, and any thread may run it, so when another program takes a
 * thread's core the others do its shares. oneDNN runs inside the shares, on one thread each. It
 * gets OpenMP's threads only for a convolution whose batch or weights cannot be divided.
 *
 * - 3x3 and 5x5 convolutions of stride 1 with 16 channels or more: Winograd's method on 4x4 tiles,
 *   which differs from a direct sum by a few parts in a million.
 * - Other 2-D convolutions, while the weights fit in cache: direct, reading patches in place.
 * - All other convolutions, and matrix products but a wide layer's on a small batch: oneDNN.
 * - Maps and sums: an interpreter over tiles of 256 values.
 * - Pooling, LRN, batch norm, softmax and the input transform: simd/, which is compiled for
 *   AVX-512, AVX2 and 128-bit vectors. */
#pragma once

#include <dnnl.h>
#include <dnnl_debug.h>

#include "kernels/cpu/simd/simd.h"

struct mn_cpu {
    struct mn_host_device host;
    const struct mn_simd *simd;
    dnnl_engine_t engine;
};

static inline int mn_dnnl_check(dnnl_status_t status, const char *action, struct mn_error *err) {
    if (status == dnnl_success) return MN_OK;
    return mn_fail(err, status == dnnl_out_of_memory ? MN_ENOMEM : MN_EDEVICE,
                   "oneDNN could not %s (%s)", action, dnnl_status2str(status));
}

/* Both are for any of the three convolution ops. The first divides the work among threads; the
 * second uses as many of OpenMP's as are set at the time. */
int mn_split_convolution(const struct mn_cpu *cpu, const struct mn_op *op, struct mn_kernel *kernel,
                         struct mn_error *err);
int mn_dnnl_convolution(const struct mn_cpu *cpu, const struct mn_op *op, struct mn_kernel *kernel,
                        struct mn_error *err);

mn_kernel_function mn_dnnl_gemm;
