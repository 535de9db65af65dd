/* Matches the blobs of a stored model or solver state to a net's parameters. The two formats that
 * offer those blobs, binary protobuf and HDF5, follow; their errors do not name the file. */
#include "worker/engine/caffe/model_file.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/cache.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"
#include "proto/message.h"
#include "worker/engine/caffe/blob.h"
#include "worker/engine/caffe/document.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/hdf5_file.h"
#include "worker/engine/caffe/mapped_file.h"

/* Where one stored blob belongs. */
struct blob_target {
    const struct mn_shape *shape;
    float *values; /* NULL to check only */
};

/* A format hands over stored blobs in order, through this. It may return BLOB_ABSENT for one
 * that is stored under the layer that it is shared with. */
enum { BLOB_ABSENT = -1 };
typedef int blob_reader(void *layer, size_t index, struct blob_target target, struct mn_error *err);

enum { NAMES_SHOWN = 8 };

struct name_list {
    char text[NAMES_SHOWN * 48];
    size_t count;
};

struct model_loader {
    const struct mn_param_table *table;
    float *const *values;
    bool *loaded;            /* by parameter, over all the files */
    bool *matched;           /* by layer, in this file */
    size_t match_count;      /* in this file */
    struct name_list unused; /* stored layers with blobs that the net lacks */
};

struct history_loader {
    const struct mn_param_table *table;
    size_t history_count;
    float *const *history;
    struct mn_solver_state *state;
};

static void list_name(struct name_list *list, const char *name) {
    size_t used = strlen(list->text);
    if (list->count++ <= NAMES_SHOWN)
        snprintf(list->text + used, sizeof list->text - used, "%s%.40s", used ? ", " : "",
                 list->count > NAMES_SHOWN ? "..." : name);
}

static int blob_refuse_shape(const struct mn_shape *stored, const struct mn_shape *wanted,
                             struct mn_error *err) {
    return mn_fail(err, MN_EINVAL, "its shape is %s in the file, but %s in the net",
                   mn_shape_text(stored).text, mn_shape_text(wanted).text);
}

/* Layers may share a name; they then pair up in order. */
static const struct mn_param_owner *match_layer(struct model_loader *loader, const char *name,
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

/* Called by a format for each layer in the file. */
static int model_offer_layer(struct model_loader *loader, const char *name, size_t blob_count,
                             blob_reader *read, void *layer, struct mn_error *err) {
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
        struct blob_target target = {&owner->shapes[i],
                                     loader->values ? loader->values[param] : NULL};
        int code = read(layer, i, target, err);
        if (code == BLOB_ABSENT) continue;
        if (code != MN_OK) return mn_error_prefix(err, "layer \"%s\", blob %zu", name, i);
        loader->loaded[param] = true;
    }
    return MN_OK;
}

/* The same for a format that leaves out the blobs that a layer shares with an earlier one. */
static int model_offer_own_blobs(struct model_loader *loader, const char *name, size_t blob_count,
                                 blob_reader *read, void *layer, struct mn_error *err) {
    const struct mn_param_table *table = loader->table;
    for (size_t i = 0; i < table->owner_count; i++) {
        const struct mn_param_owner *owner = &table->owners[i];
        if (strcmp(owner->layer->name, name) != 0) continue;
        for (size_t blob = 0; blob < owner->blob_count && blob_count < owner->blob_count; blob++)
            blob_count += strcmp(table->params[owner->params[blob]].layer, name) != 0;
    }
    return model_offer_layer(loader, name, blob_count, read, layer, err);
}

