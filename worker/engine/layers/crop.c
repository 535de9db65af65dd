/* Cuts the first bottom to the size of the second, from `axis` on. */
#include "worker/engine/layers/common.h"

int mn_plan_crop(struct mn_layer *layer, struct mn_error *err) {
    const Caffe__CropParameter *settings =
        MN_OR_DEFAULT(layer->spec->crop_param, CAFFE__CROP_PARAMETER__INIT);
    const struct mn_shape *whole = &layer->bottoms[0].shape, *model = &layer->bottoms[1].shape;
    int first;
    MN_TRY(mn_find_axis(whole, settings->axis, &first, err));
    MN_TRY(mn_layer_expect_rank(layer, 1, whole->rank, MN_MAX_RANK, err));
    size_t count = settings->n_offset;
    if (count > 1 && count != (size_t)(whole->rank - first))
        return mn_fail(err, MN_EINVAL, "offset is given %zu times, for %d cropped axes", count,
                       whole->rank - first);
    layer->tops[0] = layer->bottoms[0];
    for (int axis = first; axis < whole->rank; axis++) {
        uint32_t offset = count ? settings->offset[count > 1 ? axis - first : 0] : 0;
        if (offset + model->dims[axis] > whole->dims[axis])
            return mn_fail(err, MN_EINVAL, "on axis %d, %s at offset %u does not fit inside %s",
                           axis, mn_shape_text(model).text, offset, mn_shape_text(whole).text);
        layer->tops[0] = mn_slice(layer->tops[0], axis, offset, model->dims[axis]);
    }
    return MN_OK;
}
