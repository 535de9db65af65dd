/* Gradients that have come and cannot be applied yet: staged pushes, and a sync round's early
 * tickets. Every worker may have one waiting, so they take memory only up to a budget, and the rest
 * go to an unlinked file. No task is ever made to wait for room, so none can block another.
 *
 * Any thread may make these calls. */
#pragma once

#include <stddef.h>

struct mn_backlog;
struct mn_backlog_entry;

/* The file is made when it is first needed: in `folder`, which outlives the backlog, or with NULL
 * in $TMPDIR, /var/tmp or /tmp. The budget begins at 0. */
struct mn_backlog *mn_backlog_new(const char *folder);

/* Once all that was put has been dropped. */
void mn_backlog_free(struct mn_backlog *backlog);

void mn_backlog_set_budget(struct mn_backlog *backlog, size_t bytes);

/* What the file cannot take, as on a full disk, stays in memory. The backlog fails if that is more
 * than its reserve, which begins unlimited. */
void mn_backlog_set_reserve(struct mn_backlog *backlog, size_t bytes);
size_t mn_backlog_reserve_used(struct mn_backlog *backlog);

/* Copies the bytes. */
struct mn_backlog_entry *mn_backlog_put(struct mn_backlog *backlog, const void *data, size_t bytes);

/* The result lasts until the entry is dropped, or `*buffer` freed. Always free that. */
const void *mn_backlog_read(struct mn_backlog *backlog, const struct mn_backlog_entry *entry,
                            void **buffer);

/* Accepts NULL. */
void mn_backlog_drop(struct mn_backlog *backlog, struct mn_backlog_entry *entry);

/* NULL, or why the backlog has failed. Its calls go on working, but a read may have given zeros. */
const char *mn_backlog_failure(struct mn_backlog *backlog);
