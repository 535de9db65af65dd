/* Matches the blobs of a stored model or solver state to a net's parameters. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/cache.h"
#include "lib/storage/url.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/mapped_file.h"
#include "worker/engine/caffe/model_reader.h"

enum { NAMES_SHOWN = 8 };

struct name_list {
    char text[NAMES_SHOWN * 48];
    size_t count;
};

struct mn_model_loader {
    const struct mn_param_table *table;
    float *const *values;
    bool *loaded;            /* by parameter, over all the files */
    bool *matched;           /* by layer, in this file */
    size_t match_count;      /* in this file */
    struct name_list unused; /* stored layers with blobs that the net lacks */
};

struct mn_history_loader {
    const struct mn_param_table *table;
    size_t history_count;
    float *const *history;
};

static void list_name(struct name_list *list, const char *name) {
    size_t used = strlen(list->text);
    if (list->count++ <= NAMES_SHOWN)
        snprintf(list->text + used, sizeof list->text - used, "%s%.40s", used ? ", " : "",
                 list->count > NAMES_SHOWN ? "..." : name);
}

int mn_blob_refuse_shape(const struct mn_shape *stored, const struct mn_shape *wanted,
                         struct mn_error *err) {
    return mn_fail(err, MN_EINVAL, "its shape is %s in the file, but %s in the net",
                   mn_shape_text(stored).text, mn_shape_text(wanted).text);
}

/* Layers may share a name; they then pair up in order. */
static const struct mn_param_owner *match_layer(struct mn_model_loader *loader, const char *name,
                                                size_t blob_count) {
    const struct mn_param_owner *owners = loader->table->owners, *found = NULL;
    for (size_t i = 0; i < loader->table->owner_count; i++) {
        if (loader->matched[i] || strcmp(owners[i].layer->name, name) != 0) continue;
        if (!found) found = &owners[i];
        if (owners[i].blob_count != blob_count) continue;
        loader->matched[i] = true;
        return &owners[i];
    }
    return found;
}

int mn_model_offer_layer(struct mn_model_loader *loader, const char *name, size_t blob_count,
                         mn_blob_reader *read, void *layer, struct mn_error *err) {
    const struct mn_param_owner *owner = match_layer(loader, name, blob_count);
    if (!owner && blob_count) list_name(&loader->unused, name);
    if (!owner) return MN_OK;
    if (owner->blob_count != blob_count)
        return mn_fail(err, MN_EINVAL,
                       "layer \"%s\" has %zu blob(s) in the file, but %zu in the net; to start it "
                       "from its fillers, rename it",
                       name, blob_count, owner->blob_count);
    loader->match_count += blob_count > 0;
    for (size_t i = 0; i < blob_count; i++) {
        size_t param = owner->params[i];
        struct mn_blob_target target = {&owner->shapes[i],
                                        loader->values ? loader->values[param] : NULL};
        int code = read(layer, i, target, err);
        if (code == MN_BLOB_ABSENT) continue;
        if (code != MN_OK) return mn_error_prefix(err, "layer \"%s\", blob %zu", name, i);
        loader->loaded[param] = true;
    }
    return MN_OK;
}

int mn_model_offer_own_blobs(struct mn_model_loader *loader, const char *name, size_t blob_count,
                             mn_blob_reader *read, void *layer, struct mn_error *err) {
    const struct mn_param_table *table = loader->table;
    for (size_t i = 0; i < table->owner_count; i++) {
        const struct mn_param_owner *owner = &table->owners[i];
        if (strcmp(owner->layer->name, name) != 0) continue;
        for (size_t blob = 0; blob < owner->blob_count && blob_count < owner->blob_count; blob++)
            blob_count += strcmp(table->params[owner->params[blob]].layer, name) != 0;
    }
    return mn_model_offer_layer(loader, name, blob_count, read, layer, err);
}

