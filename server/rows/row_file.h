/* The LMDB file with one shard's cold rows. It is scratch: it has no name, is never synced, and is
 * gone with the process. Checkpoints and followers are what keep rows safe.
 *
 * One thread writes, and any may read. The pages that readers touch are the system's page cache. */
#pragma once

#include <lmdb.h>
#include <stdbool.h>
#include <stdint.h>

#include "lib/base/error.h"

struct mn_row_file;

struct mn_row_key {
    uint64_t store, position;
};

static inline int mn_row_key_compare(struct mn_row_key a, struct mn_row_key b) {
    if (a.store != b.store) return a.store < b.store ? -1 : 1;
    return (a.position > b.position) - (a.position < b.position);
}

/* The file is made in `folder` by the first write. Freeing a large one takes long. */
struct mn_row_file *mn_row_file_new(const char *folder);
void mn_row_file_free(struct mn_row_file *file);

struct mn_row_write {
    struct mn_row_key key;
    const void *row;
    size_t bytes; /* 0 deletes it */
};

/* Until it has succeeded, a reader may see any of these rows old, new or torn. After a failure it
 * can be tried again. It leaves some of the disk free. */
int mn_row_file_write(struct mn_row_file *file, const struct mn_row_write *writes, size_t count,
                      struct mn_error *err);

/* Deletes some of a store's rows, and says whether they were the last. */
int mn_row_file_erase(struct mn_row_file *file, uint64_t store, bool *is_done,
                      struct mn_error *err);

/* Sees all writes that were complete when it began. Keep it short: the file cannot grow meanwhile,
 * nor reuse pages. */
struct mn_row_reading {
    struct mn_row_file *file;
    MDB_txn *transaction;
    MDB_cursor *cursor;
    int code;
};

struct mn_row_reading mn_row_reading_begin(struct mn_row_file *file);

/* These give a row that is not aligned and lasts until the end; or NULL, as after a failure. The
 * second gives the first row from `*key` on, the third the next, and both set `*key`. */
const void *mn_row_reading_get(struct mn_row_reading *reading, struct mn_row_key key);
const void *mn_row_reading_seek(struct mn_row_reading *reading, struct mn_row_key *key);
const void *mn_row_reading_next(struct mn_row_reading *reading, struct mn_row_key *key);

/* Fails if any of its calls has. */
int mn_row_reading_end(struct mn_row_reading *reading, struct mn_error *err);
