/* One hash slice of all a job's tables. It keeps the rules of chunk.h, but for these:
 *
 * - No push is too stale: the chunk's updates say little about those of a row.
 * - A pull changes nothing. A row that is absent or has expired is answered from the initializer.
 * - A cut copies nothing at first. A row is set aside when it next changes, until the cut is
 *   released.
 *
 * Payloads are as in lib/model/row_format.h, and of any size. */
#pragma once

#include "lib/model/row_format.h"
#include "server/dense/update.h"
#include "server/rows/row_pool.h"

struct mn_row_chunk;

/* `rules` and `pool` outlive the chunk. It starts at `iteration`, with no rows. */
struct mn_row_chunk *mn_row_chunk_new(const struct mn_job_rules *rules, struct mn_row_pool *pool,
                                      uint64_t iteration);
void mn_row_chunk_free(struct mn_row_chunk *chunk);

/* A table counts an update (Adam's step) if there is a segment for it, so a ticket with a gradient
 * for a table sends one to every chunk, though it be empty. */
struct mn_row_push {
    uint64_t ticket;
    const Mn__Step *step;
    const void *payload;
    size_t bytes;
    float *returned; /* NULL, or room for the rows that it names, as they are afterwards */
};

/* Fail on what no correct task would send. The calls that change the chunk rely on them. */
int mn_row_chunk_check_push(const struct mn_row_chunk *chunk, const struct mn_row_push *push,
                            struct mn_error *err);
int mn_row_chunk_check_store(const struct mn_row_chunk *chunk, const void *payload, size_t bytes,
                             struct mn_error *err);

/* With NOT_FINITE, the reply's `bad_tensor` is a table. These two fail only for want of memory,
 * which leaves the chunk fit only to be freed. A stored row without state gets the initial one. */
int mn_row_chunk_push(struct mn_row_chunk *chunk, const struct mn_row_push *push,
                      Mn__ChunkReply *reply, struct mn_error *err);
int mn_row_chunk_store(struct mn_row_chunk *chunk, const void *payload, size_t bytes,
                       Mn__ChunkReply *reply, struct mn_error *err);

/* Begins a cut, if the chunk stands at that iteration and has not yet; or ends one that is of an
 * iteration below, unless a checkpoint has it to itself. Both return whether they did anything. */
bool mn_row_chunk_copy(struct mn_row_chunk *chunk, uint64_t iteration);
bool mn_row_chunk_release(struct mn_row_chunk *chunk, uint64_t below);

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

/* Changes whenever a pull that had to wait might get a different answer. */
uint64_t mn_row_chunk_progress(const struct mn_row_chunk *chunk);

/* As their namesakes in chunk.h. A snapshot is a cut at whatever iteration the chunk stands at, and
 * a restore begins with the version, since the rows' stamps are judged by it. */
void mn_row_chunk_snapshot(struct mn_row_chunk *chunk);
void mn_row_chunk_describe(const struct mn_row_chunk *chunk, enum mn_ticket_set set,
                           struct mn_chunk_version *version);
bool mn_row_chunk_begin_restore(struct mn_row_chunk *chunk, const Mn__ChunkVersion *version);
