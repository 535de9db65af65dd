/* A text file with a path on each line, and for images a label after it. Blank lines and comments
 * that start with # are skipped; a path may hold spaces, and may be in quotes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

struct mn_list_entry {
    const char *path;
    int32_t label;
    uint32_t line;
};

struct mn_list {
    struct mn_list_entry *entries;
    size_t count; /* at least 1 */
    char *text;   /* holds the paths */
};

int mn_list_read(const char *path, bool has_labels, struct mn_list *list, struct mn_error *err);

/* Fills the entries from `list->text`, which it edits; `path` names it in errors. */
int mn_list_parse(const char *path, bool has_labels, struct mn_list *list, struct mn_error *err);

int mn_list_add(struct mn_list *list, struct mn_list_entry entry, struct mn_error *err);
void mn_list_release(struct mn_list *list); /* also after a failure */
