/* Between the code that matches stored blobs to a net (model_load.c) and the two formats that they
 * can be stored in. Errors here do not name the file. */
#pragma once

#include "worker/engine/caffe/binary_format.h"
#include "worker/engine/caffe/model_file.h"

struct mn_model_loader;

/* Where one stored blob belongs. */
struct mn_blob_target {
    const struct mn_shape *shape;
    float *values; /* NULL to check only */
};

/* A format hands over stored blobs in order, through this. It may return MN_BLOB_ABSENT for one
 * that is stored under the layer that it is shared with. */
enum { MN_BLOB_ABSENT = -1 };
typedef int mn_blob_reader(void *layer, size_t index, struct mn_blob_target target,
                           struct mn_error *err);

/* Called by a format for each layer in the file. */
int mn_model_offer_layer(struct mn_model_loader *loader, const char *name, size_t blob_count,
                         mn_blob_reader *read, void *layer, struct mn_error *err);

/* The same for a format that leaves out the blobs that a layer shares with an earlier one. */
int mn_model_offer_own_blobs(struct mn_model_loader *loader, const char *name, size_t blob_count,
                             mn_blob_reader *read, void *layer, struct mn_error *err);

int mn_blob_refuse_shape(const struct mn_shape *stored, const struct mn_shape *wanted,
                         struct mn_error *err);

/* Called by a format once it has counted a solver state's history. */
struct mn_history_loader;
int mn_history_offer(const struct mn_history_loader *loader, size_t blob_count,
                     mn_blob_reader *read, void *history, struct mn_error *err);

int mn_binary_model_read(struct mn_bytes file, struct mn_model_loader *loader,
                         struct mn_error *err);
int mn_binary_state_read(struct mn_bytes file, const struct mn_history_loader *loader,
                         struct mn_solver_state *state, struct mn_error *err);

int mn_hdf5_model_read(const char *path, struct mn_model_loader *loader, struct mn_error *err);
int mn_hdf5_state_read(const char *path, const struct mn_history_loader *loader,
                       struct mn_solver_state *state, struct mn_error *err);
