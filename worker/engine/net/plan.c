/* From a net's description to its program. A blob's name stands for the tensor that was last given
 * that name, so an in-place layer is like any other. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/layers/layers.h"
#include "worker/engine/net/lookups.h"
#include "worker/engine/net/parts.h"

/* Keeps the layers' draws apart from the fillers' and the feeds'. */
static const uint64_t LAYER_STREAM = 0x6c61796572;

static struct mn_blob *find_blob(const struct mn_net *net, const char *name) {
    size_t index;
    if (!mn_name_index_find(&net->blob_names, name, &index)) return NULL;
    assert(net->blobs && index < net->blob_count);
    return &net->blobs[index];
}

static int fail_on_blob(const struct mn_net *net, const char *problem, const char *name,
                        struct mn_error *err) {
    struct mn_suggestion suggestion = {.word = name};
    for (size_t i = 0; i < net->blob_count; i++)
        mn_suggestion_offer(&suggestion, net->blobs[i].info.name);
    if (!suggestion.best) return mn_fail(err, MN_EINVAL, "%s \"%s\"", problem, name);
    return mn_fail(err, MN_EINVAL, "%s \"%s\"; did you mean \"%s\"?", problem, name,
                   suggestion.best);
}

static int check_count(const char *type, const char *noun, size_t count,
                       struct mn_count_range range, struct mn_error *err) {
    if (count >= range.min && count <= range.max) return MN_OK;
    size_t limit = count < range.min ? range.min : range.max;
    const char *bound = range.min == range.max ? "" : count < range.min ? "at least " : "at most ";
    return mn_fail(err, MN_EINVAL, "%s takes %s%zu %s%s, not %zu", type, bound, limit, noun,
                   limit == 1 ? "" : "s", count);
}

static int check_counts(const struct mn_layer_type *type, const struct mn_layer *layer,
                        struct mn_error *err) {
    const Caffe__LayerParameter *spec = layer->spec;
    MN_TRY(check_count(spec->type, "bottom", layer->bottom_count, type->bottoms, err));
    MN_TRY(check_count(spec->type, "top", layer->top_count, type->tops, err));
    if (spec->n_propagate_down && spec->n_propagate_down != layer->bottom_count)
        return mn_fail(err, MN_EINVAL, "give propagate_down once for each bottom, or not at all");
    if (spec->n_loss_weight && spec->n_loss_weight != layer->top_count)
        return mn_fail(err, MN_EINVAL, "give loss_weight once for each top, or not at all");
    return MN_OK;
}

static int find_bottoms(struct mn_net *net, const Caffe__LayerParameter *spec,
                        struct mn_tensor *bottoms, struct mn_error *err) {
    for (size_t i = 0; i < spec->n_bottom; i++) {
        struct mn_blob *blob = find_blob(net, spec->bottom[i]);
        if (!blob)
            return fail_on_blob(net, "no earlier layer makes its bottom", spec->bottom[i], err);
        blob->info.is_output = false;
        bottoms[i] = blob->tensor;
        /* As in Caffe, force_backward overrides propagate_down. */
        if (spec->n_propagate_down && !spec->propagate_down[i] && !net->description->force_backward)
            bottoms[i] = mn_detach(bottoms[i]);
    }
    return MN_OK;
}

static int name_tops(struct mn_net *net, const struct mn_layer *layer, struct mn_error *err) {
    const Caffe__LayerParameter *spec = layer->spec;
    struct mn_shape *shapes = mn_alloc(spec->n_top, sizeof *shapes);
    net->top_shapes[net->graph.layer] = shapes;
    for (size_t i = 0; i < spec->n_top; i++) {
        struct mn_blob *blob = find_blob(net, spec->top[i]);
        bool is_in_place = i < spec->n_bottom && strcmp(spec->bottom[i], spec->top[i]) == 0;
        if (blob && !is_in_place)
            return mn_fail(err, MN_EINVAL, "the name of its top \"%s\" is already taken",
                           spec->top[i]);
        if (!blob) {
            mn_name_index_set(&net->blob_names, spec->top[i], net->blob_count);
            net->blobs =
                mn_resize(net->blobs, mn_room_for(net->blob_count + 1), sizeof *net->blobs);
            blob = &net->blobs[net->blob_count++];
        }
        shapes[i] = layer->tops[i].shape;
        *blob = (struct mn_blob){.info = {spec->top[i], shapes[i], true}, .tensor = layer->tops[i]};
    }
    return MN_OK;
}

