/* Things about a net that its user should be told. */
#include <string.h>

#include "worker/engine/net/parts.h"

bool mn_net_carries_state(const struct mn_net *net) {
    const struct mn_program *program = &net->graph.program;
    for (size_t i = 1; i < program->buffer_count; i++)
        if (program->buffers[i].kind == MN_BUFFER_STATE) return true;
    return false;
}

const char *mn_net_blocking_flatten(const struct mn_net *net) {
    return net->blocking_flatten;
}

static bool is_type(const Caffe__LayerParameter *spec, const char *type) {
    return strcmp(spec->type, type) == 0;
}

/* Whether Caffe keeps the first top's gradient in memory that the layer also holds. */
static bool shares_gradient(const Caffe__LayerParameter *spec) {
    return is_type(spec, "Reshape") || is_type(spec, "Parameter") || is_type(spec, "LSTM") ||
           is_type(spec, "RNN") || (is_type(spec, "Slice") && spec->n_top == 1) ||
           (is_type(spec, "Concat") && spec->n_bottom == 1);
}

/* The only reader of a layer's first top, past any that work on it in place. NULL if there is none,
 * or if a second reader or a loss_weight would make Caffe insert a Split. */
static const Caffe__LayerParameter *only_reader(const Caffe__NetParameter *net, size_t writer) {
    const Caffe__LayerParameter *reader = NULL, *last_writer = net->layer[writer];
    const char *name = last_writer->top[0];
    for (size_t i = writer + 1; i < net->n_layer; i++) {
        const Caffe__LayerParameter *spec = net->layer[i];
        for (size_t bottom = 0; bottom < spec->n_bottom; bottom++) {
            if (strcmp(spec->bottom[bottom], name) != 0) continue;
            if (reader || (last_writer->n_loss_weight && last_writer->loss_weight[0] != 0))
                return NULL;
            bool is_in_place = bottom < spec->n_top && strcmp(spec->top[bottom], name) == 0;
            *(is_in_place ? &last_writer : &reader) = spec;
        }
    }
    return reader;
}

void mn_find_flattened(struct mn_net *net) {
    for (size_t i = 0; i < net->description->n_layer; i++) {
        const Caffe__LayerParameter *spec = net->description->layer[i];
        if (is_type(spec, "Flatten") && spec->n_bottom)
            mn_name_index_set(&net->flattened, spec->bottom[0], i);
    }
}

/* Caffe's Flatten passes its gradient back by repointing its bottom at it. A layer that shared the
 * old memory never sees it, and so nothing before that layer learns from this path. */
void mn_block_gradient_as_caffe(struct mn_layer *layer) {
    struct mn_net *net = layer->net;
    size_t flatten;
    if (!shares_gradient(layer->spec) ||
        !mn_name_index_find(&net->flattened, layer->spec->top[0], &flatten))
        return;
    const Caffe__LayerParameter *reader = only_reader(net->description, layer->graph->layer);
    if (!reader || !is_type(reader, "Flatten")) return;
    layer->tops[0] = mn_detach(layer->tops[0]);
    if (net->params.table.param_count && !net->blocking_flatten)
        net->blocking_flatten = reader->name;
}
