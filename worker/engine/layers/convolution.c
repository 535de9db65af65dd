#include "worker/engine/layers/convolution.h"

#include <inttypes.h>

#include "lib/base/memory.h"

enum { LARGEST_SETTING = 1 << 24 };

/* A setting is given once for all axes, once for each, or as name_h and name_w. */
struct setting {
    const char *name, *prefix;
    size_t count;
    const uint32_t *values;
    bool has_h_or_w;
    uint32_t h_and_w[2];
    uint32_t usual, least;
};

static int read_setting(struct setting setting, int rank, int out[MN_MAX_SPATIAL_RANK],
                        struct mn_error *err) {
    if (setting.has_h_or_w && (setting.count || rank != 2))
        return mn_fail(err, MN_EINVAL, "%s_h and %s_w need two spatial axes, and no %s",
                       setting.prefix, setting.prefix, setting.name);
    if (setting.has_h_or_w) setting.values = setting.h_and_w, setting.count = 2;
    if (setting.count > 1 && setting.count != (size_t)rank)
        return mn_fail(err, MN_EINVAL, "%s is given %zu times, for %d spatial axes", setting.name,
                       setting.count, rank);
    int first = MN_MAX(2 - rank, 0);
    for (int i = 0; i < MN_MAX_SPATIAL_RANK; i++) out[i] = (int)setting.least;
    for (int i = 0; i < rank; i++) {
        uint32_t value = setting.count ? setting.values[setting.count > 1 ? i : 0] : setting.usual;
        if (value < setting.least || value > LARGEST_SETTING)
            return mn_fail(err, MN_EINVAL, "%s must be from %u to %d on every axis, not %u",
                           setting.name, setting.least, LARGEST_SETTING, value);
        out[first + i] = (int)value;
    }
    return MN_OK;
}

static int read_stencil(const Caffe__ConvolutionParameter *p, int rank, struct mn_stencil *stencil,
                        struct mn_error *err) {
    bool has_kernel_sides = p->has_kernel_h || p->has_kernel_w;
    if (!p->n_kernel_size && !has_kernel_sides)
        return mn_fail(err, MN_EINVAL, "convolution_param needs a kernel_size");
    /* clang-format off */
    struct setting settings[] = {
        {"kernel_size", "kernel", p->n_kernel_size, p->kernel_size, has_kernel_sides,
         {p->kernel_h, p->kernel_w}, 0, 1},
        {"stride", "stride", p->n_stride, p->stride, p->has_stride_h || p->has_stride_w,
         {p->stride_h, p->stride_w}, 1, 1},
        {"pad", "pad", p->n_pad, p->pad, p->has_pad_h || p->has_pad_w, {p->pad_h, p->pad_w}, 0, 0},
        {"dilation", "dilation", p->n_dilation, p->dilation, false, {0}, 1, 1},
    };
    /* clang-format on */
    int *targets[] = {stencil->kernel, stencil->stride, stencil->pad, stencil->dilation};
    for (size_t i = 0; i < MN_COUNT(settings); i++)
        MN_TRY(read_setting(settings[i], rank, targets[i], err));
    stencil->groups = (int)MN_MIN(p->group, INT32_MAX);
    return MN_OK;
}

int mn_read_convolution_geometry(const Caffe__ConvolutionParameter *settings,
                                 const struct mn_shape *bottom, struct mn_convolution_geometry *out,
                                 struct mn_error *err) {
    if (!settings) return mn_fail(err, MN_EINVAL, "it needs a convolution_param");
    MN_TRY(mn_find_axis(bottom, settings->axis, &out->axis, err));
    int rank = out->spatial_rank = bottom->rank - out->axis - 1;
    if (rank > MN_MAX_SPATIAL_RANK)
        return mn_fail(err, MN_EINVAL, "its bottom, %s, has %d spatial axes; the limit is %d",
                       mn_shape_text(bottom).text, rank, MN_MAX_SPATIAL_RANK);
    out->input =
        MN_SHAPE((int64_t)mn_shape_span(bottom, 0, out->axis), bottom->dims[out->axis], 1, 1);
    out->input.rank = 2 + MN_MAX(rank, 2);
    for (int i = 1; i <= rank; i++)
        out->input.dims[out->input.rank - i] = bottom->dims[bottom->rank - i];
    return read_stencil(settings, rank, &out->stencil, err);
}

