/* All that a row chunk has learned, as stamped records in the stores that row_pages.h lists. So
 * cuts, checkpoints and new followers treat rows, candidates and counts alike.
 *
 * A stamp is the number of the job's iterations that were done when the record last changed. It
 * tells whether a row has expired, whether it is newer than a cut, and whether a checkpoint needs
 * it. When an expired row's memory is reused changes no result.
 *
 * A table with a cap is the exception, since its count of rows decides what is evicted. Its expired
 * rows stay until they are evicted, and every checkpoint has all its rows, so that none need say
 * which have gone.
 *
 * A cut copies nothing at first. A record is set aside when it next changes, until the cut ends. */
#pragma once

#include "server/rows/row_cache.h"
#include "server/rows/row_pages.h"

struct mn_row_records;

/* The values of a set of candidates, and of a table's count of updates. */
enum { MN_CANDIDATE_WAYS = 8, MN_CANDIDATE_VALUES = 3 * MN_CANDIDATE_WAYS, MN_COUNT_VALUES = 2 };

/* Starts zeroed; free `data`. */
struct mn_row_bytes {
    char *data;
    size_t count, room;
};

/* `model` and `pool` outlive the records. */
struct mn_row_records *mn_row_records_new(const Mn__Model *model, struct mn_row_pool *pool);
void mn_row_records_free(struct mn_row_records *records);

/* Returns MN_ENOMEM, and says what to do about it. */
int mn_row_records_no_room(const struct mn_row_records *records, struct mn_error *err);

/* For reading: the stores change only through the calls here. */
struct mn_row_cache *mn_row_records_cache(const struct mn_row_records *records);

uint64_t mn_row_records_stamp(const struct mn_row_records *records, uint64_t iteration);

/* At that iteration, the store's records with a lower stamp have expired. */
uint64_t mn_row_records_oldest_stamp(const struct mn_row_records *records, uint32_t store,
                                     uint64_t iteration);

/* Readies a record for a change that belongs to `iteration`. `row` is the one that the store has,
 * or NULL to add one with no values yet. Returns NULL if there is no room. */
struct mn_row *mn_row_records_open(struct mn_row_records *records, uint32_t store, uint64_t id,
                                   struct mn_row *row, uint64_t iteration);

/* Deletes a row that the table has, in an update. Returns false if there is no room. */
bool mn_row_records_evict(struct mn_row_records *records, uint32_t table, uint64_t id);

/* Looks at the table's next `count` rows, and frees those expired at `iteration` and the cut. */
void mn_row_records_sweep(struct mn_row_records *records, uint32_t table, size_t count,
                          uint64_t iteration);

/* Cuts. One begins at the iteration that the chunk stands at, unless it has already. It is released
 * if it is of an iteration below, unless a checkpoint has it to itself. Both return whether they
 * did anything. A snapshot is a cut that answers to MN_ANY_COPY too. */
bool mn_row_records_begin_cut(struct mn_row_records *records, uint64_t iteration);
bool mn_row_records_release_cut(struct mn_row_records *records, uint64_t below);
void mn_row_records_snapshot(struct mn_row_records *records, uint64_t iteration);

/* The iteration of the cut that tasks can read, or NULL. */
const uint64_t *mn_row_records_readable_cut(const struct mn_row_records *records);

/* What an id's row was at the cut, given the one that it has now or NULL. It may have expired. */
const struct mn_row *mn_row_records_at_cut(const struct mn_row_records *records, uint32_t table,
                                           uint64_t id, const struct mn_row *row);

/* The table's rows as they were at the cut, or else are at `iteration`, but for the expired and
 * those with an earlier stamp. */
void mn_row_records_scan(const struct mn_row_records *records, uint32_t table, bool is_cut,
                         uint64_t iteration, uint64_t first_stamp, struct mn_row_run *run);

/* Checkpoints. Writes a page of the cut's records that have changed after iteration `*since`, or of
 * all if that is NULL, and returns its size; or 0 if there is no such cut. A page has
 * MN_BATCH_BYTES at most, and looks at a few thousand records, however few it takes. A record may
 * come twice. */
size_t mn_row_records_save_page(const struct mn_row_records *records, uint64_t iteration,
                                const uint64_t *since, struct mn_row_cursor cursor, void *page);

/* The last page is empty, so whoever asks for it has all the records. */
bool mn_row_records_is_saved_by(const struct mn_row_records *records, struct mn_row_cursor cursor);

/* From now on the cut, if it is of that iteration, is good only for such pages; until the stop. */
void mn_row_records_save_alone(struct mn_row_records *records, uint64_t iteration,
                               const uint64_t *since);
void mn_row_records_stop_saving(struct mn_row_records *records);

/* No page before this will be asked for again. Returns whether that shortens the backlog. */
bool mn_row_records_saved_up_to(struct mn_row_records *records, struct mn_row_cursor cursor);
size_t mn_row_records_backlog_bytes(const struct mn_row_records *records);

/* Takes in a page, for a chunk at `iteration`. The pages of a chain of checkpoints may come in any
 * order, since the record with the latest stamp is kept; `is_base` is for all but the newest
 * link's. MN_ENOMEM leaves the records fit only to be freed. */
int mn_row_records_load_page(struct mn_row_records *records, uint64_t iteration, const void *page,
                             size_t bytes, bool is_base, struct mn_error *err);

/* A new follower is filled while training goes on. It begins empty, and cannot do as its primary
 * does, since it lacks the rows. So it loads the pages of what the primary has at each moment, the
 * journal of each change in between, and at last the image. From then on the two stay the same to
 * the bit if they are given the same changes. */
void mn_row_records_begin_filling(struct mn_row_records *records);
void mn_row_records_end_filling(struct mn_row_records *records, const uint64_t *cut_iteration);
bool mn_row_records_is_filling(const struct mn_row_records *records);
size_t mn_row_records_fill_page(const struct mn_row_records *records, struct mn_row_cursor *cursor,
                                void *page);

/* Around one push or store: a page, of any size, with the records that it changed. Free it. */
void mn_row_records_begin_journal(struct mn_row_records *records);
void *mn_row_records_end_journal(struct mn_row_records *records, size_t *bytes);
