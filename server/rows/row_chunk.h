/* One hash slice of all a job's tables. It keeps the rules of chunk.h, but for these:
 *
 * - No push is too stale: the chunk's updates say little about those of a row.
 * - A pull changes nothing. A row that is absent or has expired is answered from the initializer.
 * - A cut copies nothing at first: see row_records.h.
 * - Any call that takes or gives rows may wait for the disk: see row_cache.h.
 *
 * Payloads are as in lib/model/row_format.h, and of any size. */
#pragma once

#include "server/rows/row_records.h"
#include "server/tickets.h"

struct mn_row_chunk;

/* `rules` and `pool` outlive the chunk, which is number `slice` of the job's row chunks. It starts
 * at `iteration`, with no rows. */
struct mn_row_chunk *mn_row_chunk_new(const struct mn_job_rules *rules, struct mn_row_pool *pool,
                                      uint32_t slice, uint64_t iteration);
void mn_row_chunk_free(struct mn_row_chunk *chunk);

const struct mn_tickets *mn_row_chunk_tickets(const struct mn_row_chunk *chunk);
struct mn_row_records *mn_row_chunk_records(const struct mn_row_chunk *chunk);
struct mn_row_pool *mn_row_chunk_pool(const struct mn_row_chunk *chunk);

/* A table counts an update (Adam's step) if there is a segment for it, so a ticket with a gradient
 * for a table sends one to every chunk, though it be empty.
 *
 * With no step it is a store, which takes no ticket and sets the rows to the payload's values. A
 * row without state gets the initial one. */
struct mn_row_push {
    uint64_t ticket;
    const Mn__Step *step;
    const void *payload;
    size_t bytes;
    float *returned; /* NULL, or room for the rows that it names, as they are afterwards */
};

/* Fails on what no correct task would send. The next call relies on it. */
int mn_row_chunk_check_push(const struct mn_row_chunk *chunk, const struct mn_row_push *push,
                            struct mn_error *err);

/* With NOT_FINITE, the reply's `bad_tensor` is a table. It fails only for want of memory, which
 * leaves the chunk fit only to be freed. */
int mn_row_chunk_push(struct mn_row_chunk *chunk, const struct mn_row_push *push,
                      Mn__ChunkReply *reply, struct mn_error *err);

/* Begins a cut, if the chunk stands at that iteration and has not yet. Returns whether it did. */
bool mn_row_chunk_copy(struct mn_row_chunk *chunk, uint64_t iteration);

/* As a pull's iteration: whatever the chunk has now, in sync mode too. */
#define MN_ROWS_LATEST UINT64_MAX

/* Whether the pull can be answered now. If not, the reply's delivery says whether it ever will. In
 * async mode, one that is not of a cut waits until all tickets below its iteration are taken. */
bool mn_row_chunk_has(const struct mn_row_chunk *chunk, const Mn__Pull *pull,
                      Mn__ChunkReply *reply);

/* For a pull that the chunk has: writes values[count][width]. The table must exist. */
void mn_row_chunk_pull(struct mn_row_chunk *chunk, const Mn__Pull *pull, uint32_t table,
                       const mn_row_id *ids, size_t count, float *values);

/* For a cut that it has, or else as it is: writes one segment with the table's next rows (perhaps
 * none), of MN_BATCH_BYTES at most, and returns its size. `*cursor` is 0 at first, and again after
 * the last rows. The order and the cursors hold on every replica, so a scan goes on through a
 * failover. */
size_t mn_row_chunk_scan(struct mn_row_chunk *chunk, bool is_cut, uint32_t table, bool with_state,
                         uint64_t *cursor, void *segment);

/* Likewise as it is: the weights and stamps of the rows with that stamp or a later one. */
size_t mn_row_chunk_scan_stamped(struct mn_row_chunk *chunk, uint32_t table, uint64_t first_stamp,
                                 uint64_t *cursor, void *segment, uint64_t stamps[MN_SCANNED_ROWS]);

/* Has `watcher`, which may be NULL, told of each row that a ticket updates, with its new stamp. */
typedef void mn_row_watcher(void *context, uint32_t table, uint64_t id, uint64_t stamp);
void mn_row_chunk_watch(struct mn_row_chunk *chunk, mn_row_watcher *watcher, void *context);

/* A table's count of updates in this job. Once it has been set, even to 0, stores pass that table
 * over. */
uint64_t mn_row_chunk_updates(struct mn_row_chunk *chunk, uint32_t table);
int mn_row_chunk_set_updates(struct mn_row_chunk *chunk, uint32_t table, uint64_t count,
                             struct mn_error *err);

/* These rows will soon be pulled or pushed. Tell all of a request's chunks first, and a slow disk
 * works on all their reads at once. */
void mn_row_chunk_expect(const struct mn_row_chunk *chunk, uint32_t table, const mn_row_id *ids,
                         size_t count);

/* As mn_row_warmer_add, just before a pull. */
bool mn_row_chunk_warm(const struct mn_row_chunk *chunk, uint32_t table, const mn_row_id *ids,
                       size_t count, struct mn_row_warmer *warmer);

/* A cut at whatever iteration the chunk stands at, for a checkpoint. */
void mn_row_chunk_snapshot(struct mn_row_chunk *chunk);

/* A restore begins with the version (NULL if the checkpoint was written from a cut), since the
 * rows' stamps are judged by it. Returns false if it does not fit the job. Then the pages follow,
 * with `is_base` for those of the checkpoint's bases. */
bool mn_row_chunk_begin_restore(struct mn_row_chunk *chunk, const Mn__ChunkVersion *version);
int mn_row_chunk_load_page(struct mn_row_chunk *chunk, const void *page, size_t bytes, bool is_base,
                           struct mn_error *err);

/* All but the records: the last thing that a new follower is sent. The image borrows from the
 * chunk; free what is returned, its payload. */
void *mn_row_chunk_image(struct mn_row_chunk *chunk, Mn__ChunkImage *image, size_t *bytes);
int mn_row_chunk_set_image(struct mn_row_chunk *chunk, const Mn__ChunkImage *image,
                           const void *payload, size_t bytes, struct mn_error *err);
