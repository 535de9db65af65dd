#include "lib/base/npy_header.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "\x93NUMPY"

enum { MAGIC_BYTES = 6, PREAMBLE_BYTES = 10, LONGEST_TEXT_BYTES = 4096 };

/* The start of a key's value in the header's Python dictionary, or an empty string. */
static const char *value_of(const char *text, const char *key) {
    const char *at = strstr(text, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), "'\": ") : "";
}

static bool parse_shape(const char *text, struct mn_shape *shape) {
    size_t count = 1;
    if (*text++ != '(') return false;
    while (*(text += strspn(text, ", L")) != ')') {
        char *end;
        long long dim = strtoll(text, &end, 10);
        if (end == text || dim < 0 || shape->rank == MN_MAX_RANK ||
            __builtin_mul_overflow(count, (size_t)dim, &count) || count > SIZE_MAX / sizeof(double))
            return false;
        shape->dims[shape->rank++] = dim;
        text = end;
    }
    return true;
}

int mn_npy_header_read(FILE *stream, const char *path, struct mn_npy_header *out,
                       struct mn_error *err) {
    unsigned char start[MAGIC_BYTES + 2];
    char text[LONGEST_TEXT_BYTES + 1] = {0};
    uint32_t length = 0;
    if (fread(start, sizeof start, 1, stream) != 1 || memcmp(start, MAGIC, MAGIC_BYTES) != 0)
        return mn_fail(err, MN_EINVAL, "%s is not a NumPy array (.npy)", path);
    if (fread(&length, start[MAGIC_BYTES] == 1 ? 2 : 4, 1, stream) != 1 ||
        length > LONGEST_TEXT_BYTES || fread(text, length, 1, stream) != 1)
        return mn_fail(err, MN_EINVAL, "%s has a damaged header", path);
    *out = (struct mn_npy_header){.is_fortran = *value_of(text, "fortran_order") == 'T'};
    const char *type = value_of(text, "descr");
    if (strcspn(type, "'\"") == 3) memcpy(out->type, type, 3);
    if (!parse_shape(value_of(text, "shape"), &out->shape))
        return mn_fail(err, MN_EINVAL, "%s has a damaged shape, or more than %d axes", path,
                       MN_MAX_RANK);
    return MN_OK;
}

void mn_npy_header_write(FILE *stream, int bytes, const char *type, uint64_t row_count,
                         const struct mn_shape *row) {
    int length = bytes - PREAMBLE_BYTES;
    fprintf(stream, MAGIC "%c%c%c%c", 1, 0, length & 0xff, length >> 8);
    length -= fprintf(stream, "{'descr': '%s', 'fortran_order': False, 'shape': (%" PRIu64 "%s",
                      type, row_count, row->rank ? "" : ",");
    for (int axis = 0; axis < row->rank; axis++)
        length -= fprintf(stream, ", %" PRId64, row->dims[axis]);
    assert(length > (int)strlen("), }") || ferror(stream));
    fprintf(stream, "%-*s\n", length - 1, "), }");
}
