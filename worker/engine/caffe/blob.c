#include "worker/engine/caffe/blob.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/mapped_file.h"

enum { NUM = 1, CHANNELS, HEIGHT, WIDTH, DATA, SHAPE = 7, DOUBLE_DATA, SHAPE_DIM = 1 };
enum { NVIDIA_RAW_DATA = 12 };
enum { LEGACY_RANK = 4, SCAN_BLOCK = 64 };

static bool is_non_finite(const void *floats, size_t index) {
    uint32_t bits;
    memcpy(&bits, (const uint8_t *)floats + index * sizeof bits, sizeof bits);
    return (bits & 0x7f800000) == 0x7f800000;
}

size_t mn_first_non_finite(const void *floats, size_t count) {
    size_t at = 0;
    /* Whole blocks first: a loop of fixed length with no exit is one that compilers vectorise. */
    for (; at + SCAN_BLOCK <= count; at += SCAN_BLOCK) {
        unsigned found = 0;
        for (size_t i = 0; i < SCAN_BLOCK; i++) found |= is_non_finite(floats, at + i);
        if (found) break;
    }
    while (at < count && !is_non_finite(floats, at)) at++;
    return at;
}

static bool add_dim(struct mn_shape *shape, uint64_t dim) {
    if (shape->rank == MN_MAX_RANK) return false;
    shape->dims[shape->rank++] = (int64_t)dim;
    return true;
}

static bool parse_shape(struct mn_bytes message, struct mn_shape *shape) {
    struct mn_binary_field field;
    while (mn_binary_next(&message, &field)) {
        if (field.tag == MN_TAG(SHAPE_DIM, VARINT) && !add_dim(shape, field.integer)) return false;
        uint64_t dim;
        while (field.tag == MN_TAG(SHAPE_DIM, BYTES) && field.bytes.size)
            if (!mn_binary_varint(&field.bytes, &dim) || !add_dim(shape, dim)) return false;
    }
    return message.size == 0;
}

/* The size of the field's values if it holds any, packed or not; else 0. */
static size_t value_bytes(const struct mn_binary_field *field) {
    if (field->tag == MN_TAG(DATA, BYTES) || field->tag == MN_TAG(DATA, FIXED32))
        return sizeof(float);
    if (field->tag == MN_TAG(DOUBLE_DATA, BYTES) || field->tag == MN_TAG(DOUBLE_DATA, FIXED64))
        return sizeof(double);
    return 0;
}

static bool shape_holds(const struct mn_shape *shape, size_t count) {
    size_t product = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->dims[axis] < 0 || __builtin_mul_overflow(product, shape->dims[axis], &product))
            return false;
    return product == count;
}

int mn_blob_parse(struct mn_bytes message, struct mn_stored_blob *blob, struct mn_error *err) {
    *blob = (struct mn_stored_blob){.message = message};
    struct mn_shape legacy = {.rank = LEGACY_RANK};
    size_t floats = 0, doubles = 0;
    struct mn_binary_field field;
    bool is_sound = true, is_nvidias = false;
    while (is_sound && mn_binary_next(&message, &field)) {
        size_t item_bytes = value_bytes(&field);
        if (item_bytes) {
            *(item_bytes == sizeof(float) ? &floats : &doubles) += field.bytes.size / item_bytes;
            is_sound = field.bytes.size % item_bytes == 0;
        } else if (field.tag == MN_TAG(NVIDIA_RAW_DATA, BYTES)) {
            is_nvidias = true;
        } else if (field.tag == MN_TAG(SHAPE, BYTES)) {
            is_sound = parse_shape(field.bytes, &blob->shape);
        } else if (field.tag <= MN_TAG(WIDTH, VARINT) && field.tag % 8 == MN_BINARY_VARINT) {
            legacy.dims[(field.tag >> 3) - NUM] = (int32_t)field.integer;
            blob->is_legacy = true;
        }
    }
    if (!is_sound || message.size)
        return mn_fail(err, MN_EINVAL, "the blob is truncated or damaged");
    if (blob->is_legacy) blob->shape = legacy;
    blob->is_double = doubles > 0;
    size_t count = blob->is_double ? doubles : floats;
    if (shape_holds(&blob->shape, count)) return MN_OK;
    if (is_nvidias)
        return mn_fail(err, MN_EINVAL,
                       "its values are in the raw_data format of NVIDIA's fork of Caffe; "
                       "save it there with store_blobs_in_old_format: true");
    return mn_fail(err, MN_EINVAL, "the blob's shape is %s, but it holds %zu values",
                   mn_shape_text(&blob->shape).text, count);
}

