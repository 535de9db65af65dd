/* The two-dimensional transforms, a vector of channels at a time: down the columns, then along the
 * rows. Where the channels do not fill the last vector, it overlaps the one before. */
#include "kernels/cpu/simd/winograd.h"
#include "kernels/cpu/simd/winograd_transforms.h"

typedef mn_vector line[MN_MOST_POINTS];

/* A tile's place in an image. */
struct cursor {
    int64_t sample;
    int row, column;
    float *rows[MN_MOST_POINTS]; /* each from its pixel 0; a stand-in where outside the image */
    int left;
};

static struct cursor cursor_at(const struct mn_winograd *w, int64_t tile) {
    return (struct cursor){.sample = tile / w->across / w->down,
                           .row = (int)(tile / w->across % w->down),
                           .column = (int)(tile % w->across)};
}

/* Finds the current tile's rows, and moves on to the next tile. */
MN_INLINE void visit(struct cursor *at, const struct mn_winograd *w,
                     const struct mn_winograd_side *side, int size, const float *image,
                     float *outside) {
    int top = at->row * MN_TILE_SIDE - side->top;
    int64_t first = at->sample * side->height + top, stride = side->width * side->pixel_stride;
    MN_EACH (i, size)
        at->rows[i] = top + i >= 0 && top + i < side->height ? (float *)image + (first + i) * stride
                                                             : outside;
    at->left = at->column * MN_TILE_SIDE - side->left;
    if (++at->column < w->across) return;
    at->column = 0;
    if (++at->row == w->down) at->row = 0, at->sample++;
}

/* Where column j of the tile lies in its rows, or -1 outside the image. */
MN_INLINE int64_t column_at(const struct cursor *at, const struct mn_winograd_side *side, int j,
                            int64_t channel) {
    int column = at->left + j;
    return column >= 0 && column < side->width ? column * side->pixel_stride + channel : -1;
}

/* All ones in the lanes of the vector at `channel` that are not before `wanted`. */
MN_INLINE mn_mask fresh_lanes(int64_t channel, int64_t wanted) {
    return mn_lane_numbers() >= (int32_t)(wanted - channel);
}

/* Transforms `count` x `count` pixels to planes. Y's are evaluated; X's go the transposed way. */
MN_INLINE void read_tiles(const struct mn_points *points, int count, const struct mn_winograd *w,
                          struct mn_winograd_side side, struct mn_tile_range tiles,
                          const float *image, float *planes, float *sums) {
    struct cursor at = cursor_at(w, tiles.first);
    for (int64_t tile = 0; tile < tiles.count; tile++, planes += side.tile_stride) {
        visit(&at, w, &side, count, image, w->zeros);
        for (int64_t next = 0; next < side.channels; next += MN_LANES) {
            int64_t c = MN_MIN(next, side.channels - MN_LANES);
            line columns[MN_MOST_POINTS], in, out;
            mn_vector sum = mn_splat(0);
            for (int j = 0; j < count; j++) {
                int64_t offset = column_at(&at, &side, j, c);
                if (offset < 0) {
                    MN_EACH (i, points->size) columns[j][i] = mn_splat(0);
                    continue;
                }
                MN_EACH (i, count) in[i] = mn_load(at.rows[i] + offset);
                if (count == MN_TILE_SIDE) sum += (in[0] + in[1]) + (in[2] + in[3]);
                count == MN_TILE_SIDE ? mn_evaluate_at(points, count, in, columns[j])
                                      : mn_interpolate_transposed(points, in, columns[j]);
            }
            if (sums)
                mn_save(sums + c,
                        mn_load(sums + c) + mn_blend(fresh_lanes(c, next), sum, mn_splat(0)));
            float *plane = planes + c;
            for (int i = 0; i < points->size; i++) {
                MN_EACH (j, count) in[j] = columns[j][i];
                count == MN_TILE_SIDE ? mn_evaluate_at(points, count, in, out)
                                      : mn_interpolate_transposed(points, in, out);
                MN_EACH (j, points->size) mn_save(plane, out[j]), plane += side.plane_stride;
            }
        }
    }
}

