#include "lib/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"

static void compose(struct mn_error *err, const char *tail, const char *format, va_list args) {
    char text[sizeof err->text];
    vsnprintf(text, sizeof text, format, args);
    size_t used = strlen(text);
    if (*tail) snprintf(text + used, sizeof text - used, ": %s", tail);
    mn_make_printable(text);
    memcpy(err->text, text, strlen(text) + 1);
}

void mn_error_set(struct mn_error *err, int code, const char *format, ...) {
    va_list args;
    va_start(args, format);
    compose(err, "", format, args);
    va_end(args);
    err->code = code;
}

void mn_error_set_errno(struct mn_error *err, const char *format, ...) {
    char buffer[128];
    const char *reason = strerror_r(errno, buffer, sizeof buffer);
    va_list args;
    va_start(args, format);
    compose(err, reason, format, args);
    va_end(args);
    err->code = MN_EIO;
}

int mn_error_prefix(struct mn_error *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    compose(err, err->text, format, args);
    va_end(args);
    return err->code;
}
