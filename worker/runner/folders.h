/* Tasks' private folders on a worker's disk: making them, and whether there is room for one. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "lib/base/error.h"

/* In each; whoever answers for the folder holds it. A lock on the folder itself would not be seen
 * from another host. */
#define MN_FOLDER_LOCK "lock"

/* Where they go, given the worker's --state or NULL. With `is_apart` that folder holds nothing of
 * others, so that it can be hidden from tasks. Free it. */
char *mn_task_folders_root(const char *state_folder, bool is_apart);

/* Makes one for `user` (0 for ourselves), and locks it until `*lock` is closed. `*folder` is
 * absolute and through no link; free it. A failure leaves nothing. */
int mn_task_folder_make(const char *root, uid_t user, char **folder, int *lock,
                        struct mn_error *err);

/* Fails if the disk is all but full. It writes nothing. */
int mn_task_folders_check_room(const char *root, struct mn_error *err);

/* Also makes a folder, and removes it. */
int mn_task_folders_try(const char *root, struct mn_error *err);

/* Those that an earlier worker may have left, ending with NULL. Free each, and the list. */
char **mn_task_folders_list(const char *root);
