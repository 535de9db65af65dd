/* The tokens of protobuf's text format. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum mn_token_kind {
    MN_TOKEN_END,
    MN_TOKEN_WORD,
    MN_TOKEN_NUMBER,      /* anything that starts like one; its reader checks the rest */
    MN_TOKEN_STRING,      /* with its quotes */
    MN_TOKEN_OPEN_STRING, /* the line ended before the closing quote */
    MN_TOKEN_SYMBOL,      /* any other character */
};

/* Copy it to look ahead. The text ends with a NUL. */
struct mn_lexer {
    enum mn_token_kind kind;
    const char *start;
    size_t length;
    unsigned line, column; /* from 1; a column is a character, not a byte */
};

struct mn_lexer mn_lexer_start(const char *text);
void mn_lexer_advance(struct mn_lexer *lexer);

/* Whether the token is exactly `text`. */
bool mn_lexer_at(const struct mn_lexer *lexer, const char *text);

/* Appends a string token's value to `out`, which has room for `length` more bytes, and moves
 * `*used`. Returns false at an escape that protobuf does not know. */
bool mn_lexer_unquote(const struct mn_lexer *lexer, char *out, size_t *used);

/* The token as a string, cut short if it is long. */
struct mn_token_text {
    char text[80];
};
struct mn_token_text mn_token_text(const struct mn_lexer *lexer);
