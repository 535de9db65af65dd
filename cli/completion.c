/* monsoon completion prints a shell's script, which asks monsoon complete at each Tab. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/help_page.h"
#include "lib/base/memory.h"

/* Each offers files when it is given no candidate. */
static const struct {
    const char *shell, *script;
} scripts[] = {
    {"bash",
     "_monsoon() {\n"
     "    local program=${1/#\\~\\//$HOME/}\n"
     "    mapfile -t COMPREPLY < <(\n"
     "        \"$program\" complete \"${COMP_WORDS[@]:1:COMP_CWORD}\" 2>/dev/null | cut -f1)\n"
     "}\n"
     "complete -o default -F _monsoon monsoon\n"},
    {"zsh",
     "#compdef monsoon\n"
     "_monsoon() {\n"
     "    local -a found\n"
     "    found=(${(f)\"$(${~words[1]} complete \"${(@)words[2,CURRENT]}\" 2>/dev/null)\"})\n"
     "    found=(\"${(@)found/$'\\t'/:}\")\n"
     "    if (($#found)); then _describe monsoon found; else compset -P '-*='; _files; fi\n"
     "}\n"
     "if [[ $funcstack[1] == _monsoon ]]; then _monsoon; else compdef _monsoon monsoon; fi\n"},
    {"fish", "function __monsoon_complete\n"
             "    set -l words (commandline -opc)\n"
             "    set -l current (commandline -ct)\n"
             "    $words[1] complete $words[2..] \"$current\" 2>/dev/null | string match -e ''\n"
             "    or __fish_complete_path \"$current\"\n"
             "end\n"
             "complete -c monsoon -f -a '(__monsoon_complete)'\n"},
};

int mn_command_completion(int argc, char **argv, struct mn_error *err) {
    struct mn_words shells = {0};
    const struct mn_usage usage = {
        .command = "completion",
        .synopsis = "bash|zsh|fish",
        .actions = (const char *[]){"bash", "zsh", "fish", NULL},
        .about = "Prints the script with which that shell completes commands, flags and choices.",
        .example = "source <(monsoon completion bash)",
        .positional = &shells};
    int code = mn_flags_parse(&usage, argc, argv, err);
    const char *script = NULL;
    for (size_t i = 0; shells.count == 1 && i < MN_COUNT(scripts); i++)
        if (strcmp(scripts[i].shell, shells.items[0]) == 0) script = scripts[i].script;
    free(shells.items);
    MN_TRY(code);
    if (!script) return mn_fail(err, MN_EUSAGE, "completion takes one shell: bash, zsh or fish");
    fputs(script, stdout);
    return MN_OK;
}

/* The line so far. A command's flags are those of its page and of its page for "--". */
struct line {
    struct mn_help_page page, with_program;
    const struct mn_help_entry *open_flag; /* the next word is its value */
};

static const struct mn_help_entry *find_flag(const struct line *line, const char *word) {
    const struct mn_help_page *pages[] = {&line->page, &line->with_program};
    for (size_t p = 0; p < MN_COUNT(pages); p++)
        for (size_t i = 0; i < pages[p]->entry_count; i++) {
            const struct mn_help_entry *entry = &pages[p]->entries[i];
            if (mn_help_entry_is_flag(entry) && mn_flag_is(word, entry->name)) return entry;
        }
    return NULL;
}

static void enter(struct line *line, const char *word) {
    struct line parent = *line;
    *line = (struct line){.page = mn_help_page_under(&parent.page, word)};
    mn_help_page_free(&parent.page);
    mn_help_page_free(&parent.with_program);
    if (mn_help_page_find(&line->page, "--"))
        line->with_program = mn_help_page_under(&line->page, "--");
}

/* Only a word that a page lists is ever passed to a command, so a Tab does nothing. */
static void take_word(struct line *line, const char *word) {
    if (strcmp(word, "=") == 0) return; /* bash splits --flag=value in three */
    const struct mn_help_entry *flag = find_flag(line, word);
    bool is_value = line->open_flag;
    line->open_flag = flag && *flag->value && !strchr(word, '=') ? flag : NULL;
    if (!is_value && *word != '-' && mn_help_page_find(&line->page, word)) enter(line, word);
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* `word` is all that was typed, and `typed` the value at its end. */
static void offer_choices(const struct mn_help_entry *flag, const char *word, const char *typed) {
    if (!flag || !strchr(flag->value, '|')) return;
    for (const char *choice = flag->value; *choice; choice += strspn(choice, "|")) {
        int length = (int)strcspn(choice, "|");
        if (!isupper((unsigned char)*choice) && starts_with(choice, typed))
            printf("%.*s%.*s\n", (int)(typed - word), word, length, choice);
        choice += length;
    }
}

static void offer_entries(const struct mn_help_page *page, const struct mn_help_page *offered,
                          const char *word, bool wants_flags) {
    for (size_t i = 0; i < page->entry_count; i++) {
        const struct mn_help_entry *entry = &page->entries[i];
        if (mn_help_entry_is_flag(entry) != wants_flags || strcmp(entry->name, "--") == 0 ||
            !starts_with(entry->name, word) || (offered && mn_help_page_find(offered, entry->name)))
            continue;
        printf("%s%s%s\n", entry->name, *entry->help ? "\t" : "", entry->help);
    }
}

static void offer(const struct line *line, const char *word) {
    const char *equals = strchr(word, '=');
    if (line->open_flag) {
        if (equals == word) word++;
        offer_choices(line->open_flag, word, word);
    } else if (*word != '-') {
        offer_entries(&line->page, NULL, word, false);
    } else if (equals) {
        offer_choices(find_flag(line, word), word, equals + 1);
    } else {
        offer_entries(&line->page, NULL, word, true);
        offer_entries(&line->with_program, &line->page, word, true);
        if (starts_with("--help", word)) puts("--help");
        if (!*line->page.command && starts_with("--version", word)) puts("--version");
    }
}

/* The last of the words is the one being typed. Prints a candidate a line, with a tab before any
 * description. */
int mn_command_complete(const struct mn_usage *program, int argc, char **argv) {
    for (int at = 0; at < argc - 1; at++)
        if (strcmp(argv[at], "--") == 0) return MN_OK; /* the rest is another program's */
    struct line line = {.page = mn_help_page_of_program(program)};
    for (int at = 0; at < argc - 1; at++) take_word(&line, argv[at]);
    offer(&line, argc ? argv[argc - 1] : "");
    mn_help_page_free(&line.page);
    mn_help_page_free(&line.with_program);
    return MN_OK;
}
