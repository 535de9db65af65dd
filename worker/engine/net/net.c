#include "worker/engine/net/net.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/layers/layers.h"
#include "worker/engine/net/flatten_quirk.h"
#include "worker/engine/net/lookups.h"
#include "worker/engine/net/sinks.h"
#include "worker/engine/net/sources.h"

struct blob {
    struct mn_blob_info info;
    struct mn_tensor tensor;
    uint32_t copy; /* the output buffer that it can be read from, or 0 */
};

struct mn_net {
    const struct mn_net_spec *spec;
    const Caffe__NetParameter *description;
    struct mn_net_config config; /* its arrays are valid only during planning */
    struct mn_graph graph;
    struct mn_params *params;
    const char **layer_names;
    struct mn_shape **top_shapes;
    struct blob *blobs;
    size_t blob_count;
    struct mn_name_index blob_names;
    struct mn_name_index flattened; /* the last Flatten layer that reads each name */
    struct mn_sources *sources;
    struct mn_sink *sinks;
    struct mn_lookups *lookups;
    struct mn_net *index_net; /* finds their ids; NULL without tables */
    mn_row_fetcher *fetch_rows;
    void *fetch_context;
    size_t batch_size;
    struct mn_tensor loss;
    bool has_loss;
    const char *blocking_flatten;
    const void **inputs;     /* of the next step */
    uint64_t upcoming_batch; /* the latest hint, if `has_upcoming` */
    bool has_upcoming;
    int lookahead_pause; /* passes for which the feeds are not asked for it early */
    int64_t data_wait_us;

    struct mn_device *device;
    struct mn_executable *executable;
    char *host_memory; /* the outputs, then zeros for the inputs that nobody sets */
    size_t host_bytes;
};

void mn_net_free(struct mn_net *net) {
    if (!net) return;
    mn_net_unload(net);
    mn_pages_free(net->host_memory, net->host_bytes);
    mn_net_free(net->index_net);
    mn_sources_free(net->sources);
    for (size_t i = 0; i < net->description->n_layer; i++) free(net->top_shapes[i]);
    mn_sinks_free(net->sinks);
    mn_lookups_free(net->lookups);
    mn_params_free(net->params);
    free(net->graph.hosts);
    mn_graph_clear(&net->graph);
    free(net->top_shapes);
    free(net->layer_names);
    free(net->blobs);
    mn_name_index_clear(&net->blob_names);
    mn_name_index_clear(&net->flattened);
    free(net->inputs);
    free(net);
}

size_t mn_net_batch_size(const struct mn_net *net) {
    return MN_MAX(net->batch_size, 1);
}

const char *mn_net_path(const struct mn_net *net) {
    return mn_net_spec_path(net->spec);
}

int mn_net_record_key(struct mn_net *net, uint64_t position, char **key, struct mn_error *err) {
    return mn_sources_record_key(net->sources, position, key, err);
}

uint64_t mn_net_record_count(const struct mn_net *net) {
    return mn_sources_record_count(net->sources);
}

int mn_net_check_data(struct mn_net *net, struct mn_error *err) {
    return mn_sources_check_data(net->sources, err);
}

const struct mn_param_table *mn_net_params(const struct mn_net *net) {
    return mn_params_table(net->params);
}

void mn_net_fill(const struct mn_net *net, float *const *values) {
    mn_params_fill(net->params, net->config.seed, values);
}

size_t mn_net_lookup_count(const struct mn_net *net) {
    return mn_lookups_count(net->lookups);
}

struct mn_lookup mn_net_lookup(const struct mn_net *net, size_t index) {
    return mn_lookups_get(net->lookups, index);
}

bool mn_net_has_sinks(const struct mn_net *net) {
    return net->sinks != NULL;
}

void mn_net_take_over_sinks(struct mn_net *net, struct mn_net *earlier) {
    mn_sinks_take_over(net->sinks, earlier->sinks);
}

