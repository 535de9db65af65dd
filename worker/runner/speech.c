#include "worker/runner/speech.h"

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
char **mn_speech_find_secrets(void) {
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
static char *redact(const struct mn_speech *speech) {
    char *safe =
        strstr(speech->line, ":/") ? mn_redact_output(speech->line) : mn_copy_text(speech->line);
    for (char **secret = speech->secrets; *secret; secret++) {
        if (!strstr(safe, *secret)) continue;
        char *before = safe;
        safe = mn_redact_value(before, *secret);
        free(before);
    }
    return safe;
}

static bool take_progress(struct mn_speech *speech) {
    if (strncmp(speech->line, PROGRESS, strlen(PROGRESS)) != 0) return false;
    char *number = speech->line + strlen(PROGRESS), *end;
    float value = strtof(number, &end);
    if (end == number || end[strspn(end, " \t")] || !isfinite(value)) return false;
    speech->has_progress = true;
    speech->progress = fminf(fmaxf(value, 0), 1);
    return true;
}

static void end_line(struct mn_speech *speech, bool is_wanted) {
    speech->line[speech->line_bytes] = '\0';
    speech->line_bytes = 0;
    if (take_progress(speech) || !is_wanted) return;
    char *safe = redact(speech);
    const char *words = safe + strspn(safe, " \t");
    if (*words) {
        snprintf(speech->last_words, sizeof speech->last_words, "%s", words);
        mn_make_printable(speech->last_words);
    }
    speech->emit(speech->context, safe);
    free(safe);
}

/* The end is held back for the next part, since a credential may be only half there. */
static void break_line(struct mn_speech *speech) {
    speech->line[speech->line_bytes] = '\0';
    char *safe = redact(speech);
    size_t bytes = strlen(safe), cut = bytes - MN_MIN(bytes, HELD_BYTES);
    for (int i = 0; i < 3 && cut > 0 && (safe[cut] & 0xc0) == 0x80; i++) cut--; /* UTF-8 */
    speech->line_bytes = bytes - cut;
    memcpy(speech->line, safe + cut, speech->line_bytes);
    safe[cut] = '\0';
    if (cut) speech->emit(speech->context, safe);
    free(safe);
}

static void hear_byte(struct mn_speech *speech, char byte, int64_t now_ms) {
    if (speech->mode == MN_AFTER_RETURN && byte != '\n' && byte != '\r' && speech->line_bytes) {
        bool is_due = now_ms >= speech->next_redraw_ms;
        if (is_due) speech->next_redraw_ms = now_ms + REDRAW_MS;
        end_line(speech, is_due);
    }
    bool is_control = speech->mode == MN_AFTER_ESCAPE || speech->mode == MN_IN_CONTROL;
    bool continues = speech->mode == MN_AFTER_ESCAPE ? byte == '[' : byte >= ' ' && byte < '@';
    speech->mode = MN_IN_TEXT;
    if (byte == '\n') {
        end_line(speech, true);
    } else if (byte == '\r' || byte == ESCAPE) {
        speech->mode = byte == '\r' ? MN_AFTER_RETURN : MN_AFTER_ESCAPE;
    } else if (is_control) {
        if (continues) speech->mode = MN_IN_CONTROL;
    } else {
        if (speech->line_bytes == MN_LINE_BYTES) break_line(speech);
        speech->line[speech->line_bytes++] = byte ? byte : '?';
    }
}

void mn_speech_hear(struct mn_speech *speech, const char *bytes, size_t count, int64_t now_ms) {
    for (size_t i = 0; i < count; i++) hear_byte(speech, bytes[i], now_ms);
}

void mn_speech_end(struct mn_speech *speech) {
    if (speech->line_bytes) end_line(speech, true);
}
