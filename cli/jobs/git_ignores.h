/* Asks git which files of a folder it ignores. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/error.h"

/* Starts zeroed. */
struct mn_git_ignores {
    char **paths; /* sorted; a folder stands for all in it */
    size_t count;
};

bool mn_folder_has(const char *folder, const char *name);

/* Whether the folder, or one above it, has a .git. */
bool mn_git_has_repository(const char *folder);

/* Adds what is ignored under `folder`, as FOLDER/NAME. A .gitignore counts outside a repository
 * too. Nothing is added if the folder is itself ignored. */
int mn_git_ignores_add(struct mn_git_ignores *ignores, const char *folder, struct mn_error *err);

bool mn_git_ignores_has(const struct mn_git_ignores *ignores, const char *path);
void mn_git_ignores_release(struct mn_git_ignores *ignores);
