/* For element-wise loops that the compiler vectorises once for each instruction set, with the
 * choice made when the program loads. */
#pragma once

#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define MN_EVERY_WIDTH __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define MN_EVERY_WIDTH
#endif

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `i` is a name being declared */
#define MN_FOR_EACH(i, count) _Pragma("omp simd") for (size_t i = 0; i < (count); i++)