/* The transpose of read_tiles. Y's tiles are written; X's overlap, and are added. */
MN_INLINE void write_tiles(const struct mn_points *points, int count, const struct mn_winograd *w,
                           struct mn_winograd_side side, struct mn_tile_range tiles,
                           const float *planes, const float *bias, float *image) {
    struct cursor at = cursor_at(w, tiles.first);
    bool relu = w->relu;
    for (int64_t tile = 0; tile < tiles.count; tile++, planes += side.tile_stride) {
        visit(&at, w, &side, count, image, w->discard);
        for (int64_t next = 0; next < side.channels; next += MN_LANES) {
            int64_t c = MN_MIN(next, side.channels - MN_LANES);
            line rows[MN_MOST_POINTS], in, out;
            const float *plane = planes + c;
            for (int i = 0; i < points->size; i++) {
                MN_EACH (j, points->size) in[j] = mn_load(plane), plane += side.plane_stride;
                count == MN_TILE_SIDE ? mn_evaluate_transposed(points, count, in, rows[i])
                                      : mn_interpolate(points, in, rows[i]);
            }
            mn_vector shift = bias ? mn_load(bias + c) : mn_splat(0);
            for (int j = 0; j < count; j++) {
                int64_t offset = column_at(&at, &side, j, c);
                if (offset < 0) continue;
                MN_EACH (i, points->size) in[i] = rows[i][j];
                if (count == MN_TILE_SIDE) {
                    mn_evaluate_transposed(points, count, in, out);
                    MN_EACH (i, count) out[i] = relu ? mn_relu(out[i] + shift) : out[i] + shift;
                } else {
                    mn_interpolate(points, in, out);
                    if (c != next)
                        MN_EACH (i, count)
                            out[i] = mn_blend(fresh_lanes(c, next), out[i], mn_splat(0));
                    MN_EACH (i, count) out[i] += mn_load(at.rows[i] + offset);
                }
                MN_EACH (i, count) mn_save(at.rows[i] + offset, out[i]);
            }
        }
    }
}

MN_INLINE bool is_blank(const struct cursor *at, const struct mn_winograd_side *side, int i,
                        int j) {
    int64_t offset = column_at(at, side, j, 0);
    for (int64_t next = 0; offset >= 0 && next < side->channels; next += MN_LANES) {
        mn_mask is_set =
            mn_load(at->rows[i] + offset + MN_MIN(next, side->channels - MN_LANES)) != 0;
        uint64_t words[MN_LANES / 2], any = 0;
        memcpy(words, &is_set, sizeof words);
        MN_EACH (word, MN_LANES / 2) any |= words[word];
        if (any) return false;
    }
    return true;
}

static void settle_tile(const struct mn_winograd *w, int size, const struct cursor *patch,
                        const struct cursor *tile, const float *bias) {
    int side = size - MN_TILE_SIDE + 1;
    uint64_t filled = 0, kernel = 0; /* a bit for each pixel of the patch */
    for (int i = 0; i < size; i++)
        for (int j = 0; j < size; j++) {
            filled |= (uint64_t)!is_blank(patch, &w->x, i, j) << (i * size + j);
            kernel |= (uint64_t)(i < side && j < side) << (i * size + j);
        }
    for (int i = 0; i < MN_TILE_SIDE; i++)
        for (int j = 0; j < MN_TILE_SIDE; j++) {
            int64_t offset = column_at(tile, &w->y, j, 0);
            if (offset < 0 || filled & kernel << (i * size + j)) continue;
            for (int64_t next = 0; next < w->y.channels; next += MN_LANES) {
                int64_t c = MN_MIN(next, w->y.channels - MN_LANES);
                mn_vector value = bias ? mn_load(bias + c) : mn_splat(0);
                mn_save(tile->rows[i] + offset + c, w->relu ? mn_relu(value) : value);
            }
        }
}

void mn_winograd_settle_blanks(const struct mn_winograd *w, int size, struct mn_tile_range tiles,
                               const float *x, const float *bias, float *y) {
    struct cursor patch = cursor_at(w, tiles.first);
    /* Every place of the kernel covers one of the four pixels in the middle of the patch. */
    int a = size / 2 - 1, b = size / 2;
    for (int64_t count = 0; count < tiles.count; count++) {
        struct cursor tile = {.sample = patch.sample, .row = patch.row, .column = patch.column};
        visit(&patch, w, &w->x, size, x, w->zeros);
        if (!is_blank(&patch, &w->x, a, a) && !is_blank(&patch, &w->x, a, b) &&
            !is_blank(&patch, &w->x, b, a) && !is_blank(&patch, &w->x, b, b))
            continue;
        visit(&tile, w, &w->y, MN_TILE_SIDE, y, w->discard);
        settle_tile(w, size, &patch, &tile, bias);
    }
}

static void find_scales(const struct mn_points *points, float scales[][MN_MOST_POINTS]) {
    for (int i = 0; i < points->size; i++)
        for (int j = 0; j < points->size; j++)
            scales[i][j] = mn_point_scale(points, i) * mn_point_scale(points, j);
}

/* One vector of kernels, `lanes` of which exist, `stride` apart. */
MN_INLINE void read_kernels(const struct mn_points *points, float scales[][MN_MOST_POINTS],
                            const float *kernels, int64_t stride, int64_t lanes, float *plane,
                            int64_t plane_stride) {
    const int side = points->size - MN_TILE_SIDE + 1;
    line rows[MN_MOST_POINTS], in, out;
    for (int i = 0; i < side; i++) {
        MN_EACH (j, side) in[j] = mn_gather_some(kernels + i * side + j, stride, lanes);
        mn_evaluate_at(points, side, in, rows[i]);
    }
    for (int j = 0; j < points->size; j++) {
        MN_EACH (i, side) in[i] = rows[i][j];
        mn_evaluate_at(points, side, in, out);
        MN_EACH (i, points->size)
            mn_save(plane + (i * points->size + j) * plane_stride, out[i] * scales[i][j]);
    }
}

