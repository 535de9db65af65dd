/* One blob's rows with their keys, in one of the formats. Nothing shows until the commit. */
#pragma once

#include "worker/engine/inference/collector.h"

struct mn_feature_file;

/* `*out` is set even on failure. */
int mn_feature_file_new(enum mn_feature_format format, const char *path, const char *blob,
                        const struct mn_shape *row, struct mn_feature_file **out,
                        struct mn_error *err);
void mn_feature_file_free(struct mn_feature_file *file);

/* `key` is NULL for a row that belongs to no one record. */
int mn_feature_file_add(struct mn_feature_file *file, const char *key, const float *values,
                        struct mn_error *err);
int mn_feature_file_commit(struct mn_feature_file *file, struct mn_error *err);
