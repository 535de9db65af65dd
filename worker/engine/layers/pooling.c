
#include <float.h>

#include "worker/engine/layers/common.h"

enum { LARGEST_SETTING = 1 << 24 };

/* Given for both axes at once, or as name_h and name_w. */
struct setting {
    const char *name, *prefix;
    bool has_both, has_h, has_w;
    uint32_t both, h, w, least;
};

static int read_setting(struct setting setting, int out[2], struct mn_error *err) {
    if (setting.has_h != setting.has_w || (setting.has_h && setting.has_both))
        return mn_fail(err, MN_EINVAL, "give either %s, or both %s_h and %s_w", setting.name,
                       setting.prefix, setting.prefix);
    for (int i = 0; i < 2; i++) {
        uint32_t value = !setting.has_h ? setting.both : i ? setting.w : setting.h;
        if (value < setting.least || value > LARGEST_SETTING)
            return mn_fail(err, MN_EINVAL, "%s must be from %u to %d, not %u", setting.name,
                           setting.least, LARGEST_SETTING, value);
        out[i] = (int)value;
    }
    return MN_OK;
}

static int read_stencil(const Caffe__PoolingParameter *p, const struct mn_shape *x,
                        struct mn_stencil *stencil, struct mn_error *err) {
    bool has_kernel = p->has_kernel_size || p->has_kernel_h || p->has_kernel_w;
    if (has_kernel == (bool)p->global_pooling)
        return mn_fail(err, MN_EINVAL, "pooling_param needs either kernel_size or global_pooling");
    MN_TRY(read_setting((struct setting){"stride", "stride", p->has_stride, p->has_stride_h,
                                         p->has_stride_w, p->stride, p->stride_h, p->stride_w, 1},
                        stencil->stride, err));
    MN_TRY(read_setting((struct setting){"pad", "pad", p->has_pad, p->has_pad_h, p->has_pad_w,
                                         p->pad, p->pad_h, p->pad_w, 0},
                        stencil->pad, err));
    if (has_kernel)
        return read_setting((struct setting){"kernel_size", "kernel", p->has_kernel_size,
                                             p->has_kernel_h, p->has_kernel_w, p->kernel_size,
                                             p->kernel_h, p->kernel_w, 1},
                            stencil->kernel, err);
    for (int i = 0; i < 2; i++) {
        stencil->kernel[i] = (int)x->dims[2 + i];
        if (stencil->pad[i] || stencil->stride[i] != 1)
            return mn_fail(err, MN_EINVAL, "global_pooling takes no pad and no stride");
    }
    return MN_OK;
}

/* Rounds up unless told not to, and then drops a last patch that would start beyond the input. */
static int pooled_shape(const struct mn_stencil *stencil, const struct mn_shape *x,
                        bool rounds_down, struct mn_shape *out, struct mn_error *err) {
    *out = *x;
    for (int i = 0; i < 2; i++) {
        int64_t size = x->dims[2 + i], pad = stencil->pad[i], stride = stencil->stride[i];
        int64_t travel = size + 2 * pad - stencil->kernel[i];
        if (pad >= stencil->kernel[i])
            return mn_fail(err, MN_EINVAL, "pad must be smaller than kernel_size");
        if (travel <= (rounds_down ? -1 : -stride))
            return mn_fail(err, MN_EINVAL, "a %dx%d kernel is too large for its bottom, %s",
                           stencil->kernel[0], stencil->kernel[1], mn_shape_text(x).text);
        int64_t steps = (rounds_down ? travel : travel + stride - 1) / stride;
        if ((stencil->pad[0] || stencil->pad[1]) && steps * stride >= size + pad) steps--;
        out->dims[2 + i] = steps + 1;
    }
    return MN_OK;
}

/* What stochastic pooling gives on average: sum(x^2) / sum(x). */
static struct mn_tensor expected_pick(struct mn_graph *graph, struct mn_tensor x,
                                      const struct mn_stencil *stencil, struct mn_shape shape) {
    struct mn_tensor squares = mn_map(mn_multiply(mn_read(graph, x), mn_read(graph, x)));
    struct mn_tensor top = mn_pool(graph, squares, MN_POOL_AVERAGE, stencil, shape, 0).values;
    struct mn_tensor bottom = mn_pool(graph, x, MN_POOL_AVERAGE, stencil, shape, 0).values;
    return mn_map(mn_divide(mn_read(graph, top), mn_plus(mn_read(graph, bottom), FLT_MIN)));
}

int mn_layer_pool(struct mn_layer *layer, struct mn_tensor x,
                  const Caffe__PoolingParameter *settings, uint64_t key, struct mn_picked *out,
                  struct mn_error *err) {
    if (x.shape.rank != 4)
        return mn_fail(err, MN_EINVAL, "its bottom must have 4 axes, but is %s",
                       mn_shape_text(&x.shape).text);
    struct mn_stencil stencil = {.dilation = {1, 1, 1}, .groups = 1};
    struct mn_shape shape;
    MN_TRY(read_stencil(settings, &x.shape, &stencil, err));
    bool rounds_down = settings->round_mode == CAFFE__POOLING_PARAMETER__ROUND_MODE__FLOOR;
    MN_TRY(pooled_shape(&stencil, &x.shape, rounds_down, &shape, err));
    enum mn_pooling method = MN_POOL_STOCHASTIC;
    if (settings->pool == CAFFE__POOLING_PARAMETER__POOL_METHOD__MAX) method = MN_POOL_MAX;
    if (settings->pool == CAFFE__POOLING_PARAMETER__POOL_METHOD__AVE) method = MN_POOL_AVERAGE;
    if (method == MN_POOL_STOCHASTIC && (stencil.pad[0] || stencil.pad[1]))
        return mn_fail(err, MN_EINVAL, "STOCHASTIC pooling takes no pad");
    if (method == MN_POOL_STOCHASTIC && !layer->is_training)
        *out = (struct mn_picked){.values = expected_pick(layer->graph, x, &stencil, shape)};
    else
        *out = mn_pool(layer->graph, x, method, &stencil, shape, key);
    return MN_OK;
}

int mn_plan_pooling(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__PoolingParameter *settings =
        MN_OR_DEFAULT(layer->spec->pooling_param, CAFFE__POOLING_PARAMETER__INIT);
    if (layer->top_count > 1 && settings->pool != CAFFE__POOLING_PARAMETER__POOL_METHOD__MAX)
        return mn_fail(err, MN_EINVAL, "only MAX pooling has a second top");
    struct mn_picked pooled;
    MN_TRY(mn_layer_pool(layer, layer->bottoms[0], settings, layer->key, &pooled, err));
    layer->tops[0] = pooled.values;
    if (layer->top_count > 1) layer->tops[1] = pooled.indexes;
    return MN_OK;
}
