/* Which GPUs a process sees. A set has a bit for each that we ourselves see, in their order. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MN_GPU_LIST_BYTES = 4096 };

/* The first `count` that are not `taken`. */
uint64_t mn_gpus_reserve(uint64_t taken, uint32_t count);

/* A slot's equal part of them all. Slots share, in turn, only if they outnumber the GPUs.
 * `found` is how many the driver has shown. The set is empty if there are none. */
uint64_t mn_gpus_deal(uint32_t found, uint32_t slot, uint32_t slots);

/* As a value for CUDA_VISIBLE_DEVICES. */
void mn_gpus_name(uint64_t set, char *list, size_t room);
