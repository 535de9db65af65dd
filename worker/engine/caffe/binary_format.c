#include "worker/engine/caffe/binary_format.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "floats are copied as they lie in files");

bool mn_binary_varint(struct mn_bytes *bytes, uint64_t *value) {
    *value = 0;
    for (size_t i = 0; i < bytes->size && i < MN_VARINT_MAX_BYTES; i++) {
        *value |= (uint64_t)(bytes->data[i] & 0x7f) << (7 * i);
        if (bytes->data[i] & 0x80) continue;
        bytes->data += i + 1;
        bytes->size -= i + 1;
        return true;
    }
    return false;
}

bool mn_binary_next(struct mn_bytes *message, struct mn_binary_field *field) {
    struct mn_bytes rest = *message;
    uint64_t tag, size = 0;
    if (!mn_binary_varint(&rest, &tag) || tag < 8 || tag > UINT32_MAX) return false;
    field->integer = 0;
    switch (tag & 7) {
    case MN_BINARY_VARINT:
        if (!mn_binary_varint(&rest, &field->integer)) return false;
        break;
    case MN_BINARY_BYTES:
        if (!mn_binary_varint(&rest, &size)) return false;
        break;
    case MN_BINARY_FIXED64: size = 8; break;
    case MN_BINARY_FIXED32: size = 4; break;
    default: return false;
    }
    if (size > rest.size) return false;
    field->tag = (uint32_t)tag;
    field->bytes = (struct mn_bytes){rest.data, size};
    *message = (struct mn_bytes){rest.data + size, rest.size - size};
    return true;
}

uint8_t *mn_binary_put_varint(uint8_t *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7) *out++ = (uint8_t)(value | 0x80);
    *out++ = (uint8_t)value;
    return out;
}

static size_t write_pair(FILE *stream, uint32_t tag, uint64_t value) {
    uint8_t bytes[2 * MN_VARINT_MAX_BYTES];
    size_t size = (size_t)(mn_binary_put_varint(mn_binary_put_varint(bytes, tag), value) - bytes);
    if (stream) fwrite(bytes, 1, size, stream);
    return size;
}

size_t mn_binary_write_integer(FILE *stream, uint32_t number, int64_t value) {
    return write_pair(stream, MN_TAG(number, VARINT), (uint64_t)value);
}

size_t mn_binary_write_header(FILE *stream, uint32_t number, size_t size) {
    return write_pair(stream, MN_TAG(number, BYTES), size) + size;
}

size_t mn_binary_write_bytes(FILE *stream, uint32_t number, const void *data, size_t size) {
    size_t total = mn_binary_write_header(stream, number, size);
    if (stream && size) fwrite(data, 1, size, stream);
    return total;
}
