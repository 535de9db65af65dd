#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/data/datum.h"
#include "worker/engine/data/lmdb_writer.h"
#include "worker/engine/data/npy.h"
#include "worker/engine/inference/collector.h"

/* One blob's rows with their keys, in one of the formats. Nothing shows until the commit. */

enum { LMDB_KEY_BYTES = 511 };

const char *const mn_feature_format_names[] = {"npy", "jsonl", "csv", "lmdb", NULL};

struct feature_file {
    char *path;
    enum mn_feature_format format;
    struct mn_shape row;
    size_t row_size;
    uint64_t row_count;
    struct mn_npy_writer *array;
    struct mn_output text;
    struct mn_lmdb_writer *database;
    struct mn_scratch record;
};

/* A spreadsheet would take a cell that starts with one of these for a formula. */
static void write_csv_text(FILE *stream, const char *text) {
    const char *first = text + strspn(text, " ");
    fputs(*first && strchr("=+-@\t\r\n", *first) ? "\"'" : "\"", stream);
    for (; *text; text++) {
        if (*text == '"') fputc('"', stream);
        fputc(*text, stream);
    }
    fputc('"', stream);
}

static void write_csv_header(const struct feature_file *file, const char *blob) {
    fputs("key", file->text.stream);
    for (size_t i = 0; i < file->row_size; i++) {
        char *name = file->row_size > 1 ? mn_format("%s_%zu", blob, i) : mn_copy_text(blob);
        fputc(',', file->text.stream);
        write_csv_text(file->text.stream, name);
        free(name);
    }
    fputc('\n', file->text.stream);
}

static void write_csv_row(const struct feature_file *file, const char *key, const float *values) {
    if (key) write_csv_text(file->text.stream, key);
    for (size_t i = 0; i < file->row_size; i++) fprintf(file->text.stream, ",%.9g", values[i]);
    fputc('\n', file->text.stream);
}

/* JSON cannot hold a key that is not UTF-8, so that one is given in hexadecimal. */
static void write_json_key(FILE *stream, const char *key) {
    json_t *text = key ? json_string(key) : json_null();
    if (text) {
        json_dumpf(text, stream, JSON_ENCODE_ANY);
        json_decref(text);
        return;
    }
    fputc('"', stream);
    for (; key && *key; key++) fprintf(stream, "%02x", (unsigned char)*key);
    fputc('"', stream);
}

static void write_json_row(const struct feature_file *file, const char *key, const float *values) {
    FILE *stream = file->text.stream;
    fputs("{\"key\": ", stream);
    write_json_key(stream, key);
    fputs(", \"values\": [", stream);
    for (size_t i = 0; i < file->row_size; i++) {
        if (i) fputs(", ", stream);
        if (isfinite(values[i]))
            fprintf(stream, "%.9g", values[i]);
        else
            fputs("null", stream);
    }
    fputs("]}\n", stream);
}

/* The row's number leads the key, which keeps the order whatever the keys, even repeated ones. */
static int put_datum(struct feature_file *file, const char *key, const float *values,
                     struct mn_error *err) {
    struct mn_sample sample = {{3, {1, 1, 1}}, .values = values};
    for (int axis = 0; axis < file->row.rank; axis++)
        sample.shape.dims[MN_MIN(axis, 2)] *= file->row.dims[axis];
    char numbered[LMDB_KEY_BYTES + 1];
    snprintf(numbered, sizeof numbered, "%010" PRIu64 "%s%s", file->row_count, key ? "_" : "",
             key ? key : "");
    struct mn_bytes record;
    MN_TRY(mn_datum_pack(&(struct mn_datum){.sample = &sample}, &file->record, &record, err));
    return mn_lmdb_writer_put(file->database, numbered, record, err);
}

/* Release the file after a failure too. */
static int feature_file_open(struct feature_file *file, const char *blob, struct mn_error *err) {
    if (file->format == MN_FEATURES_NPY)
        return mn_npy_writer_new(file->path, &file->row, &file->array, err);
    if (file->format == MN_FEATURES_LMDB)
        return mn_lmdb_writer_new(file->path, &file->database, err);
    MN_TRY(mn_output_open(&file->text, file->path, 0666, err));
    if (file->format == MN_FEATURES_CSV) write_csv_header(file, blob);
    return MN_OK;
}

static void feature_file_release(struct feature_file *file) {
    mn_npy_writer_free(file->array);
    mn_output_discard(&file->text);
    mn_lmdb_writer_free(file->database);
    free(file->record.data);
    free(file->path);
}

/* `key` is NULL for a row that belongs to no one record. */
static int feature_file_add(struct feature_file *file, const char *key, const float *values,
                            struct mn_error *err) {
    switch (file->format) {
    case MN_FEATURES_NPY: MN_TRY(mn_npy_writer_append(file->array, values, 1, err)); break;
    case MN_FEATURES_JSONL: write_json_row(file, key, values); break;
    case MN_FEATURES_CSV: write_csv_row(file, key, values); break;
    case MN_FEATURES_LMDB: MN_TRY(put_datum(file, key, values, err)); break;
    }
    file->row_count++;
    if (file->text.stream && ferror(file->text.stream))
        return mn_fail_errno(err, "cannot write %s", file->text.path);
    return MN_OK;
}

