#include "worker/engine/net/lookups.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/net/parts.h"

struct layer_lookup {
    size_t layer, param, count;
    struct mn_param_buffers buffers;
    uint32_t indexes; /* an output buffer of the index net */
    uint64_t *ids;
    float *rows;
};

struct mn_lookups {
    struct layer_lookup *items;
    size_t count;
    struct mn_net *index_net;
    mn_row_fetcher *fetch;
    void *context;
};

void mn_lookups_free(struct mn_lookups *lookups) {
    if (!lookups) return;
    for (size_t i = 0; i < lookups->count; i++) {
        free(lookups->items[i].ids);
        free(lookups->items[i].rows);
    }
    mn_net_free(lookups->index_net);
    free(lookups->items);
    free(lookups);
}

size_t mn_net_lookup_count(const struct mn_net *net) {
    return net->lookups ? net->lookups->count : 0;
}

struct mn_net *mn_lookups_index_net(const struct mn_net *net) {
    return net->lookups ? net->lookups->index_net : NULL;
}

bool mn_layer_has_table(const struct mn_layer *layer) {
    const struct mn_params *params = &layer->net->params;
    return params->items[params->owners[layer->graph->layer].params[0]].is_table;
}

struct mn_tensor mn_layer_look_up(struct mn_layer *layer, struct mn_shape shape) {
    struct mn_net *net = layer->net;
    struct mn_graph *graph = layer->graph;
    if (!net->lookups) net->lookups = mn_alloc(1, sizeof *net->lookups);
    struct mn_lookups *lookups = net->lookups;
    struct layer_lookup lookup = {
        .layer = graph->layer,
        .param = net->params.owners[graph->layer].params[0],
        .count = (size_t)shape.dims[0],
        .buffers.weights = mn_new_buffer(graph, MN_BUFFER_INPUT, mn_tensor_row_major(&shape)),
    };
    if (net->config.backward) {
        lookup.buffers.gradient =
            mn_new_buffer(graph, MN_BUFFER_OUTPUT, mn_tensor_row_major(&shape));
        mn_store(lookup.buffers.gradient, mn_number(graph, 0)); /* if the loss never reaches it */
    }
    lookups->items = mn_resize(lookups->items, lookups->count + 1, sizeof *lookups->items);
    lookups->items[lookups->count++] = lookup;
    return lookup.buffers.weights;
}

struct mn_param_buffers mn_lookups_buffers(const struct mn_net *net, size_t index) {
    const struct layer_lookup *lookup = &net->lookups->items[index];
    struct mn_param_buffers buffers = lookup->buffers;
    buffers.is_learned = net->config.backward && net->params.items[lookup->param].lr_mult != 0;
    return buffers;
}

static struct layer_lookup *lookup_of(const struct mn_net *net, size_t layer) {
    for (size_t i = 0; i < net->lookups->count; i++)
        if (net->lookups->items[i].layer == layer) return &net->lookups->items[i];
    return NULL;
}

static bool writes(const Caffe__LayerParameter *layer, const char *blob) {
    for (size_t i = 0; i < layer->n_top; i++)
        if (strcmp(layer->top[i], blob) == 0) return true;
    return false;
}

static int find_index_layers(const struct mn_net *net, bool *is_needed, struct mn_error *err) {
    Caffe__LayerParameter *const *layers = net->description->layer;
    for (size_t i = net->description->n_layer; i-- > 0;) {
        if (is_needed[i] && net->params.owners[i].blob_count) {
            mn_error_set(err, MN_EINVAL,
                         "it has weights, so a table's indexes cannot depend on it");
            return mn_net_blame(net, i, err);
        }
        for (size_t j = 0; (is_needed[i] || lookup_of(net, i)) && j < layers[i]->n_bottom; j++) {
            size_t maker = i - 1;
            while (!writes(layers[maker], layers[i]->bottom[j])) maker--;
            is_needed[maker] = true;
        }
    }
    return MN_OK;
}

int mn_lookups_plan(struct mn_net *net, struct mn_error *err) {
    if (!net->lookups) return MN_OK;
    bool *is_needed = mn_alloc(net->description->n_layer, sizeof *is_needed);
    struct mn_net_config config = {.seed = net->config.seed, .shuffle = net->config.shuffle};
    int code = find_index_layers(net, is_needed, err);
    if (code == MN_OK)
        code = mn_net_plan_indexes(net, &config, is_needed, &net->lookups->index_net, err);
    free(is_needed);
    return code;
}

void mn_lookups_keep_indexes(const struct mn_net *net, struct mn_net *index_net, size_t layer,
                             struct mn_tensor indexes) {
    struct mn_graph *graph = &index_net->graph;
    struct mn_tensor copy =
        mn_new_buffer(graph, MN_BUFFER_OUTPUT, mn_tensor_row_major(&indexes.shape));
    mn_store(copy, mn_read(graph, indexes));
    lookup_of(net, layer)->indexes = copy.buffer;
}

bool mn_lookups_include(const struct mn_net *net, size_t layer) {
    return lookup_of(net, layer) != NULL;
}

int mn_lookups_prepare(struct mn_net *net, struct mn_device *device, struct mn_error *err) {
    if (!net->lookups) return MN_OK;
    for (size_t i = 0; i < net->lookups->count; i++) {
        struct layer_lookup *lookup = &net->lookups->items[i];
        const struct mn_buffer *input = mn_buffer_of(&net->graph, &lookup->buffers.weights);
        lookup->ids = calloc(lookup->count, sizeof *lookup->ids);
        lookup->rows = calloc(mn_shape_count(&lookup->buffers.weights.shape), sizeof(float));
        if (!lookup->ids || !lookup->rows)
            return mn_fail(err, MN_ENOMEM, "out of memory for a batch of a table's rows");
        net->inputs[input->index] = lookup->rows;
    }
    return mn_net_prepare(net->lookups->index_net, device, NULL, NULL, err);
}

void mn_net_fetch_rows_with(struct mn_net *net, mn_row_fetcher *fetch, void *context) {
    if (!net->lookups) return;
    net->lookups->fetch = fetch;
    net->lookups->context = context;
}

/* An index that is out of range fetches row 0, and the pass itself then reports it. */
int mn_lookups_fetch(struct mn_net *net, uint64_t batch, struct mn_error *err) {
    struct mn_lookups *lookups = net->lookups;
    if (!lookups) return MN_OK;
    float unused;
    MN_TRY(mn_net_run(lookups->index_net, &(struct mn_pass){.batch = batch}, &unused, err));
    for (size_t i = 0; i < lookups->count; i++) {
        struct layer_lookup *lookup = &lookups->items[i];
        const float *indexes = lookups->index_net->graph.program.buffers[lookup->indexes].host;
        double limit = (double)net->params.items[lookup->param].shape.dims[0];
        for (size_t j = 0; j < lookup->count; j++)
            lookup->ids[j] = indexes[j] >= 0 && indexes[j] < limit ? (uint64_t)indexes[j] : 0;
    }
    return lookups->fetch(lookups->context, net, err);
}

struct mn_lookup mn_net_lookup(const struct mn_net *net, size_t index) {
    const struct layer_lookup *lookup = &net->lookups->items[index];
    bool is_learned = mn_lookups_buffers(net, index).is_learned;
    return (struct mn_lookup){
        lookup->param, lookup->count, lookup->ids, lookup->rows,
        is_learned ? mn_buffer_of(&net->graph, &lookup->buffers.gradient)->host : NULL};
}
