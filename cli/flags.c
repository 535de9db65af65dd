#include "cli/flags.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

char *mn_flag_value_text(const struct mn_flag *flag) {
    char text[96];
    size_t size = sizeof text;
    size_t used = (size_t)snprintf(text, size, "%s", flag->value_name ? flag->value_name : "");
    for (size_t i = 0; flag->choices && flag->choices[i] && used < size; i++)
        used += (size_t)snprintf(text + used, size - used, "%s%s", i ? "|" : "", flag->choices[i]);
    return mn_copy_text(text);
}

static void print_subcommands(const struct mn_subcommand *all, FILE *stream) {
    int width = 0;
    for (const struct mn_subcommand *each = all; each->name; each++)
        width = MN_MAX(width, (int)strlen(each->name) + 2);
    for (const struct mn_subcommand *each = all; each->name; each++)
        if (each->about)
            fprintf(stream, "  %-*s%-*s%s\n", width, each->name, each->arguments ? 20 : 0,
                    each->arguments ? each->arguments : "", each->about);
}

void mn_help_print(const struct mn_usage *usage, FILE *stream) {
    fprintf(stream, "Usage: monsoon %s%s%s\n\n", usage->command,
            *usage->command && *usage->synopsis ? " " : "", usage->synopsis);
    if (usage->subcommands) {
        print_subcommands(usage->subcommands, stream);
        fprintf(stream, "\n%s For example:\n  %s\n", usage->about, usage->example);
        return;
    }
    fprintf(stream, "%s\n%s", usage->about, usage->flags && usage->flags->name ? "\n" : "");
    for (const struct mn_flag *flag = usage->flags; flag && flag->name; flag++) {
        if (!flag->help) continue;
        char *value = mn_flag_value_text(flag);
        int width = fprintf(stream, "  --%s %s", flag->name, value);
        fprintf(stream, "%*s%s\n", MN_MAX(30 - width, 2), "", flag->help);
        free(value);
    }
    if (usage->fields) fprintf(stream, "\nThe JSON has:\n%s", usage->fields);
    fprintf(stream, "\nExample:\n  %s\n", usage->example);
}

static mn_usage_reader *help_reader;
static void *help_context;

void mn_help_divert(mn_usage_reader *reader, void *context) {
    help_reader = reader;
    help_context = context;
}

bool mn_help_is_diverted(void) {
    return help_reader != NULL;
}

int mn_help_show(const struct mn_usage *usage) {
    if (help_reader)
        help_reader(usage, help_context);
    else
        mn_help_print(usage, stdout);
    return MN_HELP_SHOWN;
}

bool mn_word_asks_for_help(const char *word) {
    word += strspn(word, "-");
    return strcmp(word, "help") == 0 || strcmp(word, "h") == 0;
}

const struct mn_subcommand *mn_subcommand_take(const struct mn_usage *usage, int argc,
                                               char **argv) {
    for (int at = 0; at < argc && (at == 0 || argv[0][0] == '-'); at++)
        for (const struct mn_subcommand *each = usage->subcommands; each->name; each++) {
            char *name = argv[at];
            if (strcmp(each->name, name) != 0) continue;
            memmove(argv + 1, argv, (size_t)at * sizeof *argv);
            argv[0] = name;
            return each;
        }
    return NULL;
}

const char *mn_subcommand_suggest(const struct mn_usage *usage, const char *word) {
    struct mn_suggestion suggestion = {.word = word};
    for (const struct mn_subcommand *each = usage->subcommands; each->name; each++)
        if (each->about) mn_suggestion_offer(&suggestion, each->name);
    return suggestion.best;
}

static int find_flag(const struct mn_usage *usage, const char *name, const struct mn_flag **out,
                     struct mn_error *err) {
    struct mn_suggestion suggestion = {.word = name};
    for (*out = usage->flags; *out && (*out)->name; ++*out) {
        if (strcmp((*out)->name, name) == 0) return MN_OK;
        if ((*out)->help) mn_suggestion_offer(&suggestion, (*out)->name);
    }
    for (const struct mn_flag *flag = usage->flags; flag && flag->name; flag++)
        if (strcmp(name, "gpu") == 0 && strcmp(flag->name, "device") == 0)
            return mn_fail(err, MN_EUSAGE,
                           "unknown flag --gpu; give --device gpu, and choose GPUs with "
                           "CUDA_VISIBLE_DEVICES (or submit's --gpus)");
    if (suggestion.best)
        return mn_fail(err, MN_EUSAGE, "unknown flag --%s; did you mean --%s?", name,
                       suggestion.best);
    return mn_fail(err, MN_EUSAGE, "unknown flag --%s; see `monsoon %s --help`", name,
                   usage->command);
}

