/* 3x3 and 5x5 convolutions of stride 1, and their gradients, by Winograd's method.
 *
 * Y is cut into 4x4 tiles. A tile, the 6x6 or 8x8 patch of X under it, and each kernel are
 * transformed to 36 or 64 "planes", in each of which the convolution is a matrix product over
 * channels: a quarter, or a sixth, of the multiplications. Each direction transforms two of X, W
 * and Y, multiplies, and transforms the third back. Tiles go through in blocks that stay in cache.
 */
#pragma once

#include "kernels/cpu/simd/product.h"

#define mn_winograd_six MN_FOR_ISA(mn_winograd_six)
#define mn_winograd_eight MN_FOR_ISA(mn_winograd_eight)
#define mn_winograd_settle_blanks MN_FOR_ISA(mn_winograd_settle_blanks)

enum { MN_TILE_SIDE = 4 };

/* X or Y, and its planes: [plane][tile of the block][channel]. */
struct mn_winograd_side {
    int height, width, top, left;   /* the first tile starts at -top, -left */
    int64_t channels, pixel_stride; /* of a group, and of all */
    int64_t tile_stride, plane_stride;
};

struct mn_winograd {
    struct mn_winograd_side x, y;
    int down, across; /* tiles in an image */
    int64_t weight_plane_stride;
    bool relu;
    /* A row of an image each: zeros to read outside it, and somewhere to write outside it. */
    float *zeros, *discard;
};

/* Tiles [first, first + count), numbered through all samples. */
struct mn_tile_range {
    int64_t first, count;
};

/* The planes of W are matrices [k,n], and kernel (p, j) lies at p * k_stride + j * n_stride. */
struct mn_kernel_matrix {
    int64_t k, n, k_stride, n_stride;
};

/* Images are given from their group's first channel. The last two do a share of the matrix's
 * rows. */
struct mn_winograd_transforms {
    int size;
    void (*read_x)(const struct mn_winograd *w, struct mn_tile_range tiles, const float *x,
                   float *planes);
    void (*add_to_x)(const struct mn_winograd *w, struct mn_tile_range tiles, const float *planes,
                     float *x);
    /* Also adds each channel's sum to `sums`, unless that is NULL. */
    void (*read_y)(const struct mn_winograd *w, struct mn_tile_range tiles, const float *y,
                   float *planes, float *sums);
    void (*write_y)(const struct mn_winograd *w, struct mn_tile_range tiles, const float *planes,
                    const float *bias, float *y);
    /* The planes are in panels. */
    void (*read_w)(const struct mn_winograd *w, struct mn_kernel_matrix matrix,
                   struct mn_share rows, const float *weights, float *planes);
    /* The planes have rows of y.tile_stride, and are summed over `copies` that lie `copy_stride`
     * apart. */
    void (*write_w)(const struct mn_winograd *w, struct mn_kernel_matrix matrix,
                    struct mn_share rows, const float *planes, int copies, int64_t copy_stride,
                    float *weights);
};

extern const struct mn_winograd_transforms mn_winograd_six, mn_winograd_eight;

/* Where a kernel covers nothing but zeros, such as an image's background, a direct convolution
 * gives exactly the bias. A tile spreads rounding errors there, which with a bias of 0 would open
 * ReLUs that Caffe keeps shut. This finds those pixels of Y and writes them again. */
void mn_winograd_settle_blanks(const struct mn_winograd *w, int size, struct mn_tile_range tiles,
                               const float *x, const float *bias, float *y);
