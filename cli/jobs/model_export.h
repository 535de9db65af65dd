/* Writes a checkpoint as files that other tools read: model.safetensors with the dense tensors, and
 * each table's .npy files (see lib/model/table_file.h). It holds one chunk at a time. */
#pragma once

#include "proto/message.h"

/* Reads a plane from the copy of its part that `source`, an index into the manifest's, has. Free
 * `*data`. */
typedef int mn_plane_reader(void *context, size_t source, const Mn__Fetch *fetch, void **data,
                            size_t *bytes, struct mn_error *err);

struct mn_model_export {
    uint64_t job;
    const Mn__Manifest *manifest;
    mn_plane_reader *read;
    void *context;
    const char *folder;
};

/* A part that cannot be read is taken from its other copy. */
int mn_model_export(const struct mn_model_export *export, struct mn_error *err);
