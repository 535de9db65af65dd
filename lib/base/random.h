/* Counter-based random numbers: a draw is a pure function of a key and an index, so it does not
 * matter which process, thread or device makes it. Not for secrets. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define MN_ANY_DEVICE __host__ __device__
#else
#define MN_ANY_DEVICE
#endif

/* SplitMix64's output for position `index` of the sequence seeded with `key`. */
MN_ANY_DEVICE static inline uint64_t mn_random_bits(uint64_t key, uint64_t index) {
    uint64_t z = key + (index + 1) * 0x9e3779b97f4a7c15ULL;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31);
}

/* An independent key for one part (a layer, a batch) of what `key` governs. */
MN_ANY_DEVICE static inline uint64_t mn_random_key(uint64_t key, uint64_t part) {
    return mn_random_bits(mn_random_bits(key, 0), part);
}

/* In [0, 1). */
MN_ANY_DEVICE static inline float mn_random_uniform(uint64_t key, uint64_t index) {
    return (float)(mn_random_bits(key, index) >> 40) * (1.0f / 16777216.0f);
}
