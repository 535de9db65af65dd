#include "cli/help_page.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

static void add_entry(struct mn_help_page *page, struct mn_help_entry entry) {
    MN_APPEND(page->entries, page->entry_count, entry);
}

static void copy_usage(const struct mn_usage *usage, void *context) {
    struct mn_help_page *page = context;
    struct mn_words *texts = &page->texts;
    page->synopsis = mn_words_format(texts, "monsoon %s%s%s", usage->command,
                                     *usage->synopsis ? " " : "", usage->synopsis);
    page->about = mn_words_format(texts, "%s", usage->subcommands ? "" : usage->about);
    page->example = mn_words_format(texts, "%s", usage->example);
    for (const struct mn_subcommand *each = usage->subcommands; each && each->name; each++)
        if (each->about)
            add_entry(page,
                      (struct mn_help_entry){each->name, each->arguments ? each->arguments : "",
                                             each->about, each->run});
    for (const struct mn_flag *flag = usage->flags; flag && flag->name; flag++)
        if (flag->help)
            add_entry(page, (struct mn_help_entry){mn_words_format(texts, "--%s", flag->name),
                                                   mn_words_keep(texts, mn_flag_value_text(flag)),
                                                   flag->help, NULL});
    for (const char *const *action = usage->actions; !page->is_action && action && *action;
         action++)
        add_entry(page, (struct mn_help_entry){*action, "", "", NULL});
}

struct mn_help_page mn_help_page_of_program(const struct mn_usage *program) {
    struct mn_help_page page = {.command = mn_copy_text("")};
    copy_usage(program, &page);
    return page;
}

struct mn_help_page mn_help_page_under(const struct mn_help_page *parent, const char *word) {
    mn_command *run = mn_help_page_find(parent, word)->run;
    struct mn_help_page page = {
        .command = mn_format("%s%s%s", parent->command, *parent->command ? " " : "", word),
        .run = run ? run : parent->run,
        .is_action = !run};
    char *argv[] = {"--help", (char *)word, NULL};
    if (!page.is_action) argv[1] = NULL;
    if (page.is_action && strcmp(word, "--") != 0) argv[0] = (char *)word, argv[1] = "--help";
    mn_help_divert(copy_usage, &page);
    page.run(1 + page.is_action, argv, &(struct mn_error){0});
    mn_help_divert(NULL, NULL);
    assert(page.synopsis); /* every command answers --help before it does anything */
    return page;
}

void mn_help_page_free(struct mn_help_page *page) {
    mn_words_release(&page->texts);
    free(page->entries);
    free(page->command);
}

const struct mn_help_entry *mn_help_page_find(const struct mn_help_page *page, const char *name) {
    for (size_t i = 0; i < page->entry_count; i++)
        if (strcmp(page->entries[i].name, name) == 0) return &page->entries[i];
    return NULL;
}
