#include "worker/engine/caffe/net_spec.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/forks.h"
#include "worker/engine/caffe/net_upgrade.h"
#include "worker/engine/caffe/text_format.h"

struct mn_net_spec {
    struct mn_document *document;
    bool owns_document;
    Caffe__NetParameter net;
    Caffe__NetState state;
    /* The layers are copies, since the nets of two phases can come from one message. */
    Caffe__LayerParameter *layers;
    const Caffe__LayerParameter **originals;
};

void mn_net_state_merge(struct mn_document *document, Caffe__NetState *into,
                        const Caffe__NetState *from) {
    if (!from) return;
    if (from->has_phase) into->phase = from->phase;
    if (from->has_level) into->level = from->level;
    into->has_phase |= from->has_phase;
    into->has_level |= from->has_level;
    char **stages = mn_document_alloc(document, into->n_stage + from->n_stage, sizeof *stages);
    for (size_t i = 0; i < into->n_stage; i++) stages[i] = into->stage[i];
    for (size_t i = 0; i < from->n_stage; i++)
        stages[into->n_stage++] = mn_document_copy_text(document, from->stage[i]);
    into->stage = stages;
}

static bool has_stage(const Caffe__NetState *state, const char *stage) {
    for (size_t i = 0; i < state->n_stage; i++)
        if (strcmp(state->stage[i], stage) == 0) return true;
    return false;
}

static bool meets(const Caffe__NetState *state, const Caffe__NetStateRule *rule) {
    if (rule->has_phase && rule->phase != state->phase) return false;
    if (rule->has_min_level && state->level < rule->min_level) return false;
    if (rule->has_max_level && state->level > rule->max_level) return false;
    for (size_t i = 0; i < rule->n_stage; i++)
        if (!has_stage(state, rule->stage[i])) return false;
    for (size_t i = 0; i < rule->n_not_stage; i++)
        if (has_stage(state, rule->not_stage[i])) return false;
    return true;
}

static bool is_included(const Caffe__NetState *state, const Caffe__LayerParameter *layer) {
    for (size_t i = 0; i < layer->n_include; i++)
        if (meets(state, layer->include[i])) return true;
    for (size_t i = 0; i < layer->n_exclude; i++)
        if (meets(state, layer->exclude[i])) return false;
    return layer->n_include == 0;
}

static int select_layers(struct mn_net_spec *spec, const Caffe__NetParameter *all,
                         struct mn_error *err) {
    Caffe__NetParameter *net = &spec->net;
    spec->layers = mn_alloc(all->n_layer, sizeof *spec->layers);
    spec->originals = mn_alloc(all->n_layer, sizeof *spec->originals);
    net->layer = mn_alloc(all->n_layer, sizeof *net->layer);
    net->n_layer = 0;
    for (size_t i = 0; i < all->n_layer; i++) {
        const Caffe__LayerParameter *original = all->layer[i];
        if (original->n_include && original->n_exclude) {
            mn_error_set(err, MN_EINVAL, "a layer takes include rules or exclude rules, not both");
            return mn_layer_blame(original, original->name, err);
        }
        if (!is_included(&spec->state, original)) continue;
        Caffe__LayerParameter *layer = &spec->layers[net->n_layer];
        *layer = *original;
        if (!layer->has_phase) layer->phase = spec->state.phase;
        layer->has_phase = true;
        spec->originals[net->n_layer] = original;
        net->layer[net->n_layer++] = layer;
    }
    if (net->n_layer) return MN_OK;
    if (all->n_layer)
        mn_error_set(err, MN_EINVAL, "the include and exclude rules leave no layer in the %s phase",
                     spec->state.phase == CAFFE__PHASE__TRAIN ? "TRAIN" : "TEST");
    else
        mn_error_set(err, MN_EINVAL, "the net has no layers");
    return mn_place_blame(mn_place_of(all, NULL), err);
}

int mn_net_spec_inline(struct mn_document *document, Caffe__NetParameter *net,
                       const Caffe__NetState *state, struct mn_net_spec **out,
                       struct mn_error *err) {
    *out = NULL;
    MN_TRY(mn_net_upgrade(document, net, err));
    struct mn_net_spec *spec = mn_alloc(1, sizeof *spec);
    *spec =
        (struct mn_net_spec){.document = document, .net = *net, .state = CAFFE__NET_STATE__INIT};
    mn_net_state_merge(document, &spec->state, net->state);
    mn_net_state_merge(document, &spec->state, state);
    spec->net.state = &spec->state;
    if (!spec->net.name) spec->net.name = "";
    int code = select_layers(spec, net, err);
    if (code == MN_OK)
        *out = spec;
    else
        mn_net_spec_free(spec);
    return code;
}

int mn_net_spec_read(const char *path, const Caffe__NetState *state, struct mn_net_spec **out,
                     struct mn_error *err) {
    struct mn_document *document;
    *out = NULL;
    if (mn_text_format_read_explained(path, &caffe__net_parameter__descriptor,
                                      mn_fork_explain_field, &document, err) != MN_OK)
        return mn_file_kind_explain(path, MN_FILE_NET, err);
    int code = mn_net_spec_inline(document, mn_document_root(document), state, out, err);
    if (*out)
        (*out)->owns_document = true;
    else
        mn_document_free(document);
    return code;
}

void mn_net_spec_free(struct mn_net_spec *spec) {
    if (!spec) return;
    if (spec->owns_document) mn_document_free(spec->document);
    free(spec->net.layer);
    free(spec->layers);
    free(spec->originals);
    free(spec);
}

const Caffe__NetParameter *mn_net_spec_net(const struct mn_net_spec *spec) {
    return &spec->net;
}

const char *mn_net_spec_path(const struct mn_net_spec *spec) {
    return mn_document_path(spec->document);
}

int mn_net_spec_blame(const struct mn_net_spec *spec, const Caffe__LayerParameter *layer,
                      struct mn_error *err) {
    for (size_t i = 0; i < spec->net.n_layer; i++)
        if (spec->net.layer[i] == layer)
            return mn_layer_blame(spec->originals[i], layer->name, err);
    return mn_error_prefix(err, "%s: layer \"%s\"", mn_net_spec_path(spec), layer->name);
}
