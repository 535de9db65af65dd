/* What takes a run's batches, in order, and makes its result. */
#pragma once

#include "lib/base/error.h"
#include "lib/base/shape.h"
#include "proto/inference.pb-c.h"

struct mn_collector {
    int (*add)(struct mn_collector *collector, const Mn__BatchResult *result, struct mn_error *err);
    int (*finish)(struct mn_collector *collector, struct mn_error *err);
    void (*free)(struct mn_collector *collector); /* discards what was not finished */
};

/* The mean of each blob, on standard output, and in test.json if there is a `folder`. */
int mn_score_collector_new(bool as_json, const char *folder, struct mn_collector **out,
                           struct mn_error *err);

enum mn_feature_format { MN_FEATURES_NPY, MN_FEATURES_JSONL, MN_FEATURES_CSV, MN_FEATURES_LMDB };
extern const char *const mn_feature_format_names[];

/* A file in `folder` for each blob. */
int mn_feature_collector_new(enum mn_feature_format format, const char *folder,
                             struct mn_collector **out, struct mn_error *err);

/* Fails if two of the blobs would have the same file. */
int mn_feature_check_names(const char *const *blobs, size_t count, struct mn_error *err);

static inline struct mn_shape mn_blob_values_shape(const Mn__BlobValues *blob) {
    struct mn_shape shape = {.rank = (int)blob->n_dims};
    for (size_t axis = 0; axis < blob->n_dims; axis++) shape.dims[axis] = blob->dims[axis];
    return shape;
}
