#include "worker/engine/data/npy.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/storage/cache.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/mapped_file.h"

#define MAGIC "\x93NUMPY"

/* The header has a fixed size, so that it can be written again once the rows are counted. */
enum { MAGIC_BYTES = 6, PREAMBLE_BYTES = 10, HEADER_BYTES = 320, LONGEST_HEADER_BYTES = 4096 };

struct mn_npy_writer {
    struct mn_output output;
    struct mn_shape row;
    size_t row_count;
};

static void write_header(const struct mn_npy_writer *writer) {
    FILE *stream = writer->output.stream;
    int length = HEADER_BYTES - PREAMBLE_BYTES;
    fprintf(stream, MAGIC "%c%c%c%c", 1, 0, length & 0xff, length >> 8);
    length -= fprintf(stream, "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu%s",
                      writer->row_count, writer->row.rank ? "" : ",");
    for (int axis = 0; axis < writer->row.rank; axis++)
        length -= fprintf(stream, ", %" PRId64, writer->row.dims[axis]);
    fprintf(stream, "%-*s\n", length - 1, "), }");
}

int mn_npy_writer_new(const char *path, const struct mn_shape *row, struct mn_npy_writer **out,
                      struct mn_error *err) {
    struct mn_output output;
    *out = NULL;
    MN_TRY(mn_output_open(&output, path, 0666, err));
    *out = mn_alloc(1, sizeof **out);
    **out = (struct mn_npy_writer){.output = output, .row = *row};
    write_header(*out);
    return MN_OK;
}

int mn_npy_writer_append(struct mn_npy_writer *writer, const float *values, size_t row_count,
                         struct mn_error *err) {
    size_t count = row_count * mn_shape_count(&writer->row);
    if (count && fwrite(values, sizeof *values, count, writer->output.stream) != count)
        return mn_fail_errno(err, "cannot write %s", writer->output.path);
    writer->row_count += row_count;
    return MN_OK;
}

int mn_npy_writer_commit(struct mn_npy_writer *writer, struct mn_error *err) {
    if (fseek(writer->output.stream, 0, SEEK_SET) != 0)
        return mn_fail_errno(err, "cannot write %s", writer->output.path);
    write_header(writer);
    return mn_output_commit(&writer->output, err);
}

void mn_npy_writer_free(struct mn_npy_writer *writer) {
    if (!writer) return;
    mn_output_discard(&writer->output);
    free(writer);
}

struct mn_npy {
    struct mn_mapped_file file;
    const uint8_t *values;
    struct mn_shape shape;
    char type; /* NumPy's letter: b, i, u or f */
    size_t item_bytes;
    bool is_big_endian, is_fortran;
};

/* The start of a key's value in the header's Python dictionary, or an empty string. */
static const char *value_of(const char *header, const char *key) {
    const char *at = strstr(header, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), "'\": ") : "";
}

static bool parse_type(struct mn_npy *array, const char *text) {
    if (strlen(text) < 4 || !strchr("<>|=", text[0]) || !strchr("biuf", text[1]) ||
        !strchr("1248", text[2]) || !strchr("'\"", text[3]))
        return false;
    array->is_big_endian = text[0] == '>';
    array->type = text[1];
    array->item_bytes = (size_t)(text[2] - '0');
    return array->type != 'f' || array->item_bytes > 1;
}

static bool parse_shape(struct mn_npy *array, const char *text, size_t *bytes) {
    *bytes = array->item_bytes;
    if (*text++ != '(') return false;
    while (*(text += strspn(text, ", L")) != ')') {
        char *end;
        long long dim = strtoll(text, &end, 10);
        if (end == text || dim < 0 || array->shape.rank == MN_MAX_RANK ||
            __builtin_mul_overflow(*bytes, (size_t)dim, bytes))
            return false;
        array->shape.dims[array->shape.rank++] = dim;
        text = end;
    }
    return true;
}

