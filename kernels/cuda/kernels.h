/* Our own kernels, and the one struct of arguments that each takes. For C and CUDA.
 *
 * Every block has MN_THREADS threads. No kernel uses atomics or depends on the order of blocks, so
 * its result is the same in every run. Counts fit 32 bits, as a tensor has under 2^31 elements. */
#pragma once

#include "kernels/codec.h"
#include "kernels/op.h"

enum {
    MN_THREADS = 256,
    MN_UNROLL = 4, /* elements for which a thread runs each instruction of an expression */
    /* The most values that an expression of MN_MAX_INSTRUCTIONS can hold at once. */
    MN_SLOT_COUNT = 48,
    MN_PIECE_VALUES = 4096, /* what one block of a transfer handles at a time */
    MN_FULL_GRID = 1024,    /* blocks that keep any GPU busy; reductions are split to about this */
};

/* A captured kernel's arguments are frozen, so what changes from step to step is read from here. */
struct mn_step_values {
    uint64_t batch;
    size_t input_offset; /* of this batch's half of the double buffer */
    bool accumulate, is_partial, same_weights;
};

/* Division of a number below 2^31 as a multiplication, which a GPU does several times faster. */
struct mn_divisor {
    uint32_t value, multiplier, shift;
};

static inline struct mn_divisor mn_divisor_of(int64_t value) {
    uint32_t shift = 31;
    while ((int64_t)1 << (shift - 31) < value) shift++;
    uint64_t multiplier = (((uint64_t)1 << shift) + (uint64_t)value - 1) / (uint64_t)value;
    struct mn_divisor divisor = {(uint32_t)value, (uint32_t)multiplier, shift};
    return divisor;
}

struct mn_expression_operand {
    const float *data;
    int64_t offset; /* only for an operand with no buffer */
    uint32_t strides[MN_MAX_RANK];
};

/* The first `kept_rank` axes pick a sum; the others are walked. A map keeps none. */
struct mn_expression_args {
    const struct mn_step_values *step;
    int kept_rank, rank;
    uint32_t kept_count, walked_count;
    struct mn_divisor dims[MN_MAX_RANK];
    struct mn_expression_operand in[MN_ROLE_COUNT];
    float *y;
    uint32_t y_strides[MN_MAX_RANK];
    struct mn_expression expression; /* its arguments name slots */
    uint8_t slots[MN_MAX_INSTRUCTIONS];

    /* A block makes `kept_lanes` sums. With several blocks to a sum, they go through `partials`. */
    uint32_t kept_lanes;
    bool kept_is_fastest, accumulate;
    float *partials;
};

/* [outer, rows, columns] to [outer, columns, rows], between float32 and bfloat16. */
struct mn_convert_args {
    const void *from;
    void *to;
    bool from_bf16, to_bf16;
    uint32_t count;
    struct mn_divisor rows, columns;
};

/* The same in float32, for large rows and columns. One block to a tile. */
struct mn_transpose_args {
    const float *from;
    float *to;
    uint32_t rows, columns;
    struct mn_divisor row_tiles, column_tiles;
    bool accumulate;
};

enum { MN_TILE = 32 };

/* y += product + bias, then `relu`. `product` is dense, and NULL if it is in y already. */
struct mn_epilogue_args {
    const void *product;
    bool is_bf16, accumulate, relu;
    const float *bias;
    float *y;
    uint32_t count, row_stride;
    struct mn_divisor columns;
};

/* Dims are n, c and three spatial ones. `target` is the role of `out`. */
struct mn_direct_convolution_args {
    const float *x, *w, *dy;
    float *out;
    enum mn_role target;
    bool accumulate;
    uint32_t count;
    int x_dims[5], w_dims[5], y_dims[5];
    struct mn_stencil stencil;
};

/* `from` is X or DY. The divisors are the dims of `to`. */
struct mn_pool_args {
    const struct mn_step_values *step;
    const float *from;
    float *to, *index;
    uint32_t count;
    struct mn_divisor channels, columns, rows;
    int x_height, x_width, y_height, y_width;
    struct mn_stencil stencil;
    enum mn_pooling pooling;
    uint64_t key;
};

struct mn_lrn_args {
    const float *x, *y, *dy;
    float *out;
    uint32_t count;
    struct mn_divisor channels;
    struct mn_lrn lrn;
};

