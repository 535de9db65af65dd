#include "worker/engine/layers/common.h"

int mn_plan_tile(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__TileParameter *settings = layer->spec->tile_param;
    if (!settings || settings->tiles < 1)
        return mn_fail(err, MN_EINVAL, "tile_param needs `tiles` of at least 1");
    struct mn_shape shape = layer->bottoms[0].shape;
    int axis;
    MN_TRY(mn_find_axis(&shape, settings->axis, &axis, err));
    shape.dims[axis] *= settings->tiles;
    MN_TRY(mn_check_size(&shape, err));
    struct mn_tensor rows = mn_as_rows(layer->graph, layer->bottoms[0], axis);
    struct mn_tensor tiled = mn_new_tensor(
        layer->graph, MN_SHAPE(rows.shape.dims[0], settings->tiles, rows.shape.dims[1]));
    mn_store(tiled, mn_read(layer->graph, mn_swap_axes(mn_align(rows, 1, 3), 0, 1)));
    layer->tops[0] = mn_reinterpret(tiled, shape);
    return MN_OK;
}
