#include "lib/base/text.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

enum { LONGEST_WORD = 64, SHORTEST_WITH_TWO_SLIPS = 8 };

char *mn_format(const char *format, ...) {
    char *text;
    va_list args;
    va_start(args, format);
    if (vasprintf(&text, format, args) < 0) mn_out_of_memory();
    va_end(args);
    return text;
}

char *mn_copy_text(const char *text) {
    return text ? mn_format("%s", text) : NULL;
}

void mn_replace_text(char **place, char *text) {
    free(*place);
    *place = text;
}

/* A byte that starts no well-formed UTF-8 stands for itself, as it does to a terminal in Latin-1.
 */
static size_t read_character(const uint8_t *text, uint32_t *point) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    size_t more = (*text >= 0xc0) + (*text >= 0xe0) + (*text >= 0xf0), at = 1;
    uint32_t value = *text & (0x3fU >> more);
    for (; at <= more && (text[at] & 0xc0) == 0x80; at++) value = value << 6 | (text[at] & 0x3f);
    bool is_sound = more && at > more && *text <= 0xf4 && value >= least[more];
    *point = is_sound ? value : *text;
    return is_sound ? at : 1;
}

/* Both sets of control codes, the separators of lines and paragraphs, and the characters that
 * override the direction of the text after them. */
static bool is_control(uint32_t point) {
    return point < 0x20 || (point >= 0x7f && point < 0xa0) ||
           (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
}

static void replace_controls(char *text, bool keeps_tabs) {
    char *end = text;
    while (*text) {
        uint32_t point;
        size_t bytes = read_character((const uint8_t *)text, &point);
        bool is_kept = !is_control(point) || (keeps_tabs && point == '\t');
        if (!is_kept) *end++ = '?';
        for (size_t i = 0; is_kept && i < bytes; i++) *end++ = text[i];
        text += bytes;
    }
    *end = '\0';
}

void mn_make_printable(char *text) {
    replace_controls(text, false);
}

void mn_make_printable_but_tabs(char *text) {
    replace_controls(text, true);
}

bool mn_parse_integer(const char *text, int64_t *out) {
    char *end;
    errno = 0;
    *out = strtoll(text, &end, 10);
    return errno == 0 && end != text && *end == '\0' && !isspace((unsigned char)*text);
}

static bool is_same_letter(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* The letters to add, drop, replace or swap with a neighbour, ignoring case. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length) {
    size_t rows[3][LONGEST_WORD + 1] = {{0}};
    for (size_t j = 0; j <= b_length; j++) rows[0][j] = j;
    for (size_t i = 1; i <= a_length; i++) {
        size_t *row = rows[i % 3], *above = rows[(i + 2) % 3], *above_that = rows[(i + 1) % 3];
        row[0] = i;
        for (size_t j = 1; j <= b_length; j++) {
            size_t replaced = above[j - 1] + !is_same_letter(a[i - 1], b[j - 1]);
            row[j] = MN_MIN(replaced, MN_MIN(above[j], row[j - 1]) + 1);
            if (i > 1 && j > 1 && is_same_letter(a[i - 1], b[j - 2]) &&
                is_same_letter(a[i - 2], b[j - 1]))
                row[j] = MN_MIN(row[j], above_that[j - 2] + 1);
        }
    }
    return rows[a_length % 3][b_length];
}

void mn_suggestion_offer(struct mn_suggestion *suggestion, const char *known) {
    size_t length = strlen(suggestion->word), known_length = strlen(known);
    if (length > LONGEST_WORD || known_length > LONGEST_WORD) return;
    size_t distance = edit_distance(suggestion->word, length, known, known_length);
    if (distance > (length < SHORTEST_WITH_TWO_SLIPS ? 1 : 2)) return;
    if (suggestion->best && distance >= suggestion->distance) return;
    suggestion->best = known;
    suggestion->distance = distance;
}

bool mn_parse_size(const char *text, size_t *bytes) {
    static const char units[] = "KMGT";
    char *end;
    double value = strtod(text, &end);
    if (!isdigit((unsigned char)*text)) return false;
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        value *= (double)(UINT64_C(1024) << 10 * (unit - units));
        end += 1 + (end[1] == 'i');
    }
    if (toupper((unsigned char)*end) == 'B') end++;
    if (*end || !(value >= 1 && value < 0x1p62)) return false;
    *bytes = (size_t)value;
    return true;
}
