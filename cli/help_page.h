/* What a command's --help says, read back. The manual and the shells' completion are made from
 * this, so they know every command and flag, and no others. */
#pragma once

#include "cli/flags.h"

struct mn_help_entry {
    const char *name;  /* a flag with its dashes, or a word that may follow the command */
    const char *value; /* "FILE", "auto|cpu|gpu" or "" */
    const char *help;  /* "" for a word that only the synopsis gives */
};

/* The strings last until the page is freed. */
struct mn_help_page {
    char *command;                   /* "convert idx"; "" for the program itself */
    const char *synopsis;            /* from "monsoon" on */
    struct mn_words about, examples; /* lines */
    struct mn_help_entry *entries;
    size_t entry_count;
    char *text, *synopsis_words;
};

/* Runs this program to read the page of `word` under `parent`, or, with neither, the first page.
 * The word "--" gives the flags that go with a program of the user's. Free it even on failure. */
int mn_help_page_read(const struct mn_help_page *parent, const char *word, struct mn_help_page *out,
                      struct mn_error *err);
void mn_help_page_free(struct mn_help_page *page);

/* NULL if the page has none of that name. */
const struct mn_help_entry *mn_help_page_find(const struct mn_help_page *page, const char *name);

static inline bool mn_help_entry_is_flag(const struct mn_help_entry *entry) {
    return entry->name[0] == '-' && entry->name[2];
}
