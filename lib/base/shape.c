#include "lib/base/shape.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

size_t mn_shape_span(const struct mn_shape *shape, int first, int end) {
    size_t count = 1;
    for (int axis = first; axis < end; axis++) count *= (size_t)shape->dims[axis];
    return count;
}

size_t mn_shape_count(const struct mn_shape *shape) {
    return mn_shape_span(shape, 0, shape->rank);
}

struct mn_shape mn_shape_row(const struct mn_shape *shape) {
    struct mn_shape row = {0};
    for (int axis = 1; axis < shape->rank; axis++) row.dims[row.rank++] = shape->dims[axis];
    return row;
}

bool mn_shape_equal(const struct mn_shape *a, const struct mn_shape *b) {
    return a->rank == b->rank && memcmp(a->dims, b->dims, (size_t)a->rank * sizeof *a->dims) == 0;
}

struct mn_shape_text mn_shape_text(const struct mn_shape *shape) {
    struct mn_shape_text out = {"scalar"};
    size_t used = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64,
                                 axis ? "x" : "", shape->dims[axis]);
    return out;
}
