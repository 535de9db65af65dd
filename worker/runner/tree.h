/* All the descendants of this process. None can slip out by setsid or a double fork, because
 * orphans come to us. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Call before starting any. */
void mn_tree_adopt_orphans(void);

void mn_tree_signal(int number);

/* For the main thread. Collects those that have ended, but for other threads' own children. If
 * `pid` is among them, sets `*status` and zeroes `*pid`. Returns whether any is left. */
bool mn_tree_reap(pid_t *pid, int *status);

/* Their memory, if it is over the limit, or else 0. It leaves out mapped files, which the system
 * can drop, and counts shared pages once. */
uint64_t mn_tree_memory_over(uint64_t limit_bytes);

/* For when the tree's root is gone: kills this user's processes that were started with `variable`,
 * a NAME=VALUE. Returns whether there were any. */
bool mn_kill_marked(const char *variable);