bool mn_blob_has_shape(const struct mn_stored_blob *blob, const struct mn_shape *shape) {
    if (!blob->is_legacy || shape->rank > LEGACY_RANK) return mn_shape_equal(&blob->shape, shape);
    struct mn_shape padded = {LEGACY_RANK, {1, 1, 1, 1}};
    memcpy(padded.dims + LEGACY_RANK - shape->rank, shape->dims,
           (size_t)shape->rank * sizeof *shape->dims);
    return mn_shape_equal(&blob->shape, &padded);
}

/* Both return how many values came before one that is not finite. */
static size_t copy_floats(const uint8_t *stored, size_t count, float *out) {
    if (out) memcpy(out, stored, count * sizeof *out);
    return mn_first_non_finite(stored, count);
}

static size_t copy_doubles(const uint8_t *stored, size_t count, float *out) {
    for (size_t i = 0; i < count; i++) {
        double wide;
        memcpy(&wide, stored + i * sizeof wide, sizeof wide);
        float value = (float)wide;
        if (is_non_finite(&value, 0)) return i;
        if (out) out[i] = value;
    }
    return count;
}

int mn_blob_read(const struct mn_stored_blob *blob, float *values, struct mn_error *err) {
    size_t done = 0, item_bytes = blob->is_double ? sizeof(double) : sizeof(float);
    struct mn_bytes rest = blob->message;
    struct mn_binary_field field;
    while (mn_binary_next(&rest, &field)) {
        if (value_bytes(&field) != item_bytes) continue;
        size_t count = field.bytes.size / item_bytes;
        size_t finite = (blob->is_double ? copy_doubles : copy_floats)(
            field.bytes.data, count, values ? values + done : NULL);
        done += finite;
        if (finite < count) return mn_fail(err, MN_EINVAL, "value %zu is NaN or infinite", done);
    }
    return MN_OK;
}

static size_t write_contents(FILE *stream, const struct mn_shape *shape, const float *values) {
    uint8_t dims[MN_MAX_RANK * MN_VARINT_MAX_BYTES], *end = dims;
    for (int axis = 0; axis < shape->rank; axis++)
        end = mn_binary_put_varint(end, (uint64_t)shape->dims[axis]);
    size_t dims_bytes = (size_t)(end - dims);
    size_t bytes =
        mn_binary_write_bytes(stream, DATA, values, mn_shape_count(shape) * sizeof *values);
    bytes +=
        mn_binary_write_header(stream, SHAPE, mn_binary_write_header(NULL, SHAPE_DIM, dims_bytes));
    mn_binary_write_bytes(stream, SHAPE_DIM, dims, dims_bytes);
    return bytes;
}

size_t mn_blob_write(FILE *stream, uint32_t number, const struct mn_shape *shape,
                     const float *values) {
    size_t bytes = mn_binary_write_header(stream, number, write_contents(NULL, shape, NULL));
    if (stream) write_contents(stream, shape, values);
    return bytes;
}

static int copy_blob(struct mn_bytes message, struct mn_shape *shape, float **values,
                     struct mn_error *err) {
    struct mn_stored_blob blob;
    MN_TRY(mn_blob_parse(message, &blob, err));
    *shape = blob.shape;
    *values = malloc(MN_MAX(mn_shape_count(shape), 1) * sizeof **values);
    if (!*values) return mn_fail(err, MN_ENOMEM, "out of memory");
    return mn_blob_read(&blob, *values, err);
}

int mn_blob_file_read(const char *path, struct mn_shape *shape, float **values,
                      struct mn_error *err) {
    struct mn_mapped_file file;
    *values = NULL;
    int code = mn_mapped_file_open(path, &file, err);
    if (code == MN_OK && copy_blob(file.bytes, shape, values, err) != MN_OK)
        code = mn_error_prefix(err, "%s", path);
    mn_mapped_file_close(&file);
    if (code == MN_OK) return MN_OK;
    free(*values);
    *values = NULL;
    return mn_file_kind_explain(path, MN_FILE_BLOB, err);
}

int mn_blob_file_write(const char *path, const struct mn_shape *shape, const float *values,
                       struct mn_error *err) {
    struct mn_output output;
    MN_TRY(mn_output_open(&output, path, 0666, err));
    for (uint32_t axis = 0; axis < LEGACY_RANK; axis++)
        mn_binary_write_integer(output.stream, NUM + axis, shape->dims[axis]);
    mn_binary_write_bytes(output.stream, DATA, values, mn_shape_count(shape) * sizeof *values);
    return mn_output_commit(&output, err);
}
