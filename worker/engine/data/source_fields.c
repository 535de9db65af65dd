/* CaffeOnSpark's CoSData layer: typed tops, filled by name from an LMDB of NamedFields records. */
#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/data/lmdb_reader.h"
#include "worker/engine/data/source.h"

#define TYPE(name) CAFFE__CO_SDATA_PARAMETER__DATA_TYPE__##name

enum { RECORD_FIELD = 1, FIELD_NAME = 1, FIELD_VALUE = 2, LONGEST_NUMBER = 63 };

struct column {
    const Caffe__CoSDataParameter__TopBlob *top;
    struct mn_shape shape; /* of a sample, before any crop */
    struct mn_datum_reader datum;
    float number;
};

struct rows {
    struct mn_data_source source;
    struct mn_lmdb_reader *reader;
    struct column *columns;
    size_t column_count;
};

static bool is_encoded(const Caffe__CoSDataParameter__TopBlob *top) {
    return top->type == TYPE(ENCODED_IMAGE) || top->type == TYPE(ENCODED_IMAGE_WITH_DIM);
}

static int plan_column(struct column *column, struct mn_top_layout *layout, struct mn_error *err) {
    const Caffe__CoSDataParameter__TopBlob *top = column->top;
    *layout = (struct mn_top_layout){is_encoded(top) || top->type == TYPE(RAW_IMAGE),
                                     top->transform_param, top->transpose};
    const uint32_t dims[] = {top->channels, top->height, top->width};
    const uint32_t out_dims[] = {top->out_channels, top->out_height, top->out_width};
    uint32_t crop = top->transform_param ? top->transform_param->crop_size : 0;
    if (top->sample_num_axes > 3 || (layout->is_image && top->sample_num_axes != 3) ||
        (top->transpose && top->sample_num_axes != 1))
        return mn_fail(err, MN_EINVAL,
                       "sample_num_axes must be 3 for an image, 1 with transpose, and at most 3");
    if (top->transform_param && !layout->is_image)
        return mn_fail(err, MN_EINVAL, "only an image takes a transform_param");
    if (layout->is_image && !(top->channels && top->height && top->width))
        return mn_fail(err, MN_EINVAL, "an image needs channels, height and width");
    if (is_encoded(top) && top->channels != 1 && top->channels != 3)
        return mn_fail(err, MN_EINVAL, "an encoded image has 1 or 3 channels");
    column->shape.rank = (int)top->sample_num_axes;
    double count = 1;
    for (int axis = 0; axis < column->shape.rank; axis++) {
        column->shape.dims[axis] = MN_MAX(dims[axis], 1);
        count *= (double)column->shape.dims[axis];
        if (out_dims[axis] && out_dims[axis] != (crop && axis ? crop : column->shape.dims[axis]))
            return mn_fail(
                err, MN_EINVAL,
                "out_channels, out_height and out_width must be the size after the crop");
    }
    return count <= INT32_MAX ? MN_OK
                              : mn_fail(err, MN_EINVAL, "it is over the limit of 2^31 values");
}

static int open_rows(struct mn_data_source *source, struct mn_error *err) {
    struct rows *rows = (struct rows *)source;
    const Caffe__CoSDataParameter *param = source->layer->cos_data_param;
    MN_TRY(mn_source_locate(source, "cos_data_param", param ? param->source : NULL, err));
    if (param->n_top != source->layer->n_top)
        return mn_fail(err, MN_EINVAL, "the layer has %zu tops, but cos_data_param describes %zu",
                       source->layer->n_top, param->n_top);
    if (source->layer->transform_param)
        return mn_fail(err, MN_EINVAL, "transform_param belongs inside the image's top { }");
    rows->column_count = param->n_top;
    rows->columns = mn_alloc(param->n_top, sizeof *rows->columns);
    size_t image_count = 0;
    for (size_t t = 0; t < param->n_top; t++) {
        rows->columns[t].top = param->top[t];
        if (!param->top[t]->name)
            return mn_fail(err, MN_EINVAL, "each top { } needs a field's name");
        if (plan_column(&rows->columns[t], &source->layouts[t], err) != MN_OK)
            return mn_error_prefix(err, "top \"%s\"", param->top[t]->name);
        image_count += source->layouts[t].is_image;
    }
    if (image_count > 1)
        return mn_fail(err, MN_EINVAL,
                       "one CoSData layer reads one image; give each a layer of its own "
                       "with the same source, and they stay aligned");
    source->batch_size = param->batch_size;
    source->shuffles |= param->shuffle != 0;
    MN_TRY(mn_lmdb_reader_open(source->location, source->shuffles, &rows->reader, err));
    source->record_count = mn_lmdb_reader_count(rows->reader);
    return MN_OK;
}

