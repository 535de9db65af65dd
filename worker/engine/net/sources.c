#include "worker/engine/net/sources.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/caffe/net_files.h"
#include "worker/engine/data/feed.h"
#include "worker/engine/net/net.h"

/* A data layer. Its tops are the step's inputs from `first_input` on, and the crops follow them. */
struct source {
    struct mn_feed *feed;
    size_t layer, top_count, first_input;
};

struct mn_sources {
    const struct mn_net_spec *spec;
    struct source *items;
    size_t count;
    struct mn_named_input *named_inputs;
    size_t named_input_count;
};

struct mn_sources *mn_sources_new(const struct mn_net_spec *spec) {
    return mn_copy_bytes(&(struct mn_sources){.spec = spec}, sizeof(struct mn_sources));
}

void mn_sources_free(struct mn_sources *sources) {
    for (size_t i = 0; i < sources->count; i++) mn_feed_free(sources->items[i].feed);
    free(sources->items);
    free(sources->named_inputs);
    free(sources);
}

static struct mn_tensor new_input(struct mn_graph *graph, struct mn_shape shape) {
    return mn_new_buffer(graph, MN_BUFFER_INPUT, mn_tensor_row_major(&shape));
}

static struct mn_tensor cut_images(struct mn_graph *graph, const struct mn_feed_top *top,
                                   struct mn_tensor raw, struct mn_tensor crops) {
    struct mn_op op = {.kind = MN_OP_IMAGE, .image = {top->raw_is_bytes, top->scale}};
    const int64_t *dims = top->raw_shape.dims;
    struct mn_shape record = MN_SHAPE(dims[1], dims[2], dims[3]);
    op.in[MN_X] = raw;
    op.in[MN_INDEX] = crops;
    if (top->mean) {
        struct mn_shape shape = top->mean_is_per_channel ? MN_SHAPE(dims[1], 1, 1) : record;
        op.in[MN_MEAN] = mn_broadcast(mn_new_constant(graph, shape, top->mean), record);
    }
    op.out[MN_Y] = mn_new_buffer(graph, MN_BUFFER_SCRATCH, mn_tensor_channels_last(&top->shape));
    mn_graph_emit(graph, &op);
    return op.out[MN_Y];
}

static int plan_without_data(struct mn_layer *layer, struct mn_error *err) {
    for (size_t i = 0; i < layer->top_count; i++) {
        struct mn_shape shape;
        MN_TRY(mn_stated_shape(layer->spec, i, layer->config->record_shapes, &shape, err));
        MN_TRY(mn_check_size(&shape, err));
        layer->tops[i] = new_input(layer->graph, shape);
    }
    return MN_OK;
}

/* For after the feed has failed to open with `err`. Data that is there, but wrong, stays an error.
 */
static int do_without_missing_data(struct mn_layer *layer, struct mn_error *err) {
    if (!layer->config->may_lack_data || mn_layer_is_at_hand(layer->net_spec, layer->spec))
        return err->code;
    struct mn_error advice;
    if (plan_without_data(layer, &advice) == MN_OK) return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s; %s", err->text, advice.text);
}

int mn_layer_feed(struct mn_layer *layer, struct mn_error *err) {
    struct mn_graph *graph = layer->graph;
    struct mn_feed_config config = {.seed = layer->config->seed, .shuffle = layer->config->shuffle};
    struct source source = {.layer = graph->layer,
                            .top_count = layer->top_count,
                            .first_input = graph->program.input_count};
    for (size_t i = 0; i < layer->top_count; i++)
        if (mn_record_shapes_find(layer->config->record_shapes, layer->spec->top[i]))
            return plan_without_data(layer, err);
    if (mn_feed_open(layer->net_spec, layer->spec, &config, &source.feed, err) != MN_OK)
        return do_without_missing_data(layer, err);
    MN_APPEND(layer->sources->items, layer->sources->count, source);

    const struct mn_feed_top *tops = mn_feed_tops(source.feed);
    int64_t records = 1;
    for (size_t i = 0; i < layer->top_count; i++) {
        MN_TRY(mn_check_size(&tops[i].raw_shape, err));
        layer->tops[i] = new_input(graph, tops[i].raw_shape);
        if (tops[i].raw_is_bytes) mn_buffer_of(graph, &layer->tops[i])->bytes /= sizeof(float);
        if (tops[i].is_image) records = tops[i].shape.dims[0];
    }
    struct mn_tensor crops = new_input(graph, MN_SHAPE(records, 3));
    for (size_t i = 0; i < layer->top_count; i++)
        if (tops[i].is_image) layer->tops[i] = cut_images(graph, &tops[i], layer->tops[i], crops);
    return MN_OK;
}

