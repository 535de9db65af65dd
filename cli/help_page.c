#include "cli/help_page.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"

static const char usage_lead[] = "Usage: ";

static char *read_to_end(int fd) {
    enum { STEP_BYTES = 4096 };
    char *text = NULL;
    size_t used = 0;
    for (ssize_t got = 1; got > 0; used += (size_t)MN_MAX(got, 0)) {
        text = mn_resize(text, used + STEP_BYTES + 1, 1);
        got = read(fd, text + used, STEP_BYTES);
    }
    text[used] = 0;
    return text;
}

static int ask_for_help(struct mn_help_page *page, struct mn_error *err) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return mn_fail_errno(err, "cannot make a pipe");
    struct mn_words arguments = {0};
    mn_words_add(&arguments, "monsoon");
    char *words = mn_copy_text(page->command), *rest, *word = strtok_r(words, " ", &rest);
    for (; word && strcmp(word, "--") != 0; word = strtok_r(NULL, " ", &rest))
        mn_words_add(&arguments, word);
    mn_words_add(&arguments, "--help");
    if (word) mn_words_add(&arguments, word);
    mn_words_add(&arguments, NULL);

    const struct mn_process_spec spec = {.arguments = arguments.items,
                                         .orphan_signal = SIGKILL,
                                         .descriptors = (const int[]){-1, ends[1], ends[1]},
                                         .descriptor_count = 3};
    pid_t child;
    int code = mn_process_start(&spec, &child, err);
    close(ends[1]);
    page->text = read_to_end(ends[0]);
    close(ends[0]);
    if (code == MN_OK) waitpid(child, NULL, 0);
    free(arguments.items);
    free(words);
    return code;
}

/* Ends the first word of `text`, and returns what follows its space. */
static char *cut_word(char *text) {
    char *end = text + strcspn(text, " ");
    if (*end) *end++ = 0;
    return end;
}

/* "--name VALUE  Help", or "name  [ARGUMENTS  ]Help". */
static void add_entry(struct mn_help_page *page, char *line) {
    char *rest = cut_word(line);
    const char *value = "";
    if (*line != '-') rest += strspn(rest, " ");
    char *gap = *rest == ' ' ? NULL : strstr(rest, "  ");
    if (gap) {
        *gap = 0;
        value = rest;
        rest = gap + 1;
    }
    MN_APPEND(page->entries, page->entry_count,
              (struct mn_help_entry){line, value, rest + strspn(rest, " ")});
}

static bool is_action(const struct mn_help_page *page, const char *word) {
    if (strcmp(word, "--") == 0) return strstr(page->synopsis, "| -- ");
    return *word != '-' && !word[strspn(word, "abcdefghijklmnopqrstuvwxyz-")] &&
           !strstr(page->command, word);
}

/* Some commands name their actions in the synopsis alone: "queues [list | remove NAME]". */
static void add_synopsis_words(struct mn_help_page *page) {
    page->synopsis_words = mn_copy_text(page->synopsis + strlen("monsoon"));
    bool is_value = false;
    char *rest;
    for (char *group = strtok_r(page->synopsis_words, " ", &rest); group;
         group = strtok_r(NULL, " ", &rest)) {
        bool is_skipped = is_value;
        is_value = strstr(group, "--") && !strchr("-])", group[strlen(group) - 1]);
        char *inner;
        for (char *word = strtok_r(group, "[]()|", &inner); word && !is_skipped;
             word = strtok_r(NULL, "[]()|", &inner)) {
            if (is_action(page, word) && !mn_help_page_find(page, word))
                MN_APPEND(page->entries, page->entry_count, (struct mn_help_entry){word, "", ""});
        }
    }
}

static void read_lines(struct mn_help_page *page) {
    char *rest;
    page->synopsis = strtok_r(page->text, "\n", &rest) + strlen(usage_lead);
    bool is_in_examples = false;
    for (char *line; (line = strtok_r(NULL, "\n", &rest));) {
        if (is_in_examples)
            mn_words_add(&page->examples, line + strspn(line, " "));
        else if (*line == ' ')
            add_entry(page, line + strspn(line, " "));
        else if (strstr(line, "Example:") || strstr(line, "For example:"))
            is_in_examples = true;
        else
            mn_words_add(&page->about, line);
    }
}

int mn_help_page_read(const struct mn_help_page *parent, const char *word, struct mn_help_page *out,
                      struct mn_error *err) {
    *out = (struct mn_help_page){.command = parent && *parent->command
                                                ? mn_format("%s %s", parent->command, word)
                                                : mn_copy_text(word ? word : "")};
    MN_TRY(ask_for_help(out, err));
    if (strncmp(out->text, usage_lead, strlen(usage_lead)) != 0)
        return mn_fail(err, MN_EINVAL, "`monsoon %s --help` gives no usage: %s", out->command,
                       out->text);
    read_lines(out);
    /* Those of a shared synopsis are alternatives to this word, and cannot follow it. */
    if (!parent || strcmp(parent->synopsis, out->synopsis) != 0) add_synopsis_words(out);
    return MN_OK;
}

void mn_help_page_free(struct mn_help_page *page) {
    free(page->command);
    free(page->about.items);
    free(page->examples.items);
    free(page->entries);
    free(page->text);
    free(page->synopsis_words);
}

const struct mn_help_entry *mn_help_page_find(const struct mn_help_page *page, const char *name) {
    for (size_t i = 0; i < page->entry_count; i++)
        if (strcmp(page->entries[i].name, name) == 0) return &page->entries[i];
    return NULL;
}
