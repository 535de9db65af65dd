#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/inference/feature_file.h"

struct feature {
    char *path;
    struct mn_shape row;
    uint64_t row_count;
    struct mn_feature_file *file;
};

struct features {
    struct mn_collector collector;
    enum mn_feature_format format;
    const char *folder;
    struct feature *items;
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
    MN_APPEND(features->items, features->count, (struct feature){path, .row = *row});
    return mn_feature_file_new(features->format, path, blob, row,
                               &features->items[features->count - 1].file, err);
}

static int add_blob(struct features *features, const Mn__BatchResult *result, size_t index,
                    struct mn_error *err) {
    const Mn__BlobValues *blob = result->blobs[index];
    struct mn_shape shape = mn_blob_values_shape(blob), row = mn_shape_row(&shape);
    if (index == features->count) MN_TRY(open_feature(features, blob->name, &row, err));
    struct feature *feature = &features->items[index];
    if (!mn_shape_equal(&row, &feature->row))
        return mn_fail(err, MN_EINVAL,
                       "blob \"%s\" changes shape with the batch size, so the inputs' rows must "
                       "be a multiple of it",
                       blob->name);
    size_t row_size = mn_shape_count(&row), rows = mn_shape_count(&shape) / row_size;
    bool has_keys = blob->is_by_record && rows == result->n_keys;
    for (size_t i = 0; i < rows; i++)
        MN_TRY(mn_feature_file_add(feature->file, has_keys ? result->keys[i] : NULL,
                                   (const float *)blob->values.data + i * row_size, err));
    feature->row_count += rows;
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
        const struct feature *feature = &features->items[i];
        MN_TRY(mn_feature_file_commit(feature->file, err));
        mn_log("wrote %s: %" PRIu64 " rows, each %s", feature->path, feature->row_count,
               mn_shape_text(&feature->row).text);
    }
    return MN_OK;
}

static void free_features(struct mn_collector *collector) {
    struct features *features = (struct features *)collector;
    for (size_t i = 0; i < features->count; i++) {
        mn_feature_file_free(features->items[i].file);
        free(features->items[i].path);
    }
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
