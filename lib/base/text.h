/* Strings: building them, reading numbers from them, and guessing what a typo meant. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

/* Both return a string for the caller to free. mn_copy_text(NULL) is NULL. */
char *mn_format(const char *format, ...) MN_PRINTF(1, 2) __attribute__((returns_nonnull));
char *mn_copy_text(const char *text);

/* Frees `*place` and puts `text` there, which it takes over. Either may be NULL. */
void mn_replace_text(char **place, char *text);

/* Replaces control characters with '?', so that a user's text cannot drive a terminal or
 * reorder what it shows. The text may get shorter. */
void mn_make_printable(char *text);
void mn_make_printable_but_tabs(char *text);

/* The whole of `text` must be a decimal integer. */
bool mn_parse_integer(const char *text, int64_t *out);

/* A positive number of bytes: "4096", "512M", "1.5GiB". K, M, G and T are powers of 1024. */
bool mn_parse_size(const char *text, size_t *bytes);

/* Finds the known word nearest to a misspelt one: set `word`, offer each known word, and read
 * `best`, which stays NULL if none is close. */
struct mn_suggestion {
    const char *word;
    const char *best;
    size_t distance;
};
void mn_suggestion_offer(struct mn_suggestion *suggestion, const char *known);