MN_INLINE void read_weights(const struct mn_points *points, const struct mn_winograd *w,
                            struct mn_kernel_matrix matrix, struct mn_share share,
                            const float *weights, float *planes) {
    float scales[MN_MOST_POINTS][MN_MOST_POINTS];
    find_scales(points, scales);
    for (int64_t column = 0, width; column < matrix.n; column += width) {
        width = mn_panel_width(matrix.n - column);
        for (int64_t p = share.first; p < share.end; p++)
            for (int64_t j = 0; j < width; j += MN_LANES)
                read_kernels(points, scales,
                             weights + p * matrix.k_stride + (column + j) * matrix.n_stride,
                             matrix.n_stride, matrix.n - column - j,
                             planes + column * matrix.k + p * width + j, w->weight_plane_stride);
    }
}

MN_INLINE void write_weights(const struct mn_points *points, const struct mn_winograd *w,
                             struct mn_kernel_matrix matrix, struct mn_share share,
                             const float *planes, int copies, int64_t copy_stride, float *weights) {
    const int side = points->size - MN_TILE_SIDE + 1;
    float scales[MN_MOST_POINTS][MN_MOST_POINTS];
    find_scales(points, scales);
    for (int64_t p = share.first; p < share.end; p++)
        for (int64_t column = 0; column < matrix.n; column += MN_LANES) {
            line rows[MN_MOST_POINTS], in, out[MN_MOST_POINTS];
            const float *plane = planes + p * w->y.tile_stride + column;
            for (int i = 0; i < points->size; i++) {
                for (int j = 0; j < points->size; j++, plane += w->weight_plane_stride) {
                    in[j] = mn_load(plane);
                    for (int copy = 1; copy < copies; copy++)
                        in[j] += mn_load(plane + copy * copy_stride);
                    in[j] *= scales[i][j];
                }
                mn_evaluate_transposed(points, side, in, rows[i]);
            }
            for (int j = 0; j < side; j++) {
                MN_EACH (i, points->size) in[i] = rows[i][j];
                mn_evaluate_transposed(points, side, in, out[j]);
            }
            for (int64_t lane = 0; lane < MN_MIN(MN_LANES, matrix.n - column); lane++) {
                float *kernel = weights + p * matrix.k_stride + (column + lane) * matrix.n_stride;
                MN_EACH (i, side)
                    MN_EACH (j, side) kernel[i * side + j] = out[j][i][lane];
            }
        }
}

/* Compiles every transform for one set of points. */
#define DEFINE_TRANSFORMS(name, points, size)                                                      \
    static void read_x_##size(const struct mn_winograd *w, struct mn_tile_range tiles,             \
                              const float *x, float *planes) {                                     \
        read_tiles(points, size, w, w->x, tiles, x, planes, NULL);                                 \
    }                                                                                              \
    static void add_to_x_##size(const struct mn_winograd *w, struct mn_tile_range tiles,           \
                                const float *planes, float *x) {                                   \
        write_tiles(points, size, w, w->x, tiles, planes, NULL, x);                                \
    }                                                                                              \
    static void read_y_##size(const struct mn_winograd *w, struct mn_tile_range tiles,             \
                              const float *y, float *planes, float *sums) {                        \
        read_tiles(points, MN_TILE_SIDE, w, w->y, tiles, y, planes, sums);                         \
    }                                                                                              \
    static void write_y_##size(const struct mn_winograd *w, struct mn_tile_range tiles,            \
                               const float *planes, const float *bias, float *y) {                 \
        write_tiles(points, MN_TILE_SIDE, w, w->y, tiles, planes, bias, y);                        \
    }                                                                                              \
    static void read_w_##size(const struct mn_winograd *w, struct mn_kernel_matrix matrix,         \
                              struct mn_share share, const float *weights, float *planes) {        \
        read_weights(points, w, matrix, share, weights, planes);                                   \
    }                                                                                              \
    static void write_w_##size(const struct mn_winograd *w, struct mn_kernel_matrix matrix,        \
                               struct mn_share share, const float *planes, int copies,             \
                               int64_t copy_stride, float *weights) {                              \
        write_weights(points, w, matrix, share, planes, copies, copy_stride, weights);             \
    }                                                                                              \
    const struct mn_winograd_transforms name = {size,          read_x_##size,  add_to_x_##size,    \
                                                read_y_##size, write_y_##size, read_w_##size,      \
                                                write_w_##size}

DEFINE_TRANSFORMS(mn_winograd_six, &mn_six_points, 6);
DEFINE_TRANSFORMS(mn_winograd_eight, &mn_eight_points, 8);
