/* A row chunk's records in pages, for checkpoints and for new followers. All numbers are
 * little-endian. A page is
 *
 *     head      version u32, and where the next page begins: store u32, position u64, backlog u64
 *     segments  as in lib/model/row_format.h, with a store's number in place of a table's, and each
 *               record's stamp (u64) before its values
 *
 * With T tables, stores 0 to T - 1 have their rows, the next T their candidates for admission, and
 * store 2T their counts of updates. A row's values are as in row_form.h. In a follower's journal, a
 * segment with no values names rows that were evicted. In a checkpoint, the part's file gives each
 * page a checksum. */
#pragma once

#include "lib/model/row_format.h"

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
