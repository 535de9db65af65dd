/* The widest vector of the instruction set being compiled, and names that tell the builds apart. */
#pragma once

#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels/cpu/simd/simd.h"
#include "lib/base/memory.h"

#define MN_JOIN(name, isa) name##_##isa
#define MN_EXPAND_AND_JOIN(name, isa) MN_JOIN(name, isa)
#define MN_FOR_ISA(name) MN_EXPAND_AND_JOIN(name, MN_ISA)

#define MN_INLINE static inline __attribute__((always_inline))

/* A loop of at most 8 turns, unrolled so that the arrays it indexes can live in registers. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): `i` is being declared */
#define MN_EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

typedef float mn_vector __attribute__((vector_size(MN_LANES * sizeof(float))));
typedef int32_t mn_mask __attribute__((vector_size(MN_LANES * sizeof(float))));

MN_INLINE mn_vector mn_splat(float value) {
    return value - (mn_vector){0};
}

MN_INLINE mn_vector mn_load(const float *from) {
    mn_vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

MN_INLINE void mn_save(float *to, mn_vector vector) {
    memcpy(to, &vector, sizeof vector);
}

MN_INLINE mn_mask mn_lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    mn_mask lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

MN_INLINE mn_vector mn_gather_some(const float *from, int64_t stride, int64_t count) {
    mn_vector vector = {0};
    if (count >= MN_LANES) {
#pragma GCC unroll 16
        for (int i = 0; i < MN_LANES; i++) vector[i] = from[i * stride];
    } else {
        for (int i = 0; i < count; i++) vector[i] = from[i * stride];
    }
    return vector;
}

/* These two touch at most `count` floats. */
MN_INLINE mn_vector mn_load_some(const float *from, int64_t count) {
    if (count >= MN_LANES) return mn_load(from);
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
#elif defined(__AVX2__) && MN_LANES == 8
    return _mm256_maskload_ps(from, (__m256i)(mn_lane_numbers() < (int32_t)count));
#else
    return mn_gather_some(from, 1, count);
#endif
}

MN_INLINE void mn_save_some(float *to, mn_vector vector, int64_t count) {
    if (count >= MN_LANES) {
        mn_save(to, vector);
        return;
    }
    const float *lanes = (const float *)&vector;
#pragma GCC unroll 4
    for (int piece = MN_LANES / 2; piece > 0; piece /= 2)
        if (count & piece) {
            memcpy(to, lanes, piece * sizeof *to);
            to += piece, lanes += piece;
        }
}

MN_INLINE mn_vector mn_blend(mn_mask condition, mn_vector yes, mn_vector no) {
    return (mn_vector)((condition & (mn_mask)yes) | (~condition & (mn_mask)no));
}

enum { MN_LINE_FLOATS = 16 };

/* Starts bringing base[offset] into the second-level cache. It may lie outside any array. */
MN_INLINE void mn_prefetch(const float *base, int64_t offset) {
    __builtin_prefetch((const char *)base + offset * (int64_t)sizeof *base, 0, 2);
}

MN_INLINE mn_vector mn_relu(mn_vector x) {
    return mn_blend(x < mn_splat(0), mn_splat(0), x);
}

/* The sum of one value from each share, in their order. */
static inline float mn_total_of_shares(const float *first, int64_t stride, int shares) {
    float total = *first;
    for (int share = 1; share < shares; share++) total += first[share * stride];
    return total;
}

/* For a light pass over a tensor, in `count` items. `run` gets the call as its context. */
static inline void mn_divide_pass(const struct mn_call *call, const struct mn_tensor *tensor,
                                  int64_t count, mn_share_function *run) {
    int shares = mn_shares_for(call->threads, (int64_t)mn_shape_count(&tensor->shape));
    mn_thread_pool_divide(call->thread_pool, count, shares, run, call);
}

typedef bool mn_simd_chooser(const struct mn_op *op, int threads, struct mn_kernel *kernel);
mn_simd_chooser MN_FOR_ISA(mn_choose_map), MN_FOR_ISA(mn_choose_pool), MN_FOR_ISA(mn_choose_lrn),
    MN_FOR_ISA(mn_choose_batch_norm), MN_FOR_ISA(mn_choose_softmax), MN_FOR_ISA(mn_choose_image),
    MN_FOR_ISA(mn_choose_winograd), MN_FOR_ISA(mn_choose_direct), MN_FOR_ISA(mn_choose_gemm),
    MN_FOR_ISA(mn_choose_gemm_by_rows);
