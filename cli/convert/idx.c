/* IDX, the format of MNIST: two zero bytes, a type, a rank, the dimensions, then the values, all
 * big-endian. */
#include <inttypes.h>
#include <string.h>
#include <zlib.h>

#include "cli/convert/convert.h"
#include "worker/engine/caffe/file_kind.h"

enum { UNSIGNED_BYTE = 0x08, SIGNED_BYTE, SHORT = 0x0b, INT, FLOAT, DOUBLE };
enum { MOST_RECORD_VALUES = 1 << 27, READ_BUFFER_BYTES = 256 << 10 };

static const uint8_t type_bytes[DOUBLE + 1] = {
    [UNSIGNED_BYTE] = 1, [SIGNED_BYTE] = 1, [SHORT] = 2, [INT] = 4, [FLOAT] = 4, [DOUBLE] = 8};

struct idx {
    const char *path;
    gzFile file; /* zlib reads a plain file as it is */
    uint8_t type;
    struct mn_shape shape;
    size_t record_values;
    struct mn_scratch record;
};

static int check_stream(const struct idx *idx, struct mn_error *err) {
    int status;
    gzerror(idx->file, &status);
    if (status == Z_ERRNO) return mn_fail_errno(err, "cannot read %s", idx->path);
    if (status == Z_BUF_ERROR) return mn_fail(err, MN_EINVAL, "%s is truncated", idx->path);
    if (status != Z_OK) return mn_fail(err, MN_EINVAL, "%s is a damaged gzip file", idx->path);
    return MN_OK;
}

static int read_bytes(const struct idx *idx, void *out, size_t bytes, struct mn_error *err) {
    if (gzfread(out, 1, bytes, idx->file) == bytes) return MN_OK;
    MN_TRY(check_stream(idx, err));
    return mn_fail(err, MN_EINVAL, "%s is truncated", idx->path);
}

static uint64_t big_endian(const uint8_t *bytes, size_t count) {
    uint64_t value = 0;
    while (count--) value = value << 8 | *bytes++;
    return value;
}

static int read_header(struct idx *idx, struct mn_error *err) {
    uint8_t word[4];
    MN_TRY(read_bytes(idx, word, sizeof word, err));
    if (word[0] || word[1] || word[2] > DOUBLE || !type_bytes[word[2]] || !word[3] || word[3] > 4)
        return mn_fail(err, MN_EINVAL, "%s is not an IDX file of images or labels", idx->path);
    idx->type = word[2];
    idx->shape.rank = word[3];
    idx->record_values = 1;
    for (int axis = 0; axis < idx->shape.rank; axis++) {
        MN_TRY(read_bytes(idx, word, sizeof word, err));
        idx->shape.dims[axis] = (int64_t)big_endian(word, sizeof word);
        if (axis > 0) idx->record_values *= (size_t)idx->shape.dims[axis];
        if (!idx->shape.dims[axis]) return mn_fail(err, MN_EINVAL, "%s holds no values", idx->path);
        if (idx->record_values > MOST_RECORD_VALUES)
            return mn_fail(err, MN_EINVAL, "the records of %s are over the limit of %d values",
                           idx->path, MOST_RECORD_VALUES);
    }
    return mn_scratch_reserve(&idx->record, idx->record_values * type_bytes[idx->type], err);
}

static int open_idx(struct idx *idx, struct mn_error *err) {
    idx->file = gzopen(idx->path, "rbe");
    if (!idx->file) return mn_fail_errno(err, "cannot open %s", idx->path);
    gzbuffer(idx->file, READ_BUFFER_BYTES);
    int code = read_header(idx, err);
    return code != MN_OK && gzdirect(idx->file) ? mn_file_kind_explain(idx->path, MN_FILE_IDX, err)
                                                : code;
}

static double value_at(const struct idx *idx, size_t index) {
    size_t bytes = type_bytes[idx->type];
    union {
        uint64_t bits;
        float single;
        double twice;
    } item = {big_endian(idx->record.data + index * bytes, bytes)};
    switch (idx->type) {
    case UNSIGNED_BYTE: return (double)item.bits;
    case SIGNED_BYTE: return (int8_t)item.bits;
    case SHORT: return (int16_t)item.bits;
    case INT: return (int32_t)item.bits;
    case FLOAT: return item.single;
    default: return item.twice;
    }
}

