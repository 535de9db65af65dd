/* Fills a new shard's tables from the checkpoint of another job, whose model and chunks may differ
 * in every other way. No I/O.
 *
 * It restores one of that job's row chunks at a time, in the shard's pool, and then stores its
 * rows in the chunks that this server leads, as a task would. Followers are filled afterwards. */
#pragma once

#include "server/held_chunk.h"

struct mn_importer;

/* `restore` has `tables_of`. It and the next three outlive the importer. Fails if the
 * checkpoint does not fit its model. */
int mn_importer_new(uint64_t job, const Mn__Restore *restore, const struct mn_layout *layout,
                    const struct mn_held_chunk *chunks, struct mn_row_pool *pool,
                    struct mn_importer **out, struct mn_error *err);
void mn_importer_free(struct mn_importer *importer);

/* Both fail with MN_ENOMEM if the rows have no room, and otherwise if the checkpoint is damaged.
 * The importer is then fit only to be freed. The first takes a Fetched message. */
int mn_importer_receive(struct mn_importer *importer, const struct mn_event *event,
                        struct mn_error *err);
int mn_importer_flush(struct mn_importer *importer, int64_t now_ms, struct mn_outbox *outbox,
                      struct mn_error *err);

int64_t mn_importer_deadline_ms(const struct mn_importer *importer);
bool mn_importer_is_done(const struct mn_importer *importer);