bool mn_net_carries_state(const struct mn_net *net) {
    const struct mn_program *program = &net->graph.program;
    for (size_t i = 1; i < program->buffer_count; i++)
        if (program->buffers[i].kind == MN_BUFFER_STATE) return true;
    return false;
}

const char *mn_net_blocking_flatten(const struct mn_net *net) {
    return net->blocking_flatten;
}

struct mn_executable *mn_net_executable(const struct mn_net *net) {
    return net->executable;
}

size_t mn_net_blob_count(const struct mn_net *net) {
    return net->blob_count;
}

const struct mn_blob_info *mn_net_blob(const struct mn_net *net, size_t blob) {
    return &net->blobs[blob].info;
}

const struct mn_shape *mn_net_top_shapes(const struct mn_net *net, size_t layer) {
    return net->top_shapes[layer];
}

const struct mn_program *mn_net_program(const struct mn_net *net) {
    return &net->graph.program;
}

static bool has_forward_op(const struct mn_program *program, size_t layer) {
    for (size_t i = 0; i < program->op_count; i++)
        if (program->ops[i].layer == layer && !program->ops[i].is_backward) return true;
    return false;
}

size_t mn_net_fused_into(const struct mn_net *net, size_t layer) {
    size_t host = net->graph.hosts[layer];
    for (size_t i = 0; i < net->description->n_layer; i++) {
        if (net->graph.hosts[host] == host || has_forward_op(&net->graph.program, host)) break;
        host = net->graph.hosts[host];
    }
    return host;
}

/* From a net's description to its program. A blob's name stands for the tensor that was last given
 * that name, so an in-place layer is like any other. */

/* Keeps the layers' draws apart from the fillers' and the feeds'. */
static const uint64_t LAYER_STREAM = 0x6c61796572;