static int find_field(struct mn_bytes record, const char *name, struct mn_bytes *value,
                      struct mn_error *err) {
    struct mn_binary_field field, part;
    while (mn_binary_next(&record, &field) && field.tag == MN_TAG(RECORD_FIELD, BYTES)) {
        bool is_named = false;
        *value = (struct mn_bytes){0};
        while (mn_binary_next(&field.bytes, &part)) {
            if (part.tag == MN_TAG(FIELD_VALUE, BYTES)) *value = part.bytes;
            if (part.tag == MN_TAG(FIELD_NAME, BYTES))
                is_named = part.bytes.size == strlen(name) &&
                           !memcmp(part.bytes.data, name, part.bytes.size);
        }
        if (is_named && !field.bytes.size) return MN_OK;
    }
    return mn_fail(err, MN_EINVAL,
                   record.size ? "the record is damaged, or not one of named fields"
                               : "the record has no such field");
}

static int read_number(struct column *column, struct mn_bytes text, struct mn_error *err) {
    char digits[LONGEST_NUMBER + 1] = "", *end;
    memcpy(digits, text.data, MN_MIN(text.size, (size_t)LONGEST_NUMBER));
    column->number = strtof(digits, &end);
    if (end == digits + text.size) return MN_OK;
    return mn_fail(err, MN_EINVAL, "\"%s\" is not a number", digits);
}

static int read_column(struct column *column, struct mn_bytes record, struct mn_sample *sample,
                       struct mn_error *err) {
    const Caffe__CoSDataParameter__TopBlob *top = column->top;
    struct mn_bytes value;
    struct mn_datum_fields fields;
    MN_TRY(find_field(record, top->name, &value, err));
    MN_TRY(mn_datum_unpack(&column->datum, value, &fields, err));
    if (is_encoded(top)) {
        struct mn_image *image = &column->datum.image;
        MN_TRY(mn_image_decode(image, fields.data,
                               top->channels == 1 ? MN_COLOR_GRAY : MN_COLOR_BGR, err));
        MN_TRY(mn_image_resize(image, top->height, top->width, err));
        *sample = mn_sample_of_image(image);
        return MN_OK;
    }
    *sample = (struct mn_sample){column->shape, top->type == TYPE(RAW_IMAGE), fields.floats.data};
    size_t count = fields.floats.size / sizeof(float);
    if (sample->is_bytes) {
        sample->values = fields.data.data;
        count = fields.data.size;
    } else if (top->type == TYPE(STRING) && fields.data.size) {
        MN_TRY(read_number(column, fields.data, err));
        sample->values = &column->number;
        count = 1;
    }
    if (count == mn_shape_count(&column->shape)) return MN_OK;
    return mn_fail(err, MN_EINVAL, "it holds %zu values, but its top is %s", count,
                   mn_shape_text(&column->shape).text);
}

static int read_row(struct mn_data_source *source, uint64_t index, struct mn_sample *samples,
                    struct mn_error *err) {
    struct rows *rows = (struct rows *)source;
    struct mn_bytes record;
    MN_TRY(mn_lmdb_reader_get(rows->reader, index, &record, err));
    for (size_t t = 0; t < rows->column_count; t++) {
        if (read_column(&rows->columns[t], record, &samples[t], err) == MN_OK) continue;
        mn_error_prefix(err, "field \"%s\"", rows->columns[t].top->name);
        return mn_source_blame(source, index, err);
    }
    return MN_OK;
}

static int read_key(struct mn_data_source *source, uint64_t index, char **key,
                    struct mn_error *err) {
    return mn_lmdb_reader_key(((struct rows *)source)->reader, index, key, err);
}

static void close_rows(struct mn_data_source *source) {
    struct rows *rows = (struct rows *)source;
    for (size_t t = 0; t < rows->column_count; t++)
        mn_datum_reader_release(&rows->columns[t].datum);
    free(rows->columns);
    mn_lmdb_reader_free(rows->reader);
}

const struct mn_source_type mn_source_cos_data = {
    "CoSData", sizeof(struct rows), open_rows, read_row, read_key, close_rows,
};
