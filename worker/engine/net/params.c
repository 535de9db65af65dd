#include "worker/engine/net/params.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/caffe/name_index.h"
#include "worker/engine/net/filler.h"
#include "worker/engine/net/net.h"

/* Keeps the fillers' draws apart from the layers' and the feeds'. */
static const uint64_t FILLER_STREAM = 0x66696c6c;

/* What the planner knows of a parameter, beyond its struct mn_param. */
struct origin {
    bool has_lr_mult, has_decay_mult;
    struct mn_filler filler;
    const Caffe__BlobProto *values; /* from the net's file; they replace the filler */
};

/* The first three arrays have one entry for each parameter. */
struct mn_params {
    struct mn_param *items;
    struct origin *origins;
    struct mn_param_buffers *buffers;
    struct mn_param_owner *owners; /* one for each layer */
    struct mn_param_table table;
    struct mn_name_index shared_names;
};

struct mn_params *mn_params_new(const Caffe__NetParameter *description) {
    struct mn_params *params = mn_alloc(1, sizeof *params);
    params->owners = mn_alloc(description->n_layer, sizeof *params->owners);
    for (size_t i = 0; i < description->n_layer; i++)
        params->owners[i].layer = description->layer[i];
    params->table = (struct mn_param_table){.net_name = description->name ? description->name : "",
                                            .owner_count = description->n_layer,
                                            .owners = params->owners};
    return params;
}

static struct mn_param_owner *owner_of(const struct mn_layer *layer) {
    return &layer->params->owners[layer->graph->layer];
}

static bool is_embedding(const struct mn_layer *layer) {
    return owner_of(layer)->blob_count == 0 && strcmp(layer->spec->type, "Embed") == 0;
}

static bool is_named_table(const struct mn_layer *layer) {
    const struct mn_net_config *config = layer->config;
    for (size_t i = 0; is_embedding(layer) && i < config->table_count; i++)
        if (strcmp(config->tables[i], layer->spec->name) == 0) return true;
    return false;
}

static size_t add_param(struct mn_layer *layer, struct mn_shape shape, const char *shared_name) {
    struct mn_params *params = layer->params;
    size_t index = params->table.param_count++, count = mn_room_for(index + 1);
    params->table.params = params->items = mn_resize(params->items, count, sizeof *params->items);
    params->origins = mn_resize(params->origins, count, sizeof *params->origins);
    params->buffers = mn_resize(params->buffers, count, sizeof *params->buffers);
    params->items[index] = (struct mn_param){.layer = layer->spec->name,
                                             .index = owner_of(layer)->blob_count,
                                             .shape = shape,
                                             .lr_mult = 1,
                                             .decay_mult = 1,
                                             .keep = 1,
                                             .is_table = is_named_table(layer)};
    if (params->items[index].is_table) shape = MN_SHAPE(1); /* no op uses these buffers */
    params->origins[index] = (struct origin){0};
    if (shared_name) mn_name_index_set(&params->shared_names, shared_name, index);
    struct mn_param_buffers *buffers = &params->buffers[index];
    buffers->weights = mn_new_buffer(layer->graph, MN_BUFFER_WEIGHTS, mn_tensor_row_major(&shape));
    buffers->gradient =
        mn_new_buffer(layer->graph, MN_BUFFER_GRADIENT, mn_tensor_row_major(&shape));
    mn_buffer_of(layer->graph, &buffers->weights)->index = index;
    mn_buffer_of(layer->graph, &buffers->gradient)->index = index;
    return index;
}

static int check_sharing(const Caffe__ParamSpec *spec, const struct mn_param *param,
                         const struct mn_shape *shape, struct mn_error *err) {
    bool fits = spec->share_mode == CAFFE__PARAM_SPEC__DIM_CHECK_MODE__PERMISSIVE
                    ? mn_shape_count(shape) == mn_shape_count(&param->shape)
                    : mn_shape_equal(shape, &param->shape);
    if (fits) return MN_OK;
    return mn_fail(err, MN_EINVAL, "cannot share \"%s\": it is %s here, but %s in layer \"%s\"",
                   spec->name, mn_shape_text(shape).text, mn_shape_text(&param->shape).text,
                   param->layer);
}

/* A multiplier that any sharer gives holds for all. */
static int set_multiplier(const char *field, float value, float *multiplier, bool *is_set,
                          struct mn_error *err) {
    if (!isfinite(value)) return mn_fail(err, MN_EINVAL, "%s must be finite", field);
    if (*is_set && *multiplier != value)
        return mn_fail(err, MN_EINVAL, "%s is %g here, but %g in a layer that shares the blob",
                       field, value, *multiplier);
    *multiplier = value;
    *is_set = true;
    return MN_OK;
}

static int read_values(const Caffe__BlobProto *blob, const struct mn_shape *shape,
                       struct origin *origin, struct mn_error *err) {
    size_t count = blob->n_double_data ? blob->n_double_data : blob->n_data;
    if (count != mn_shape_count(shape))
        return mn_fail(err, MN_EINVAL, "one of its `blobs` has %zu values, but needs shape %s",
                       count, mn_shape_text(shape).text);
    origin->values = blob;
    return MN_OK;
}

