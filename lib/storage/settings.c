#include "lib/storage/settings.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/text.h"

const char *mn_setting(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

int mn_setting_integer(const char *name, int64_t least, int64_t most, int64_t *value,
                       struct mn_error *err) {
    const char *text = mn_setting(name);
    if (!text || (mn_parse_integer(text, value) && *value >= least && *value <= most)) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "%s must be a number from %" PRId64 " to %" PRId64 ", not \"%s\"", name, least,
                   most, text);
}

int mn_setting_size(const char *name, uint64_t *value, struct mn_error *err) {
    const char *text = mn_setting(name);
    size_t bytes = *value;
    if (text && !mn_parse_size(text, &bytes))
        return mn_fail(err, MN_EINVAL, "%s must be a size such as 50G, not \"%s\"", name, text);
    *value = bytes;
    return MN_OK;
}
