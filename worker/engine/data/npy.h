/* NumPy's .npy files. */
#pragma once

#include "lib/base/error.h"
#include "lib/base/shape.h"

struct mn_npy_writer;

/* A float32 array that grows along axis 0; `row` is the shape of the other axes, and rank 0 makes
 * a vector. Nothing shows under `path` until the commit. */
int mn_npy_writer_new(const char *path, const struct mn_shape *row, struct mn_npy_writer **out,
                      struct mn_error *err);
int mn_npy_writer_append(struct mn_npy_writer *writer, const float *values, size_t row_count,
                         struct mn_error *err);
int mn_npy_writer_commit(struct mn_npy_writer *writer, struct mn_error *err);
void mn_npy_writer_free(struct mn_npy_writer *writer); /* discards what was not committed */

struct mn_npy;

/* Maps an array of booleans, integers or floats, in either byte order, in C or Fortran order. */
int mn_npy_open(const char *path, struct mn_npy **out, struct mn_error *err);
void mn_npy_free(struct mn_npy *array);

const struct mn_shape *mn_npy_shape(const struct mn_npy *array);

/* Copies values [first, first + count), counted in C order. */
void mn_npy_read(const struct mn_npy *array, size_t first, size_t count, float *out);