static int add_losses(struct mn_net *net, const struct mn_layer *layer, bool is_loss,
                      struct mn_error *err) {
    for (size_t i = 0; i < layer->top_count; i++) {
        float usual = is_loss && i == 0 ? 1.0f : 0.0f;
        float weight = layer->spec->n_loss_weight ? layer->spec->loss_weight[i] : usual;
        if (!isfinite(weight)) return mn_fail(err, MN_EINVAL, "loss_weight must be finite");
        if (weight == 0) continue;
        mn_store_sum(net->loss, mn_times(mn_read(&net->graph, layer->tops[i]), weight),
                     net->has_loss);
        net->has_loss = true;
    }
    return MN_OK;
}

static int graph_status(const struct mn_graph *graph, struct mn_error *err) {
    if (mn_graph_failed(graph)) *err = graph->error;
    return graph->error.code;
}

static int run_layer(const struct mn_layer_type *type, struct mn_layer *layer,
                     struct mn_tensor *bottoms, struct mn_error *err) {
    struct mn_net *net = layer->net;
    MN_TRY(check_counts(type, layer, err));
    MN_TRY(find_bottoms(net, layer->spec, bottoms, err));
    int code = type->plan(layer, err);
    MN_TRY(graph_status(&net->graph, err));
    MN_TRY(code);
    MN_TRY(mn_params_check_layer(layer, err));
    mn_block_gradient_as_caffe(layer);
    MN_TRY(name_tops(net, layer, err));
    MN_TRY(add_losses(net, layer, type->is_loss, err));
    bool is_data = !layer->bottom_count && !net->params.owners[net->graph.layer].blob_count;
    if (is_data && !net->batch_size && layer->top_count && layer->tops[0].shape.rank)
        net->batch_size = (size_t)layer->tops[0].shape.dims[0];
    return graph_status(&net->graph, err);
}

static int plan_layer(struct mn_net *net, size_t index, struct mn_error *err) {
    const Caffe__LayerParameter *spec = net->description->layer[index];
    const struct mn_layer_type *type;
    MN_TRY(mn_find_layer_type(spec->type, &type, err));
    net->graph.layer = index;
    net->layer_names[index] = spec->name;
    net->params.owners[index].layer = spec;
    struct mn_tensor *tensors = mn_alloc(spec->n_bottom + spec->n_top + 1, sizeof *tensors);
    struct mn_layer layer = {
        .spec = spec,
        .net_spec = net->spec,
        .net = net,
        .graph = &net->graph,
        .is_training = spec->phase == CAFFE__PHASE__TRAIN,
        .key = mn_random_key(mn_random_key(net->config.seed, LAYER_STREAM), index),
        .bottom_count = spec->n_bottom,
        .top_count = type->is_loss ? MN_MAX(spec->n_top, 1) : spec->n_top,
        .bottoms = tensors,
        .tops = tensors + spec->n_bottom,
    };
    int code = run_layer(type, &layer, tensors, err);
    mn_free_terms(&net->graph);
    free(tensors);
    return code;
}

static void keep(struct mn_net *net, struct mn_blob *blob) {
    if (blob->copy) return;
    struct mn_tensor copy =
        mn_new_buffer(&net->graph, MN_BUFFER_OUTPUT, mn_tensor_row_major(&blob->info.shape));
    mn_store(copy, mn_read(&net->graph, mn_detach(blob->tensor)));
    blob->copy = copy.buffer;
}

static int keep_blobs(struct mn_net *net, struct mn_error *err) {
    for (size_t i = 0; i < net->config.kept_blob_count; i++) {
        const char *name = net->config.kept_blobs[i];
        struct mn_blob *blob = find_blob(net, name);
        if (!blob) return fail_on_blob(net, "the net has no blob", name, err);
        keep(net, blob);
    }
    for (size_t i = 0; i < net->blob_count; i++)
        if (net->blobs[i].info.is_output) keep(net, &net->blobs[i]);
    return MN_OK;
}

