#include "worker/engine/data/npy.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/npy_header.h"
#include "lib/storage/cache.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/mapped_file.h"

enum { HEADER_BYTES = 320 };

struct mn_npy_writer {
    struct mn_output output;
    struct mn_shape row;
    size_t row_count;
};

static void write_header(const struct mn_npy_writer *writer) {
    mn_npy_header_write(writer->output.stream, HEADER_BYTES, "<f4", writer->row_count,
                        &writer->row);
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

static bool parse_type(struct mn_npy *array, const char *text) {
    if (!*text || !strchr("<>|=", text[0]) || !strchr("biuf", text[1]) || !strchr("1248", text[2]))
        return false;
    array->is_big_endian = text[0] == '>';
    array->type = text[1];
    array->item_bytes = (size_t)(text[2] - '0');
    return array->type != 'f' || array->item_bytes > 1;
}

static int read_header(struct mn_npy *array, const char *path, struct mn_error *err) {
    struct mn_bytes file = array->file.bytes;
    struct mn_npy_header header;
    FILE *stream = fmemopen((void *)file.data, file.size, "r");
    if (!stream) return mn_fail_errno(err, "cannot read %s", path);
    int code = mn_npy_header_read(stream, path, &header, err);
    size_t start = (size_t)ftello(stream);
    fclose(stream);
    MN_TRY(code);
    if (!parse_type(array, header.type))
        return mn_fail(err, MN_EINVAL, "%s does not hold plain numbers; save it as float32", path);
    array->shape = header.shape;
    array->is_fortran = header.is_fortran;
    array->values = file.data + start;
    size_t bytes = mn_shape_count(&array->shape) * array->item_bytes;
    if (bytes > file.size - start)
        return mn_fail(err, MN_EINVAL, "%s is truncated: its shape %s needs %zu bytes, not %zu",
                       path, mn_shape_text(&array->shape).text, bytes, file.size - start);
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
