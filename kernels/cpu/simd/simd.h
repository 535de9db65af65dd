/* Our own CPU kernels. This folder is compiled once for each instruction set. */
#pragma once

#include "kernels/host.h"
#include "lib/base/thread_pool.h"

struct mn_simd {
    const char *name;
    /* False leaves the op to others. */
    bool (*choose)(const struct mn_op *op, int threads, struct mn_kernel *kernel);
};

extern const struct mn_simd mn_simd_baseline, mn_simd_avx2, mn_simd_avx512;
