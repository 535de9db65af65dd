#include "lib/model/pull_format.h"

#include <fenv.h>

#include "client/monsoon.h"
#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"

static enum mn_codec codec_of(struct mn_pull_format format, const struct mn_piece *piece) {
    uint32_t rule = piece->tensor->rule;
    bool is_rounded = rule == MONSOON_SUMMED || (rule == MONSOON_LEARNED && !format.is_rebuildable);
    return is_rounded ? mn_layout_codec(format.layout, piece->tensor_index) : MN_CODEC_F32;
}

size_t mn_pull_format_bytes(struct mn_pull_format format, uint32_t chunk) {
    size_t bytes = 0;
    bool rounds = false;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(format.layout, chunk, i, &piece); i++) {
        rounds |= codec_of(format, &piece) != MN_CODEC_F32;
        bytes += mn_codec_bytes(codec_of(format, &piece), piece.count);
    }
    return rounds ? bytes : 0;
}

/* Servers flush subnormal numbers and tasks need not, but both must round alike. */
static void encode(enum mn_codec codec, size_t count, const float *values, void *encoded) {
    fenv_t before;
    fegetenv(&before);
    mn_flush_subnormals();
    mn_codec_encode(codec, count, values, NULL, encoded);
    fesetenv(&before);
}

void mn_pull_format_encode(struct mn_pull_format format, uint32_t chunk, const float *values,
                           void *encoded) {
    char *next = encoded;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(format.layout, chunk, i, &piece); i++) {
        encode(codec_of(format, &piece), piece.count, values + piece.offset, next);
        next += mn_codec_bytes(codec_of(format, &piece), piece.count);
    }
}

void mn_pull_format_decode(struct mn_pull_format format, uint32_t chunk, const void *encoded,
                           float *values) {
    const char *next = encoded;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(format.layout, chunk, i, &piece); i++) {
        mn_codec_decode(codec_of(format, &piece), piece.count, next, values + piece.offset);
        next += mn_codec_bytes(codec_of(format, &piece), piece.count);
    }
}

void mn_pull_format_round(struct mn_pull_format format, uint32_t chunk, float *values) {
    float encoded[64 * MN_CODEC_BLOCK];
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(format.layout, chunk, i, &piece); i++) {
        enum mn_codec codec = codec_of(format, &piece);
        for (size_t at = 0; codec != MN_CODEC_F32 && at < piece.count; at += MN_COUNT(encoded)) {
            size_t count = MN_MIN(piece.count - at, MN_COUNT(encoded));
            encode(codec, count, values + piece.offset + at, encoded);
            mn_codec_decode(codec, count, encoded, values + piece.offset + at);
        }
    }
}