static int read_header(struct mn_npy *array, const char *path, struct mn_error *err) {
    struct mn_bytes file = array->file.bytes;
    if (file.size < PREAMBLE_BYTES + 2 || memcmp(file.data, MAGIC, MAGIC_BYTES) != 0)
        return mn_fail(err, MN_EINVAL, "%s is not a NumPy array (.npy)", path);
    uint32_t length = 0;
    size_t length_bytes = file.data[MAGIC_BYTES] == 1 ? 2 : 4, start = 8 + length_bytes, bytes;
    memcpy(&length, file.data + 8, length_bytes);
    if (length > LONGEST_HEADER_BYTES || length > file.size - start)
        return mn_fail(err, MN_EINVAL, "%s has a damaged header", path);
    char header[LONGEST_HEADER_BYTES + 1] = {0};
    memcpy(header, file.data + start, length);
    if (!parse_type(array, value_of(header, "descr")))
        return mn_fail(err, MN_EINVAL, "%s does not hold plain numbers; save it as float32", path);
    if (!parse_shape(array, value_of(header, "shape"), &bytes))
        return mn_fail(err, MN_EINVAL, "%s has a damaged shape, or more than %d axes", path,
                       MN_MAX_RANK);
    array->is_fortran = *value_of(header, "fortran_order") == 'T';
    array->values = file.data + start + length;
    if (bytes > file.size - start - length)
        return mn_fail(err, MN_EINVAL, "%s is truncated: its shape %s needs %zu bytes, not %zu",
                       path, mn_shape_text(&array->shape).text, bytes, file.size - start - length);
    return MN_OK;
}

static int open_file(const char *path, struct mn_npy **out, struct mn_error *err) {
    *out = mn_alloc(1, sizeof **out);
    if (mn_mapped_file_open(path, &(*out)->file, err) == MN_OK &&
        read_header(*out, path, err) == MN_OK)
        return MN_OK;
    mn_npy_free(*out);
    *out = NULL;
    return mn_file_kind_explain(path, MN_FILE_NPY, err);
}

int mn_npy_open(const char *path, struct mn_npy **out, struct mn_error *err) {
    char *file;
    *out = NULL;
    MN_TRY(mn_cache_localize(path, &file, NULL, err));
    int code = open_file(file, out, err);
    free(file);
    return code == MN_OK ? MN_OK : mn_cache_explain(err);
}

void mn_npy_free(struct mn_npy *array) {
    if (!array) return;
    mn_mapped_file_close(&array->file);
    free(array);
}

const struct mn_shape *mn_npy_shape(const struct mn_npy *array) {
    return &array->shape;
}

static float half_to_float(uint64_t bits) {
    int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
    float size =
        exponent ? ldexpf((float)(fraction + 1024), exponent - 25) : ldexpf((float)fraction, -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

static float value_at(const struct mn_npy *array, size_t index) {
    union {
        uint64_t bits;
        float single;
        double twice;
    } item = {0};
    size_t unused_bits = 64 - 8 * array->item_bytes;
    memcpy(&item, array->values + index * array->item_bytes, array->item_bytes);
    if (array->is_big_endian) item.bits = __builtin_bswap64(item.bits) >> unused_bits;
    if (array->type == 'i') return (float)((int64_t)(item.bits << unused_bits) >> unused_bits);
    if (array->type != 'f') return (float)item.bits;
    if (array->item_bytes == 2) return half_to_float(item.bits);
    return array->item_bytes == 4 ? item.single : (float)item.twice;
}

static size_t fortran_index(const struct mn_shape *shape, size_t c_index) {
    size_t index = 0;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        size_t dim = (size_t)shape->dims[axis];
        index = index * dim + c_index % dim;
        c_index /= dim;
    }
    return index;
}

void mn_npy_read(const struct mn_npy *array, size_t first, size_t count, float *out) {
    assert(first + count <= mn_shape_count(&array->shape));
    if (array->type == 'f' && array->item_bytes == 4 && !array->is_big_endian &&
        !array->is_fortran) {
        memcpy(out, array->values + first * sizeof *out, count * sizeof *out);
        return;
    }
    for (size_t i = first; i < first + count; i++)
        *out++ = value_at(array, array->is_fortran ? fortran_index(&array->shape, i) : i);
}