static int read_model(struct mn_model_loader *loader, const char *path, struct mn_bytes bytes,
                      struct mn_error *err) {
    memset(loader->matched, 0, loader->table->owner_count * sizeof *loader->matched);
    loader->match_count = 0;
    bool is_hdf5 = mn_file_kind_of_bytes(bytes) == MN_FILE_HDF5;
    int code =
        is_hdf5 ? mn_hdf5_model_read(path, loader, err) : mn_binary_model_read(bytes, loader, err);
    if (code == MN_OK && !loader->match_count && loader->table->param_count)
        code =
            mn_fail(err, MN_EINVAL, "it has weights for no layer of this net; it has them for: %s",
                    loader->unused.count ? loader->unused.text : "none");
    if (code == MN_OK) return MN_OK;
    mn_error_prefix(err, "%s", path);
    return is_hdf5 ? code : mn_file_kind_explain(path, MN_FILE_MODEL, err);
}

static int load_path(struct mn_model_loader *loader, const char *path, struct mn_error *err) {
    struct mn_mapped_file file;
    if (mn_mapped_file_open(path, &file, err))
        return mn_file_kind_explain(path, MN_FILE_MODEL, err);
    int code = read_model(loader, path, file.bytes, err);
    mn_mapped_file_close(&file);
    return code;
}

static int load_file(struct mn_model_loader *loader, const char *location, struct mn_error *err) {
    char *path;
    MN_TRY(mn_cache_localize(location, &path, NULL, err));
    int code = load_path(loader, path, err);
    free(path);
    return code == MN_OK ? MN_OK : mn_cache_explain(err);
}

/* A comma between a URL's hosts, or in its query, divides nothing unless another URL follows. */
static size_t measure_location(const char *list) {
    const char *end = list + strcspn(list, ","), *slashes = strstr(list, "://");
    if (!slashes || slashes > end) return (size_t)(end - list);
    end = slashes + 3 + strcspn(slashes + 3, "/");
    end += strcspn(end, ",?");
    if (*end == '?')
        while (*end && (*end != ',' || !mn_url_is_remote(end + 1))) end++;
    return (size_t)(end - list);
}

static int load_files(struct mn_model_loader *loader, const char *paths, struct mn_error *err) {
    /* A comma may be part of one file's name. */
    if (!paths[strspn(paths, ",")] || access(paths, F_OK) == 0)
        return load_file(loader, paths, err);
    int code = MN_OK;
    while (code == MN_OK && *(paths += strspn(paths, ","))) {
        char *location = mn_format("%.*s", (int)measure_location(paths), paths);
        code = load_file(loader, location, err);
        paths += strlen(location);
        free(location);
    }
    return code;
}

static char *report_of(const struct mn_model_loader *loader) {
    struct name_list filled = {0}, left = {0};
    for (size_t i = 0; i < loader->table->owner_count; i++) {
        const struct mn_param_owner *owner = &loader->table->owners[i];
        if (owner->blob_count)
            list_name(loader->loaded[owner->params[0]] ? &filled : &left, owner->layer->name);
    }
    const struct name_list *lists[] = {&filled, &loader->unused, &left};
    static const char *const titles[] = {"layers loaded", "; skipped", "; left at their fillers"};
    char text[MN_COUNT(lists) * (sizeof filled.text + 64)] = "";
    for (size_t i = 0, used = 0; i < MN_COUNT(lists); i++)
        if (lists[i]->count || i == 0)
            used += (size_t)snprintf(text + used, sizeof text - used, "%s: %zu (%s)", titles[i],
                                     lists[i]->count, lists[i]->text);
    mn_make_printable(text);
    return mn_copy_text(text);
}

static int load(const char *paths, const struct mn_param_table *table, float *const *values,
                bool *loaded, char **report, struct mn_error *err) {
    struct mn_model_loader loader = {.table = table,
                                     .values = values,
                                     .loaded = mn_alloc(table->param_count, sizeof(bool)),
                                     .matched = mn_alloc(table->owner_count, sizeof(bool))};
    int code = load_files(&loader, paths, err);
    for (size_t i = 0; loaded && i < table->param_count; i++)
        if (loader.loaded[i]) loaded[i] = true;
    if (report) *report = code == MN_OK ? report_of(&loader) : NULL;
    free(loader.loaded);
    free(loader.matched);
    return code;
}