static int set_choice(const struct mn_flag *flag, const char *value, struct mn_error *err) {
    for (int i = 0; flag->choices[i]; i++) {
        if (strcasecmp(flag->choices[i], value) != 0) continue;
        *flag->choice = i;
        return MN_OK;
    }
    char *choices = mn_flag_value_text(flag);
    mn_error_set(err, MN_EUSAGE, "--%s takes %s, not \"%s\"", flag->name, choices, value);
    free(choices);
    return MN_EUSAGE;
}

static bool set_integer(const struct mn_flag *flag, const char *value) {
    char least[32];
    const char *colon = flag->least ? strchr(value, ':') : NULL;
    if (!mn_parse_integer(colon ? colon + 1 : value, flag->integer) || *flag->integer < flag->min ||
        *flag->integer > flag->max)
        return false;
    if (flag->least) *flag->least = *flag->integer;
    if (!colon) return true;
    snprintf(least, sizeof least, "%.*s", (int)(colon - value), value);
    return mn_parse_integer(least, flag->least) && *flag->least >= flag->min &&
           *flag->least <= *flag->integer;
}

static bool set_rounded_up(const struct mn_flag *flag, const char *value) {
    char *end;
    double number = ceil(strtod(value, &end));
    if (value[strspn(value, "0123456789.")] || *end || number < (double)flag->min ||
        number > (double)flag->max)
        return false;
    *flag->integer = (int64_t)number;
    return true;
}

static int set_value(const struct mn_flag *flag, const char *value, struct mn_error *err) {
    if (flag->choice) return set_choice(flag, value, err);
    if (flag->text) *flag->text = value;
    if (flag->repeated) mn_words_add(flag->repeated, value);
    if (flag->size && !mn_parse_size(value, flag->size))
        return mn_fail(err, MN_EUSAGE, "--%s takes a size such as 512M or 4G, not \"%s\"",
                       flag->name, value);
    if (flag->rounds_up && set_rounded_up(flag, value)) return MN_OK;
    if (flag->least && strchr(value, ':') && !set_integer(flag, value))
        return mn_fail(err, MN_EUSAGE,
                       "--%s takes MIN:MAX from %" PRId64 " to %" PRId64
                       ", with MIN at most MAX, not \"%s\"",
                       flag->name, flag->min, flag->max, value);
    if (flag->integer && !set_integer(flag, value))
        return mn_fail(err, MN_EUSAGE,
                       "--%s takes a whole number from %" PRId64 " to %" PRId64 ", not \"%s\"",
                       flag->name, flag->min, flag->max, value);
    return MN_OK;
}

/* Reads the flag at argv[*at], and moves `*at` to the last word that it used. */
static int parse_flag(const struct mn_usage *usage, int argc, char **argv, int *at,
                      const struct mn_flag **found, struct mn_error *err) {
    const char *word = argv[*at] + (argv[*at][1] == '-' ? 2 : 1);
    size_t length = strcspn(word, "=");
    const char *value = word[length] ? word + length + 1 : NULL;
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)MN_MIN(length, sizeof name - 1), word);
    for (char *c = name; *c; c++)
        if (*c == '_') *c = '-';
    if (mn_word_asks_for_help(name)) return mn_help_show(usage);

    MN_TRY(find_flag(usage, name, found, err));
    const struct mn_flag *flag = *found;
    if (flag->present) {
        if (value) return mn_fail(err, MN_EUSAGE, "--%s takes no value", name);
        *flag->present = true;
        return MN_OK;
    }
    if (!value && *at + 1 < argc && strncmp(argv[*at + 1], "--", 2) != 0) value = argv[++*at];
    if (!value || !*value) return mn_fail(err, MN_EUSAGE, "--%s needs a value", name);
    return set_value(flag, value, err);
}

