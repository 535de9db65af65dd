#include "worker/engine/inference/feature_file.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/data/datum.h"
#include "worker/engine/data/lmdb_writer.h"
#include "worker/engine/data/npy.h"

enum { LMDB_KEY_BYTES = 511 };

const char *const mn_feature_format_names[] = {"npy", "jsonl", "csv", "lmdb", NULL};

struct mn_feature_file {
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

static void write_csv_header(const struct mn_feature_file *file, const char *blob) {
    fputs("key", file->text.stream);
    for (size_t i = 0; i < file->row_size; i++) {
        char *name = file->row_size > 1 ? mn_format("%s_%zu", blob, i) : mn_copy_text(blob);
        fputc(',', file->text.stream);
        write_csv_text(file->text.stream, name);
        free(name);
    }
    fputc('\n', file->text.stream);
}

static void write_csv_row(const struct mn_feature_file *file, const char *key,
                          const float *values) {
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

static void write_json_row(const struct mn_feature_file *file, const char *key,
                           const float *values) {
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
static int put_datum(struct mn_feature_file *file, const char *key, const float *values,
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

int mn_feature_file_new(enum mn_feature_format format, const char *path, const char *blob,
                        const struct mn_shape *row, struct mn_feature_file **out,
                        struct mn_error *err) {
    struct mn_feature_file *file = *out = mn_alloc(1, sizeof *file);
    *file = (struct mn_feature_file){format, *row, .row_size = mn_shape_count(row)};
    if (format == MN_FEATURES_NPY) return mn_npy_writer_new(path, row, &file->array, err);
    if (format == MN_FEATURES_LMDB) return mn_lmdb_writer_new(path, &file->database, err);
    MN_TRY(mn_output_open(&file->text, path, 0666, err));
    if (format == MN_FEATURES_CSV) write_csv_header(file, blob);
    return MN_OK;
}

void mn_feature_file_free(struct mn_feature_file *file) {
    if (!file) return;
    mn_npy_writer_free(file->array);
    mn_output_discard(&file->text);
    mn_lmdb_writer_free(file->database);
    free(file->record.data);
    free(file);
}

int mn_feature_file_add(struct mn_feature_file *file, const char *key, const float *values,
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

int mn_feature_file_commit(struct mn_feature_file *file, struct mn_error *err) {
    if (file->array) return mn_npy_writer_commit(file->array, err);
    if (file->database) return mn_lmdb_writer_commit(file->database, err);
    return mn_output_commit(&file->text, err);
}
