/* Finds what on this host is not for a task to read. Each call sets rules for what exists now. */
#pragma once

#include "worker/runner/isolation/path_rules.h"

/* Hides the keys and state of this worker, of the nodes that run on this host, and of those whose
 * folders lie beside `tasks_folder`; and the keys that this user's commands have written. */
void mn_hide_nodes(struct mn_path_rules *rules, const char *cluster_path, const char *tasks_folder);

/* Hides the credentials in the usual places of this user, and the sockets that act for them. What
 * their shells and services would run becomes read-only, and so does this program. */
void mn_hide_user(struct mn_path_rules *rules);

/* The files with the credentials for stores, and those that the secret `variables` name; that is a
 * list of names, ending with NULL. It makes ~/.aws if that is missing. */
void mn_rule_store_credentials(struct mn_path_rules *rules, char *const *variables,
                               enum mn_access access);

/* Whether others than a node keep files in it: /, a home, or the likes of /tmp. */
bool mn_is_common_folder(const char *path);
