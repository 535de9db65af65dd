#include "worker/runner/log_filter.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/redact.h"

#define PROGRESS "report:progress:"

enum { REDRAW_MS = 5000, HELD_BYTES = 4096, ESCAPE = 0x1b };

/* A value of several lines, such as a private key, is printed and so must be found line by line. */
char **mn_log_filter_find_secrets(void) {
    char **secrets = NULL;
    size_t count = 0;
    for (char **variable = environ; *variable; variable++) {
        const char *value = strchr(*variable, '=');
        char *shown = mn_redact_output(value ? ++value : "");
        for (bool is_secret = strcmp(shown, "***") == 0; is_secret && value && *value;) {
            size_t bytes = strcspn(value, "\r\n");
            if (bytes) MN_APPEND(secrets, count, mn_format("%.*s", (int)bytes, value));
            value += bytes + (value[bytes] != '\0');
        }
        free(shown);
    }
    MN_APPEND(secrets, count, NULL);
    return secrets;
}

/* mn_redact_output reads the whole environment, which is too slow to do for every line. */
static char *redact(const struct mn_log_filter *filter) {
    char *safe =
        strstr(filter->line, ":/") ? mn_redact_output(filter->line) : mn_copy_text(filter->line);
    for (char **secret = filter->secrets; *secret; secret++) {
        if (!strstr(safe, *secret)) continue;
        char *before = safe;
        safe = mn_redact_value(before, *secret);
        free(before);
    }
    return safe;
}

static bool take_progress(struct mn_log_filter *filter) {
    if (strncmp(filter->line, PROGRESS, strlen(PROGRESS)) != 0) return false;
    char *number = filter->line + strlen(PROGRESS), *end;
    float value = strtof(number, &end);
    if (end == number || end[strspn(end, " \t")] || !isfinite(value)) return false;
    filter->has_progress = true;
    filter->progress = fminf(fmaxf(value, 0), 1);
    return true;
}

static void end_line(struct mn_log_filter *filter, bool is_wanted) {
    filter->line[filter->line_bytes] = '\0';
    filter->line_bytes = 0;
    if (take_progress(filter) || !is_wanted) return;
    char *safe = redact(filter);
    const char *words = safe + strspn(safe, " \t");
    if (*words) {
        snprintf(filter->last_words, sizeof filter->last_words, "%s", words);
        mn_make_printable(filter->last_words);
    }
    filter->emit(filter->context, safe);
    free(safe);
}

/* The end is held back for the next part, since a credential may be only half there. */
static void break_line(struct mn_log_filter *filter) {
    filter->line[filter->line_bytes] = '\0';
    char *safe = redact(filter);
    size_t bytes = strlen(safe), cut = bytes - MN_MIN(bytes, HELD_BYTES);
    for (int i = 0; i < 3 && cut > 0 && (safe[cut] & 0xc0) == 0x80; i++) cut--; /* UTF-8 */
    filter->line_bytes = bytes - cut;
    memcpy(filter->line, safe + cut, filter->line_bytes);
    safe[cut] = '\0';
    if (cut) filter->emit(filter->context, safe);
    free(safe);
}

static void hear_byte(struct mn_log_filter *filter, char byte, int64_t now_ms) {
    if (filter->mode == MN_AFTER_RETURN && byte != '\n' && byte != '\r' && filter->line_bytes) {
        bool is_due = now_ms >= filter->next_redraw_ms;
        if (is_due) filter->next_redraw_ms = now_ms + REDRAW_MS;
        end_line(filter, is_due);
    }
    bool is_control = filter->mode == MN_AFTER_ESCAPE || filter->mode == MN_IN_CONTROL;
    bool continues = filter->mode == MN_AFTER_ESCAPE ? byte == '[' : byte >= ' ' && byte < '@';
    filter->mode = MN_IN_TEXT;
    if (byte == '\n') {
        end_line(filter, true);
    } else if (byte == '\r' || byte == ESCAPE) {
        filter->mode = byte == '\r' ? MN_AFTER_RETURN : MN_AFTER_ESCAPE;
    } else if (is_control) {
        if (continues) filter->mode = MN_IN_CONTROL;
    } else {
        if (filter->line_bytes == MN_LINE_BYTES) break_line(filter);
        filter->line[filter->line_bytes++] = byte ? byte : '?';
    }
}

void mn_log_filter_feed(struct mn_log_filter *filter, const char *bytes, size_t count,
                        int64_t now_ms) {
    for (size_t i = 0; i < count; i++) hear_byte(filter, bytes[i], now_ms);
}

void mn_log_filter_end(struct mn_log_filter *filter) {
    if (filter->line_bytes) end_line(filter, true);
}
