#include <string.h>

#include "worker/layers/layers.h"

/* The shape of the bottom's axes [axis, axis + count); a count of -1 means all that are left. */
static int span_of(const struct mn_shape *bottom, int axis, int count, struct mn_shape *out,
                   struct mn_error *err) {
    if (count < -1 || count > bottom->rank - axis)
        return mn_fail(err, MN_EINVAL, "its bottom, %s, has no %d axes from axis %d",
                       mn_shape_text(bottom).text, count, axis);
    *out = (struct mn_shape){.rank = count < 0 ? bottom->rank - axis : count};
    memcpy(out->dims, bottom->dims + axis, (size_t)out->rank * sizeof *out->dims);
    return MN_OK;
}

static int plan_scale(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__ScaleParameter *settings =
        MN_OR_DEFAULT(layer->spec->scale_param, CAFFE__SCALE_PARAMETER__INIT);
    struct mn_graph *graph = layer->graph;
    struct mn_tensor x = layer->bottoms[0], gain = layer->bottoms[layer->bottom_count - 1], shift;
    bool is_learned = layer->bottom_count == 1;
    int axis = 0, count = is_learned ? settings->num_axes : gain.shape.rank;
    struct mn_shape shape;
    if (count != 0) MN_TRY(mn_find_axis(&x.shape, settings->axis, &axis, err));
    MN_TRY(span_of(&x.shape, axis, count, &shape, err));
    if (is_learned) MN_TRY(mn_layer_param(layer, shape, settings->filler, 1, &gain, err));
    if (!mn_shape_equal(&gain.shape, &shape))
        return mn_fail(err, MN_EINVAL, "its second bottom is %s, but the first has %s from axis %d",
                       mn_shape_text(&gain.shape).text, mn_shape_text(&shape).text, axis);
    /* Two maps of one function each, which a batch norm before them can absorb. */
    struct mn_tensor y =
        mn_map(mn_multiply(mn_read(graph, x), mn_read(graph, mn_align(gain, axis, x.shape.rank))));
    if (settings->bias_term) {
        MN_TRY(mn_layer_param(layer, shape, settings->bias_filler, 0, &shift, err));
        y = mn_map(mn_add(mn_read(graph, y), mn_read(graph, mn_align(shift, axis, x.shape.rank))));
    }
    layer->tops[0] = y;
    return MN_OK;
}

const struct mn_layer_type mn_scale_layer = {
    .name = "Scale", .bottoms = {1, 2}, .tops = {1, 1}, .plan = plan_scale};
