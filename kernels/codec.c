#include "kernels/codec.h"

#include "kernels/optimizers/optimizer_simd.h"
#include "lib/base/memory.h"

size_t mn_codec_bytes(enum mn_codec codec, size_t count) {
    count = mn_round_up(count, MN_CODEC_BLOCK);
    if (codec == MN_CODEC_INT8) return count / MN_CODEC_BLOCK * sizeof(struct mn_int8_block);
    if (codec == MN_CODEC_INT4) return count / MN_CODEC_BLOCK * sizeof(struct mn_int4_block);
    return count * (codec == MN_CODEC_BF16 ? sizeof(uint16_t) : sizeof(float));
}

MN_EVERY_WIDTH static void encode_bf16(size_t count, const float *restrict x,
                                       uint16_t *restrict out) {
    MN_FOR_EACH(i, count) {
        out[i] = mn_bf16_encode(x[i]);
    }
}

MN_EVERY_WIDTH static void decode_bf16(size_t count, const uint16_t *restrict in,
                                       float *restrict x) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)in[i] << 16;
        memcpy(&x[i], &bits, sizeof bits);
    }
}

MN_EVERY_WIDTH static void encode_int8(size_t count, const float *restrict x,
                                       float *restrict residual,
                                       struct mn_int8_block *restrict out) {
    for (size_t at = 0; at < count; at += MN_CODEC_BLOCK, out++) {
        float values[MN_CODEC_BLOCK];
        uint32_t largest = 0;
        for (size_t i = 0; i < MN_CODEC_BLOCK; i++) {
            values[i] = residual ? x[at + i] + residual[at + i] : x[at + i];
            largest = MN_MAX(largest, mn_magnitude_bits(values[i]));
        }
        float scale = out->scale = mn_int8_scale(largest);
        for (size_t i = 0; i < MN_CODEC_BLOCK; i++)
            out->values[i] = mn_int8_encode(values[i], scale);
        if (!residual) continue;
        for (size_t i = 0; i < MN_CODEC_BLOCK; i++)
            residual[at + i] = values[i] - scale * out->values[i];
    }
}

MN_EVERY_WIDTH static void decode_int8(size_t count, const struct mn_int8_block *restrict in,
                                       float *restrict x) {
    for (size_t at = 0; at < count; at += MN_CODEC_BLOCK, in++)
        for (size_t i = 0; i < MN_CODEC_BLOCK; i++) x[at + i] = in->scale * in->values[i];
}

enum { HALF = MN_CODEC_BLOCK / 2 };

static inline uint8_t int4_of(float x, float scale) {
    float steps = x / scale;
    steps = steps >= -7.4f && steps <= 7.4f ? steps : 0; /* the scale is 0 or not finite */
    return (uint8_t)(int32_t)(steps + 8.5f);
}

MN_EVERY_WIDTH static void encode_int4(size_t count, const float *restrict x,
                                       struct mn_int4_block *restrict out) {
    for (size_t at = 0; at < count; at += MN_CODEC_BLOCK, out++) {
        uint32_t largest = 0;
        for (size_t i = 0; i < MN_CODEC_BLOCK; i++)
            largest = MN_MAX(largest, mn_magnitude_bits(x[at + i]));
        float scale;
        memcpy(&scale, &largest, sizeof scale);
        out->scale = scale /= 7;
        for (size_t i = 0; i < HALF; i++)
            out->values[i] =
                (uint8_t)(int4_of(x[at + i], scale) | int4_of(x[at + HALF + i], scale) << 4);
    }
}

MN_EVERY_WIDTH static void decode_int4(size_t count, const struct mn_int4_block *restrict in,
                                       float *restrict x) {
    for (size_t at = 0; at < count; at += MN_CODEC_BLOCK, in++)
        for (size_t i = 0; i < HALF; i++) {
            x[at + i] = in->scale * (float)((in->values[i] & 15) - 8);
            x[at + HALF + i] = in->scale * (float)((in->values[i] >> 4) - 8);
        }
}

void mn_codec_encode(enum mn_codec codec, size_t count, const float *x, float *residual,
                     void *out) {
    count = mn_round_up(count, MN_CODEC_BLOCK);
    switch (codec) {
    case MN_CODEC_F32: memcpy(out, x, count * sizeof *x); break;
    case MN_CODEC_BF16: encode_bf16(count, x, out); break;
    case MN_CODEC_INT8: encode_int8(count, x, residual, out); break;
    case MN_CODEC_INT4: encode_int4(count, x, out); break;
    }
}

void mn_codec_decode(enum mn_codec codec, size_t count, const void *encoded, float *x) {
    count = mn_round_up(count, MN_CODEC_BLOCK);
    switch (codec) {
    case MN_CODEC_F32: memcpy(x, encoded, count * sizeof *x); break;
    case MN_CODEC_BF16: decode_bf16(count, encoded, x); break;
    case MN_CODEC_INT8: decode_int8(count, encoded, x); break;
    case MN_CODEC_INT4: decode_int4(count, encoded, x); break;
    }
}

enum { STRIP = 16 * MN_CODEC_BLOCK }; /* stays in the nearest cache */

MN_EVERY_WIDTH static void subtract(size_t count, const float *restrict y, float *restrict x) {
    MN_FOR_EACH(i, count) {
        x[i] -= y[i];
    }
}

void mn_codec_subtract(enum mn_codec codec, size_t count, const void *encoded, float *x) {
    count = mn_round_up(count, MN_CODEC_BLOCK);
    for (size_t at = 0; at < count; at += STRIP) {
        float decoded[STRIP];
        size_t length = MN_MIN(count - at, STRIP);
        mn_codec_decode(codec, length, (const char *)encoded + mn_codec_bytes(codec, at), decoded);
        subtract(length, decoded, x + at);
    }
}

/* Subnormal numbers would decode differently on a thread that flushes them. */
MN_EVERY_WIDTH static void drop_tiny(size_t count, float *x) {
    MN_FOR_EACH(i, count) {
        x[i] = x[i] > -0x1p-100f && x[i] < 0x1p-100f ? 0 : x[i];
    }
}

void mn_codec_drain(enum mn_codec codec, size_t count, float *x, void *out) {
    count = mn_round_up(count, MN_CODEC_BLOCK);
    for (size_t at = 0; at < count; at += STRIP) {
        size_t length = MN_MIN(count - at, STRIP);
        void *encoded = (char *)out + mn_codec_bytes(codec, at);
        drop_tiny(length, x + at);
        mn_codec_encode(codec, length, x + at, NULL, encoded);
        mn_codec_subtract(codec, length, encoded, x + at);
    }
}
