/* Protobuf's binary encoding, field by field and in place. protobuf-c copies every array that it
 * unpacks, which is too dear for weights and records. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

/* Borrowed bytes. Reading moves `data` on. */
struct mn_bytes {
    const uint8_t *data;
    size_t size;
};

enum mn_binary_type {
    MN_BINARY_VARINT = 0,
    MN_BINARY_FIXED64 = 1,
    MN_BINARY_BYTES = 2,
    MN_BINARY_FIXED32 = 5,
};

/* A field's number and type as one value, to switch on. */
#define MN_TAG(number, type) ((number) << 3 | MN_BINARY_##type)

struct mn_binary_field {
    uint32_t tag;
    uint64_t integer;      /* of a varint */
    struct mn_bytes bytes; /* of the other types */
};

enum { MN_VARINT_MAX_BYTES = 10 };

/* Both return false, and take nothing, at the end or where the bytes are damaged: so after a loop,
 * bytes that are left over mean damage. */
bool mn_binary_next(struct mn_bytes *message, struct mn_binary_field *field);
bool mn_binary_varint(struct mn_bytes *bytes, uint64_t *value);

/* Returns the end of what it wrote. */
uint8_t *mn_binary_put_varint(uint8_t *out, uint64_t value);

/* Writers return the bytes that the field takes, and only count if `stream` is NULL. A header is
 * followed by `size` bytes of the caller's, which its result includes. */
size_t mn_binary_write_integer(FILE *stream, uint32_t number, int64_t value);
size_t mn_binary_write_header(FILE *stream, uint32_t number, size_t size);
size_t mn_binary_write_bytes(FILE *stream, uint32_t number, const void *data, size_t size);
