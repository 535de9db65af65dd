/* Caffe's BlobProto, read where it lies and written straight from the caller's values. */
#pragma once

#include "lib/base/error.h"
#include "lib/base/shape.h"
#include "worker/engine/caffe/binary_format.h"

struct mn_stored_blob {
    struct mn_shape shape;
    bool is_legacy; /* num, channels, height and width, padded with ones on the left */
    bool is_double;
    struct mn_bytes message;
};

/* Also checks that the values are as many as the shape says. Errors do not name the blob. */
int mn_blob_parse(struct mn_bytes message, struct mn_stored_blob *blob, struct mn_error *err);

bool mn_blob_has_shape(const struct mn_stored_blob *blob, const struct mn_shape *shape);

/* Fails at a value that is not finite. With `values` NULL it only checks. */
int mn_blob_read(const struct mn_stored_blob *blob, float *values, struct mn_error *err);

/* Writes a blob as field `number` of a message; as the writers in binary_format.h. */
size_t mn_blob_write(FILE *stream, uint32_t number, const struct mn_shape *shape,
                     const float *values);

/* A .binaryproto file, such as a mean image. Free `*values`. */
int mn_blob_file_read(const char *path, struct mn_shape *shape, float **values,
                      struct mn_error *err);

/* `shape` has rank 4, and is written in the legacy fields, as Caffe's tools expect of a mean. */
int mn_blob_file_write(const char *path, const struct mn_shape *shape, const float *values,
                       struct mn_error *err);

/* The index of the first NaN or infinity, or `count`. `floats` may be unaligned. */
size_t mn_first_non_finite(const void *floats, size_t count);
