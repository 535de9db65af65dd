#include "kernels/cpu/simd/product.h"

/* With 12 sums, three vectors of b and one of a, all 16 of AVX2's registers are in use. AVX-512
 * has room for twice the rows, which halves the reads of b. */
enum { MOST_ROWS = 8, HAS_32_REGISTERS = MN_LANES == 16, MOST_VECTORS = 3 };

struct panel {
    const float *b;
    int64_t b_stride, first_column, last_lanes, ahead_per_row;
};

/* `rows` and `vectors` are constants wherever this is inlined. */
MN_INLINE void multiply_tile(const struct mn_block *block, const struct panel *panel,
                             int64_t first_row, int rows, int vectors) {
    mn_vector sums[MOST_ROWS][MOST_VECTORS], b[MOST_VECTORS];
    const float *a[MOST_ROWS], *next = panel->b;
    MN_EACH (i, rows) {
        a[i] = block->a + block->rows[first_row + i];
        MN_EACH (j, vectors) sums[i][j] = mn_splat(0);
    }
    int64_t c_stride = block->c_stride, last_lanes = panel->last_lanes;
    float *c = block->c + first_row * c_stride + panel->first_column;
    if (block->is_large) {
        MN_EACH (i, rows) {
            mn_prefetch(c + i * c_stride, 0);
            mn_prefetch(c + i * c_stride, vectors * MN_LANES - 1);
        }
        /* Whatever follows this panel is wanted next; each tile fetches its share of it. */
        int64_t size = block->k * vectors * MN_LANES;
        for (int64_t at = first_row * panel->ahead_per_row;
             !block->b_stride && at < (first_row + rows) * panel->ahead_per_row;
             at += MN_LINE_FLOATS)
            mn_prefetch(next, size + at);
    }
    const int32_t *step = block->steps, *end = step + block->k;
    int64_t b_stride = panel->b_stride;
    do {
        MN_EACH (j, vectors) b[j] = mn_load(next + j * MN_LANES);
        MN_EACH (i, rows)
            MN_EACH (j, vectors) sums[i][j] += a[i][*step] * b[j];
        next += b_stride;
    } while (++step < end);

#define LANES_OF(j) ((j) == vectors - 1 ? last_lanes : MN_LANES)
    if (block->bias)
        MN_EACH (j, vectors) {
            mn_vector bias =
                mn_load_some(block->bias + panel->first_column + j * MN_LANES, LANES_OF(j));
            MN_EACH (i, rows) sums[i][j] += bias;
        }
    if (block->accumulate)
        MN_EACH (i, rows)
            MN_EACH (j, vectors)
                sums[i][j] += mn_load_some(c + i * c_stride + j * MN_LANES, LANES_OF(j));
    if (block->relu)
        MN_EACH (i, rows)
            MN_EACH (j, vectors) sums[i][j] = mn_relu(sums[i][j]);
    if (last_lanes == MN_LANES)
        MN_EACH (i, rows)
            MN_EACH (j, vectors) mn_save(c + i * c_stride + j * MN_LANES, sums[i][j]);
    else
        MN_EACH (i, rows)
            MN_EACH (j, vectors)
                mn_save_some(c + i * c_stride + j * MN_LANES, sums[i][j], LANES_OF(j));
}

MN_INLINE void multiply_panel(const struct mn_block *block, const struct panel *panel,
                              int vectors) {
    int64_t row = 0, m = block->m;
    for (; HAS_32_REGISTERS && m - row >= 8 && m - row != 12; row += 8)
        multiply_tile(block, panel, row, 8, vectors);
    /* Two tiles of four rows keep the processor busier than one of six and one of two. */
    for (; (HAS_32_REGISTERS || vectors < 3) && m - row >= 6 && m - row != 8; row += 6)
        multiply_tile(block, panel, row, 6, vectors);
    for (; m - row >= 4; row += 4) multiply_tile(block, panel, row, 4, vectors);
    if (m - row == 3) multiply_tile(block, panel, row, 3, vectors);
    if (m - row == 2) multiply_tile(block, panel, row, 2, vectors);
    if (m - row == 1) multiply_tile(block, panel, row, 1, vectors);
}

void mn_multiply_block(const struct mn_block *block) {
    for (int64_t column = 0, width; column < block->n; column += width) {
        width = mn_panel_width(block->n - column);
        struct panel panel = {
            .b = block->b + (block->b_stride ? column : column * block->k),
            .b_stride = block->b_stride ? block->b_stride : width,
            .first_column = column,
            .ahead_per_row = block->is_large ? block->k * width / block->m + 1 : 0,
            .last_lanes = MN_MIN(block->n - column - width, 0) + MN_LANES,
        };
        if (width == 3 * MN_LANES) multiply_panel(block, &panel, 3);
        if (width == 2 * MN_LANES) multiply_panel(block, &panel, 2);
        if (width == 1 * MN_LANES) multiply_panel(block, &panel, 1);
    }
}

void mn_pack_panels(float *to, const float *from, int64_t k, int64_t n, int64_t row_stride,
                    int64_t column_stride) {
    for (int64_t column = 0, width; column < n; column += width) {
        width = mn_panel_width(n - column);
        int64_t count = MN_MIN(width, n - column);
        for (int64_t p = 0; p < k; p++, to += width) {
            const float *row = from + p * row_stride + column * column_stride;
            if (column_stride == 1) {
                for (int64_t j = 0; j < width; j += MN_LANES)
                    mn_save(to + j, mn_load_some(row + j, count - j));
                continue;
            }
            mn_save(to + width - MN_LANES, mn_splat(0));
            for (int64_t j = 0; j < count; j++) to[j] = row[j * column_stride];
        }
    }
}
