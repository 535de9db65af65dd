/* The header of NumPy's .npy files. */
#pragma once

#include <stdio.h>

#include "lib/base/error.h"
#include "lib/base/shape.h"

struct mn_npy_header {
    char type[4]; /* as NumPy spells it, such as "<f4"; empty if that is not three characters */
    bool is_fortran;
    struct mn_shape shape;
};

/* Leaves the stream at the first value. `path` is for errors. */
int mn_npy_header_read(FILE *stream, const char *path, struct mn_npy_header *out,
                       struct mn_error *err);

/* For `row_count` rows in C order. It takes `bytes` whatever the count, so that it can be written
 * again once the rows are counted. */
void mn_npy_header_write(FILE *stream, int bytes, const char *type, uint64_t row_count,
                         const struct mn_shape *row);