static int feature_file_commit(struct feature_file *file, struct mn_error *err) {
    if (file->array) return mn_npy_writer_commit(file->array, err);
    if (file->database) return mn_lmdb_writer_commit(file->database, err);
    return mn_output_commit(&file->text, err);
}

struct features {
    struct mn_collector collector;
    enum mn_feature_format format;
    const char *folder;
    struct feature_file *items;
    size_t count;
    struct mn_output keys; /* for npy, whose arrays have no room for them */
};

static char *file_stem(const char *blob) {
    char *stem = mn_copy_text(blob);
    for (char *slash = stem; (slash = strchr(slash, '/'));) *slash = '_';
    return stem;
}

int mn_feature_check_names(const char *const *blobs, size_t count, struct mn_error *err) {
    int code = MN_OK;
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < i && code == MN_OK; j++) {
            char *a = file_stem(blobs[j]), *b = file_stem(blobs[i]);
            if (strcmp(a, b) == 0)
                code =
                    mn_fail(err, MN_EINVAL, "blobs \"%s\" and \"%s\" would both be written to %s",
                            blobs[j], blobs[i], a);
            free(a);
            free(b);
        }
    return code;
}

static int open_feature(struct features *features, const char *blob, const struct mn_shape *row,
                        struct mn_error *err) {
    char *stem = file_stem(blob);
    char *path =
        mn_format("%s/%s.%s", features->folder, stem, mn_feature_format_names[features->format]);
    free(stem);
    MN_APPEND(features->items, features->count,
              (struct feature_file){path, features->format, *row, .row_size = mn_shape_count(row)});
    return feature_file_open(&features->items[features->count - 1], blob, err);
}

static int add_blob(struct features *features, const Mn__BatchResult *result, size_t index,
                    struct mn_error *err) {
    const Mn__BlobValues *blob = result->blobs[index];
    struct mn_shape shape = mn_blob_values_shape(blob), row = mn_shape_row(&shape);
    if (index == features->count) MN_TRY(open_feature(features, blob->name, &row, err));
    struct feature_file *feature = &features->items[index];
    if (!mn_shape_equal(&row, &feature->row))
        return mn_fail(err, MN_EINVAL,
                       "blob \"%s\" changes shape with the batch size, so the inputs' rows must "
                       "be a multiple of it",
                       blob->name);
    size_t row_size = mn_shape_count(&row), rows = mn_shape_count(&shape) / row_size;
    bool has_keys = blob->is_by_record && rows == result->n_keys;
    for (size_t i = 0; i < rows; i++)
        MN_TRY(feature_file_add(feature, has_keys ? result->keys[i] : NULL,
                                (const float *)blob->values.data + i * row_size, err));
    return MN_OK;
}

static int add(struct mn_collector *collector, const Mn__BatchResult *result,
               struct mn_error *err) {
    struct features *features = (struct features *)collector;
    for (size_t i = 0; i < result->n_blobs; i++) MN_TRY(add_blob(features, result, i, err));
    for (size_t i = 0; features->keys.stream && i < result->n_keys; i++)
        fprintf(features->keys.stream, "%s\n", result->keys[i]);
    return MN_OK;
}

static int finish(struct mn_collector *collector, struct mn_error *err) {
    struct features *features = (struct features *)collector;
    if (features->keys.stream) MN_TRY(mn_output_commit(&features->keys, err));
    for (size_t i = 0; i < features->count; i++) {
        struct feature_file *feature = &features->items[i];
        MN_TRY(feature_file_commit(feature, err));
        mn_log("wrote %s: %" PRIu64 " rows, each %s", feature->path, feature->row_count,
               mn_shape_text(&feature->row).text);
    }
    return MN_OK;
}

static void free_features(struct mn_collector *collector) {
    struct features *features = (struct features *)collector;
    for (size_t i = 0; i < features->count; i++) feature_file_release(&features->items[i]);
    mn_output_discard(&features->keys);
    free(features->items);
    free(features);
}

int mn_feature_collector_new(enum mn_feature_format format, const char *folder,
                             struct mn_collector **out, struct mn_error *err) {
    MN_TRY(mn_make_writable_folder(folder, err));
    struct features *features = mn_alloc(1, sizeof *features);
    *features = (struct features){{add, finish, free_features}, format, .folder = folder};
    *out = &features->collector;
    if (format != MN_FEATURES_NPY) return MN_OK;
    char *path = mn_format("%s/keys.txt", folder);
    int code = mn_output_open(&features->keys, path, 0666, err);
    free(path);
    return code;
}
