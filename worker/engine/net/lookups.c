#include "worker/engine/net/lookups.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

struct layer_lookup {
    size_t layer, param, count;
    struct mn_param_buffers buffers;
    uint32_t indexes; /* an output buffer of the index net */
    uint64_t *ids;
    float *rows;
};

struct mn_lookups {
    const struct mn_param_table *params;
    const struct mn_graph *graph;
    struct layer_lookup *items;
    size_t count;
};

struct mn_lookups *mn_lookups_new(const struct mn_params *params, const struct mn_graph *graph) {
    return mn_copy_bytes(&(struct mn_lookups){mn_params_table(params), .graph = graph},
                         sizeof(struct mn_lookups));
}

void mn_lookups_free(struct mn_lookups *lookups) {
    for (size_t i = 0; i < lookups->count; i++) {
        free(lookups->items[i].ids);
        free(lookups->items[i].rows);
    }
    free(lookups->items);
    free(lookups);
}

size_t mn_lookups_count(const struct mn_lookups *lookups) {
    return lookups->count;
}

bool mn_layer_has_table(const struct mn_layer *layer) {
    const struct mn_param_table *table = layer->lookups->params;
    return table->params[table->owners[layer->graph->layer].params[0]].is_table;
}

struct mn_tensor mn_layer_look_up(struct mn_layer *layer, struct mn_shape shape) {
    struct mn_graph *graph = layer->graph;
    struct mn_lookups *lookups = layer->lookups;
    struct layer_lookup lookup = {
        .layer = graph->layer,
        .param = lookups->params->owners[graph->layer].params[0],
        .count = (size_t)shape.dims[0],
        .buffers.weights = mn_new_buffer(graph, MN_BUFFER_INPUT, mn_tensor_row_major(&shape)),
    };
    if (layer->config->backward) {
        lookup.buffers.gradient =
            mn_new_buffer(graph, MN_BUFFER_OUTPUT, mn_tensor_row_major(&shape));
        mn_store(lookup.buffers.gradient, mn_number(graph, 0)); /* if the loss never reaches it */
    }
    MN_APPEND(lookups->items, lookups->count, lookup);
    return lookup.buffers.weights;
}

struct mn_param_buffers mn_lookups_buffers(const struct mn_lookups *lookups, size_t index) {
    const struct layer_lookup *lookup = &lookups->items[index];
    struct mn_param_buffers buffers = lookup->buffers;
    buffers.is_learned =
        buffers.gradient.buffer && lookups->params->params[lookup->param].lr_mult != 0;
    return buffers;
}

static struct layer_lookup *lookup_of(const struct mn_lookups *lookups, size_t layer) {
    for (size_t i = 0; i < lookups->count; i++)
        if (lookups->items[i].layer == layer) return &lookups->items[i];
    return NULL;
}

bool mn_lookups_include(const struct mn_lookups *lookups, size_t layer) {
    return lookup_of(lookups, layer) != NULL;
}

static bool writes(const Caffe__LayerParameter *layer, const char *blob) {
    for (size_t i = 0; i < layer->n_top; i++)
        if (strcmp(layer->top[i], blob) == 0) return true;
    return false;
}

int mn_lookups_find_index_layers(const struct mn_lookups *lookups, const struct mn_net_spec *spec,
                                 bool *is_needed, struct mn_error *err) {
    Caffe__LayerParameter *const *layers = mn_net_spec_net(spec)->layer;
    for (size_t i = mn_net_spec_net(spec)->n_layer; i-- > 0;) {
        if (is_needed[i] && lookups->params->owners[i].blob_count) {
            mn_error_set(err, MN_EINVAL,
                         "it has weights, so a table's indexes cannot depend on it");
            return mn_layer_blame(spec, i, err);
        }
        for (size_t j = 0; (is_needed[i] || lookup_of(lookups, i)) && j < layers[i]->n_bottom;
             j++) {
            size_t maker = i - 1;
            while (!writes(layers[maker], layers[i]->bottom[j])) maker--;
            is_needed[maker] = true;
        }
    }
    return MN_OK;
}

void mn_lookups_keep_indexes(struct mn_lookups *lookups, size_t layer, struct mn_graph *index_graph,
                             struct mn_tensor indexes) {
    lookup_of(lookups, layer)->indexes = mn_new_output(index_graph, indexes).buffer;
}

int mn_lookups_prepare(struct mn_lookups *lookups, const void **inputs, struct mn_error *err) {
    for (size_t i = 0; i < lookups->count; i++) {
        struct layer_lookup *lookup = &lookups->items[i];
        lookup->ids = calloc(lookup->count, sizeof *lookup->ids);
        lookup->rows = calloc(mn_shape_count(&lookup->buffers.weights.shape), sizeof(float));
        if (!lookup->ids || !lookup->rows)
            return mn_fail(err, MN_ENOMEM, "out of memory for a batch of a table's rows");
        inputs[mn_buffer_of(lookups->graph, &lookup->buffers.weights)->index] = lookup->rows;
    }
    return MN_OK;
}

/* An index that is out of range fetches row 0, and the pass itself then reports it. */
void mn_lookups_read_indexes(struct mn_lookups *lookups, const struct mn_program *index_program) {
    for (size_t i = 0; i < lookups->count; i++) {
        struct layer_lookup *lookup = &lookups->items[i];
        const float *indexes = index_program->buffers[lookup->indexes].host;
        double limit = (double)lookups->params->params[lookup->param].shape.dims[0];
        for (size_t j = 0; j < lookup->count; j++)
            lookup->ids[j] = indexes[j] >= 0 && indexes[j] < limit ? (uint64_t)indexes[j] : 0;
    }
}

struct mn_lookup mn_lookups_get(const struct mn_lookups *lookups, size_t index) {
    const struct layer_lookup *lookup = &lookups->items[index];
    bool is_learned = mn_lookups_buffers(lookups, index).is_learned;
    return (struct mn_lookup){
        lookup->param, lookup->count, lookup->ids, lookup->rows,
        is_learned ? mn_buffer_of(lookups->graph, &lookup->buffers.gradient)->host : NULL};
}