static int read_record(const struct idx *idx, struct mn_error *err) {
    return read_bytes(idx, idx->record.data, idx->record_values * type_bytes[idx->type], err);
}

/* Reading to the end is also what makes zlib test the checksum. */
static int check_end(const struct idx *idx, struct mn_error *err) {
    bool has_more = gzgetc(idx->file) >= 0;
    MN_TRY(check_stream(idx, err));
    if (!has_more) return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s is longer than its header's shape of %s", idx->path,
                   mn_shape_text(&idx->shape).text);
}

static int check_pair(const struct idx *images, const struct idx *labels, struct mn_error *err) {
    if (images->shape.rank == 1 && labels->record_values > 1)
        return mn_fail(err, MN_EINVAL, "%s holds labels and %s holds images; swap them",
                       images->path, labels->path);
    if (images->shape.rank == 1)
        return mn_fail(err, MN_EINVAL, "%s holds labels, not images", images->path);
    if (labels->record_values > 1)
        return mn_fail(err, MN_EINVAL, "%s holds images, not labels", labels->path);
    if (images->shape.dims[0] != labels->shape.dims[0])
        return mn_fail(err, MN_EINVAL, "%s has %" PRId64 " images, but %s has %" PRId64 " labels",
                       images->path, images->shape.dims[0], labels->path, labels->shape.dims[0]);
    return MN_OK;
}

static int copy_records(const struct idx *images, const struct idx *labels, float *floats,
                        struct mn_convert_output *output, struct mn_error *err) {
    struct mn_sample sample = {.shape = {3, {1, 1, 1}},
                               .is_bytes = !floats,
                               .values = floats ? (void *)floats : images->record.data};
    int rank = images->shape.rank - 1;
    memcpy(sample.shape.dims + 3 - rank, images->shape.dims + 1, (size_t)rank * sizeof(int64_t));
    for (int64_t record = 0; record < images->shape.dims[0]; record++) {
        MN_TRY(read_record(images, err));
        MN_TRY(read_record(labels, err));
        for (size_t i = 0; floats && i < images->record_values; i++)
            floats[i] = (float)value_at(images, i);
        double label = value_at(labels, 0);
        if (!(label >= INT32_MIN && label <= INT32_MAX) || label != (int32_t)label)
            return mn_fail(err, MN_EINVAL, "%s: label %" PRId64 " is %g, not a whole number",
                           labels->path, record, label);
        MN_TRY(mn_convert_add(
            output, &(struct mn_datum){.sample = &sample, .label = (int32_t)label}, NULL, err));
    }
    MN_TRY(check_end(images, err));
    return check_end(labels, err);
}

static int convert(const char *const *paths, size_t count, const void *options,
                   struct mn_error *err) {
    (void)count, (void)options;
    struct idx images = {.path = paths[0]}, labels = {.path = paths[1]};
    struct mn_convert_output output = {0};
    struct mn_scratch floats = {0};
    int code = open_idx(&images, err);
    if (code == MN_OK) code = open_idx(&labels, err);
    if (code == MN_OK) code = check_pair(&images, &labels, err);
    if (code == MN_OK && images.type != UNSIGNED_BYTE)
        code = mn_scratch_reserve(&floats, images.record_values * sizeof(float), err);
    if (code == MN_OK)
        code = mn_convert_begin(&output, paths[2], (uint64_t)images.shape.dims[0], err);
    if (code == MN_OK) code = copy_records(&images, &labels, (float *)floats.data, &output, err);
    code = mn_convert_end(&output, code, err);
    gzclose(images.file);
    gzclose(labels.file);
    free(images.record.data);
    free(labels.record.data);
    free(floats.data);
    return code;
}

int mn_convert_idx(int argc, char **argv, struct mn_error *err) {
    struct mn_usage usage = {
        .command = "convert idx",
        .synopsis = "IMAGES LABELS OUT",
        .about =
            "Writes a pair of IDX files, such as MNIST's, plain or gzipped, as a new Caffe LMDB.",
        .example =
            "monsoon convert idx train-images-idx3-ubyte.gz train-labels-idx1-ubyte.gz train_lmdb",
    };
    return mn_convert_run(usage, argc, argv, 3, 3, convert, NULL, err);
}