static struct blob *find_blob(const struct mn_net *net, const char *name) {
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
        struct blob *blob = find_blob(net, spec->bottom[i]);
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
        struct blob *blob = find_blob(net, spec->top[i]);
        bool is_in_place = i < spec->n_bottom && strcmp(spec->bottom[i], spec->top[i]) == 0;
        if (blob && !is_in_place)
            return mn_fail(err, MN_EINVAL, "the name of its top \"%s\" is already taken",
                           spec->top[i]);
        if (!blob) {
            mn_name_index_set(&net->blob_names, spec->top[i], net->blob_count);
            MN_APPEND(net->blobs, net->blob_count, (struct blob){0});
            blob = &net->blobs[net->blob_count - 1];
        }
        shapes[i] = layer->tops[i].shape;
        *blob = (struct blob){.info = {spec->top[i], shapes[i], true}, .tensor = layer->tops[i]};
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

static void block_gradient_as_caffe(struct mn_net *net, struct mn_layer *layer) {
    const char *flatten = mn_blocking_flatten(net->description, &net->flattened, net->graph.layer);
    if (!flatten) return;
    layer->tops[0] = mn_detach(layer->tops[0]);
    if (mn_net_params(net)->param_count && !net->blocking_flatten) net->blocking_flatten = flatten;
}

static int run_layer(struct mn_net *net, const struct mn_layer_type *type, struct mn_layer *layer,
                     struct mn_tensor *bottoms, struct mn_error *err) {
    MN_TRY(check_counts(type, layer, err));
    MN_TRY(find_bottoms(net, layer->spec, bottoms, err));
    int code = type->plan(layer, err);
    MN_TRY(graph_status(&net->graph, err));
    MN_TRY(code);
    MN_TRY(mn_params_check_layer(layer, err));
    block_gradient_as_caffe(net, layer);
    MN_TRY(name_tops(net, layer, err));
    MN_TRY(add_losses(net, layer, type->is_loss, err));
    bool is_data = !layer->bottom_count && !mn_net_params(net)->owners[net->graph.layer].blob_count;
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
    struct mn_tensor *tensors = mn_alloc(spec->n_bottom + spec->n_top + 1, sizeof *tensors);
    struct mn_layer layer = {
        .spec = spec,
        .net_spec = net->spec,
        .config = &net->config,
        .graph = &net->graph,
        .params = net->params,
        .sources = net->sources,
        .sinks = &net->sinks,
        .lookups = net->lookups,
        .is_training = spec->phase == CAFFE__PHASE__TRAIN,
        .key = mn_random_key(mn_random_key(net->config.seed, LAYER_STREAM), index),
        .bottom_count = spec->n_bottom,
        .top_count = type->is_loss ? MN_MAX(spec->n_top, 1) : spec->n_top,
        .bottoms = tensors,
        .tops = tensors + spec->n_bottom,
    };
    int code = run_layer(net, type, &layer, tensors, err);
    mn_free_terms(&net->graph);
    free(tensors);
    return code;
}

static void keep(struct mn_net *net, struct blob *blob) {
    if (!blob->copy) blob->copy = mn_new_output(&net->graph, mn_detach(blob->tensor)).buffer;
}

static int keep_blobs(struct mn_net *net, struct mn_error *err) {
    for (size_t i = 0; i < net->config.kept_blob_count; i++) {
        const char *name = net->config.kept_blobs[i];
        struct blob *blob = find_blob(net, name);
        if (!blob) return fail_on_blob(net, "the net has no blob", name, err);
        keep(net, blob);
    }
    for (size_t i = 0; i < net->blob_count; i++)
        if (net->blobs[i].info.is_output) keep(net, &net->blobs[i]);
    return MN_OK;
}

/* The parameters' buffers, and then the lookups', whose rows are learned as a parameter is. With
 * force_backward, Caffe finds frozen gradients too, and they count in clip_gradients. */
static struct mn_param_buffers *list_learned(const struct mn_net *net, size_t *count) {
    const struct mn_param_table *table = mn_net_params(net);
    *count = table->param_count + mn_net_lookup_count(net);
    struct mn_param_buffers *buffers = mn_alloc(*count, sizeof *buffers);
    for (size_t i = 0; i < table->param_count; i++) {
        buffers[i] = mn_params_buffers(net->params, i);
        buffers[i].is_learned = table->params[i].lr_mult != 0 || net->description->force_backward;
    }
    for (size_t i = table->param_count; i < *count; i++)
        buffers[i] = mn_lookups_buffers(net->lookups, i - table->param_count);
    return buffers;
}

static int compile(struct mn_net *net, struct mn_error *err) {
    struct mn_graph *graph = &net->graph;
    if (!net->description->n_layer) return mn_fail(err, MN_EINVAL, "the net has no layers");
    if (!net->has_loss) mn_store(net->loss, mn_number(graph, 0));
    MN_TRY(keep_blobs(net, err));
    if (!net->config.unfused) {
        mn_fuse_epilogues(graph);
        mn_fuse_maps(graph);
    }
    size_t count;
    struct mn_param_buffers *buffers = list_learned(net, &count);
    if (net->config.backward) mn_add_backward(graph, net->loss, buffers, count);
    mn_prune(graph);
    if (!net->config.unfused) mn_fuse_maps(graph);
    if (net->config.backward) mn_mark_gradients(graph, buffers, mn_net_params(net)->param_count);
    free(buffers);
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
    net->flattened = mn_find_flattened(net->description);
    net->params = mn_params_new(net->description);
    net->sources = mn_sources_new(spec);
    net->lookups = mn_lookups_new(net->params, &net->graph);
    net->loss = mn_new_buffer(&net->graph, MN_BUFFER_OUTPUT, MN_NO_TENSOR);
    return net;
}

static int finish(struct mn_net *net, struct mn_error *err) {
    return compile(net, err) == MN_OK ? MN_OK : mn_error_prefix(err, "%s", mn_net_path(net));
}

static int plan_index_net(struct mn_net *net, struct mn_error *err) {
    struct mn_net_config config = {.seed = net->config.seed, .shuffle = net->config.shuffle};
    struct mn_net *part = net->index_net = begin(net->spec, &config);
    bool *is_needed = mn_alloc(net->description->n_layer, sizeof *is_needed);
    int code = mn_lookups_find_index_layers(net->lookups, net->spec, is_needed, err);
    for (size_t i = 0; code == MN_OK && i < net->description->n_layer; i++) {
        if (is_needed[i] && plan_layer(part, i, err) != MN_OK)
            code = mn_layer_blame(net->spec, i, err);
        if (!mn_lookups_include(net->lookups, i)) continue;
        const struct blob *indexes = find_blob(part, net->description->layer[i]->bottom[0]);
        mn_lookups_keep_indexes(net->lookups, i, &part->graph, indexes->tensor);
    }
    free(is_needed);
    return code == MN_OK ? finish(part, err) : code;
}

int mn_net_plan(const struct mn_net_spec *spec, const struct mn_net_config *config,
                struct mn_net **out, struct mn_error *err) {
    struct mn_net *net = begin(spec, config);
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i < net->description->n_layer; i++)
        if (plan_layer(net, i, err) != MN_OK) code = mn_layer_blame(spec, i, err);
    if (code == MN_OK) code = finish(net, err);
    if (code == MN_OK && mn_net_lookup_count(net)) code = plan_index_net(net, err);
    if (code == MN_OK)
        *out = net;
    else
        mn_net_free(net);
    return code;
}