/* Called by a format once it has counted a solver state's history. */
static int history_offer(const struct history_loader *loader, size_t blob_count, blob_reader *read,
                         void *history, struct mn_error *err) {
    size_t param_count = loader->table->param_count;
    if (blob_count != loader->history_count * param_count)
        return mn_fail(err, MN_EINVAL,
                       "it has %zu history blobs, but this net and solver type need %zu; to take "
                       "only the weights, pass the .caffemodel with --weights",
                       blob_count, loader->history_count * param_count);
    for (size_t i = 0; i < blob_count; i++) {
        const struct mn_param *param = &loader->table->params[i % param_count];
        struct blob_target target = {&param->shape, loader->history ? loader->history[i] : NULL};
        int code = read(history, i, target, err);
        if (code == BLOB_ABSENT) code = mn_fail(err, MN_EINVAL, "it is missing");
        if (code != MN_OK)
            return mn_error_prefix(err, "the history of layer \"%s\", blob %zu", param->layer,
                                   param->index);
    }
    return MN_OK;
}

/* Models and solver states as binary protobuf. They are written field by field from the caller's
 * values: each size is worked out by a dry run with no stream. */

enum { NET_NAME = 1, NET_V1_LAYERS = 2, NET_LAYER = 100 };
enum { LAYER_NAME = 1, LAYER_BLOBS = 7, V1_V0_LAYER = 1, V1_NAME = 4, V1_BLOBS = 6, V0_BLOBS = 50 };
enum { STATE_ITERATION = 1, STATE_MODEL, STATE_HISTORY, STATE_CURRENT_STEP };

/* Room in a solver state for the path of its model, and its counters. */
enum { STATE_HEADER_BYTES = 8192 };

/* The blobs of one message that are still to be read. */
struct blob_run {
    struct mn_bytes rest;
    uint32_t tag;
};

static int read_next_blob(void *context, size_t index, struct blob_target target,
                          struct mn_error *err) {
    (void)index;
    struct blob_run *run = context;
    struct mn_binary_field field = {0};
    while (mn_binary_next(&run->rest, &field) && field.tag != run->tag) continue;
    struct mn_stored_blob blob;
    MN_TRY(mn_blob_parse(field.bytes, &blob, err));
    if (!mn_blob_has_shape(&blob, target.shape))
        return blob_refuse_shape(&blob.shape, target.shape, err);
    return mn_blob_read(&blob, target.values, err);
}

static char *copy_string(struct mn_bytes bytes) {
    char *text = mn_alloc(bytes.size + 1, 1);
    return bytes.size ? memcpy(text, bytes.data, bytes.size) : text;
}

static int read_layer(struct model_loader *loader, struct mn_bytes message, uint32_t name_number,
                      uint32_t blobs_number, struct mn_error *err) {
    struct blob_run run = {message, MN_TAG(blobs_number, BYTES)};
    struct mn_bytes name = {0};
    struct mn_binary_field field;
    size_t blob_count = 0;
    while (mn_binary_next(&message, &field)) {
        if (blobs_number == V1_BLOBS && field.tag == MN_TAG(V1_V0_LAYER, BYTES))
            return read_layer(loader, field.bytes, LAYER_NAME, V0_BLOBS, err);
        if (field.tag == MN_TAG(name_number, BYTES)) name = field.bytes;
        blob_count += field.tag == run.tag;
    }
    if (message.size) return mn_fail(err, MN_EINVAL, "the model is damaged");
    char *text = copy_string(name);
    int code = model_offer_layer(loader, text, blob_count, read_next_blob, &run, err);
    free(text);
    return code;
}

static int binary_model_read(struct mn_bytes file, struct model_loader *loader,
                             struct mn_error *err) {
    struct mn_binary_field field;
    bool has_layer = false;
    while (mn_binary_next(&file, &field)) {
        if (field.tag == MN_TAG(NET_LAYER, BYTES))
            MN_TRY(read_layer(loader, field.bytes, LAYER_NAME, LAYER_BLOBS, err));
        else if (field.tag == MN_TAG(NET_V1_LAYERS, BYTES))
            MN_TRY(read_layer(loader, field.bytes, V1_NAME, V1_BLOBS, err));
        else
            continue;
        has_layer = true;
    }
    if (has_layer && !file.size) return MN_OK;
    return mn_fail(err, MN_EINVAL, "it is truncated, damaged or not a .caffemodel");
}

