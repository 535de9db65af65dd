#include "lib/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "lib/base/text.h"

static const char *log_name;

void mn_log_set_name(const char *name) {
    log_name = name;
}

void mn_log(const char *format, ...) {
    char line[4096];
    size_t used = 0;
    if (log_name) {
        time_t now = time(NULL);
        struct tm parts;
        used = strftime(line, sizeof line, "%FT%TZ ", gmtime_r(&now, &parts));
        used += (size_t)snprintf(line + used, sizeof line - used, "%.32s: ", log_name);
    }
    va_list args;
    va_start(args, format);
    vsnprintf(line + used, sizeof line - used - 1, format, args);
    va_end(args);
    mn_make_printable(line);
    used = strlen(line);
    line[used++] = '\n';
    fwrite(line, 1, used, stderr);
}