/* Preparing and running a planned net. */

static size_t output_bytes(const struct mn_buffer *buffer) {
    return buffer->kind == MN_BUFFER_OUTPUT ? mn_round_up(buffer->bytes, MN_ARENA_ALIGNMENT) : 0;
}

void mn_net_encode_gradients(struct mn_net *net, struct mn_encoding encoding,
                             void *const *encoded) {
    struct mn_program *program = &net->graph.program;
    program->encoding = encoding;
    for (size_t i = 1; i < program->buffer_count; i++)
        if (program->buffers[i].kind == MN_BUFFER_GRADIENT)
            program->buffers[i].encoded = encoded[program->buffers[i].index];
}

int mn_net_prepare(struct mn_net *net, struct mn_device *device, float *const *weights,
                   float *const *gradients, struct mn_error *err) {
    assert(!net->host_memory && (gradients || !net->config.backward));
    struct mn_program *program = &net->graph.program;
    const struct mn_named_input *named;
    for (size_t i = 0; (named = mn_sources_named_input(net->sources, i)); i++)
        net->host_bytes = MN_MAX(net->host_bytes, mn_shape_count(&named->shape) * sizeof(float));
    for (size_t i = 1; i < program->buffer_count; i++)
        net->host_bytes += output_bytes(&program->buffers[i]);
    net->host_memory = mn_pages_new(net->host_bytes, "the net's outputs", err);
    if (!net->host_memory) return MN_ENOMEM;

    char *next = net->host_memory;
    for (size_t i = 1; i < program->buffer_count; i++) {
        struct mn_buffer *buffer = &program->buffers[i];
        if (buffer->kind == MN_BUFFER_WEIGHTS) {
            assert(weights); /* only an index net, which has no parameters, is given none */
            buffer->host = weights[buffer->index];
        }
        if (buffer->kind == MN_BUFFER_GRADIENT && gradients)
            buffer->host = gradients[buffer->index];
        if (buffer->kind == MN_BUFFER_OUTPUT) buffer->host = next;
        next += output_bytes(buffer);
    }
    for (size_t i = 0; (named = mn_sources_named_input(net->sources, i)); i++)
        if (!net->inputs[named->input]) net->inputs[named->input] = next;
    net->device = device;
    MN_TRY(mn_net_load(net, err));
    MN_TRY(mn_lookups_prepare(net->lookups, net->inputs, err));
    return net->index_net ? mn_net_prepare(net->index_net, device, NULL, NULL, err) : MN_OK;
}

void mn_net_unload(struct mn_net *net) {
    if (net->executable) net->device->backend->unload(net->executable);
    net->executable = NULL;
}

