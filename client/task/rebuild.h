/* A task's part in rebuilding lost shards: it offers the new servers the weights that it holds, and
 * sends them its log of rows again. No I/O.
 *
 * This needs nothing of the application, which may be busy for long. It has a generation to itself,
 * so its requests never meet those of the task's own exchange. Chunks keep the newest offer and
 * take each ticket once, so all of it may be repeated. */
#pragma once

#include "client/exchange/exchange.h"
#include "client/task/row_log.h"

struct mn_rebuild;

/* The config's layout and window, and the log, outlive the result. The log may grow meanwhile, but
 * must not be trimmed. */
int mn_rebuild_new(const struct mn_exchange_config *config, const Mn__ShardMap *map,
                   bool offers_weights, const struct mn_row_log *log, struct mn_rebuild **out,
                   struct mn_error *err);
void mn_rebuild_free(struct mn_rebuild *rebuild);

bool mn_rebuild_is_done(const struct mn_rebuild *rebuild);

/* As their namesakes in exchange.h. */
int mn_rebuild_receive(struct mn_rebuild *rebuild, const struct mn_event *event,
                       struct mn_error *err);
void mn_rebuild_flush(struct mn_rebuild *rebuild, int64_t now_ms, struct mn_outbox *outbox);
int64_t mn_rebuild_deadline_ms(const struct mn_rebuild *rebuild);
