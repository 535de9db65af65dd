/* Smaller forms for gradients in transit, in blocks of 64 values. NaN and infinity survive as
 * values that are not finite, so the servers' check still sees them. The inline functions compile
 * for CUDA too. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "lib/base/random.h"

enum mn_codec { MN_CODEC_F32, MN_CODEC_BF16, MN_CODEC_INT8, MN_CODEC_INT4 };

enum { MN_CODEC_BLOCK = 64 };

struct mn_int8_block {
    float scale;
    int8_t values[MN_CODEC_BLOCK];
};

/* From -7 to 7, plus 8. Byte i has value i in its low half, and value i + 32 in its high one. */
struct mn_int4_block {
    float scale;
    uint8_t values[MN_CODEC_BLOCK / 2];
};

/* The bits of |x|. They order as the magnitudes do, with NaN above infinity. */
MN_ANY_DEVICE static inline uint32_t mn_magnitude_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits & 0x7fffffffu;
}

/* To nearest, ties to even. */
MN_ANY_DEVICE static inline uint16_t mn_bf16_encode(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    uint32_t rounded = bits + 0x7fffu + (bits >> 16 & 1);
    return (uint16_t)(mn_magnitude_bits(x) > 0x7f800000u ? 0x7fc0u : rounded >> 16);
}

/* `largest` is the greatest mn_magnitude_bits in the block. */
MN_ANY_DEVICE static inline float mn_int8_scale(uint32_t largest) {
    float magnitude;
    memcpy(&magnitude, &largest, sizeof magnitude);
    return magnitude / 127;
}

MN_ANY_DEVICE static inline int8_t mn_int8_encode(float x, float scale) {
    float steps = x / scale;
    steps = steps >= -127.4f && steps <= 127.4f ? steps : 0; /* the scale is 0 or not finite */
    return (int8_t)(int32_t)(steps + (steps < 0 ? -0.5f : 0.5f));
}

/* For `count` values, rounded up to whole blocks. */
size_t mn_codec_bytes(enum mn_codec codec, size_t count);

/* Both work on whole blocks, so `x` must reach to the end of the last. With `residual` (int8 only;
 * else NULL), it is added to `x` first, and left holding what the rounding lost. */
void mn_codec_encode(enum mn_codec codec, size_t count, const float *x, float *residual, void *out);
void mn_codec_decode(enum mn_codec codec, size_t count, const void *encoded, float *x);

/* x -= decoded, with the same bits on every CPU. */
void mn_codec_subtract(enum mn_codec codec, size_t count, const void *encoded, float *x);

/* Encodes `x`, and leaves in it what the rounding lost: error feedback, for any codec. */
void mn_codec_drain(enum mn_codec codec, size_t count, float *x, void *out);
