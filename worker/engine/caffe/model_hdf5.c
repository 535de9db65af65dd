/* Reads Caffe's HDF5 snapshots: a model has /data/LAYER/0, 1, ...; a solver state has /history/0,
 * 1, ... and its counters. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/blob.h"
#include "worker/engine/caffe/hdf5_file.h"
#include "worker/engine/caffe/model_reader.h"

enum { DEEPEST_GROUP = 8 };

struct group {
    struct mn_hdf5_file *file;
    const char *path;
    char **names;
    size_t count;
};

static void release_names(struct group *group) {
    for (size_t i = 0; i < group->count; i++) free(group->names[i]);
    free(group->names);
}

static int read_values(struct mn_hdf5_file *file, const char *name, struct mn_blob_target target,
                       struct mn_error *err) {
    struct mn_shape shape;
    if (!mn_hdf5_has(file, name)) return MN_BLOB_ABSENT;
    MN_TRY(mn_hdf5_shape(file, name, &shape, err));
    if (!mn_shape_equal(&shape, target.shape))
        return mn_blob_refuse_shape(&shape, target.shape, err);
    size_t count = mn_shape_count(&shape);
    float *values = target.values ? target.values : mn_pages_new(count * sizeof *values, name, err);
    if (!values) return MN_ENOMEM;
    int code = mn_hdf5_read(file, name, 0, (size_t)shape.dims[0], values, err);
    if (code == MN_OK && mn_first_non_finite(values, count) < count)
        code = mn_fail(err, MN_EINVAL, "a value is NaN or infinite");
    if (!target.values) mn_pages_free(values, count * sizeof *values);
    return code;
}

static int read_blob(void *context, size_t index, struct mn_blob_target target,
                     struct mn_error *err) {
    const struct group *group = context;
    char *name = mn_format("%s/%zu", group->path, index);
    int code = read_values(group->file, name, target, err);
    free(name);
    return code;
}

/* A slash in a layer's name makes groups within groups. */
static int read_layers(struct mn_hdf5_file *file, const char *path, int depth,
                       struct mn_model_loader *loader, struct mn_error *err) {
    struct group group = {.file = file, .path = path};
    int code = mn_hdf5_list(file, path, &group.names, &group.count, err);
    size_t blob_count = 0;
    for (size_t i = 0; i < group.count && code == MN_OK; i++) {
        char *inner = mn_format("%s/%s", path, group.names[i]);
        struct mn_shape shape;
        if (depth > 0 && mn_hdf5_shape(file, inner, &shape, err) == MN_OK)
            blob_count++;
        else if (depth < DEEPEST_GROUP)
            code = read_layers(file, inner, depth + 1, loader, err);
        free(inner);
    }
    if (code == MN_OK && blob_count)
        code = mn_model_offer_own_blobs(loader, strchr(path, '/') + 1, blob_count, read_blob,
                                        &group, err);
    release_names(&group);
    return code;
}

int mn_hdf5_model_read(const char *path, struct mn_model_loader *loader, struct mn_error *err) {
    struct mn_hdf5_file *file;
    MN_TRY(mn_hdf5_open(path, &file, err));
    int code = mn_hdf5_has(file, "learned_net")
                   ? mn_fail(err, MN_EINVAL, "it is a solver state; it goes with --snapshot")
                   : read_layers(file, "data", 0, loader, err);
    mn_hdf5_free(file);
    return code;
}

static int read_state(struct group *history, const struct mn_history_loader *loader,
                      struct mn_solver_state *state, struct mn_error *err) {
    struct mn_hdf5_file *file = history->file;
    int32_t iteration;
    if (!mn_hdf5_has(file, "iter"))
        return mn_fail(err, MN_EINVAL, "it is not a solver state; a model goes with --weights");
    MN_TRY(mn_hdf5_read_integer(file, "iter", &iteration, err));
    state->iteration = iteration;
    MN_TRY(mn_hdf5_read_integer(file, "current_step", &state->current_step, err));
    MN_TRY(mn_hdf5_read_text(file, "learned_net", &state->model_path, err));
    MN_TRY(mn_hdf5_list(file, history->path, &history->names, &history->count, err));
    return mn_history_offer(loader, history->count, read_blob, history, err);
}

int mn_hdf5_state_read(const char *path, const struct mn_history_loader *loader,
                       struct mn_solver_state *state, struct mn_error *err) {
    struct group history = {.path = "history"};
    MN_TRY(mn_hdf5_open(path, &history.file, err));
    int code = read_state(&history, loader, state, err);
    release_names(&history);
    mn_hdf5_free(history.file);
    return code;
}
