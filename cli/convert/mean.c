#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "cli/convert/convert.h"
#include "lib/base/file.h"
#include "lib/base/guard.h"
#include "lib/base/log.h"
#include "worker/engine/caffe/blob.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/data/lmdb_reader.h"

struct mean {
    const char *path;
    struct mn_lmdb_reader *reader;
    struct mn_datum_reader datum;
    struct mn_progress *progress;
    struct mn_shape shape;
    struct mn_scratch sums; /* doubles: floats lose whole pixels after 65,000 records */
};

static int add_record(struct mean *mean, struct mn_bytes record, struct mn_error *err) {
    struct mn_sample sample;
    int32_t label;
    MN_TRY(mn_datum_read(&mean->datum, record, &sample, &label, err));
    size_t count = mn_shape_count(&sample.shape);
    if (!mean->sums.data) {
        MN_TRY(mn_scratch_reserve(&mean->sums, count * sizeof(double), err));
        memset(mean->sums.data, 0, count * sizeof(double));
        mean->shape = sample.shape;
    }
    if (!mn_shape_equal(&sample.shape, &mean->shape))
        return mn_fail(err, MN_EINVAL, "it is %s, but the first is %s; a mean needs one shape",
                       mn_shape_text(&sample.shape).text, mn_shape_text(&mean->shape).text);
    if (!sample.is_bytes && mn_first_non_finite(sample.values, count) < count)
        return mn_fail(err, MN_EINVAL, "a value is NaN or infinite");
    double *sums = (double *)mean->sums.data;
    if (sample.is_bytes)
        for (size_t i = 0; i < count; i++) sums[i] += ((const uint8_t *)sample.values)[i];
    else
        for (size_t i = 0; i < count; i++) sums[i] += ((const float *)sample.values)[i];
    return MN_OK;
}

static int add_records(void *context, struct mn_error *err) {
    struct mean *mean = context;
    for (uint64_t index = 0; index < mn_lmdb_reader_count(mean->reader); index++) {
        struct mn_bytes value;
        MN_TRY(mn_lmdb_reader_get(mean->reader, index, &value, err));
        if (add_record(mean, value, err) != MN_OK)
            return mn_error_prefix(err, "%s: record %" PRIu64, mean->path, index);
        mn_progress_update(mean->progress, index + 1);
    }
    return MN_OK;
}

static int write_mean(const struct mean *mean, const char *path, struct mn_error *err) {
    const int64_t *dims = mean->shape.dims;
    const double *sums = (const double *)mean->sums.data;
    double records = (double)mn_lmdb_reader_count(mean->reader);
    size_t count = mn_shape_count(&mean->shape), area = (size_t)(dims[1] * dims[2]);
    struct mn_scratch buffer = {0};
    MN_TRY(mn_scratch_reserve(&buffer, count * sizeof(float), err));
    float *values = (float *)buffer.data;
    for (size_t i = 0; i < count; i++) values[i] = (float)(sums[i] / records);
    int code = mn_blob_file_write(path, &(struct mn_shape){4, {1, dims[0], dims[1], dims[2]}},
                                  values, err);
    free(values);
    MN_TRY(code);
    mn_log("wrote the %s mean of %.0f records to %s", mn_shape_text(&mean->shape).text, records,
           path);
    for (size_t first = 0; first < count; first += area) {
        double total = 0;
        for (size_t i = 0; i < area; i++) total += sums[first + i];
        printf("mean_value: %.6g\n", total / records / (double)area);
    }
    return MN_OK;
}

static int check_output(const char *path, struct mn_error *err) {
    enum mn_file_kind kind = mn_file_kind_of(path);
    if (access(path, F_OK) == 0 && kind != MN_FILE_BLOB && kind != MN_FILE_EMPTY)
        return mn_fail(err, MN_EINVAL, "%s exists and is not a mean file; choose another name",
                       path);
    char *folder = mn_path_folder(path);
    int code = mn_make_writable_folder(folder, err);
    free(folder);
    return code;
}

static int convert(const char *const *paths, size_t count, const void *options,
                   struct mn_error *err) {
    (void)count;
    struct mean mean = {.path = paths[0], .datum.color = (enum mn_color) * (const int *)options};
    int code = mn_lmdb_reader_open(mean.path, false, &mean.reader, err);
    if (code == MN_OK) code = check_output(paths[1], err);
    if (code == MN_OK) {
        mean.progress = mn_progress_new("record", 0, mn_lmdb_reader_count(mean.reader));
        code = mn_guard_run(add_records, &mean, mean.path, err);
        mn_progress_free(mean.progress);
    }
    if (code == MN_OK) code = write_mean(&mean, paths[1], err);
    mn_datum_reader_release(&mean.datum);
    mn_lmdb_reader_free(mean.reader);
    free(mean.sums.data);
    return code;
}

int mn_convert_mean(int argc, char **argv, struct mn_error *err) {
    static const char *const colors[] = {
        [MN_COLOR_AS_STORED] = "stored", [MN_COLOR_GRAY] = "gray", [MN_COLOR_BGR] = "color", NULL};
    int color = MN_COLOR_AS_STORED;
    const struct mn_flag flags[] = {
        {"decode", NULL, "The channels of encoded images (default: stored)", .choice = &color,
         .choices = colors},
        {0},
    };
    struct mn_usage usage = {
        .command = "convert mean",
        .synopsis = "DB OUT",
        .about = "Writes the mean of an LMDB's records as a mean_file, and prints each channel's "
                 "mean_value.",
        .example = "monsoon convert mean train_lmdb mean.binaryproto",
        .flags = flags,
    };
    return mn_convert_run(usage, argc, argv, 2, 2, convert, &color, err);
}