int mn_model_load(const char *paths, const struct mn_param_table *table, float *const *values,
                  bool *loaded, struct mn_error *err) {
    return load(paths, table, values, loaded, NULL, err);
}

int mn_model_survey(const char *paths, const struct mn_param_table *table, char **report,
                    struct mn_error *err) {
    return load(paths, table, NULL, NULL, report, err);
}

int mn_history_offer(const struct mn_history_loader *loader, size_t blob_count,
                     mn_blob_reader *read, void *history, struct mn_error *err) {
    size_t param_count = loader->table->param_count;
    if (blob_count != loader->history_count * param_count)
        return mn_fail(err, MN_EINVAL,
                       "it has %zu history blobs, but this net and solver type need %zu; to take "
                       "only the weights, pass the .caffemodel with --weights",
                       blob_count, loader->history_count * param_count);
    for (size_t i = 0; i < blob_count; i++) {
        const struct mn_param *param = &loader->table->params[i % param_count];
        struct mn_blob_target target = {&param->shape, loader->history ? loader->history[i] : NULL};
        int code = read(history, i, target, err);
        if (code == MN_BLOB_ABSENT) code = mn_fail(err, MN_EINVAL, "it is missing");
        if (code != MN_OK)
            return mn_error_prefix(err, "the history of layer \"%s\", blob %zu", param->layer,
                                   param->index);
    }
    return MN_OK;
}

/* The last choice finds a pair of files that was moved together. */
static int find_model(const char *state_path, char **model_path, struct mn_error *err) {
    char *written = *model_path;
    if (mn_url_is_remote(state_path)) {
        *model_path = mn_url_beside(state_path, mn_path_name(written));
        free(written);
        return MN_OK;
    }
    char *folder = mn_path_folder(state_path);
    *model_path = mn_path_resolve(written, state_path);
    if (access(*model_path, F_OK) != 0) {
        free(*model_path);
        *model_path = mn_format("%s/%s", folder, mn_path_name(written));
    }
    int code =
        access(*model_path, F_OK) == 0
            ? MN_OK
            : mn_fail(err, MN_EINVAL, "its weights are in %s, which is neither there nor in %s",
                      written, folder);
    free(folder);
    free(written);
    return code;
}

static int check_state(const char *path, struct mn_solver_state *state, struct mn_error *err) {
    if (state->iteration < 0 || state->current_step < 0)
        return mn_fail(err, MN_EINVAL, "its iteration or current_step is negative");
    if (!state->model_path || !*state->model_path)
        return mn_fail(err, MN_EINVAL, "it names no .caffemodel");
    return find_model(path, &state->model_path, err);
}

static int load_state(const char *path, const char *origin, const struct mn_history_loader *loader,
                      struct mn_solver_state *state, struct mn_error *err) {
    struct mn_mapped_file file;
    if (mn_mapped_file_open(path, &file, err))
        return mn_file_kind_explain(path, MN_FILE_STATE, err);
    bool is_hdf5 = mn_file_kind_of_bytes(file.bytes) == MN_FILE_HDF5;
    int code = is_hdf5 ? mn_hdf5_state_read(path, loader, state, err)
                       : mn_binary_state_read(file.bytes, loader, state, err);
    mn_mapped_file_close(&file);
    if (code == MN_OK) code = check_state(origin, state, err);
    if (code == MN_OK) return MN_OK;
    free(state->model_path);
    state->model_path = NULL;
    mn_error_prefix(err, "%s", path);
    return is_hdf5 ? code : mn_file_kind_explain(path, MN_FILE_STATE, err);
}

int mn_solver_state_load(const char *path, const struct mn_param_table *table, size_t history_count,
                         float *const *history, struct mn_solver_state *state,
                         struct mn_error *err) {
    struct mn_history_loader loader = {table, history_count, history};
    char *file;
    *state = (struct mn_solver_state){0};
    MN_TRY(mn_cache_localize(path, &file, NULL, err));
    int code = load_state(file, mn_url_is_remote(path) ? path : file, &loader, state, err);
    free(file);
    return code == MN_OK ? MN_OK : mn_cache_explain(err);
}