int mn_layer_param(struct mn_layer *layer, struct mn_shape shape,
                   const Caffe__FillerParameter *filler, float fallback, struct mn_tensor *out,
                   struct mn_error *err) {
    static const Caffe__ParamSpec unspecified = CAFFE__PARAM_SPEC__INIT;
    struct mn_params *params = layer->params;
    struct mn_param_owner *owner = owner_of(layer);
    size_t blob = owner->blob_count, index;
    const Caffe__ParamSpec *spec =
        blob < layer->spec->n_param ? layer->spec->param[blob] : &unspecified;
    const char *name = spec->name && *spec->name ? spec->name : NULL;
    struct mn_filler resolved;
    MN_TRY(mn_check_size(&shape, err));
    MN_TRY(mn_filler_resolve(filler, fallback, &shape, &resolved, err));
    if (name && mn_name_index_find(&params->shared_names, name, &index)) {
        MN_TRY(check_sharing(spec, &params->items[index], &shape, err));
        const struct mn_param *shared = &params->items[index];
        if (shared->is_table && !(is_embedding(layer) && mn_shape_equal(&shape, &shared->shape)))
            return mn_fail(err, MN_EINVAL,
                           "cannot share \"%s\": it is a table, which only Embed layers of the "
                           "same size can read",
                           name);
    } else {
        index = add_param(layer, shape, name);
        params->origins[index].filler = resolved;
        if (blob < layer->spec->n_blobs)
            MN_TRY(read_values(layer->spec->blobs[blob], &shape, &params->origins[index], err));
    }
    struct mn_param *param = &params->items[index];
    struct origin *origin = &params->origins[index];
    if (spec->has_lr_mult)
        MN_TRY(
            set_multiplier("lr_mult", spec->lr_mult, &param->lr_mult, &origin->has_lr_mult, err));
    if (spec->has_decay_mult)
        MN_TRY(set_multiplier("decay_mult", spec->decay_mult, &param->decay_mult,
                              &origin->has_decay_mult, err));

    size_t *indexes = mn_resize((void *)owner->params, blob + 1, sizeof *indexes);
    struct mn_shape *shapes = mn_resize((void *)owner->shapes, blob + 1, sizeof *shapes);
    indexes[blob] = index, shapes[blob] = shape;
    *owner = (struct mn_param_owner){owner->layer, blob + 1, indexes, shapes};
    *out = mn_reinterpret(params->buffers[index].weights, shape);
    return MN_OK;
}

int mn_layer_statistic(struct mn_layer *layer, struct mn_shape shape, struct mn_tensor *out,
                       struct mn_error *err) {
    MN_TRY(mn_layer_param(layer, shape, NULL, 0, out, err));
    const struct mn_param_owner *owner = owner_of(layer);
    size_t index = owner->params[owner->blob_count - 1];
    struct mn_param *param = &layer->params->items[index];
    struct origin *origin = &layer->params->origins[index];
    if (origin->has_lr_mult && param->lr_mult != 0)
        return mn_fail(err, MN_EINVAL, "its blobs are statistics, so their lr_mult must be 0");
    origin->has_lr_mult = true;
    param->lr_mult = 0;
    *out = mn_detach(*out);
    return MN_OK;
}

void mn_layer_update_statistic(struct mn_layer *layer, struct mn_tensor statistic, float keep,
                               struct mn_term *term) {
    if (mn_graph_failed(layer->graph)) return;
    size_t index = mn_buffer_of(layer->graph, &statistic)->index;
    struct mn_param *param = &layer->params->items[index];
    struct mn_tensor contribution =
        mn_reinterpret(layer->params->buffers[index].gradient, statistic.shape);
    /* Layers that share the blob update it one after another. */
    if (param->is_statistic)
        term = mn_add(term, mn_times(mn_read(layer->graph, contribution), keep));
    param->is_statistic = true;
    param->keep *= keep;
    mn_buffer_of(layer->graph, &contribution)->keep = param->keep;
    if (layer->config->backward) mn_store(contribution, term);
}

int mn_params_check_layer(const struct mn_layer *layer, struct mn_error *err) {
    size_t count = owner_of(layer)->blob_count;
    if (layer->spec->n_param > count)
        return mn_fail(err, MN_EINVAL, "it has %zu `param` entries, but only %zu blobs",
                       layer->spec->n_param, count);
    if (layer->spec->n_blobs && layer->spec->n_blobs != count)
        return mn_fail(err, MN_EINVAL, "it lists %zu `blobs`, but needs %zu", layer->spec->n_blobs,
                       count);
    return MN_OK;
}

void mn_params_free(struct mn_params *params) {
    for (size_t i = 0; i < params->table.owner_count; i++) {
        free((void *)params->owners[i].params);
        free((void *)params->owners[i].shapes);
    }
    mn_name_index_clear(&params->shared_names);
    free(params->owners);
    free(params->items);
    free(params->origins);
    free(params->buffers);
    free(params);
}

const struct mn_param_table *mn_params_table(const struct mn_params *params) {
    return &params->table;
}

struct mn_param_buffers mn_params_buffers(const struct mn_params *params, size_t param) {
    return params->buffers[param];
}

void mn_params_fill(const struct mn_params *params, uint64_t seed, float *const *values) {
    uint64_t key = mn_random_key(seed, FILLER_STREAM);
    for (size_t i = 0; i < params->table.param_count; i++) {
        const struct origin *origin = &params->origins[i];
        const struct mn_shape *shape = &params->items[i].shape;
        const Caffe__BlobProto *blob = origin->values;
        if (!values[i]) continue;
        if (!blob) mn_filler_fill(&origin->filler, shape, mn_random_key(key, i), values[i]);
        for (size_t j = 0, count = blob ? mn_shape_count(shape) : 0; j < count; j++)
            values[i][j] = blob->n_double_data ? (float)blob->double_data[j] : blob->data[j];
    }
}
