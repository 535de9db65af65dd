#include "worker/engine/caffe/net_files.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/url.h"
#include "lib/transport/address.h"
#include "worker/engine/caffe/name_index.h"
#include "worker/engine/data/source_file.h"
#include "worker/engine/layers/layers.h"

const char *mn_layer_data_source(const Caffe__LayerParameter *layer) {
    const struct {
        const char *type, *source;
    } sources[] = {
        {"Data", layer->data_param ? layer->data_param->source : NULL},
        {"MemoryData", layer->memory_data_param ? layer->memory_data_param->source : NULL},
        {"ImageData", layer->image_data_param ? layer->image_data_param->source : NULL},
        {"HDF5Data", layer->hdf5_data_param ? layer->hdf5_data_param->source : NULL},
        {"CoSData", layer->cos_data_param ? layer->cos_data_param->source : NULL},
    };
    for (size_t i = 0; i < MN_COUNT(sources); i++)
        if (strcmp(layer->type, sources[i].type) == 0 && sources[i].source && *sources[i].source)
            return sources[i].source;
    return NULL;
}

const char *mn_layer_side_file(const Caffe__LayerParameter *layer) {
    if (layer->infogain_loss_param && layer->n_bottom < 3)
        return layer->infogain_loss_param->source;
    if (!mn_layer_data_source(layer)) return NULL;
    const Caffe__CoSDataParameter *columns = layer->cos_data_param;
    for (size_t i = 0; columns && i < columns->n_top; i++)
        if (columns->top[i]->transform_param) return columns->top[i]->transform_param->mean_file;
    return layer->transform_param ? layer->transform_param->mean_file : NULL;
}

char *mn_net_file_path(const struct mn_net_spec *net, const char *written) {
    return mn_url_is_remote(written) ? NULL : mn_source_resolve(written, mn_net_spec_path(net));
}

static int check_reach(const struct mn_net_spec *net, const char *written, bool takes_url,
                       struct mn_error *err) {
    if (!written) return MN_OK;
    char *path = mn_net_file_path(net, written);
    int code = path || takes_url ? MN_OK : MN_EINVAL;
    if (path && access(path, R_OK) != 0) {
        const char *cause = strerror(errno);
        struct mn_address here;
        mn_address_of_this_host(&here);
        code = mn_fail(err, MN_EIO,
                       "the worker on %s cannot read %s: %s; send the data with --input %s, or "
                       "give a URL as the source",
                       here.host, path, cause, written);
    }
    free(path);
    return code;
}

static int check_all(const struct mn_net_spec *net, bool takes_urls, struct mn_error *err) {
    const Caffe__NetParameter *layers = mn_net_spec_net(net);
    for (size_t i = 0; i < layers->n_layer; i++) {
        const Caffe__LayerParameter *layer = layers->layer[i];
        int code = check_reach(net, mn_layer_data_source(layer), takes_urls, err);
        if (code == MN_OK) code = check_reach(net, mn_layer_side_file(layer), takes_urls, err);
        if (code != MN_OK)
            return takes_urls ? mn_error_prefix(err, "layer \"%s\"", layer->name) : code;
    }
    return MN_OK;
}

bool mn_layer_is_at_hand(const struct mn_net_spec *net, const Caffe__LayerParameter *layer) {
    struct mn_error ignored;
    const char *source = mn_layer_data_source(layer);
    return source && check_reach(net, source, false, &ignored) == MN_OK &&
           check_reach(net, mn_layer_side_file(layer), false, &ignored) == MN_OK;
}

bool mn_net_is_at_hand(const struct mn_net_spec *net) {
    return check_all(net, false, &(struct mn_error){0}) == MN_OK;
}

int mn_net_check_reach(const struct mn_net_spec *net, struct mn_error *err) {
    return check_all(net, true, err);
}

static int refuse_bottom(const Caffe__NetParameter *net, size_t index, const char *bottom,
                         struct mn_error *err) {
    struct mn_suggestion suggestion = {.word = bottom};
    for (size_t i = 0; i < index; i++) {
        for (size_t top = 0; top < net->layer[i]->n_top; top++)
            mn_suggestion_offer(&suggestion, net->layer[i]->top[top]);
    }
    if (!suggestion.best)
        return mn_fail(err, MN_EINVAL, "no earlier layer makes its bottom \"%s\"", bottom);
    return mn_fail(err, MN_EINVAL, "no earlier layer makes its bottom \"%s\"; did you mean \"%s\"?",
                   bottom, suggestion.best);
}

int mn_net_check_layers(const struct mn_net_spec *net, struct mn_error *err) {
    const Caffe__NetParameter *layers = mn_net_spec_net(net);
    struct mn_name_index tops = {0};
    int code = MN_OK;
    for (size_t i = 0, writer; i < layers->n_layer && code == MN_OK; i++) {
        const Caffe__LayerParameter *layer = layers->layer[i];
        const struct mn_layer_type *type;
        code = mn_find_layer_type(layer->type, &type, err);
        for (size_t j = 0; code == MN_OK && j < layer->n_bottom; j++)
            if (!mn_name_index_find(&tops, layer->bottom[j], &writer))
                code = refuse_bottom(layers, i, layer->bottom[j], err);
        for (size_t j = 0; j < layer->n_top; j++) mn_name_index_set(&tops, layer->top[j], i);
        if (code != MN_OK) mn_net_spec_blame(net, layer, err);
    }
    mn_name_index_clear(&tops);
    return code;
}

int mn_net_check_outline(const struct mn_net_spec *net, struct mn_error *err) {
    MN_TRY(mn_net_check_layers(net, err));
    const Caffe__NetParameter *layers = mn_net_spec_net(net);
    for (size_t i = 0; i < layers->n_layer; i++) {
        const char *source = mn_layer_data_source(layers->layer[i]);
        if (source && mn_url_is_remote(source) && mn_url_check(source, err) != MN_OK)
            return mn_net_spec_blame(net, layers->layer[i], err);
    }
    return MN_OK;
}
