/* Embed and BatchReindex: rows picked by a blob of indexes. */
#include "worker/engine/layers/common.h"

static void check_indexes(struct mn_layer *layer, struct mn_tensor rows, struct mn_tensor indexes) {
    mn_layer_check_indexes(layer, indexes,
                           (struct mn_index_range){.limit = rows.shape.dims[0], .noun = "index"});
}

int mn_plan_embed(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__EmbedParameter *settings = layer->spec->embed_param;
    struct mn_graph *graph = layer->graph;
    if (!settings || !settings->num_output || !settings->input_dim)
        return mn_fail(err, MN_EINVAL, "embed_param needs num_output and input_dim of at least 1");
    struct mn_shape shape = layer->bottoms[0].shape;
    struct mn_tensor table, bias;
    MN_TRY(mn_append_axis(&shape, settings->num_output, err));
    MN_TRY(mn_check_size(&shape, err));
    MN_TRY(mn_layer_param(layer, MN_SHAPE(settings->input_dim, settings->num_output),
                          settings->weight_filler, 0, &table, err));
    check_indexes(layer, table, layer->bottoms[0]);
    int64_t count = (int64_t)mn_shape_count(&layer->bottoms[0].shape);
    struct mn_tensor y = mn_layer_has_table(layer)
                             ? mn_layer_look_up(layer, MN_SHAPE(count, settings->num_output))
                             : mn_gather(graph, table, layer->bottoms[0]);
    if (settings->bias_term) {
        MN_TRY(mn_layer_param(layer, MN_SHAPE(settings->num_output), settings->bias_filler, 0,
                              &bias, err));
        y = mn_map(mn_add(mn_read(graph, y), mn_read(graph, mn_align(bias, 1, 2))));
    }
    layer->tops[0] = mn_reshape(graph, y, shape);
    return MN_OK;
}

int mn_plan_batch_reindex(struct mn_layer *layer, struct mn_error *err) {
    MN_TRY(mn_layer_expect_rank(layer, 0, 1, MN_MAX_RANK, err));
    MN_TRY(mn_layer_expect_rank(layer, 1, 1, 1, err));
    struct mn_shape shape = layer->bottoms[0].shape;
    shape.dims[0] = layer->bottoms[1].shape.dims[0];
    MN_TRY(mn_check_size(&shape, err));
    struct mn_tensor samples = mn_as_rows(layer->graph, layer->bottoms[0], 1);
    check_indexes(layer, samples, layer->bottoms[1]);
    layer->tops[0] =
        mn_reshape(layer->graph, mn_gather(layer->graph, samples, layer->bottoms[1]), shape);
    return MN_OK;
}
