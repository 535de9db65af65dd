#include "cli/words.h"

#include <stdlib.h>

#include "lib/base/memory.h"

void mn_words_release(struct mn_words *words) {
    for (size_t i = 0; i < words->owned_count; i++) free(words->owned[i]);
    free(words->owned);
    free(words->items);
}

void mn_words_add(struct mn_words *words, const char *word) {
    MN_APPEND(words->items, words->count, word);
}

void mn_words_add_flag(struct mn_words *words, const char *flag, const char *value) {
    if (!value) return;
    mn_words_add(words, flag);
    mn_words_add(words, value);
}

char *mn_words_keep(struct mn_words *words, char *word) {
    mn_words_add(words, word);
    MN_APPEND(words->owned, words->owned_count, word);
    return word;
}

int mn_words_start(struct mn_process_spec spec, struct mn_words *arguments,
                   struct mn_words *variables, pid_t *pid, struct mn_error *err) {
    mn_words_add(arguments, NULL);
    mn_words_add(variables, NULL);
    spec.arguments = arguments->items;
    spec.variables = variables->items;
    int code = mn_process_start(&spec, pid, err);
    mn_words_release(arguments);
    mn_words_release(variables);
    return code;
}
