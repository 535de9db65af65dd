#include <inttypes.h>

#include "lib/base/memory.h"
#include "worker/engine/layers/common.h"

/* Without an axis the top is [samples, 1 or 2, top_k, 1...]: the indexes, and then the values. */
static struct mn_tensor for_each_sample(struct mn_graph *graph, struct mn_picked top, int rank,
                                        bool with_values) {
    struct mn_tensor parts[] = {top.indexes, top.values};
    int64_t samples = top.indexes.shape.dims[0], k = top.indexes.shape.dims[1];
    int count = with_values ? 2 : 1;
    struct mn_tensor y = mn_new_tensor(graph, MN_SHAPE(samples, count, k));
    for (int i = 0; i < count; i++)
        mn_store(mn_slice(y, 1, i, 1),
                 mn_read(graph, mn_reinterpret(parts[i], MN_SHAPE(samples, 1, k))));
    return mn_align(y, 0, MN_MAX(rank, 3));
}

int mn_plan_argmax(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__ArgMaxParameter *settings =
        MN_OR_DEFAULT(layer->spec->argmax_param, CAFFE__ARG_MAX_PARAMETER__INIT);
    struct mn_tensor x = mn_detach(layer->bottoms[0]);
    int axis = 1, rank = x.shape.rank;
    MN_TRY(mn_layer_expect_rank(layer, 0, 1, MN_MAX_RANK, err));
    if (settings->has_axis)
        MN_TRY(mn_find_axis(&x.shape, settings->axis, &axis, err));
    else
        x = mn_as_rows(layer->graph, x, 1);
    if (settings->top_k < 1 || settings->top_k > x.shape.dims[axis])
        return mn_fail(err, MN_EINVAL, "top_k must be from 1 to %" PRId64 ", not %u",
                       x.shape.dims[axis], settings->top_k);
    struct mn_picked top = mn_top_k(layer->graph, x, axis, settings->top_k);
    if (settings->has_axis)
        layer->tops[0] = settings->out_max_val ? top.values : top.indexes;
    else
        layer->tops[0] = for_each_sample(layer->graph, top, rank, settings->out_max_val);
    return MN_OK;
}
