/* Moving tensors between the host and the device, and making gradients ready to travel. */
#pragma once

#include "kernels/cuda/kernels/common.cuh"

MN_KERNEL(transfer, mn_transfer_args) {
    if (args.kind == MN_TRANSFER_WEIGHTS && args.step->same_weights) return;
    if (args.kind == MN_TRANSFER_GRADIENTS && args.step->is_partial) return;
    size_t offset = args.kind == MN_TRANSFER_INPUTS ? args.step->input_offset : 0;
    for (uint32_t number = blockIdx.x; number < args.piece_count; number += gridDim.x) {
        mn_transfer_piece piece = args.pieces[number];
        const char *from = piece.from + offset;
        bool is_aligned = ((uintptr_t)from | (uintptr_t)piece.to) % sizeof(uint4) == 0;
        uint32_t vectors = is_aligned ? piece.words / 4 : 0;
        for (uint32_t i = threadIdx.x; i < vectors; i += MN_THREADS)
            ((uint4 *)piece.to)[i] = ((const uint4 *)from)[i];
        for (uint32_t i = 4 * vectors + threadIdx.x; i < piece.words; i += MN_THREADS)
            ((uint32_t *)piece.to)[i] = ((const uint32_t *)from)[i];
    }
}

MN_KERNEL(collect, mn_gradient_args) {
    mn_gradient_piece piece = args.pieces[blockIdx.x];
    bool accumulate = args.step->accumulate;
    double squares = 0;
    for (uint32_t i = threadIdx.x; i < piece.count; i += MN_THREADS) {
        float total = accumulate ? piece.keep * piece.total[i] + piece.fresh[i] : piece.fresh[i];
        piece.total[i] = total;
        if (args.squares && piece.encoded) squares += (double)total * total;
    }
    if (!args.squares) return;
    squares = sum_lanes(squares, threadIdx.x, MN_THREADS, 1);
    if (threadIdx.x == 0) args.squares[blockIdx.x] = squares;
}

/* One block. A gradient that is not finite stays so, for the servers to refuse. */
MN_KERNEL(clip_scale, mn_gradient_args) {
    double squares = 0;
    for (uint32_t i = threadIdx.x; i < args.piece_count; i += MN_THREADS)
        squares += args.squares[i];
    double norm = sqrt(sum_lanes(squares, threadIdx.x, MN_THREADS, 1));
    if (threadIdx.x == 0) *args.scale = norm > args.clip_norm ? (float)(args.clip_norm / norm) : 1;
}

__device__ static inline float outgoing_value(const mn_gradient_piece &piece, float scale,
                                              uint32_t i) {
    float value = i < piece.count ? piece.total[i] * scale : 0;
    return piece.residual ? value + piece.residual[i] : value;
}

__device__ static inline void encode_int8(const mn_gradient_piece &piece, float scale,
                                          uint32_t padded) {
    /* The spare column keeps the threads that each scan a block on different banks. */
    __shared__ float values[MN_PIECE_VALUES / MN_CODEC_BLOCK][MN_CODEC_BLOCK + 1];
    mn_int8_block *blocks = (mn_int8_block *)piece.encoded;
    for (uint32_t i = threadIdx.x; i < padded; i += MN_THREADS)
        values[i / MN_CODEC_BLOCK][i % MN_CODEC_BLOCK] = outgoing_value(piece, scale, i);
    __syncthreads();
    if (threadIdx.x < padded / MN_CODEC_BLOCK) {
        uint32_t largest = 0;
        for (int i = 0; i < MN_CODEC_BLOCK; i++) {
            uint32_t bits = mn_magnitude_bits(values[threadIdx.x][i]);
            largest = bits > largest ? bits : largest;
        }
        blocks[threadIdx.x].scale = values[threadIdx.x][MN_CODEC_BLOCK] = mn_int8_scale(largest);
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < padded; i += MN_THREADS) {
        const float *block = values[i / MN_CODEC_BLOCK];
        float value = block[i % MN_CODEC_BLOCK], unit = block[MN_CODEC_BLOCK];
        int8_t steps = mn_int8_encode(value, unit);
        blocks[i / MN_CODEC_BLOCK].values[i % MN_CODEC_BLOCK] = steps;
        if (piece.residual) piece.residual[i] = value - unit * steps;
    }
}

MN_KERNEL(encode, mn_gradient_args) {
    mn_gradient_piece piece = args.pieces[blockIdx.x];
    if (args.step->is_partial || !piece.encoded) return;
    float scale = args.scale ? *args.scale : 1;
    uint32_t padded = (piece.count + MN_CODEC_BLOCK - 1) / MN_CODEC_BLOCK * MN_CODEC_BLOCK;
    if (args.codec == MN_CODEC_INT8) return encode_int8(piece, scale, padded);
    for (uint32_t i = threadIdx.x; i < padded; i += MN_THREADS) {
        float value = outgoing_value(piece, scale, i);
        if (args.codec == MN_CODEC_BF16)
            ((uint16_t *)piece.encoded)[i] = mn_bf16_encode(value);
        else
            ((float *)piece.encoded)[i] = value;
    }
}
