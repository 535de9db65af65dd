/* The values of the text format that are not messages: numbers, booleans, enums and strings. */
#pragma once

#include "worker/engine/caffe/document.h"
#include "worker/engine/caffe/text_format_lexer.h"

/* Reads one value of `field` into `out` and moves past it. On failure the lexer stands at the token
 * to blame, and `err` holds no place yet. */
int mn_text_value_read(struct mn_lexer *lexer, struct mn_document *document,
                       const ProtobufCFieldDescriptor *field, void *out, struct mn_error *err);

/* Fails with "<wanted>, but found <the token>". */
int mn_text_unexpected(const struct mn_lexer *lexer, struct mn_error *err, const char *wanted, ...)
    MN_PRINTF(3, 4);

/* The token as a string, cut short if it is long. */
struct mn_token_text {
    char text[80];
};
struct mn_token_text mn_token_text(const struct mn_lexer *lexer);
