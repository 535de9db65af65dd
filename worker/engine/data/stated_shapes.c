#include "worker/engine/data/stated_shapes.h"

#include <string.h>

const struct mn_shape *mn_record_shapes_find(struct mn_record_shapes given, const char *blob) {
    for (size_t i = given.count; i-- > 0;)
        if (strcmp(given.items[i].blob, blob) == 0) return &given.items[i].shape;
    return NULL;
}

static bool is_type(const Caffe__LayerParameter *layer, const char *type) {
    return strcmp(layer->type, type) == 0;
}

static uint32_t batch_size_of(const Caffe__LayerParameter *layer) {
#define BATCH_SIZE(name, block)                                                                    \
    if (is_type(layer, name) && layer->block) return layer->block->batch_size
    BATCH_SIZE("Data", data_param);
    BATCH_SIZE("ImageData", image_data_param);
    BATCH_SIZE("MemoryData", memory_data_param);
    BATCH_SIZE("HDF5Data", hdf5_data_param);
    BATCH_SIZE("CoSData", cos_data_param);
    return 0;
}

/* A size that the settings leave open is 0. */
static struct mn_shape stated_image(const Caffe__LayerParameter *layer) {
    const Caffe__ImageDataParameter *list = layer->image_data_param;
    const Caffe__MemoryDataParameter *memory = layer->memory_data_param;
    const Caffe__TransformationParameter *transform = layer->transform_param;
    if (is_type(layer, "ImageData"))
        return (struct mn_shape){3, {list->is_color ? 3 : 1, list->new_height, list->new_width}};
    if (is_type(layer, "MemoryData"))
        return (struct mn_shape){3, {memory->channels, memory->height, memory->width}};
    int64_t channels = layer->data_param->force_encoded_color ? 3 : 0;
    if (transform && transform->n_mean_value > 1) channels = (int64_t)transform->n_mean_value;
    if (transform && transform->force_color) channels = 3;
    if (transform && transform->force_gray) channels = 1;
    return (struct mn_shape){3, {channels}};
}

int mn_stated_shape(const Caffe__LayerParameter *layer, size_t top, struct mn_record_shapes given,
                    struct mn_shape *shape, struct mn_error *err) {
    uint32_t batch_size = batch_size_of(layer);
    if (!batch_size) return mn_fail(err, MN_EINVAL, "batch_size must be 1 or more");
    bool has_images = !is_type(layer, "HDF5Data") && !is_type(layer, "CoSData");
    const struct mn_shape *told = mn_record_shapes_find(given, layer->top[top]);
    struct mn_shape record = told                     ? *told
                             : has_images && top == 0 ? stated_image(layer)
                                                      : (struct mn_shape){0};
    uint32_t crop = layer->transform_param ? layer->transform_param->crop_size : 0;
    if (has_images && top == 0 && record.rank == 3 && crop) record.dims[1] = record.dims[2] = crop;

    bool is_known = told || has_images;
    for (int axis = 0; axis < record.rank; axis++) is_known &= record.dims[axis] > 0;
    if (!is_known)
        return mn_fail(err, MN_EINVAL,
                       "to do without the data, give one record's shape with --shape %s=%s",
                       layer->top[top], has_images ? "CxHxW" : "SIZExSIZE...");
    *shape = (struct mn_shape){record.rank + 1, {batch_size}};
    memcpy(shape->dims + 1, record.dims, (size_t)record.rank * sizeof *record.dims);
    const Caffe__CoSDataParameter *columns = layer->cos_data_param;
    if (columns && top < columns->n_top && columns->top[top]->transpose && record.rank == 1)
        *shape = (struct mn_shape){2, {record.dims[0], batch_size}};
    return MN_OK;
}