/* The rows of a lookup are learned as a parameter is. */
static void add_backward(struct mn_net *net) {
    size_t param_count = net->params.table.param_count,
           count = param_count + mn_net_lookup_count(net);
    struct mn_param_buffers *buffers = mn_alloc(count, sizeof *buffers);
    for (size_t i = 0; i < count; i++)
        buffers[i] =
            i < param_count ? net->params.buffers[i] : mn_lookups_buffers(net, i - param_count);
    mn_add_backward(&net->graph, net->loss, buffers, count);
    free(buffers);
}

static int compile(struct mn_net *net, struct mn_error *err) {
    struct mn_graph *graph = &net->graph;
    struct mn_params *params = &net->params;
    size_t param_count = params->table.param_count;
    if (!net->description->n_layer) return mn_fail(err, MN_EINVAL, "the net has no layers");
    if (!net->has_loss) mn_store(net->loss, mn_number(graph, 0));
    MN_TRY(keep_blobs(net, err));
    if (!net->config.unfused) {
        mn_fuse_epilogues(graph);
        mn_fuse_maps(graph);
    }
    /* With force_backward, Caffe finds frozen gradients too, and they count in clip_gradients. */
    for (size_t i = 0; i < param_count; i++)
        params->buffers[i].is_learned =
            params->items[i].lr_mult != 0 || net->description->force_backward;
    if (net->config.backward) add_backward(net);
    mn_prune(graph);
    if (!net->config.unfused) mn_fuse_maps(graph);
    if (net->config.backward) mn_mark_gradients(graph, params->buffers, param_count);
    mn_simplify_loops(graph);
    mn_place_buffers(graph);
    net->inputs = mn_alloc(graph->program.input_count, sizeof *net->inputs);
    return graph_status(graph, err);
}

static struct mn_net *begin(const struct mn_net_spec *spec, const struct mn_net_config *config) {
    struct mn_net *net = mn_alloc(1, sizeof *net);
    net->spec = spec;
    net->description = mn_net_spec_net(spec);
    net->config = *config;
    size_t count = net->description->n_layer;
    mn_graph_init(&net->graph);
    net->graph.program.layer_names = net->layer_names = mn_alloc(count, sizeof *net->layer_names);
    net->top_shapes = mn_alloc(count, sizeof *net->top_shapes);
    net->graph.hosts = mn_alloc(count, sizeof *net->graph.hosts);
    for (size_t i = 0; i < count; i++) net->graph.hosts[i] = i;
    mn_find_flattened(net);
    net->params.owners = mn_alloc(count, sizeof *net->params.owners);
    net->params.table = (struct mn_param_table){
        .net_name = net->description->name ? net->description->name : "",
        .owner_count = count,
        .owners = net->params.owners,
    };
    net->loss = mn_new_buffer(&net->graph, MN_BUFFER_OUTPUT, MN_NO_TENSOR);
    return net;
}

static int finish(struct mn_net *net, int code, struct mn_net **out, struct mn_error *err) {
    if (code == MN_OK && (code = compile(net, err)) != MN_OK)
        mn_error_prefix(err, "%s", mn_net_spec_path(net->spec));
    if (code == MN_OK) code = mn_lookups_plan(net, err);
    if (code == MN_OK)
        *out = net;
    else
        mn_net_free(net);
    return code;
}

int mn_net_plan(const struct mn_net_spec *spec, const struct mn_net_config *config,
                struct mn_net **out, struct mn_error *err) {
    struct mn_net *net = begin(spec, config);
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i < net->description->n_layer; i++)
        if (plan_layer(net, i, err) != MN_OK) code = mn_net_blame(net, i, err);
    return finish(net, code, out, err);
}

int mn_net_plan_indexes(const struct mn_net *net, const struct mn_net_config *config,
                        const bool *is_needed, struct mn_net **out, struct mn_error *err) {
    struct mn_net *part = begin(net->spec, config);
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i < net->description->n_layer; i++) {
        if (is_needed[i] && plan_layer(part, i, err) != MN_OK) code = mn_net_blame(part, i, err);
        if (!mn_lookups_include(net, i)) continue;
        const struct mn_blob *indexes = find_blob(part, net->description->layer[i]->bottom[0]);
        mn_lookups_keep_indexes(net, part, i, indexes->tensor);
    }
    return finish(part, code, out, err);
}
