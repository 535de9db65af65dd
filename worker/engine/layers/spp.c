/* Spatial pyramid pooling: level l pools to about 2^l by 2^l bins, and the levels are joined. */
#include "worker/engine/layers/common.h"

/* Pooling refuses a level with more bins than pixels, and a side has fewer than 2^31 of those. */
enum { MOST_LEVELS = 32 };

static void cover(int64_t size, int level, uint32_t *kernel, uint32_t *pad) {
    int64_t bins = INT64_C(1) << level;
    *kernel = (uint32_t)((size + bins - 1) / bins);
    *pad = (uint32_t)((*kernel * bins - size + 1) / 2);
}

static int pool_level(struct mn_layer *layer, int level, struct mn_tensor *out,
                      struct mn_error *err) {
    struct mn_tensor x = layer->bottoms[0];
    Caffe__PoolingParameter p = CAFFE__POOLING_PARAMETER__INIT;
    p.pool = (Caffe__PoolingParameter__PoolMethod)layer->spec->spp_param->pool;
    p.has_kernel_h = p.has_kernel_w = p.has_stride_h = p.has_stride_w = true;
    p.has_pad_h = p.has_pad_w = true;
    cover(x.shape.dims[2], level, &p.kernel_h, &p.pad_h);
    cover(x.shape.dims[3], level, &p.kernel_w, &p.pad_w);
    p.stride_h = p.kernel_h, p.stride_w = p.kernel_w;
    if (p.pad_h >= p.kernel_h || p.pad_w >= p.kernel_w)
        return mn_fail(err, MN_EINVAL, "its bottom, %s, allows a pyramid_height of at most %d",
                       mn_shape_text(&x.shape).text, level);
    struct mn_picked pooled;
    MN_TRY(mn_layer_pool(layer, x, &p, mn_random_key(layer->key, (uint64_t)level), &pooled, err));
    *out = pooled.values;
    return MN_OK;
}

int mn_plan_spp(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__SPPParameter *settings = layer->spec->spp_param;
    if (!settings || settings->pyramid_height < 1 || settings->pyramid_height > MOST_LEVELS)
        return mn_fail(err, MN_EINVAL, "spp_param needs a pyramid_height from 1 to %d",
                       MOST_LEVELS);
    MN_TRY(mn_layer_expect_rank(layer, 0, 4, 4, err));
    int height = (int)settings->pyramid_height;
    if (height == 1) return pool_level(layer, 0, &layer->tops[0], err); /* keeps its four axes */

    struct mn_tensor levels[MOST_LEVELS];
    int64_t width = 0, first = 0;
    for (int i = 0; i < height; i++) {
        MN_TRY(pool_level(layer, i, &levels[i], err));
        width += (int64_t)mn_shape_span(&levels[i].shape, 1, 4);
    }
    layer->tops[0] = mn_new_tensor(layer->graph, MN_SHAPE(levels[0].shape.dims[0], width));
    for (int i = 0; i < height; i++) {
        int64_t size = (int64_t)mn_shape_span(&levels[i].shape, 1, 4);
        struct mn_tensor part = mn_slice(layer->tops[0], 1, first, size);
        mn_store(mn_reshape(layer->graph, part, levels[i].shape), mn_read(layer->graph, levels[i]));
        first += size;
    }
    return MN_OK;
}
