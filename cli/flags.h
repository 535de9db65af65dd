/* Command lines: `--flag value`, `--flag=value` and Caffe's `-flag value`, before or after the
 * positional arguments. */
#pragma once

#include <stdio.h>

#include "cli/words.h"

/* Exactly one target is set. What it holds before parsing is the default. */
struct mn_flag {
    const char *name;       /* without dashes; NULL ends a list of flags */
    const char *value_name; /* for the help, such as "FILE" */
    const char *help;       /* NULL hides the flag */
    bool required;          /* for `text` flags */

    bool *present;
    const char **text;
    struct mn_words *repeated;
    int64_t *integer; /* within [min, max] */
    int64_t *least;   /* with `integer`: it also takes LEAST:MOST, and sets both */
    bool rounds_up;   /* with `integer`: it also takes a decimal fraction */
    int64_t min, max;
    size_t *size; /* bytes, such as 512M */
    int *choice;  /* an index into `choices`, which ends with NULL */
    const char *const *choices;
};

/* `argv` holds the words after the command's name. */
typedef int mn_command(int argc, char **argv, struct mn_error *err);

struct mn_subcommand {
    const char *name; /* NULL ends a list */
    mn_command *run;
    const char *about;     /* NULL hides it */
    const char *arguments; /* may be NULL */
};

/* The one description of a command, from which come its parsing, its --help, its part of the manual
 * page and its completion. */
struct mn_usage {
    const char *command;  /* "convert idx" */
    const char *synopsis; /* what follows the command */
    const char *about;
    const char *example;
    const char *fields; /* lines for --help that explain its JSON, or NULL */
    const struct mn_flag *flags;
    struct mn_words *positional; /* NULL if the command takes none */
    /* Words that choose what it does, ending with NULL; "--" for a program of the user's. */
    const char *const *actions;
    const struct mn_subcommand *subcommands; /* for a command that only picks another */
};

/* Not an error: the help was printed, and the command should return this at once. */
enum { MN_HELP_SHOWN = -1 };

/* `argv` holds the words after the command's name. Returns MN_OK, MN_HELP_SHOWN or MN_EUSAGE. */
int mn_flags_parse(const struct mn_usage *usage, int argc, char **argv, struct mn_error *err);

/* Likewise with `shared`, which several commands take, before the usage's own flags. The words that
 * gave those are added to `words`, unless it is NULL, to be passed on. */
int mn_flags_parse_shared(const struct mn_usage *usage, const struct mn_flag *shared,
                          struct mn_words *words, int argc, char **argv, struct mn_error *err);

/* One list with the flags of both. `second` may be NULL. Free it. */
struct mn_flag *mn_flags_join(const struct mn_flag *first, const struct mn_flag *second);

/* "FILE", "auto|cpu|gpu" or "". Free it. */
char *mn_flag_value_text(const struct mn_flag *flag);

/* Answers --help, and returns MN_HELP_SHOWN. */
int mn_help_show(const struct mn_usage *usage);
void mn_help_print(const struct mn_usage *usage, FILE *stream);
bool mn_word_asks_for_help(const char *word);

/* A usage points at its command's own variables, so only the running command can give it. While a
 * reader is set, --help hands the usage to that and prints nothing. NULL ends this. */
typedef void mn_usage_reader(const struct mn_usage *usage, void *context);
void mn_help_divert(mn_usage_reader *reader, void *context);
bool mn_help_is_diverted(void);

/* Finds the subcommand, whose name may come after some of its flags, and moves that to argv[0].
 * NULL if there is none. */
const struct mn_subcommand *mn_subcommand_take(const struct mn_usage *usage, int argc, char **argv);

/* The name of a subcommand that is nearest to a misspelt one, or NULL. */
const char *mn_subcommand_suggest(const struct mn_usage *usage, const char *word);

/* For a look at a command line before its flags are known. */

/* Whether `word` gives that flag. `name` may be such a word too. */
bool mn_flag_is(const char *word, const char *name);

/* The index after the word at `at`, and after its value if it is a flag that takes one. */
int mn_flags_skip(int argc, char **argv, int at);

/* The index of the first positional argument or "--", or else `argc`. */
int mn_flags_find_argument(int argc, char **argv);
