/* A shuffled order that needs no table, so any task can find any position of any epoch at once. */
#pragma once

#include <stdint.h>

/* A permutation of [0, count), chosen by `key`. */
uint64_t mn_shuffled_index(uint64_t key, uint64_t count, uint64_t position);
