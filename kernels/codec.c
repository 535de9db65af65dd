#include "kernels/codec.h"

#include "kernels/optimizers/optimizer_simd.h"
#include "lib/base/memory.h"

size_t mn_codec_bytes(enum mn_codec codec, size_t count) {
    count = mn_round_up(count, MN_CODEC_BLOCK);
    if (codec == MN_CODEC_INT8) return count / MN_CODEC_BLOCK * sizeof(struct mn_int8_block);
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

void mn_codec_encode(enum mn_codec codec, size_t count, const float *x, float *residual,
                     void *out) {
    count = mn_round_up(count, MN_CODEC_BLOCK);
    switch (codec) {
    case MN_CODEC_F32: memcpy(out, x, count * sizeof *x); break;
    case MN_CODEC_BF16: encode_bf16(count, x, out); break;
    case MN_CODEC_INT8: encode_int8(count, x, residual, out); break;
    }
}

void mn_codec_decode(enum mn_codec codec, size_t count, const void *encoded, float *x) {
    count = mn_round_up(count, MN_CODEC_BLOCK);
    switch (codec) {
    case MN_CODEC_F32: memcpy(x, encoded, count * sizeof *x); break;
    case MN_CODEC_BF16: decode_bf16(count, encoded, x); break;
    case MN_CODEC_INT8: decode_int8(count, encoded, x); break;
    }
}
