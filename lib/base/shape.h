/* The dimensions of a tensor, outermost first. Rank 0 is a scalar. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MN_MAX_RANK = 8 };

struct mn_shape {
    int rank;
    int64_t dims[MN_MAX_RANK];
};

/* The product of dims[first..end). */
size_t mn_shape_span(const struct mn_shape *shape, int first, int end);
size_t mn_shape_count(const struct mn_shape *shape);
struct mn_shape mn_shape_row(const struct mn_shape *shape); /* without its first axis */
bool mn_shape_equal(const struct mn_shape *a, const struct mn_shape *b);

/* "64x20x24x24", or "scalar". Use as mn_shape_text(&shape).text inside one expression. */
struct mn_shape_text {
    char text[MN_MAX_RANK * 21 + 1];
};
struct mn_shape_text mn_shape_text(const struct mn_shape *shape);