static int64_t reach_of(const struct mn_stencil *stencil, int i) {
    return (int64_t)(stencil->kernel[i] - 1) * stencil->dilation[i] + 1;
}

int mn_convolved_shape(const struct mn_convolution_geometry *geometry, int64_t channels,
                       struct mn_shape *out, struct mn_error *err) {
    const struct mn_stencil *stencil = &geometry->stencil;
    *out = geometry->input;
    out->dims[1] = channels;
    for (int i = 0; i < out->rank - 2; i++) {
        int64_t padded = out->dims[2 + i] + 2 * (int64_t)stencil->pad[i];
        int64_t reach = reach_of(stencil, i);
        /* Caffe's division rounds towards zero, so less than a stride too much gives one output. */
        if (reach >= padded + stencil->stride[i])
            return mn_fail(err, MN_EINVAL,
                           "its kernel spans %" PRId64 ", but the padded input (%s) only %" PRId64,
                           reach, mn_shape_text(&geometry->input).text, padded);
        out->dims[2 + i] = (padded - reach) / stencil->stride[i] + 1;
    }
    return mn_check_size(out, err);
}

struct mn_shape mn_convolution_top_shape(const struct mn_convolution_geometry *geometry,
                                         const struct mn_shape *bottom,
                                         const struct mn_shape *result) {
    struct mn_shape top = *bottom;
    top.dims[geometry->axis] = result->dims[1];
    for (int i = 1; i <= geometry->spatial_rank; i++)
        top.dims[top.rank - i] = result->dims[result->rank - i];
    return top;
}

/* Declares weights [rows, columns, kernel...], as ops see them, and the bias if there is one. */
static int declare_params(struct mn_layer *layer, const struct mn_convolution_geometry *geometry,
                          int64_t rows, int64_t columns, struct mn_tensor *weights,
                          struct mn_tensor *bias, struct mn_error *err) {
    const Caffe__ConvolutionParameter *settings = layer->spec->convolution_param;
    struct mn_shape seen = MN_SHAPE(rows, columns), stored = seen;
    for (int i = 0; i < geometry->input.rank - 2; i++) {
        seen.dims[seen.rank++] = geometry->stencil.kernel[i];
        if (i >= 2 - geometry->spatial_rank)
            stored.dims[stored.rank++] = geometry->stencil.kernel[i];
    }
    MN_TRY(mn_layer_param(layer, stored, settings->weight_filler, 0, weights, err));
    *weights = mn_reinterpret(*weights, seen);
    *bias = MN_NO_TENSOR;
    if (!settings->bias_term) return MN_OK;
    return mn_layer_param(layer, MN_SHAPE(settings->num_output), settings->bias_filler, 0, bias,
                          err);
}

/* Checks the bottoms, tops, num_output and group. */
static int read_geometry(const struct mn_layer *layer, struct mn_convolution_geometry *out,
                         struct mn_error *err) {
    const Caffe__ConvolutionParameter *settings = layer->spec->convolution_param;
    if (layer->top_count != layer->bottom_count)
        return mn_fail(err, MN_EINVAL, "it needs one top for each bottom");
    MN_TRY(mn_layer_expect_equal_bottoms(layer, err));
    MN_TRY(mn_read_convolution_geometry(settings, &layer->bottoms[0].shape, out, err));
    if (!settings->num_output) return mn_fail(err, MN_EINVAL, "num_output must be at least 1");
    if (!settings->group || out->input.dims[1] % settings->group ||
        settings->num_output % settings->group)
        return mn_fail(err, MN_EINVAL,
                       "group (%u) must divide both num_output (%u) and the input's %" PRId64
                       " channels",
                       settings->group, settings->num_output, out->input.dims[1]);
    return MN_OK;
}

