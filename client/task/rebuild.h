/* What a task keeps so that lost shards can be rebuilt, and its part in a rebuild. No I/O.
 *
 * In a job with its own data no step can be computed again. So each step that the task has pushed
 * is in the weights that it holds, or else its gradient is still in the region (see push.h); and
 * its rows are in the latest checkpoint, or else in the log that is kept here.
 *
 * In a rebuild the task offers the new servers its weights, and sends them its log. That needs
 * nothing of the application, which may be busy for long. It has a generation to itself, so its
 * requests never meet those of the task's own exchange. Chunks keep the newest offer and take each
 * ticket once, so all of it may be repeated. */
#pragma once

#include "client/task/reporter.h"
#include "client/task/view.h"

struct mn_rebuild;

/* The view and the reporter outlive the result. A limit of 0 is the default. */
struct mn_rebuild *mn_rebuild_new(struct mn_view *view, struct mn_reporter *reporter,
                                  size_t log_limit_bytes);
void mn_rebuild_free(struct mn_rebuild *rebuild);

/* Copies the rows that are about to be pushed. `age` tells whether a checkpoint has them: it is
 * their round, or in async mode the number of the latest orders when the push began. */
void mn_rebuild_log_rows(struct mn_rebuild *rebuild, uint64_t ticket, uint64_t age,
                         const Mn__Step *step);

/* That push was dropped before any chunk had taken it. */
void mn_rebuild_unlog_rows(struct mn_rebuild *rebuild, uint64_t ticket);

/* Stored rows are not logged, so only a checkpoint has them. */
void mn_rebuild_note_stored_rows(struct mn_rebuild *rebuild);

/* Whether pushes have to wait for a checkpoint, which lets the log be trimmed. */
bool mn_rebuild_is_log_full(const struct mn_rebuild *rebuild);

/* Ignores an order that is late or repeated. */
int mn_rebuild_begin(struct mn_rebuild *rebuild, const Mn__Rebuild *order, struct mn_error *err);
bool mn_rebuild_is_under_way(const struct mn_rebuild *rebuild);
struct mn_live_peers mn_rebuild_peers(const struct mn_rebuild *rebuild);

/* Queues the next of the log, ends a rebuild that is over, and trims the log. Call it after every
 * event. */
void mn_rebuild_advance(struct mn_rebuild *rebuild);
