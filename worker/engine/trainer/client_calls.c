#include "worker/engine/trainer/client_calls.h"

#include <stdarg.h>
#include <stdio.h>

int mn_client_check(struct monsoon_session *session, int code, struct mn_error *err) {
    if (code != MONSOON_OK) mn_error_set(err, code, "%s", monsoon_error(session));
    return code;
}

void mn_client_note(struct monsoon_session *session, const char *format, ...) {
    char line[2000];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    monsoon_note(session, line);
}