/* Block (i, j) takes `lanes` channels, and share j of the rows. `sums` is [2, channels] followed by
 * the same for each of `splits` blocks. */
struct mn_batch_norm_args {
    const float *in[MN_ROLE_COUNT];
    float *out[MN_ROLE_COUNT];
    double *sums;
    uint32_t rows, channels, lanes, splits;
    float epsilon;
    bool relu, is_gradient;
};

struct mn_top_k_args {
    const float *x;
    float *y, *index;
    uint32_t lines, classes, inner, k;
};

/* For gathers and scatters. A scatter's thread owns one column of every `owners`-th row. */
struct mn_rows_args {
    const float *from, *index;
    float *to;
    uint32_t index_count;
    struct mn_divisor width, owners;
    struct mn_index_range range;
};

/* A fault is one word, so that it is written whole: the op's number plus 1, over the value. */
struct mn_check_args {
    const float *index;
    uint32_t count, op_number;
    struct mn_index_range range;
    uint64_t *fault;
};

struct mn_image_args {
    const void *x;
    const float *mean;
    const int32_t *crops;
    float *y;
    uint32_t count, raw_height, raw_width, mean_strides[3];
    struct mn_divisor channels, columns, rows;
    bool is_bytes;
    float scale;
};

/* Either end may be pinned host memory. */
struct mn_transfer_piece {
    const char *from;
    char *to;
    uint32_t words;
};

enum mn_transfer_kind {
    MN_TRANSFER_INPUTS,
    MN_TRANSFER_WEIGHTS,
    MN_TRANSFER_GRADIENTS,
    MN_TRANSFER_OUTPUTS
};

struct mn_transfer_args {
    const struct mn_step_values *step;
    const struct mn_transfer_piece *pieces;
    uint32_t piece_count;
    enum mn_transfer_kind kind;
};

struct mn_gradient_piece {
    const float *fresh;
    float *total;    /* over the steps that accumulate */
    float *residual; /* optional: what rounding has lost so far, in whole blocks */
    void *encoded;   /* NULL if `total` travels as it is */
    uint32_t count;
    float keep;
};

/* One block to a piece. `squares` and `scale` are NULL without clipping. */
struct mn_gradient_args {
    const struct mn_step_values *step;
    const struct mn_gradient_piece *pieces;
    uint32_t piece_count;
    double *squares; /* one for each piece */
    float *scale;
    float clip_norm;
    enum mn_codec codec;
};

/* K(name, arguments) */
#define MN_KERNELS(K)                                                                              \
    K(map, mn_expression_args)                                                                     \
    K(sum, mn_expression_args)                                                                     \
    K(convert, mn_convert_args)                                                                    \
    K(transpose, mn_transpose_args)                                                                \
    K(epilogue, mn_epilogue_args)                                                                  \
    K(direct_convolution, mn_direct_convolution_args)                                              \
    K(pool, mn_pool_args)                                                                          \
    K(pool_gradient, mn_pool_args)                                                                 \
    K(lrn, mn_lrn_args)                                                                            \
    K(lrn_gradient, mn_lrn_args)                                                                   \
    K(batch_norm_partials, mn_batch_norm_args)                                                     \
    K(batch_norm_totals, mn_batch_norm_args)                                                       \
    K(batch_norm, mn_batch_norm_args)                                                              \
    K(batch_norm_gradient, mn_batch_norm_args)                                                     \
    K(top_k, mn_top_k_args)                                                                        \
    K(gather, mn_rows_args)                                                                        \
    K(scatter, mn_rows_args)                                                                       \
    K(check, mn_check_args)                                                                        \
    K(image, mn_image_args)                                                                        \
    K(transfer, mn_transfer_args)                                                                  \
    K(collect, mn_gradient_args)                                                                   \
    K(clip_scale, mn_gradient_args)                                                                \
    K(encode, mn_gradient_args)

#ifndef __cplusplus
/* C only passes their addresses to cudaLaunchKernel. */
#define MN_DECLARE_KERNEL(name, arguments) void mn_##name##_kernel(struct arguments args);
MN_KERNELS(MN_DECLARE_KERNEL)
#undef MN_DECLARE_KERNEL
#endif
