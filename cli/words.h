/* Lists of strings, such as command lines and environments. */
#pragma once

#include "lib/base/process.h"
#include "lib/base/text.h"

/* Starts zeroed. A list that has only borrowed words can also be ended by freeing `items`. */
struct mn_words {
    const char **items;
    size_t count;
    char **owned;
    size_t owned_count;
};
void mn_words_release(struct mn_words *words);

/* These borrow the words. A flag whose value is NULL is left out. */
void mn_words_add(struct mn_words *words, const char *word);
void mn_words_add_flag(struct mn_words *words, const char *flag, const char *value);

/* These add a word that the list owns, and return it. */
char *mn_words_keep(struct mn_words *words, char *word);
#define mn_words_format(words, ...) mn_words_keep(words, mn_format(__VA_ARGS__))

/* Starts a process with these arguments and variables, and releases both. */
int mn_words_start(struct mn_process_spec spec, struct mn_words *arguments,
                   struct mn_words *variables, pid_t *pid, struct mn_error *err);