static int binary_state_read(struct mn_bytes file, const struct history_loader *loader,
                             struct mn_error *err) {
    struct blob_run run = {file, MN_TAG(STATE_HISTORY, BYTES)};
    struct mn_bytes model = {0};
    struct mn_binary_field field;
    size_t blob_count = 0;
    bool has_iteration = false;
    while (mn_binary_next(&file, &field)) {
        has_iteration |= field.tag == MN_TAG(STATE_ITERATION, VARINT);
        if (field.tag == MN_TAG(STATE_ITERATION, VARINT))
            loader->state->iteration = (int32_t)field.integer;
        if (field.tag == MN_TAG(STATE_MODEL, BYTES)) model = field.bytes;
        if (field.tag == MN_TAG(STATE_CURRENT_STEP, VARINT))
            loader->state->current_step = (int32_t)field.integer;
        blob_count += field.tag == run.tag;
    }
    if (file.size || !has_iteration)
        return mn_fail(err, MN_EINVAL, "it is truncated, damaged or not a .solverstate");
    loader->state->model_path = copy_string(model);
    return history_offer(loader, blob_count, read_next_blob, &run, err);
}

/* A layer names its data and mean file by URLs, and a model is given to other people. */
static void redact_urls(ProtobufCMessage *message) {
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        for (size_t j = 0; j < mn_field_count(message, field); j++) {
            void *item = mn_field_item(message, field, j);
            if (field->type == PROTOBUF_C_TYPE_MESSAGE) redact_urls(*(void **)item);
            char *written = field->type == PROTOBUF_C_TYPE_STRING ? *(char **)item : NULL;
            if (!written || !strstr(written, ":/")) continue;
            *(char **)item = mn_redact(written);
            free(written);
        }
    }
}

static size_t write_layer_contents(FILE *stream, const struct mn_param_owner *owner,
                                   float *const *values) {
    Caffe__LayerParameter settings = *owner->layer;
    settings.n_blobs = 0;
    Caffe__LayerParameter *shown = mn_message_copy(&settings);
    redact_urls(&shown->base);
    size_t bytes = caffe__layer_parameter__get_packed_size(shown);
    if (stream) {
        uint8_t *packed = mn_alloc(bytes, 1);
        fwrite(packed, 1, caffe__layer_parameter__pack(shown, packed), stream);
        free(packed);
    }
    mn_message_free(shown);
    for (size_t i = 0; i < owner->blob_count; i++)
        bytes += mn_blob_write(stream, LAYER_BLOBS, &owner->shapes[i],
                               stream ? values[owner->params[i]] : NULL);
    return bytes;
}

static size_t write_model(FILE *stream, const struct mn_param_table *table, float *const *values) {
    const char *name = table->net_name ? table->net_name : "";
    size_t bytes = mn_binary_write_bytes(stream, NET_NAME, name, strlen(name));
    for (size_t i = 0; i < table->owner_count; i++) {
        const struct mn_param_owner *owner = &table->owners[i];
        bytes += mn_binary_write_header(stream, NET_LAYER, write_layer_contents(NULL, owner, NULL));
        if (stream) write_layer_contents(stream, owner, values);
    }
    return bytes;
}

static size_t write_history(FILE *stream, const struct mn_param_table *table, size_t history_count,
                            float *const *history) {
    size_t bytes = 0;
    for (size_t i = 0; i < history_count * table->param_count; i++)
        bytes += mn_blob_write(stream, STATE_HISTORY, &table->params[i % table->param_count].shape,
                               stream ? history[i] : NULL);
    return bytes;
}

