/* How a row begins. The result is the same to the bit on every CPU. */
#pragma once

#include "lib/model/row_format.h"

static inline uint32_t mn_row_scramble(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352dU;
    bits = (bits ^ bits >> 15) * 0x846ca68bU;
    return bits ^ bits >> 16;
}

/* Narrow multiplications are the ones that every CPU has in vectors. */
static inline uint32_t mn_row_random_bits(uint64_t key, uint32_t index) {
    return mn_row_scramble(mn_row_scramble((uint32_t)key + index * 0x9e3779b9U) ^
                           (uint32_t)(key >> 32));
}

/* A row's first weights, which the table's seed and the id fix; and its first state. */
void mn_row_initialize(const Mn__Table *table, uint64_t id, float *weights);
void mn_row_initialize_state(const Mn__Table *table, float *row);

/* Whether no sum of squares in the row's state is negative. */
bool mn_row_state_is_sound(const Mn__Table *table, const float *row);
