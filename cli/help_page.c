#include "cli/help_page.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

static void add_word(struct mn_help_page *page, const char *name, const char *value,
                     const char *help, mn_command *run) {
    MN_APPEND(page->entries, page->entry_count,
              (struct mn_help_entry){mn_copy_text(name), mn_copy_text(value ? value : ""),
                                     mn_copy_text(help), run});
}

static void copy_usage(const struct mn_usage *usage, void *context) {
    struct mn_help_page *page = context;
    page->synopsis =
        mn_format("monsoon %s%s%s", usage->command, *usage->synopsis ? " " : "", usage->synopsis);
    page->about = mn_copy_text(usage->subcommands ? "" : usage->about);
    page->example = mn_copy_text(usage->example);
    for (const struct mn_subcommand *each = usage->subcommands; each && each->name; each++)
        if (each->about) add_word(page, each->name, each->arguments, each->about, each->run);
    for (const struct mn_flag *flag = usage->flags; flag && flag->name; flag++)
        if (flag->help)
            MN_APPEND(page->entries, page->entry_count,
                      (struct mn_help_entry){mn_format("--%s", flag->name),
                                             mn_flag_value_text(flag), mn_copy_text(flag->help),
                                             NULL});
    for (const char *const *action = usage->actions; !page->is_action && action && *action;
         action++)
        add_word(page, *action, NULL, "", NULL);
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
    for (size_t i = 0; i < page->entry_count; i++) {
        free(page->entries[i].name);
        free(page->entries[i].value);
        free(page->entries[i].help);
    }
    free(page->entries);
    free(page->command);
    free(page->synopsis);
    free(page->about);
    free(page->example);
}

const struct mn_help_entry *mn_help_page_find(const struct mn_help_page *page, const char *name) {
    for (size_t i = 0; i < page->entry_count; i++)
        if (strcmp(page->entries[i].name, name) == 0) return &page->entries[i];
    return NULL;
}