int mn_model_check_size(const struct mn_param_table *table, size_t history_count,
                        struct mn_error *err) {
    size_t model_bytes = write_model(NULL, table, NULL);
    size_t state_bytes = write_history(NULL, table, history_count, NULL) + STATE_HEADER_BYTES;
    if (MN_MAX(model_bytes, state_bytes) <= INT32_MAX) return MN_OK;
    bool is_model = model_bytes > INT32_MAX;
    return mn_fail(err, MN_EINVAL,
                   "the net's %s would take %.2f GB, and the format ends at 2.14 GB",
                   is_model ? ".caffemodel" : ".solverstate",
                   (double)(is_model ? model_bytes : state_bytes) / 1e9);
}

int mn_model_save(const char *path, const struct mn_param_table *table, float *const *values,
                  struct mn_error *err) {
    struct mn_output output;
    MN_TRY(mn_model_check_size(table, 0, err));
    MN_TRY(mn_output_open(&output, path, 0666, err));
    write_model(output.stream, table, values);
    return mn_output_commit(&output, err);
}

int mn_solver_state_save(const char *path, const struct mn_param_table *table, size_t history_count,
                         float *const *history, const struct mn_solver_state *state,
                         struct mn_error *err) {
    struct mn_output output;
    MN_TRY(mn_model_check_size(table, history_count, err));
    MN_TRY(mn_output_open(&output, path, 0666, err));
    mn_binary_write_integer(output.stream, STATE_ITERATION, state->iteration);
    mn_binary_write_bytes(output.stream, STATE_MODEL, state->model_path, strlen(state->model_path));
    write_history(output.stream, table, history_count, history);
    mn_binary_write_integer(output.stream, STATE_CURRENT_STEP, state->current_step);
    return mn_output_commit(&output, err);
}

/* Reads Caffe's HDF5 snapshots: a model has /data/LAYER/0, 1, ...; a solver state has /history/0,
 * 1, ... and its counters. */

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

static int read_values(struct mn_hdf5_file *file, const char *name, struct blob_target target,
                       struct mn_error *err) {
    struct mn_shape shape;
    if (!mn_hdf5_has(file, name)) return BLOB_ABSENT;
    MN_TRY(mn_hdf5_shape(file, name, &shape, err));
    if (!mn_shape_equal(&shape, target.shape)) return blob_refuse_shape(&shape, target.shape, err);
    size_t count = mn_shape_count(&shape);
    float *values = target.values ? target.values : mn_pages_new(count * sizeof *values, name, err);
    if (!values) return MN_ENOMEM;
    int code = mn_hdf5_read(file, name, 0, (size_t)shape.dims[0], values, err);
    if (code == MN_OK && mn_first_non_finite(values, count) < count)
        code = mn_fail(err, MN_EINVAL, "a value is NaN or infinite");
    if (!target.values) mn_pages_free(values, count * sizeof *values);
    return code;
}

static int read_blob(void *context, size_t index, struct blob_target target, struct mn_error *err) {
    const struct group *group = context;
    char *name = mn_format("%s/%zu", group->path, index);
    int code = read_values(group->file, name, target, err);
    free(name);
    return code;
}

/* A slash in a layer's name makes groups within groups. */
static int read_layers(struct mn_hdf5_file *file, const char *path, int depth,
                       struct model_loader *loader, struct mn_error *err) {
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
        code = model_offer_own_blobs(loader, strchr(path, '/') + 1, blob_count, read_blob, &group,
                                     err);
    release_names(&group);
    return code;
}

static int hdf5_model_read(const char *path, struct model_loader *loader, struct mn_error *err) {
    struct mn_hdf5_file *file;
    MN_TRY(mn_hdf5_open(path, &file, err));
    int code = mn_hdf5_has(file, "learned_net")
                   ? mn_fail(err, MN_EINVAL, "it is a solver state; it goes with --snapshot")
                   : read_layers(file, "data", 0, loader, err);
    mn_hdf5_free(file);
    return code;
}

