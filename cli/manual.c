/* monsoon manual prints monsoon(1) in roff, with a section for each command. */
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/help_page.h"

static const char opening[] =
    ".TH MONSOON 1 \"\" \"monsoon " MN_VERSION "\" \"User Commands\"\n"
    ".nh\n.ad l\n"
    ".SH NAME\n"
    "monsoon \\- train models on parameter servers\n"
    ".SH SYNOPSIS\n"
    ".B monsoon\n.I COMMAND\n.RI [ FLAGS ]\n.br\n"
    ".B monsoon \\-\\-help\n|\n.B \\-\\-version\n"
    ".SH DESCRIPTION\n"
    "Servers hold shards of a model, workers compute gradients on CPUs or GPUs, and a scheduler\n"
    "assigns shards, queues jobs and tracks liveness.\n"
    "This one program plays every role.\n"
    ".PP\n"
    "A flag is written\n"
    ".BR \"\\-\\-flag value\" ,\n.B \\-\\-flag=value\nor, as in Caffe,\n"
    ".BR \"\\-flag value\" ,\n"
    "before or after the other arguments.\n"
    "Results go to standard output, and progress and logs to standard error.\n";

static const char closing[] =
    ".SH EXIT STATUS\n"
    "0 if done, 1 if failed, and 2 for wrong usage.\n"
    "The last line of a failure names its cause.\n"
    ".SH ENVIRONMENT\n"
    ".TP\n.B MONSOON_CLUSTER\nStands in for\n.BR \\-\\-cluster .\n"
    ".TP\n.B MONSOON_CACHE\nThe folder that holds copies of remote data.\n"
    ".TP\n.B MONSOON_CUDA_MODULE\nAnother path for the CUDA module.\n"
    ".TP\n.B CUDA_VISIBLE_DEVICES\nThe GPUs that may be used.\n"
    ".SH FILES\n"
    ".TP\n.I ~/.config/monsoon/cluster.json\nThe cluster file, if nothing names another.\n"
    ".SH SEE ALSO\n"
    "The guides and examples in\n.IR share/doc/monsoon ,\n"
    "and the C library's manual,\n.IR include/monsoon.h ,\n"
    "both under the prefix where monsoon is installed.\n";

static void put_escaped(const char *text) {
    if (*text == '.') fputs("\\&", stdout);
    for (; *text; text++) {
        const char *escape = *text == '\\'   ? "\\e"
                             : *text == '-'  ? "\\-"
                             : *text == '\'' ? "\\(aq"
                             : *text == '`'  ? "\\(ga"
                             : *text == '"'  ? "\\(dq"
                                             : NULL;
        if (escape)
            fputs(escape, stdout);
        else
            putchar(*text);
    }
}

static void put_line(const char *request, const char *text) {
    fputs(request, stdout);
    put_escaped(text);
    putchar('\n');
}

/* `first` comes before the first line, and `next` before each of the others. It changes `text`. */
static void put_lines(const char *first, const char *next, char *text) {
    char *rest;
    for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        put_line(line == text ? first : next, line + strspn(line, " "));
}

static void put_entry(const struct mn_help_entry *entry) {
    fputs(".TP\n\\fB", stdout);
    put_escaped(entry->name);
    fputs(*entry->value ? "\\fR \\fI" : "", stdout);
    put_escaped(entry->value);
    puts("\\fR");
    put_line("", entry->help);
}

static bool is_in(const struct mn_help_page *page, const struct mn_help_entry *entry) {
    const struct mn_help_entry *other = mn_help_page_find(page, entry->name);
    return other && strcmp(other->value, entry->value) == 0 &&
           strcmp(other->help, entry->help) == 0;
}

/* An action such as `submit test` has its parent's synopsis, and is told by how its flags differ.
 */
static void put_action(const struct mn_help_page *page, const struct mn_help_page *parent) {
    size_t own_count = 0, shared_count = 0;
    for (size_t i = 0; i < page->entry_count; i++) {
        if (is_in(parent, &page->entries[i])) continue;
        if (!own_count++) put_line(".SS monsoon ", page->command);
        put_entry(&page->entries[i]);
    }
    for (size_t i = 0; own_count && i < page->entry_count; i++)
        if (is_in(parent, &page->entries[i]))
            put_line(shared_count++ ? ".B " : ".PP\nAlso, as above:\n.B ", page->entries[i].name);
}

static void put_command(const struct mn_help_page *page) {
    put_line(".SS monsoon ", page->command);
    put_line("\\fB", page->synopsis);
    puts("\\fR");
    put_lines(".PP\n", "", page->about);
    for (size_t i = 0; i < page->entry_count; i++)
        if (*page->entries[i].help) put_entry(&page->entries[i]);
    puts(".PP\nExample:\n.RS");
    put_lines("", ".br\n", page->example);
    puts(".RE");
}

static void put_commands_under(const struct mn_help_page *parent) {
    for (size_t i = 0; i < parent->entry_count; i++) {
        if (mn_help_entry_is_flag(&parent->entries[i])) continue;
        struct mn_help_page page = mn_help_page_under(parent, parent->entries[i].name);
        if (page.is_action)
            put_action(&page, parent);
        else
            put_command(&page);
        put_commands_under(&page);
        mn_help_page_free(&page);
    }
}

int mn_command_manual(const struct mn_usage *program, int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {.command = "manual",
                                   .synopsis = "",
                                   .about = "Prints the manual page, in roff.",
                                   .example = "monsoon manual | man -l -"};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    struct mn_help_page first = mn_help_page_of_program(program);
    fputs(opening, stdout);
    for (size_t i = 0; i < first.entry_count; i++) put_entry(&first.entries[i]);
    puts(".SH COMMANDS");
    put_commands_under(&first);
    fputs(closing, stdout);
    mn_help_page_free(&first);
    return MN_OK;
}
