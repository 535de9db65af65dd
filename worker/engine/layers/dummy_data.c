/* Fills its tops on the device, with new draws for each batch. */
#include <stdlib.h>

#include "lib/base/memory.h"
#include "worker/engine/layers/common.h"
#include "worker/engine/net/filler.h"

/* A repeated field has one entry for all tops, or one for each. */
static int pick(const struct mn_layer *layer, const char *field, size_t count, size_t top,
                size_t *out, struct mn_error *err) {
    *out = count > 1 ? top : 0;
    if (count == 1 || count == layer->top_count) return MN_OK;
    return mn_fail(err, MN_EINVAL, "dummy_data_param needs one %s, or one for each top", field);
}

static int read_shape(const struct mn_layer *layer, const Caffe__DummyDataParameter *p, size_t top,
                      struct mn_shape *shape, struct mn_error *err) {
    const struct {
        const char *field;
        size_t count;
        const uint32_t *values;
    } axes[] = {{"num", p->n_num, p->num},
                {"channels", p->n_channels, p->channels},
                {"height", p->n_height, p->height},
                {"width", p->n_width, p->width}};
    size_t entry;
    if (!p->n_num && !p->n_channels && !p->n_height && !p->n_width) {
        MN_TRY(pick(layer, "shape", p->n_shape, top, &entry, err));
        return mn_read_blob_shape(p->shape[entry], shape, err);
    }
    if (p->n_shape)
        return mn_fail(err, MN_EINVAL, "give either shape, or num, channels, height and width");
    *shape = (struct mn_shape){.rank = MN_COUNT(axes)};
    for (size_t i = 0; i < MN_COUNT(axes); i++) {
        MN_TRY(pick(layer, axes[i].field, axes[i].count, top, &entry, err));
        shape->dims[i] = axes[i].values[entry];
    }
    return mn_check_size(shape, err);
}

static struct mn_term *draw(struct mn_graph *graph, const struct mn_filler *filler,
                            struct mn_tensor top, uint64_t key) {
    struct mn_term *u[3];
    for (size_t i = 0; i < MN_COUNT(u); i++) u[i] = mn_uniform(graph, top, mn_random_key(key, i));
    struct mn_term *value = u[0], *positive = mn_subtract(mn_number(graph, 1), u[0]);
    if (filler->kind == MN_FILL_CONSTANT) return mn_number(graph, filler->shift);
    if (filler->kind == MN_FILL_UNIT_ROWS) {
        unsigned row = mn_axes(MN_MIN(1, top.shape.rank), top.shape.rank);
        return mn_divide(positive, mn_read(graph, mn_sum(positive, row)));
    }
    if (filler->kind == MN_FILL_GAUSSIAN)
        value = mn_multiply(mn_unary(MN_SQRT, mn_times(mn_unary(MN_LOG, positive), -2)),
                            mn_unary(MN_COS, mn_times(u[1], 2 * (float)M_PI)));
    value = mn_plus(mn_times(value, filler->scale), filler->shift);
    if (filler->density == 1) return value;
    return mn_multiply(value, mn_binary(MN_GREATER, mn_number(graph, filler->density), u[2]));
}

static int bilinear(struct mn_graph *graph, const struct mn_filler *filler, struct mn_shape shape,
                    struct mn_term **out, struct mn_error *err) {
    shape.dims[0] = shape.dims[1] = 1;
    float *values = calloc(mn_shape_count(&shape), sizeof *values);
    if (!values) return mn_fail(err, MN_ENOMEM, "out of memory for the bilinear filler");
    mn_filler_fill(filler, &shape, 0, values);
    *out = mn_read(graph, mn_new_constant(graph, shape, values));
    free(values);
    return MN_OK;
}

int mn_plan_dummy_data(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__DummyDataParameter *settings =
        MN_OR_DEFAULT(layer->spec->dummy_data_param, CAFFE__DUMMY_DATA_PARAMETER__INIT);
    for (size_t i = 0; i < layer->top_count; i++) {
        struct mn_shape shape;
        struct mn_filler filler;
        struct mn_term *value;
        size_t count = settings->n_data_filler, entry = 0;
        MN_TRY(read_shape(layer, settings, i, &shape, err));
        if (count) MN_TRY(pick(layer, "data_filler", count, i, &entry, err));
        MN_TRY(mn_filler_resolve(count ? settings->data_filler[entry] : NULL, 0, &shape, &filler,
                                 err));
        struct mn_tensor layout =
            shape.rank >= 4 ? mn_tensor_channels_last(&shape) : mn_tensor_row_major(&shape);
        layer->tops[i] = mn_new_buffer(layer->graph, MN_BUFFER_SCRATCH, layout);
        if (filler.kind == MN_FILL_BILINEAR)
            MN_TRY(bilinear(layer->graph, &filler, shape, &value, err));
        else
            value = draw(layer->graph, &filler, layer->tops[i], mn_random_key(layer->key, i));
        mn_store(layer->tops[i], value);
    }
    return MN_OK;
}
