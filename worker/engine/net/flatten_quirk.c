#include "worker/engine/net/flatten_quirk.h"

#include <string.h>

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

struct mn_name_index mn_find_flattened(const Caffe__NetParameter *net) {
    struct mn_name_index flattened = {0};
    for (size_t i = 0; i < net->n_layer; i++)
        if (is_type(net->layer[i], "Flatten") && net->layer[i]->n_bottom)
            mn_name_index_set(&flattened, net->layer[i]->bottom[0], i);
    return flattened;
}

const char *mn_blocking_flatten(const Caffe__NetParameter *net,
                                const struct mn_name_index *flattened, size_t layer) {
    size_t flatten;
    if (!shares_gradient(net->layer[layer]) ||
        !mn_name_index_find(flattened, net->layer[layer]->top[0], &flatten))
        return NULL;
    const Caffe__LayerParameter *reader = only_reader(net, layer);
    return reader && is_type(reader, "Flatten") ? reader->name : NULL;
}
