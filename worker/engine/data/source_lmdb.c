/* Datum records in an LMDB: the Data layer, and CaffeOnSpark's MemoryData with a source. */
#include "worker/engine/data/lmdb_reader.h"
#include "worker/engine/data/source.h"

struct database {
    struct mn_data_source source;
    struct mn_lmdb_reader *reader;
    struct mn_datum_reader datum;
    const Caffe__MemoryDataParameter *declared; /* the shape of its records; NULL for Data */
    float label;
};

static int open_database(struct mn_data_source *source, const char *block, const char *path,
                         struct mn_error *err) {
    struct database *database = (struct database *)source;
    const Caffe__TransformationParameter *transform = source->layer->transform_param;
    if (transform && transform->force_color && transform->force_gray)
        return mn_fail(err, MN_EINVAL, "force_color and force_gray cannot both be set");
    if (transform && transform->force_color) database->datum.color = MN_COLOR_BGR;
    if (transform && transform->force_gray) database->datum.color = MN_COLOR_GRAY;
    MN_TRY(mn_source_locate(source, block, path, err));
    MN_TRY(mn_lmdb_reader_open(source->location, source->shuffles, &database->reader, err));
    source->record_count = mn_lmdb_reader_count(database->reader);
    return mn_source_lay_out_images(source, err);
}

static int open_data(struct mn_data_source *source, struct mn_error *err) {
    struct database *database = (struct database *)source;
    const Caffe__DataParameter *param = source->layer->data_param;
    if (!param) return mn_fail(err, MN_EINVAL, "a Data layer needs a data_param");
    source->batch_size = param->batch_size;
    if (param->force_encoded_color) database->datum.color = MN_COLOR_BGR;
    return open_database(source, "data_param", param->source, err);
}

static int open_memory_data(struct mn_data_source *source, struct mn_error *err) {
    struct database *database = (struct database *)source;
    const Caffe__MemoryDataParameter *param = source->layer->memory_data_param;
    if (!param || !param->channels || !param->height || !param->width)
        return mn_fail(err, MN_EINVAL, "memory_data_param needs channels, height and width");
    if (!param->source)
        return mn_fail(err, MN_EINVAL,
                       "MemoryData without a source waits for a program to fill it; name an LMDB "
                       "as its source, or use an Input layer and `monsoon features --input`");
    source->batch_size = param->batch_size;
    database->declared = param;
    if (param->channels == 1) database->datum.color = MN_COLOR_GRAY;
    if (param->channels == 3) database->datum.color = MN_COLOR_BGR;
    return open_database(source, "memory_data_param", param->source, err);
}

/* An encoded image takes the declared size; anything else must have it, or be cut to it. */
static int fit_declared(struct database *database, struct mn_sample *sample, struct mn_error *err) {
    const Caffe__MemoryDataParameter *param = database->declared;
    struct mn_shape shape = {3, {param->channels, param->height, param->width}};
    if (sample->values == database->datum.image.pixels.data) {
        MN_TRY(mn_image_resize(&database->datum.image, param->height, param->width, err));
        *sample = mn_sample_of_image(&database->datum.image);
    }
    const Caffe__TransformationParameter *transform = database->source.layer->transform_param;
    uint32_t crop = transform ? transform->crop_size : 0;
    if (mn_shape_equal(&sample->shape, &shape) ||
        (sample->shape.dims[0] == shape.dims[0] && crop == param->height && crop == param->width))
        return MN_OK;
    return mn_fail(err, MN_EINVAL, "its shape is %s, but memory_data_param says %s",
                   mn_shape_text(&sample->shape).text, mn_shape_text(&shape).text);
}

static int read_record(struct mn_data_source *source, uint64_t index, struct mn_sample *samples,
                       struct mn_error *err) {
    struct database *database = (struct database *)source;
    struct mn_bytes value;
    int32_t label;
    MN_TRY(mn_lmdb_reader_get(database->reader, index, &value, err));
    if (mn_datum_read(&database->datum, value, &samples[0], &label, err) != MN_OK ||
        (database->declared && fit_declared(database, &samples[0], err) != MN_OK))
        return mn_source_blame(source, index, err);
    database->label = (float)label;
    samples[1] = (struct mn_sample){.values = &database->label};
    return MN_OK;
}

static int read_key(struct mn_data_source *source, uint64_t index, char **key,
                    struct mn_error *err) {
    return mn_lmdb_reader_key(((struct database *)source)->reader, index, key, err);
}

static void close_database(struct mn_data_source *source) {
    struct database *database = (struct database *)source;
    mn_lmdb_reader_free(database->reader);
    mn_datum_reader_release(&database->datum);
}

const struct mn_source_type mn_source_data = {
    "Data", sizeof(struct database), open_data, read_record, read_key, close_database,
};
const struct mn_source_type mn_source_memory_data = {
    "MemoryData", sizeof(struct database), open_memory_data, read_record, read_key, close_database,
};
