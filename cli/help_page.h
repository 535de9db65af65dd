/* A lasting copy of a command's usage. The manual and the shells' completion are made from these,
 * so they know every command and flag, and no others. */
#pragma once

#include "cli/flags.h"

struct mn_help_entry {
    const char *name;  /* a flag with its dashes, or a word that may follow the command */
    const char *value; /* "FILE", "auto|cpu|gpu" or "" */
    const char *help;  /* "" for an action */
    mn_command *run;   /* of a subcommand */
};

struct mn_help_page {
    char *command;  /* "convert idx"; "" for the program itself */
    char *synopsis; /* from "monsoon" on */
    char *about, *example;
    struct mn_help_entry *entries;
    size_t entry_count;
    mn_command *run;
    bool is_action;        /* such as `submit test`: its parent's command, with other flags */
    struct mn_words texts; /* owns the strings that are no literals */
};

struct mn_help_page mn_help_page_of_program(const struct mn_usage *program);

/* `word` is an entry of `parent`, and no flag. */
struct mn_help_page mn_help_page_under(const struct mn_help_page *parent, const char *word);
void mn_help_page_free(struct mn_help_page *page); /* accepts a zeroed one */

/* NULL if the page has none of that name. */
const struct mn_help_entry *mn_help_page_find(const struct mn_help_page *page, const char *name);

static inline bool mn_help_entry_is_flag(const struct mn_help_entry *entry) {
    return entry->name[0] == '-' && entry->name[2];
}
