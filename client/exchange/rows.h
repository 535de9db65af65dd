/* Moves rows of tables between a task and the servers. No I/O.
 *
 * One push or store at a time, and any number of pulls beside it. It has shared memory of its own,
 * which the application never sees, so it can follow a new shard map at any moment.
 *
 * Repeated ids are summed and asked for once, and a server's row chunks share a message unless they
 * outgrow it. So do pulls for one moment, whatever their tables. In async mode a pull of just the
 * ids that are being pushed rides on the push. */
#pragma once

#include "client/exchange/peers.h"

struct mn_rows;

/* The layout has tables, and outlives the result. The config's region is not used. */
struct mn_rows *mn_rows_new(const struct mn_exchange_config *config);
void mn_rows_free(struct mn_rows *rows);

/* Give it each newer map on arrival, even in the middle of work: a pull may be waiting for a server
 * that is gone. A new term forgets the push under way, and makes every pull obsolete; in a
 * rebuildable job, which never goes back, only those of cuts. A store goes on, and rows that have
 * only been added stay. */
int mn_rows_adopt(struct mn_rows *rows, const Mn__ShardMap *map, struct mn_error *err);

/* Copies `gradients[count, width]` for the next push, summing those of a repeated id, within this
 * call and over calls. Even with no ids, the table then counts an update. This and the next are
 * only for when the latest push or store has been acknowledged, and a map adopted. */
int mn_rows_add(struct mn_rows *rows, uint32_t table, size_t count, const uint64_t *ids,
                const float *gradients, struct mn_error *err);

/* Copies `values[count, width]` for the next store, or with the optimizer's state,
 * `values[count, mn_table_row_values]`. Of a repeated id the last counts. */
int mn_rows_set(struct mn_rows *rows, uint32_t table, size_t count, const uint64_t *ids,
                const float *values, bool with_state, struct mn_error *err);

/* Sends what has been added, and a mark to every other row chunk; a no-op sends only marks,
 * and keeps the rows for the next push.
 * The step is copied. `term` is that of the ticket's lease: if it is over, nothing is sent. */
void mn_rows_push(struct mn_rows *rows, uint64_t term, uint64_t ticket, const Mn__Step *step);

/* Straight after that, has the push only staged. Once all of it is, it is committed or dropped, as
 * in exchange.h. The servers of a new era are given it directly. */
void mn_rows_stage(struct mn_rows *rows);
bool mn_rows_is_staging(const struct mn_rows *rows);
void mn_rows_end_staging(struct mn_rows *rows, bool commits);

/* How many row chunks have yet to answer the push or store in its present phase. */
size_t mn_rows_unanswered(const struct mn_rows *rows);

/* Meanwhile no pull or scan is sent. */
void mn_rows_hold_pulls(struct mn_rows *rows, bool holds);

/* A copy of what has been added, for the caller to free; and the same for adding it again. */
void *mn_rows_pack(const struct mn_rows *rows, size_t *bytes);
void mn_rows_unpack(struct mn_rows *rows, const void *packed);

/* Sends what has been set. Only before the first ticket, as often as need be. */
void mn_rows_store(struct mn_rows *rows, uint64_t term);

/* Drops what has been added or set, and not sent. */
void mn_rows_discard(struct mn_rows *rows);

/* Whether the servers have taken all of the latest push or store. */
bool mn_rows_is_acknowledged(const struct mn_rows *rows);

enum mn_rows_progress {
    MN_ROWS_WAITING,
    MN_ROWS_DONE,
    MN_ROWS_OBSOLETE, /* the job has moved on, or rolled back */
};

/* The rows' side of a dense pull, to be repeated until it is no longer waiting. In sync mode no
 * ticket may start before every row chunk has reached its round; and this makes them take a cut.
 * In async mode it waits until they have taken all tickets below the iteration, which may be 0. */
enum mn_rows_progress mn_rows_reach(struct mn_rows *rows, const Mn__Pull *moment);

/* Begins to fill `values[count, width]`, which must last until the pull is ended; the ids are
 * copied. `moment` is as for a dense pull, and in sync mode may be a round that is still to come,
 * or have UINT64_MAX as its iteration for whatever is there now.
 * A pull sees every push that was begun before it. In async mode, a pull of
 * the very ids of a push that has yet to be flushed takes no trip of its own. */
struct mn_row_pull;
int mn_rows_pull(struct mn_rows *rows, const Mn__Pull *moment, uint32_t table, size_t count,
                 const uint64_t *ids, float *values, struct mn_row_pull **out,
                 struct mn_error *err);

uint32_t mn_rows_slice_count(const struct mn_rows *rows);

/* Begins to fetch the next rows (perhaps none) of one slice of a table. The cursor is 0 at first,
 * and comes back as 0 after the last rows. */
struct mn_row_scan {
    uint64_t cut; /* or UINT64_MAX, for the rows as they are */
    uint32_t table, slice;
    bool with_state;
    uint64_t cursor;
};
struct mn_row_pull *mn_rows_scan(struct mn_rows *rows, const struct mn_row_scan *scan);

/* Of a scan that is done. The rows last until it is ended. */
struct mn_segment mn_row_pull_segment(const struct mn_row_pull *pull, uint64_t *next_cursor);

enum mn_rows_progress mn_row_pull_progress(const struct mn_row_pull *pull);

/* Frees the pull, done or not. mn_rows_free ends those that are left. */
void mn_rows_end_pull(struct mn_rows *rows, struct mn_row_pull *pull);

/* As their namesakes in exchange.h. Give every server's message to both. */
struct mn_peers *mn_rows_peers(struct mn_rows *rows);
const char *mn_rows_awaited_server(const struct mn_rows *rows);
