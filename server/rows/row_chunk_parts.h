/* What the files behind row_chunk.h share.
 *
 * All that a chunk learns lies on shelves, which are stores of stamped records: for each table one
 * of rows and one of candidates for admission, and a last one with each table's count of updates.
 * So cuts, checkpoints and new followers treat them all alike.
 *
 * A stamp is the number of the job's iterations that were done when the record last changed. It
 * tells whether a row has expired, whether it is newer than a cut, and whether a checkpoint needs
 * it. When an expired row's memory is reused changes no result. */
#pragma once

#include "server/rows/row_pages.h"
#include "server/rows/row_store.h"

struct mn_row_bytes {
    char *data;
    size_t count;
};

struct mn_changed_row {
    uint32_t store;
    const struct mn_row *row;
};

struct mn_row_chunk {
    const struct mn_job_rules *rules;
    const Mn__Model *model;
    struct mn_row_pool *pool;
    uint64_t version;
    struct mn_tickets tickets;

    /* The shelves, and then for each the records as the cut had them, where they have changed. */
    struct mn_row_store *stores;
    uint32_t shelf_count;
    bool has_cut;
    uint64_t cut_version;

    /* Once the cut is kept for a checkpoint alone, nothing more is set aside. Records that change
     * go to the backlog, as segments of a page, if the checkpoint still lacks them. */
    bool is_saving_alone;
    uint64_t first_saved_stamp;
    struct mn_row_cursor saved; /* by every keeper; its `backlog` is where ours begins */
    struct mn_row_bytes backlog;
    size_t backlog_room;

    /* Sync only. */
    struct mn_row_bytes *round; /* each place's payload */
    uint32_t contributors;      /* the round's tickets that are not void */
    uint32_t step_place;
    Mn__Step *step;               /* of the lowest of those */
    struct mn_row_bytes previous; /* segments: the weights that the last round replaced */
    size_t previous_room;

    bool is_filling; /* a follower that has yet to get its image */
    bool keeps_journal;
    struct mn_changed_row *journal;
    size_t journal_count;
};

/* The values of a set of candidates, and of a table's count of updates. */
enum { MN_CANDIDATE_WAYS = 8, MN_CANDIDATE_VALUES = 3 * MN_CANDIDATE_WAYS, MN_COUNT_VALUES = 2 };

static inline uint64_t mn_stamp_of(const struct mn_row_chunk *chunk, uint64_t iteration) {
    return iteration - chunk->model->first_iteration;
}

/* At that iteration, the shelf's records with a lower stamp have expired. */
static inline uint64_t mn_oldest_stamp(const struct mn_row_chunk *chunk, uint32_t shelf,
                                       uint64_t iteration) {
    uint64_t now = mn_stamp_of(chunk, iteration);
    uint64_t expiry =
        shelf < chunk->model->n_tables ? chunk->model->tables[shelf]->expiry_iterations : 0;
    return expiry && now >= expiry ? now - expiry + 1 : 0;
}

/* row_chunk.c */
/* Readies a record for a change that belongs to `iteration`. `row` is the one that the shelf has,
 * or NULL to add one with no values yet. Returns NULL if there is no room. */
struct mn_row *mn_row_chunk_open(struct mn_row_chunk *chunk, uint32_t shelf, uint64_t id,
                                 struct mn_row *row, uint64_t iteration);

/* What a record of the shelf was at the cut; NULL if it was absent, or had expired. */
const struct mn_row *mn_row_chunk_at_cut(const struct mn_row_chunk *chunk, uint32_t shelf,
                                         const struct mn_row *row);

int mn_row_chunk_check_gradients(const struct mn_row_chunk *chunk, const void *payload,
                                 size_t bytes, struct mn_error *err);
void mn_row_chunk_end_cut(struct mn_row_chunk *chunk);
void mn_row_chunk_end_round(struct mn_row_chunk *chunk);
int mn_row_chunk_no_room(const struct mn_row_chunk *chunk, struct mn_error *err);

/* Makes room for `more` bytes after those that are there, or returns false. */
bool mn_row_bytes_reserve(struct mn_row_bytes *bytes, size_t *room, size_t more);

/* row_pages.c */
/* For a record of the cut that is about to change. Returns false if there is no room. */
bool mn_row_chunk_add_to_backlog(struct mn_row_chunk *chunk, uint32_t shelf,
                                 const struct mn_row *row);

/* row_update.c */
/* Applies one iteration: the payloads' sum, in their order, times `scale`. `returned` is NULL, or
 * room for the new weights of each row in the payloads. Returns false if there is no room. */
bool mn_row_chunk_apply(struct mn_row_chunk *chunk, const struct mn_row_bytes *payloads,
                        size_t payload_count, const Mn__Step *step, double scale, float *returned);