int mn_net_load(struct mn_net *net, struct mn_error *err) {
    if (net->device->backend->load(net->device, &net->graph.program, &net->executable, err))
        return mn_error_prefix(err, "%s", mn_net_spec_path(net->spec));
    return MN_OK;
}

void mn_net_release_gradients(struct mn_net *net) {
    enum { LEAST_BYTES = 4 << 20 };
    if (mn_device_is_gpu(net->device)) return; /* it has pinned them */
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t i = 1; i < net->graph.program.buffer_count; i++) {
        const struct mn_buffer *buffer = &net->graph.program.buffers[i];
        if (buffer->kind != MN_BUFFER_GRADIENT || !buffer->host || buffer->bytes < LEAST_BYTES)
            continue;
        size_t skipped = mn_round_up((uintptr_t)buffer->host, page) - (uintptr_t)buffer->host;
        char *start = (char *)buffer->host + skipped;
        size_t bytes = (buffer->bytes - skipped) / page * page;
        /* The first is for shared memory, and the second for private. */
        if (madvise(start, bytes, MADV_REMOVE) != 0) madvise(start, bytes, MADV_DONTNEED);
    }
}

static const struct mn_named_input *find_input(const struct mn_net *net, const char *name) {
    const struct mn_named_input *input;
    for (size_t i = 0; (input = mn_sources_named_input(net->sources, i)); i++)
        if (strcmp(input->name, name) == 0) break;
    return input;
}

const struct mn_shape *mn_net_input_shape(const struct mn_net *net, const char *name) {
    const struct mn_named_input *input = find_input(net, name);
    return input ? &input->shape : NULL;
}

void mn_net_set_input(struct mn_net *net, const char *name, const float *values) {
    const struct mn_named_input *input = find_input(net, name);
    assert(input);
    net->inputs[input->input] = values;
}

void mn_net_prefetch(struct mn_net *net, uint64_t batch) {
    net->upcoming_batch = batch;
    net->has_upcoming = true;
    if (net->index_net) mn_net_prefetch(net->index_net, batch);
    mn_sources_prefetch(net->sources, batch);
}

void mn_net_fetch_rows_with(struct mn_net *net, mn_row_fetcher *fetch, void *context) {
    net->fetch_rows = fetch;
    net->fetch_context = context;
}

static int fetch_rows(struct mn_net *net, uint64_t batch, struct mn_error *err) {
    float unused;
    MN_TRY(mn_net_run(net->index_net, &(struct mn_pass){.batch = batch}, &unused, err));
    mn_lookups_read_indexes(net->lookups, mn_net_program(net->index_net));
    return net->fetch_rows(net->fetch_context, net, err);
}

static int take_batch(struct mn_net *net, uint64_t batch, struct mn_error *err) {
    int64_t start_us = mn_now_us();
    int code = mn_sources_take(net->sources, batch, net->inputs, err);
    net->data_wait_us += mn_now_us() - start_us;
    return code;
}

int64_t mn_net_data_wait_us(const struct mn_net *net) {
    return net->data_wait_us;
}

/* A failure shows again when the batch is taken for its own pass. */
static const void *const *take_upcoming(void *context, uint64_t *batch) {
    struct mn_net *net = context;
    struct mn_error unused;
    *batch = net->upcoming_batch;
    return take_batch(net, *batch, &unused) == MN_OK ? net->inputs : NULL;
}

/* When the feeds are what limits training, waiting for them here would keep the next hint from them
 * until the servers have answered. */
static const void *const *take_upcoming_after_pushes(void *context, uint64_t *batch) {
    enum { PATIENCE_US = 1000, PAUSE_PASSES = 32 };
    struct mn_net *net = context;
    if (net->lookahead_pause > 0 && net->lookahead_pause--) return NULL;
    int64_t start_us = mn_now_us();
    const void *const *inputs = take_upcoming(net, batch);
    if (mn_now_us() - start_us > PATIENCE_US) net->lookahead_pause = PAUSE_PASSES;
    return inputs;
}

