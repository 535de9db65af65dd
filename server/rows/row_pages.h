/* A row chunk's records in pages, for checkpoints and for new followers. All numbers are
 * little-endian. A page is
 *
 *     head      version u32, and where the next page begins: store u32, position u64, backlog u64
 *     segments  as in lib/model/row_format.h, with a store's number in place of a table's, and each
 *               record's stamp (u64) before its values
 *
 * With T tables, stores 0 to T - 1 have their rows, the next T their candidates for admission, and
 * store 2T their counts of updates. In a checkpoint, the part's file gives each page a checksum. */
#pragma once

#include "server/rows/row_chunk.h"

enum { MN_ROW_PAGE_VERSION = 1 };

/* As a cursor's store: there are no more pages. */
#define MN_NO_MORE_PAGES UINT32_MAX

/* Zeros for the first page. */
struct mn_row_cursor {
    uint32_t store;
    uint64_t position;
    uint64_t backlog; /* the bytes of it that earlier pages had: see saving.h */
};

static inline bool mn_row_cursor_is_before(struct mn_row_cursor a, struct mn_row_cursor b) {
    return a.store < b.store || (a.store == b.store && a.position < b.position);
}

/* Where the next page begins. Fails unless this is a page of our version. */
int mn_row_page_next(const void *page, size_t bytes, struct mn_row_cursor *next,
                     struct mn_error *err);

/* Writes a page of the cut's records that have changed after iteration `*since`, or of all if that
 * is NULL, and returns its size; or 0 if the chunk has no such cut. A page has MN_BATCH_BYTES at
 * most, and takes under a millisecond, however few records it finds. A record may come twice. */
size_t mn_row_chunk_save_page(const struct mn_row_chunk *chunk, uint64_t iteration,
                              const uint64_t *since, struct mn_row_cursor cursor, void *page);

/* The last page is empty, so whoever asks for it has all the records. */
bool mn_row_chunk_is_saved_by(const struct mn_row_chunk *chunk, struct mn_row_cursor cursor);

/* From now on the cut, if it is of that iteration, is good only for such pages; until the stop. */
void mn_row_chunk_save_alone(struct mn_row_chunk *chunk, uint64_t iteration, const uint64_t *since);
void mn_row_chunk_stop_saving(struct mn_row_chunk *chunk);

/* No page before this will be asked for again. Returns whether that shortens the backlog. */
bool mn_row_chunk_saved_up_to(struct mn_row_chunk *chunk, struct mn_row_cursor cursor);
size_t mn_row_chunk_backlog_bytes(const struct mn_row_chunk *chunk);

/* Takes in a page. The pages of a chain of checkpoints may come in any order, since the record with
 * the latest stamp is kept. MN_ENOMEM leaves the chunk fit only to be freed. */
int mn_row_chunk_load_page(struct mn_row_chunk *chunk, const void *page, size_t bytes,
                           struct mn_error *err);

/* A new follower is filled while training goes on. It begins empty, and cannot do as its primary
 * does, since it lacks the rows. So it loads the pages of what the primary has at each moment, the
 * journal of each change in between, and at last the image. From then on the two stay the same to
 * the bit if they are given the same changes. */
void mn_row_chunk_begin_filling(struct mn_row_chunk *chunk);
bool mn_row_chunk_is_filling(const struct mn_row_chunk *chunk);
size_t mn_row_chunk_fill_page(const struct mn_row_chunk *chunk, struct mn_row_cursor *cursor,
                              void *page);

/* Around one push or store: a page, of any size, with the records that it changed. Free it. */
void mn_row_chunk_begin_journal(struct mn_row_chunk *chunk);
void *mn_row_chunk_end_journal(struct mn_row_chunk *chunk, size_t *bytes);

/* All but the records. The image borrows from the chunk; free what is returned, its payload. */
void *mn_row_chunk_image(struct mn_row_chunk *chunk, Mn__ChunkImage *image, size_t *bytes);
int mn_row_chunk_set_image(struct mn_row_chunk *chunk, const Mn__ChunkImage *image,
                           const void *payload, size_t bytes, struct mn_error *err);
