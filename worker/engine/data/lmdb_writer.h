/* Writes a new LMDB. It is built in a temporary folder beside `path` and renamed at the commit, so
 * it appears whole or not at all, and never replaces anything. */
#pragma once

#include "lib/base/error.h"
#include "worker/engine/caffe/binary_format.h"

struct mn_lmdb_writer;

/* Fails if `path` exists, unless it is an empty folder. */
int mn_lmdb_writer_new(const char *path, struct mn_lmdb_writer **out, struct mn_error *err);

/* Fastest with keys in rising order. A key that was put before is an error. */
int mn_lmdb_writer_put(struct mn_lmdb_writer *writer, const char *key, struct mn_bytes value,
                       struct mn_error *err);
int mn_lmdb_writer_commit(struct mn_lmdb_writer *writer, struct mn_error *err);
void mn_lmdb_writer_free(struct mn_lmdb_writer *writer); /* discards what was not committed */
