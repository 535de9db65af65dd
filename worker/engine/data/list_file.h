/* A text file with a path on each line, and for images a label after it, as a person types it or a
 * spreadsheet saves it. Blank lines, comments that start with # and a row of titles are skipped; a
 * path may hold spaces, and may be in quotes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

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

struct mn_list_rules {
    bool has_labels; /* on every line, or else on none, and then all are 0 */
    /* Asked only of what may be a comment or a title instead. May be NULL. */
    int (*find_file)(const void *context, const char *listed, bool *exists, struct mn_error *err);
    const void *context;
};

int mn_list_read(const char *path, const struct mn_list_rules *rules, struct mn_list *list,
                 struct mn_error *err);

/* For an entry whose file was not found: replaces the error if its path ends with labels. */
void mn_list_explain_missing(const struct mn_list_entry *entry, struct mn_error *err);

int mn_list_add(struct mn_list *list, struct mn_list_entry entry, struct mn_error *err);
void mn_list_release(struct mn_list *list); /* also after a failure */
