/* What the kernels share. They keep to plain CUDA (shared memory and block-wide barriers, no warp
 * intrinsics), so that the tests can run the same source on a host. */
#pragma once

#include "kernels/cuda/kernels.h"

/* __grid_constant__ lets a kernel index its arguments without each thread copying them. */
#define MN_KERNEL(name, arguments)                                                                 \
    extern "C" __global__ void __launch_bounds__(MN_THREADS)                                       \
        mn_##name##_kernel(const __grid_constant__ arguments args)

__device__ static inline uint32_t thread_number() {
    return blockIdx.x * MN_THREADS + threadIdx.x;
}

/* Divides `index`, and returns the remainder: the coordinate on its fastest axis. */
__device__ static inline uint32_t peel(uint32_t &index, const mn_divisor &size) {
    uint32_t quotient = (uint32_t)((uint64_t)index * size.multiplier >> size.shift);
    uint32_t remainder = index - quotient * size.value;
    index = quotient;
    return remainder;
}

/* Adds up `value` over `lanes` threads (a power of two) that lie `spacing` apart, of which this one
 * is number `lane`. Lane 0 gets the sum. Every thread of the block must call it. */
template <typename Number>
__device__ static inline Number sum_lanes(Number value, uint32_t lane, uint32_t lanes,
                                          uint32_t spacing) {
    __shared__ Number values[MN_THREADS];
    /* In each round a thread writes its own entry, which the round before did not read. */
    for (uint32_t half = lanes / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half) values[threadIdx.x] = value;
        __syncthreads();
        if (lane < half) value += values[threadIdx.x + half * spacing];
    }
    __syncthreads(); /* the next call reuses the entries */
    return value;
}
