#include "worker/engine/data/datum.h"

#include <string.h>

enum { CHANNELS = 1, HEIGHT, WIDTH, DATA, LABEL, FLOAT_DATA, ENCODED };

struct mn_sample mn_sample_of_image(const struct mn_image *image) {
    return (struct mn_sample){
        .shape = {3, {(int64_t)image->channels, (int64_t)image->height, (int64_t)image->width}},
        .is_bytes = true,
        .values = image->pixels.data};
}

void mn_datum_reader_release(struct mn_datum_reader *reader) {
    mn_image_release(&reader->image);
    free(reader->floats.data);
    reader->floats = (struct mn_scratch){0};
}

/* Caffe writes each float as a field of its own, so a run of them gets a loop of its own. Returns
 * the bytes that it added to `out`. */
static size_t gather_floats(const struct mn_binary_field *field, struct mn_bytes *rest,
                            uint8_t *out) {
    size_t bytes = field->bytes.size;
    memcpy(out, field->bytes.data, bytes);
    for (; rest->size > sizeof(float) && rest->data[0] == MN_TAG(FLOAT_DATA, FIXED32);
         rest->data += 1 + sizeof(float), rest->size -= 1 + sizeof(float), bytes += sizeof(float))
        memcpy(out + bytes, rest->data + 1, sizeof(float));
    return bytes;
}

static int check_size(const struct mn_sample *sample, size_t bytes, struct mn_error *err) {
    const int64_t *dims = sample->shape.dims;
    size_t item_bytes = sample->is_bytes ? 1 : sizeof(float), expected;
    if (!bytes) return mn_fail(err, MN_EINVAL, "not a Caffe Datum, or one that holds no data");
    if (dims[0] > 0 && dims[1] > 0 && dims[2] > 0 &&
        !__builtin_mul_overflow(dims[0] * dims[1], dims[2] * item_bytes, &expected) &&
        expected == bytes)
        return MN_OK;
    return mn_fail(err, MN_EINVAL, "its shape is %s, but it holds %zu values",
                   mn_shape_text(&sample->shape).text, bytes / item_bytes);
}

int mn_datum_unpack(struct mn_datum_reader *reader, struct mn_bytes record,
                    struct mn_datum_fields *fields, struct mn_error *err) {
    struct mn_bytes rest = record;
    struct mn_binary_field field;
    *fields = (struct mn_datum_fields){.shape.rank = 3};
    while (mn_binary_next(&rest, &field)) {
        switch (field.tag) {
        case MN_TAG(CHANNELS, VARINT):
        case MN_TAG(HEIGHT, VARINT):
        case MN_TAG(WIDTH, VARINT):
            fields->shape.dims[(field.tag >> 3) - CHANNELS] = (int32_t)field.integer;
            break;
        case MN_TAG(DATA, BYTES): fields->data = field.bytes; break;
        case MN_TAG(LABEL, VARINT): fields->label = (int32_t)field.integer; break;
        case MN_TAG(ENCODED, VARINT): fields->is_encoded = field.integer != 0; break;
        case MN_TAG(FLOAT_DATA, FIXED32):
        case MN_TAG(FLOAT_DATA, BYTES):
            MN_TRY(mn_scratch_reserve(&reader->floats, record.size, err));
            fields->floats.data = reader->floats.data;
            fields->floats.size +=
                gather_floats(&field, &rest, reader->floats.data + fields->floats.size);
            break;
        default: break;
        }
    }
    return rest.size ? mn_fail(err, MN_EINVAL, "not a Caffe Datum, or a damaged one") : MN_OK;
}

int mn_datum_read(struct mn_datum_reader *reader, struct mn_bytes record, struct mn_sample *sample,
                  int32_t *label, struct mn_error *err) {
    struct mn_datum_fields fields;
    MN_TRY(mn_datum_unpack(reader, record, &fields, err));
    *label = fields.label;
    if (fields.is_encoded) {
        MN_TRY(mn_image_decode(&reader->image, fields.data, reader->color, err));
        *sample = mn_sample_of_image(&reader->image);
        return MN_OK;
    }
    struct mn_bytes values = fields.data.size ? fields.data : fields.floats;
    *sample = (struct mn_sample){fields.shape, fields.data.size > 0, values.data};
    return check_size(sample, values.size, err);
}

static uint8_t *put_field(uint8_t *out, uint32_t tag, int64_t value) {
    return mn_binary_put_varint(mn_binary_put_varint(out, tag), (uint64_t)value);
}

int mn_datum_pack(const struct mn_datum *datum, struct mn_scratch *buffer, struct mn_bytes *record,
                  struct mn_error *err) {
    const struct mn_sample *sample = datum->sample;
    struct mn_bytes payload = datum->encoded;
    if (sample)
        payload = (struct mn_bytes){sample->values, mn_shape_count(&sample->shape) *
                                                        (sample->is_bytes ? 1 : sizeof(float))};
    MN_TRY(mn_scratch_reserve(buffer, payload.size + ENCODED * (1 + MN_VARINT_MAX_BYTES), err));
    uint8_t *out = buffer->data;
    for (int axis = 0; sample && axis < 3; axis++)
        out = put_field(out, MN_TAG(CHANNELS + axis, VARINT), sample->shape.dims[axis]);
    out = put_field(out, MN_TAG(sample && !sample->is_bytes ? FLOAT_DATA : DATA, BYTES),
                    (int64_t)payload.size);
    memcpy(out, payload.data, payload.size);
    out = put_field(out + payload.size, MN_TAG(LABEL, VARINT), datum->label);
    if (!sample) out = put_field(out, MN_TAG(ENCODED, VARINT), true);
    *record = (struct mn_bytes){buffer->data, (size_t)(out - buffer->data)};
    return MN_OK;
}