static int read_state(struct group *history, const struct history_loader *loader,
                      struct mn_error *err) {
    struct mn_hdf5_file *file = history->file;
    int32_t iteration;
    if (!mn_hdf5_has(file, "iter"))
        return mn_fail(err, MN_EINVAL, "it is not a solver state; a model goes with --weights");
    MN_TRY(mn_hdf5_read_integer(file, "iter", &iteration, err));
    loader->state->iteration = iteration;
    MN_TRY(mn_hdf5_read_integer(file, "current_step", &loader->state->current_step, err));
    MN_TRY(mn_hdf5_read_text(file, "learned_net", &loader->state->model_path, err));
    MN_TRY(mn_hdf5_list(file, history->path, &history->names, &history->count, err));
    return history_offer(loader, history->count, read_blob, history, err);
}

static int hdf5_state_read(const char *path, const struct history_loader *loader,
                           struct mn_error *err) {
    struct group history = {.path = "history"};
    MN_TRY(mn_hdf5_open(path, &history.file, err));
    int code = read_state(&history, loader, err);
    release_names(&history);
    mn_hdf5_free(history.file);
    return code;
}

/* Finding the files, and telling their formats. */

static int read_model(struct model_loader *loader, const char *path, struct mn_error *err) {
    struct mn_mapped_file file;
    if (mn_mapped_file_open(path, &file, err))
        return mn_file_kind_explain(path, MN_FILE_MODEL, err);
    memset(loader->matched, 0, loader->table->owner_count * sizeof *loader->matched);
    loader->match_count = 0;
    bool is_hdf5 = mn_file_kind_of_bytes(file.bytes) == MN_FILE_HDF5;
    int code =
        is_hdf5 ? hdf5_model_read(path, loader, err) : binary_model_read(file.bytes, loader, err);
    mn_mapped_file_close(&file);
    if (code == MN_OK && !loader->match_count && loader->table->param_count)
        code =
            mn_fail(err, MN_EINVAL, "it has weights for no layer of this net; it has them for: %s",
                    loader->unused.count ? loader->unused.text : "none");
    if (code == MN_OK) return MN_OK;
    mn_error_prefix(err, "%s", path);
    return is_hdf5 ? code : mn_file_kind_explain(path, MN_FILE_MODEL, err);
}

static int load_file(struct model_loader *loader, const char *location, struct mn_error *err) {
    char *path;
    MN_TRY(mn_cache_localize(location, &path, NULL, err));
    int code = read_model(loader, path, err);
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

static int load_files(struct model_loader *loader, const char *paths, struct mn_error *err) {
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

static char *report_of(const struct model_loader *loader) {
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
    struct model_loader loader = {.table = table,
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

static int load_state(const char *path, const char *origin, const struct history_loader *loader,
                      struct mn_error *err) {
    struct mn_mapped_file file;
    if (mn_mapped_file_open(path, &file, err))
        return mn_file_kind_explain(path, MN_FILE_STATE, err);
    bool is_hdf5 = mn_file_kind_of_bytes(file.bytes) == MN_FILE_HDF5;
    int code =
        is_hdf5 ? hdf5_state_read(path, loader, err) : binary_state_read(file.bytes, loader, err);
    mn_mapped_file_close(&file);
    if (code == MN_OK) code = check_state(origin, loader->state, err);
    if (code == MN_OK) return MN_OK;
    free(loader->state->model_path);
    loader->state->model_path = NULL;
    mn_error_prefix(err, "%s", path);
    return is_hdf5 ? code : mn_file_kind_explain(path, MN_FILE_STATE, err);
}

int mn_solver_state_load(const char *path, const struct mn_param_table *table, size_t history_count,
                         float *const *history, struct mn_solver_state *state,
                         struct mn_error *err) {
    struct history_loader loader = {table, history_count, history, state};
    char *file;
    *state = (struct mn_solver_state){0};
    MN_TRY(mn_cache_localize(path, &file, NULL, err));
    int code = load_state(file, mn_url_is_remote(path) ? path : file, &loader, err);
    free(file);
    return code == MN_OK ? MN_OK : mn_cache_explain(err);
}
