/* Enforces path rules with a user namespace and a mount namespace, which need no privilege.
 *
 * A hidden path is covered by an empty mount, so all other paths work as they did. The process
 * keeps its user id. The kernel lets it see the memory, variables and descriptors of no process
 * outside its user namespace, while the same user's processes outside can still see its own, as a
 * server must in order to map a task's gradients. */
#pragma once

#include "lib/base/error.h"
#include "worker/runner/isolation/path_rules.h"

/* For a process with one thread. It gets every capability within the new namespaces. */
int mn_namespaces_enter(struct mn_error *err);

/* Applies the rules in a mount namespace of the caller's own; the working directory must be
 * entered again. `fds` has room for one a rule. Returns the path that it has failed at, with errno
 * set, or NULL.
 *
 * Given `spare`, a folder that the rules hide, it also keeps the folders that lead to each rule's
 * path from being renamed, which would take that path out from under the rules of later tasks.
 * Without, it allocates nothing, and so may follow a fork. */
const char *mn_namespaces_apply(const struct mn_path_rules *rules, const char *spare, int *fds);
