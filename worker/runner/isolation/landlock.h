/* Enforces path rules with Landlock, which needs no privilege, and keeps signals inside.
 *
 * Landlock only grants, and a grant covers all below it. So a folder that leads to a hidden or
 * read-only path gets no more than that path does, and its other entries are granted one by one:
 * no new file can be made directly in it, and the names in hidden folders can be listed.
 * A process under a ruleset sees the memory, variables and descriptors of none outside it. */
#pragma once

#include <stdbool.h>

#include "lib/base/error.h"
#include "worker/runner/isolation/path_rules.h"

bool mn_landlock_can_hide_files(void); /* since Linux 5.19 */

/* Makes a ruleset that confines signals where the kernel can (since Linux 6.12), and enforces
 * `rules` unless that is NULL. `*fd` is -1 if it would do neither. */
int mn_landlock_make(const struct mn_path_rules *rules, int *fd, struct mn_error *err);

/* For this thread and all that it starts, which can then gain no privilege either. It allocates
 * nothing, and sets errno if it fails. */
bool mn_landlock_enforce(int fd);
