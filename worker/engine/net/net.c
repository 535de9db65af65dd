/* Preparing and running a planned net. */
#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "worker/engine/net/parts.h"

void mn_net_free(struct mn_net *net) {
    if (!net) return;
    mn_net_unload(net);
    mn_pages_free(net->host_memory, net->host_bytes);
    for (size_t i = 0; i < net->source_count; i++) mn_feed_free(net->sources[i].feed);
    for (size_t i = 0; i < net->description->n_layer; i++) free(net->top_shapes[i]);
    mn_sinks_free(net->sinks);
    mn_lookups_free(net->lookups);
    mn_params_clear(&net->params);
    free(net->graph.hosts);
    mn_graph_clear(&net->graph);
    free(net->top_shapes);
    free(net->layer_names);
    free(net->blobs);
    mn_name_index_clear(&net->blob_names);
    mn_name_index_clear(&net->flattened);
    free(net->sources);
    free(net->named_inputs);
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
    if (mn_feed_key(net->sources[0].feed, position, key, err) == MN_OK) return MN_OK;
    return mn_net_blame(net, net->sources[0].layer, err);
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
    for (size_t i = 0; i < net->named_input_count; i++)
        net->host_bytes =
            MN_MAX(net->host_bytes, mn_shape_count(&net->named_inputs[i].shape) * sizeof(float));
    for (size_t i = 1; i < program->buffer_count; i++)
        net->host_bytes += output_bytes(&program->buffers[i]);
    net->host_memory = mn_pages_new(net->host_bytes, "the net's outputs", err);
    if (!net->host_memory) return MN_ENOMEM;

    char *next = net->host_memory;
    for (size_t i = 1; i < program->buffer_count; i++) {
        struct mn_buffer *buffer = &program->buffers[i];
        if (buffer->kind == MN_BUFFER_WEIGHTS) buffer->host = weights[buffer->index];
        if (buffer->kind == MN_BUFFER_GRADIENT && gradients)
            buffer->host = gradients[buffer->index];
        if (buffer->kind == MN_BUFFER_OUTPUT) buffer->host = next;
        next += output_bytes(buffer);
    }
    for (size_t i = 0; i < net->named_input_count; i++)
        if (!net->inputs[net->named_inputs[i].input])
            net->inputs[net->named_inputs[i].input] = next;
    net->device = device;
    MN_TRY(mn_net_load(net, err));
    return mn_lookups_prepare(net, device, err);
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

static int take_batch(struct mn_net *net, uint64_t batch, struct mn_error *err) {
    int64_t start_us = mn_now_us();
    int code = mn_sources_take(net, batch, err);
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
    MN_TRY(mn_lookups_fetch(net, pass->batch, err));
    MN_TRY(take_batch(net, pass->batch, err));
    struct mn_step step = {
        .batch = pass->batch,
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
    if (net->has_upcoming && net->upcoming_batch != pass->batch && net->named_input_count == 0 &&
        !net->lookups)
        step.take_upcoming = pass->on_gradient ? take_upcoming_after_pushes : take_upcoming;
    net->has_upcoming = false;
    struct mn_fault fault = {0};
    MN_TRY(net->device->backend->run(net->executable, &step, &fault, err));
    if (fault.op) {
        mn_error_set(err, MN_EINVAL, "%s %g in batch %" PRIu64 " is outside 0 to %" PRId64,
                     fault.op->range.noun, fault.value, pass->batch, fault.op->range.limit - 1);
        return mn_net_blame(net, fault.op->layer, err);
    }
    *loss = *(const float *)mn_buffer_of(&net->graph, &net->loss)->host;
    return mn_sinks_write(net, err);
}

int mn_net_read_blob(struct mn_net *net, size_t blob, float *values, struct mn_error *err) {
    if (!net->blobs[blob].copy)
        return mn_fail(err, MN_EINVAL, "blob \"%s\" was not kept", net->blobs[blob].info.name);
    const struct mn_buffer *copy = &net->graph.program.buffers[net->blobs[blob].copy];
    memcpy(values, copy->host, copy->bytes);
    return MN_OK;
}