static int fail_unexpected(const struct mn_usage *usage, const char *word, struct mn_error *err) {
    for (const struct mn_flag *flag = usage->flags; flag && flag->name; flag++)
        if (flag->required && !*flag->text)
            return mn_fail(err, MN_EUSAGE, "unexpected argument \"%s\"; did you mean --%s %s?",
                           word, flag->name, word);
    return mn_fail(err, MN_EUSAGE, "unexpected argument \"%s\"; see `monsoon %s --help`", word,
                   usage->command);
}

/* The first `shared_count` of the usage's flags are the shared ones. */
static int parse_words(const struct mn_usage *usage, size_t shared_count,
                       struct mn_words *shared_words, int argc, char **argv, struct mn_error *err) {
    bool flags_ended = false;
    for (int at = 0; at < argc; at++) {
        const char *word = argv[at];
        if (!flags_ended && strcmp(word, "--") == 0) {
            flags_ended = true;
        } else if (!flags_ended && word[0] == '-' && word[1]) {
            const struct mn_flag *flag;
            int first = at;
            MN_TRY(parse_flag(usage, argc, argv, &at, &flag, err));
            while (shared_words && flag < usage->flags + shared_count && first <= at)
                mn_words_add(shared_words, argv[first++]);
        } else if (usage->positional) {
            mn_words_add(usage->positional, word);
        } else {
            return fail_unexpected(usage, word, err);
        }
    }
    for (const struct mn_flag *flag = usage->flags; flag && flag->name; flag++)
        if (flag->required && !*flag->text)
            return mn_fail(err, MN_EUSAGE, "%s needs --%s %s", usage->command, flag->name,
                           flag->value_name);
    return MN_OK;
}

int mn_flags_parse(const struct mn_usage *usage, int argc, char **argv, struct mn_error *err) {
    return parse_words(usage, 0, NULL, argc, argv, err);
}

struct mn_flag *mn_flags_join(const struct mn_flag *first, const struct mn_flag *second) {
    struct mn_flag *all = NULL;
    size_t count = 0;
    for (; first->name; first++) MN_APPEND(all, count, *first);
    for (; second && second->name; second++) MN_APPEND(all, count, *second);
    MN_APPEND(all, count, (struct mn_flag){0});
    return all;
}

int mn_flags_parse_shared(const struct mn_usage *usage, const struct mn_flag *shared,
                          struct mn_words *words, int argc, char **argv, struct mn_error *err) {
    size_t shared_count = 0;
    while (shared[shared_count].name) shared_count++;
    struct mn_usage merged = *usage;
    merged.flags = mn_flags_join(shared, usage->flags);
    int code = parse_words(&merged, shared_count, words, argc, argv, err);
    free((void *)merged.flags);
    return code;
}

bool mn_flag_is(const char *word, const char *name) {
    if (*word != '-') return false;
    word += strspn(word, "-");
    name += strspn(name, "-");
    size_t length = strcspn(word, "=");
    bool is_same = length == strcspn(name, "=");
    for (size_t i = 0; is_same && i < length; i++)
        is_same = word[i] == name[i] || (strchr("-_", word[i]) && strchr("-_", name[i]));
    return is_same;
}

int mn_flags_skip(int argc, char **argv, int at) {
    /* Those of a job that take no value. */
    static const char *const switches[] = {"wait",        "follow",    "json", "shuffle",
                                           "plain-async", "then-test", "help", "h"};
    bool takes_value = argv[at][0] == '-' && !strchr(argv[at], '=') && at + 1 < argc &&
                       strncmp(argv[at + 1], "--", 2) != 0;
    for (size_t i = 0; i < MN_COUNT(switches); i++)
        takes_value &= !mn_flag_is(argv[at], switches[i]);
    return at + 1 + takes_value;
}

int mn_flags_find_argument(int argc, char **argv) {
    int at = 0;
    while (at < argc && argv[at][0] == '-' && strcmp(argv[at], "--") != 0)
        at = mn_flags_skip(argc, argv, at);
    return at;
}
