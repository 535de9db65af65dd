#include "worker/engine/caffe/text_format_lexer.h"
#include "lib/base/memory.h"

#include <ctype.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static bool is_word(char c) {
    return isalnum((unsigned char)c) || c == '_';
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool continues_character(char c) {
    return ((unsigned char)c & 0xc0) == 0x80;
}

static bool ends_line(char c) {
    return c == '\0' || c == '\n' || c == '\r';
}

static void move(struct mn_lexer *lexer, size_t bytes) {
    for (; bytes; bytes--) {
        char c = *lexer->start++;
        if (c == '\n' || (c == '\r' && *lexer->start != '\n')) {
            lexer->line++;
            lexer->column = 1;
        } else if (!continues_character(c)) {
            lexer->column++;
        }
    }
}

static size_t number_length(const char *text) {
    bool is_hex = text[0] == '0' && (text[1] == 'x' || text[1] == 'X');
    size_t length = 1;
    while (is_word(text[length]) || text[length] == '.' ||
           (!is_hex && (text[length] == '-' || text[length] == '+') &&
            (text[length - 1] == 'e' || text[length - 1] == 'E')))
        length++;
    return length;
}

static void measure_string(struct mn_lexer *lexer) {
    const char *at = lexer->start + 1;
    while (!ends_line(*at) && *at != *lexer->start) at += *at == '\\' && !ends_line(at[1]) ? 2 : 1;
    bool closed = !ends_line(*at);
    lexer->kind = closed ? MN_TOKEN_STRING : MN_TOKEN_OPEN_STRING;
    lexer->length = (size_t)(at - lexer->start) + closed;
}

void mn_lexer_advance(struct mn_lexer *lexer) {
    move(lexer, lexer->length);
    while (isspace((unsigned char)*lexer->start) || *lexer->start == '#')
        move(lexer, *lexer->start == '#' ? strcspn(lexer->start, "\r\n") : 1);

    const char *text = lexer->start;
    lexer->length = 0;
    if (!*text) {
        lexer->kind = MN_TOKEN_END;
    } else if (is_digit(text[0]) || (text[0] == '.' && is_digit(text[1]))) {
        lexer->kind = MN_TOKEN_NUMBER;
        lexer->length = number_length(text);
    } else if (is_word(*text)) {
        lexer->kind = MN_TOKEN_WORD;
        while (is_word(text[lexer->length])) lexer->length++;
    } else if (*text == '"' || *text == '\'') {
        measure_string(lexer);
    } else {
        lexer->kind = MN_TOKEN_SYMBOL;
        do lexer->length++;
        while ((unsigned char)*text >= 0x80 && continues_character(text[lexer->length]));
    }
}

struct mn_lexer mn_lexer_start(const char *text) {
    struct mn_lexer lexer = {.start = text, .line = 1, .column = 1};
    mn_lexer_advance(&lexer);
    return lexer;
}

bool mn_lexer_at(const struct mn_lexer *lexer, const char *text) {
    return lexer->length == strlen(text) && memcmp(lexer->start, text, lexer->length) == 0;
}

/* Reads between `least` and `most` digits. The closing quote stops it. */
static bool read_digits(const char **at, unsigned base, int least, int most, uint32_t *value) {
    int count = 0;
    for (*value = 0; count < most && isxdigit((unsigned char)**at); count++, ++*at) {
        unsigned digit = (unsigned)(is_digit(**at) ? **at - '0' : (**at | 0x20) - 'a' + 10);
        if (digit >= base) break;
        *value = *value * base + digit;
    }
    return count >= least;
}

static bool read_code_point(const char **at, int digits, uint32_t *point) {
    if (!read_digits(at, 16, digits, digits, point)) return false;
    if (*point >= 0xd800 && *point < 0xdc00 && strncmp(*at, "\\u", 2) == 0) {
        uint32_t low;
        *at += 2;
        if (!read_digits(at, 16, 4, 4, &low) || low < 0xdc00 || low >= 0xe000) return false;
        *point = 0x10000 + ((*point - 0xd800) << 10) + (low - 0xdc00);
    }
    return *point <= 0x10ffff;
}

static void put_utf8(uint32_t point, char *out, size_t *used) {
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    int tail = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    out[(*used)++] = (char)(leads[tail] | (point >> (6 * tail)));
    while (tail--) out[(*used)++] = (char)(0x80 | ((point >> (6 * tail)) & 0x3f));
}

/* `*at` is just past the backslash. */
static bool read_escape(const char **at, char *out, size_t *used) {
    static const char letters[] = "abfnrtv\\?'\"", meanings[] = "\a\b\f\n\r\t\v\\?'\"";
    char letter = **at;
    uint32_t value;
    if (!is_digit(letter)) ++*at;
    if (letter == 'u' || letter == 'U') {
        if (!read_code_point(at, letter == 'u' ? 4 : 8, &value)) return false;
        put_utf8(value, out, used);
        return true;
    }
    const char *known = strchr(letters, letter);
    if (known)
        value = (uint32_t)meanings[known - letters];
    else if (letter == 'x' || letter == 'X'
                 ? !read_digits(at, 16, 1, 2, &value)
                 : !is_digit(letter) || !read_digits(at, 8, 1, 3, &value))
        return false;
    out[(*used)++] = (char)value;
    return true;
}

bool mn_lexer_unquote(const struct mn_lexer *lexer, char *out, size_t *used) {
    const char *at = lexer->start + 1, *end = lexer->start + lexer->length - 1;
    while (at < end) {
        char c = *at++;
        if (c != '\\')
            out[(*used)++] = c;
        else if (!read_escape(&at, out, used))
            return false;
    }
    return true;
}

struct mn_token_text mn_token_text(const struct mn_lexer *lexer) {
    struct mn_token_text out;
    size_t shown = MN_MIN(lexer->length, sizeof out.text - 4);
    while (shown && shown < lexer->length && (lexer->start[shown] & 0xc0) == 0x80) shown--;
    snprintf(out.text, sizeof out.text, "%.*s%s", (int)shown, lexer->start,
             shown < lexer->length ? "..." : "");
    return out;
}
