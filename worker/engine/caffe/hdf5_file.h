/* HDF5 files. The library brings in libcurl and TLS, so it is loaded at first use and not
 * when the program starts. Calls may come from any thread. Errors name the data set, not the file.
 */
#pragma once

#include "lib/base/error.h"
#include "lib/base/shape.h"

struct mn_hdf5_file;

int mn_hdf5_open(const char *path, struct mn_hdf5_file **out, struct mn_error *err);
void mn_hdf5_free(struct mn_hdf5_file *file);

bool mn_hdf5_has(struct mn_hdf5_file *file, const char *name);

/* The names in a group. Free each, and the array, also after a failure. */
int mn_hdf5_list(struct mn_hdf5_file *file, const char *group, char ***names, size_t *count,
                 struct mn_error *err);

/* Of a data set of integers or floats. */
int mn_hdf5_shape(struct mn_hdf5_file *file, const char *name, struct mn_shape *shape,
                  struct mn_error *err);

/* Reads `row_count` entries of axis 0 from `first_row` on; of a scalar, its value. */
int mn_hdf5_read(struct mn_hdf5_file *file, const char *name, size_t first_row, size_t row_count,
                 float *out, struct mn_error *err);

int mn_hdf5_read_integer(struct mn_hdf5_file *file, const char *name, int32_t *out,
                         struct mn_error *err);

/* A string of fixed length. Free it. */
int mn_hdf5_read_text(struct mn_hdf5_file *file, const char *name, char **out,
                      struct mn_error *err);

/* Replaces the file with an empty one, for mn_hdf5_append. */
int mn_hdf5_create(const char *path, struct mn_hdf5_file **out, struct mn_error *err);

/* Adds entries to axis 0 of a data set that has `first_row` so far, and leaves the file whole. */
int mn_hdf5_append(struct mn_hdf5_file *file, const char *name, size_t first_row,
                   const struct mn_shape *shape, const float *values, struct mn_error *err);