/* Appends zeros where the kernel is larger than the padded input, which the op does not allow. */
static struct mn_tensor under_kernel(struct mn_graph *graph, struct mn_tensor x,
                                     const struct mn_stencil *stencil) {
    struct mn_shape shape = x.shape;
    for (int i = 0; i < shape.rank - 2; i++)
        shape.dims[2 + i] =
            MN_MAX(shape.dims[2 + i], reach_of(stencil, i) - 2 * (int64_t)stencil->pad[i]);
    if (mn_shape_equal(&shape, &x.shape)) return x;
    struct mn_tensor larger = mn_new_like(graph, shape, x), corner = larger;
    corner.shape = x.shape;
    mn_store(larger, mn_number(graph, 0));
    mn_store_sum(corner, mn_read(graph, x), true);
    return larger;
}

static int spread_shape(const struct mn_convolution_geometry *geometry, int64_t channels,
                        struct mn_shape *out, struct mn_error *err) {
    const struct mn_stencil *stencil = &geometry->stencil;
    *out = geometry->input;
    out->dims[1] = channels;
    for (int i = 0; i < out->rank - 2; i++) {
        int64_t size = (out->dims[2 + i] - 1) * stencil->stride[i] + reach_of(stencil, i);
        out->dims[2 + i] = size - 2 * (int64_t)stencil->pad[i];
        if (out->dims[2 + i] < 1)
            return mn_fail(err, MN_EINVAL,
                           "a pad of %d leaves nothing of an output %" PRId64 " wide",
                           stencil->pad[i], size);
    }
    return mn_check_size(out, err);
}

/* A deconvolution is the transpose of a convolution, with weights [inputs, outputs / group,
 * kernel...]. */
static int plan(struct mn_layer *layer, bool is_transposed, struct mn_error *err) {
    struct mn_graph *graph = layer->graph;
    struct mn_convolution_geometry geometry;
    struct mn_shape result;
    struct mn_tensor weights, bias;
    MN_TRY(read_geometry(layer, &geometry, err));
    const struct mn_stencil *stencil = &geometry.stencil;
    int64_t inputs = geometry.input.dims[1], outputs = layer->spec->convolution_param->num_output;
    MN_TRY((is_transposed ? spread_shape : mn_convolved_shape)(&geometry, outputs, &result, err));
    int64_t rows = is_transposed ? inputs : outputs, columns = is_transposed ? outputs : inputs;
    MN_TRY(declare_params(layer, &geometry, rows, columns / stencil->groups, &weights, &bias, err));
    struct mn_shape top = mn_convolution_top_shape(&geometry, &layer->bottoms[0].shape, &result);
    for (size_t i = 0; i < layer->bottom_count; i++) {
        struct mn_tensor x = mn_reshape(graph, layer->bottoms[i], geometry.input);
        struct mn_tensor y = is_transposed ? mn_deconvolve(graph, x, weights, stencil, result)
                                           : mn_convolve(graph, under_kernel(graph, x, stencil),
                                                         weights, bias, stencil, result);
        if (is_transposed && bias.buffer)
            y = mn_map(mn_add(mn_read(graph, y), mn_read(graph, mn_align(bias, 1, result.rank))));
        layer->tops[i] = mn_reshape(graph, y, top);
    }
    return MN_OK;
}

int mn_plan_convolution(struct mn_layer *layer, struct mn_error *err) {
    return plan(layer, false, err);
}

int mn_plan_deconvolution(struct mn_layer *layer, struct mn_error *err) {
    return plan(layer, true, err);
}
