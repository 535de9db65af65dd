/* A finished LMDB, read in place by record number. It takes no lock, so the folder may be
 * read-only but nobody may be writing. For one thread at a time. */
#pragma once

#include "lib/base/error.h"
#include "worker/engine/caffe/binary_format.h"

struct mn_lmdb_reader;

/* `path` is the folder or its data file. `scattered` says that reads will not be in order. */
int mn_lmdb_reader_open(const char *path, bool scattered, struct mn_lmdb_reader **out,
                        struct mn_error *err);
void mn_lmdb_reader_free(struct mn_lmdb_reader *reader);

uint64_t mn_lmdb_reader_count(const struct mn_lmdb_reader *reader); /* at least 1 */

/* Record `index` in key order. The bytes lie in the file's map and last as long as the reader.
 * Both the call and any use of them belong under mn_guard_run. */
int mn_lmdb_reader_get(struct mn_lmdb_reader *reader, uint64_t index, struct mn_bytes *value,
                       struct mn_error *err);

/* The record's key as a string for the caller to free; in hexadecimal if it is not text. */
int mn_lmdb_reader_key(struct mn_lmdb_reader *reader, uint64_t index, char **text,
                       struct mn_error *err);