int mn_net_run(struct mn_net *net, const struct mn_pass *pass, float *loss, struct mn_error *err) {
    if (net->index_net) MN_TRY(fetch_rows(net, pass->batch, err));
    if (pass->done_ops == 0) MN_TRY(take_batch(net, pass->batch, err));
    struct mn_step step = {
        .batch = pass->batch,
        .first_op = pass->done_ops,
        .inputs = net->inputs,
        .accumulate = pass->accumulate,
        .on_gradient = pass->on_gradient,
        .context = pass->context,
        .op_seconds = pass->op_seconds,
        .launch_seconds = pass->launch_seconds,
        .is_partial = pass->is_partial,
        .same_weights = pass->same_weights,
        .upcoming_context = net,
    };
    /* What the user will put in an Input blob, or the servers in a table, cannot be known ahead. */
    if (net->has_upcoming && net->upcoming_batch != pass->batch &&
        !mn_sources_named_input(net->sources, 0) && !net->index_net)
        step.take_upcoming = pass->on_gradient ? take_upcoming_after_pushes : take_upcoming;
    net->has_upcoming = false;
    struct mn_fault fault = {0};
    MN_TRY(net->device->backend->run(net->executable, &step, &fault, err));
    if (fault.op) {
        mn_error_set(err, MN_EINVAL, "%s %g in batch %" PRIu64 " is outside 0 to %" PRId64,
                     fault.op->range.noun, fault.value, pass->batch, fault.op->range.limit - 1);
        return mn_layer_blame(net->spec, fault.op->layer, err);
    }
    *loss = *(const float *)mn_buffer_of(&net->graph, &net->loss)->host;
    return mn_sinks_write(net->sinks, net->spec, &net->graph, err);
}

struct early_pass {
    const struct mn_program *program;
    bool (*await)(void *context, size_t param);
    void *context;
    bool *is_here; /* for each parameter */
    size_t done_ops;
};

static bool may_run_early(void *gate, const struct mn_op *op) {
    struct early_pass *early = gate;
    if (op->is_backward && op->kind != MN_OP_GRADIENT_READY) return false; /* as of statistics */
    for (int slot = 0; slot < 2 * MN_ROLE_COUNT; slot++) {
        const struct mn_buffer *buffer = &early->program->buffers[mn_operand(op, slot)->buffer];
        bool is_param = buffer->kind == MN_BUFFER_WEIGHTS || buffer->kind == MN_BUFFER_GRADIENT;
        if (!is_param || early->is_here[buffer->index]) continue;
        if (!early->await(early->context, buffer->index)) return false;
        early->is_here[buffer->index] = true;
    }
    early->done_ops++;
    return true;
}

size_t mn_net_run_early(struct mn_net *net, uint64_t batch,
                        bool (*await)(void *context, size_t param), void *context) {
    struct mn_error unused;
    if (net->device->is_gpu || net->index_net || mn_net_carries_state(net) ||
        take_batch(net, batch, &unused) != MN_OK)
        return 0;
    struct early_pass early = {&net->graph.program, await, context,
                               .is_here = mn_alloc(mn_net_params(net)->param_count, sizeof(bool))};
    struct mn_step step = {batch, net->inputs, .may_run = may_run_early, .gate = &early};
    struct mn_fault fault = {0};
    int code = net->device->backend->run(net->executable, &step, &fault, &unused);
    free(early.is_here);
    return code == MN_OK && !fault.op ? early.done_ops : 0;
}

int mn_net_read_blob(struct mn_net *net, size_t blob, float *values, struct mn_error *err) {
    if (!net->blobs[blob].copy)
        return mn_fail(err, MN_EINVAL, "blob \"%s\" was not kept", net->blobs[blob].info.name);
    const struct mn_buffer *copy = &net->graph.program.buffers[net->blobs[blob].copy];
    memcpy(values, copy->host, copy->bytes);
    return MN_OK;
}
