#include "lib/base/text_file.h"

#include <iconv.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"

/* Without a mark, UTF-16 shows in the zero half of the first two characters. */
static const char *wide_encoding(const uint8_t *data, size_t bytes) {
    if (bytes < 2) return NULL;
    if (data[0] == 0xff && data[1] == 0xfe) return "UTF-16LE";
    if (data[0] == 0xfe && data[1] == 0xff) return "UTF-16BE";
    if (bytes < 4) return NULL;
    if (data[0] && !data[1] && data[2] && !data[3]) return "UTF-16LE";
    if (!data[0] && data[1] && !data[2] && data[3]) return "UTF-16BE";
    return NULL;
}

static bool convert(const char *encoding, const void *data, size_t *bytes, char *text,
                    size_t capacity) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1) return false;
    char *in = (char *)data, *out = text;
    bool converted = iconv(converter, &in, bytes, &out, &capacity) != (size_t)-1;
    iconv_close(converter);
    *bytes = (size_t)(out - text);
    return converted;
}

int mn_text_decode(const char *name, const void *data, size_t bytes, char **text,
                   struct mn_error *err) {
    *text = NULL;
    const char *encoding = wide_encoding(data, bytes);
    size_t capacity = encoding ? bytes / 2 * 3 : bytes;
    char *decoded = malloc(capacity + 1);
    if (!decoded) return mn_fail(err, MN_ENOMEM, "out of memory reading %s", name);
    if (!encoding) memcpy(decoded, data, bytes);
    if ((encoding && !convert(encoding, data, &bytes, decoded, capacity)) ||
        memchr(decoded, '\0', bytes)) {
        free(decoded);
        return mn_fail(err, MN_EINVAL, "%s is not a text file in UTF-8 or UTF-16", name);
    }
    decoded[bytes] = '\0';
    if (bytes >= 3 && memcmp(decoded, "\xef\xbb\xbf", 3) == 0)
        memmove(decoded, decoded + 3, bytes - 2);
    *text = decoded;
    return MN_OK;
}

int mn_text_file_read(const char *path, size_t limit_bytes, char **text, struct mn_error *err) {
    char *data;
    size_t bytes;
    *text = NULL;
    MN_TRY(mn_file_read(path, limit_bytes, &data, &bytes, err));
    int code = mn_text_decode(path, data, bytes, text, err);
    free(data);
    return code;
}