/* A feed can check a top that reaches the layer whole and unchanged, and name the record. */
static bool leave_to_feed(struct mn_layer *layer, const struct mn_tensor *indexes,
                          const struct mn_index_range *range) {
    const struct mn_buffer *buffer = mn_buffer_of(layer->graph, indexes);
    if (buffer->kind != MN_BUFFER_INPUT || !mn_covers_buffer(layer->graph, indexes)) return false;
    for (size_t i = 0; i < layer->sources->count; i++) {
        const struct source *source = &layer->sources->items[i];
        size_t top = buffer->index - source->first_input;
        if (buffer->index < source->first_input || top >= source->top_count) continue;
        int32_t ignored = (int32_t)fmin(range->ignored, INT32_MAX);
        mn_feed_expect_classes(source->feed, top, range->limit,
                               range->has_ignored ? &ignored : NULL, layer->spec->name);
        return true;
    }
    return false;
}

void mn_layer_check_indexes(struct mn_layer *layer, struct mn_tensor indexes,
                            struct mn_index_range range) {
    if (leave_to_feed(layer, &indexes, &range)) return;
    struct mn_op op = {.kind = MN_OP_CHECK, .range = range};
    op.in[MN_INDEX] = mn_reinterpret(mn_dense(layer->graph, mn_detach(indexes)),
                                     MN_SHAPE((int64_t)mn_shape_count(&indexes.shape)));
    mn_graph_emit(layer->graph, &op);
}

void mn_layer_input(struct mn_layer *layer, size_t top, struct mn_shape shape) {
    const char *name = layer->spec->top[top];
    for (size_t i = 0; layer->config->input_rows && i < layer->config->resized_input_count; i++)
        if (strcmp(layer->config->resized_inputs[i], name) == 0)
            shape.dims[0] = layer->config->input_rows;
    MN_APPEND(layer->sources->named_inputs, layer->sources->named_input_count,
              (struct mn_named_input){name, shape, layer->graph->program.input_count});
    layer->tops[top] = new_input(layer->graph, shape);
}

const struct mn_named_input *mn_sources_named_input(const struct mn_sources *sources,
                                                    size_t index) {
    return index < sources->named_input_count ? &sources->named_inputs[index] : NULL;
}

uint64_t mn_sources_record_count(const struct mn_sources *sources) {
    return sources->count ? mn_feed_record_count(sources->items[0].feed) : 0;
}

int mn_sources_record_key(struct mn_sources *sources, uint64_t position, char **key,
                          struct mn_error *err) {
    if (mn_feed_key(sources->items[0].feed, position, key, err) == MN_OK) return MN_OK;
    return mn_layer_blame(sources->spec, sources->items[0].layer, err);
}

int mn_sources_check_data(struct mn_sources *sources, struct mn_error *err) {
    for (size_t i = 0; i < sources->count; i++)
        if (mn_feed_check(sources->items[i].feed, err) != MN_OK)
            return mn_layer_blame(sources->spec, sources->items[i].layer, err);
    return MN_OK;
}

void mn_sources_prefetch(struct mn_sources *sources, uint64_t batch) {
    for (size_t i = 0; i < sources->count; i++) mn_feed_prefetch(sources->items[i].feed, batch);
}

int mn_sources_take(struct mn_sources *sources, uint64_t batch, const void **inputs,
                    struct mn_error *err) {
    for (size_t i = 0; i < sources->count; i++) {
        const struct source *source = &sources->items[i];
        struct mn_feed_batch taken;
        if (mn_feed_take(source->feed, batch, &taken, err) != MN_OK)
            return mn_layer_blame(sources->spec, source->layer, err);
        const void **own = inputs + source->first_input;
        for (size_t top = 0; top < source->top_count; top++) own[top] = taken.raw[top];
        own[source->top_count] = taken.crops;
    }
    return MN_OK;
}
