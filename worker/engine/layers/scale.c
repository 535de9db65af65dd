#include <string.h>

#include "worker/engine/layers/common.h"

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

static struct mn_tensor apply(struct mn_graph *graph, enum mn_function function, struct mn_tensor x,
                              struct mn_tensor operand, int axis) {
    return mn_map(mn_binary(function, mn_read(graph, x),
                            mn_read(graph, mn_align(operand, axis, x.shape.rank))));
}

struct operand_settings {
    int axis, axis_count;
    const Caffe__FillerParameter *filler;
    float fallback;
};

/* The second bottom, or else a new blob. It spans some of the first bottom's axes, from `*axis`. */
static int find_operand(struct mn_layer *layer, struct operand_settings settings,
                        struct mn_tensor *out, int *axis, struct mn_error *err) {
    const struct mn_shape *bottom = &layer->bottoms[0].shape;
    bool is_learned = layer->bottom_count == 1;
    *out = layer->bottoms[layer->bottom_count - 1];
    *axis = 0;
    int count = is_learned ? settings.axis_count : out->shape.rank;
    struct mn_shape shape;
    if (count != 0) MN_TRY(mn_find_axis(bottom, settings.axis, axis, err));
    MN_TRY(span_of(bottom, *axis, count, &shape, err));
    if (is_learned)
        return mn_layer_param(layer, shape, settings.filler, settings.fallback, out, err);
    if (mn_shape_equal(&out->shape, &shape)) return MN_OK;
    return mn_fail(err, MN_EINVAL, "its second bottom is %s, but the first has %s from axis %d",
                   mn_shape_text(&out->shape).text, mn_shape_text(&shape).text, *axis);
}

int mn_plan_scale(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__ScaleParameter *p =
        MN_OR_DEFAULT(layer->spec->scale_param, CAFFE__SCALE_PARAMETER__INIT);
    struct mn_tensor gain, shift;
    int axis;
    MN_TRY(find_operand(layer, (struct operand_settings){p->axis, p->num_axes, p->filler, 1}, &gain,
                        &axis, err));
    /* Two maps of one function each, which a batch norm before them can absorb. */
    layer->tops[0] = apply(layer->graph, MN_MULTIPLY, layer->bottoms[0], gain, axis);
    if (!p->bias_term) return MN_OK;
    MN_TRY(mn_layer_param(layer, gain.shape, p->bias_filler, 0, &shift, err));
    layer->tops[0] = apply(layer->graph, MN_ADD, layer->tops[0], shift, axis);
    return MN_OK;
}

int mn_plan_bias(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__BiasParameter *p =
        MN_OR_DEFAULT(layer->spec->bias_param, CAFFE__BIAS_PARAMETER__INIT);
    struct mn_tensor shift;
    int axis;
    MN_TRY(find_operand(layer, (struct operand_settings){p->axis, p->num_axes, p->filler, 0},
                        &shift, &axis, err));
    layer->tops[0] = apply(layer->graph, MN_ADD, layer->bottoms[0], shift, axis);
    return MN_OK;
}
