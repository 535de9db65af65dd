#include "worker/engine/data/order.h"

#include "lib/base/random.h"

enum { ROUNDS = 8, LEAST_HALF_BITS = 3 };

/* A Feistel network permutes the next power of four. Applying it again until the result falls
 * below `count` gives a permutation of that range, in under four tries on average. */
uint64_t mn_shuffled_index(uint64_t key, uint64_t count, uint64_t position) {
    unsigned half_bits = LEAST_HALF_BITS;
    while (half_bits < 32 && count > 1ULL << (2 * half_bits)) half_bits++;
    uint64_t mask = (1ULL << half_bits) - 1;
    do {
        uint64_t left = position >> half_bits, right = position & mask;
        for (uint64_t round = 0; round < ROUNDS; round++) {
            uint64_t mixed = (left + mn_random_bits(key, right * ROUNDS + round)) & mask;
            left = right;
            right = mixed;
        }
        position = left << half_bits | right;
    } while (position >= count);
    return position;
}
