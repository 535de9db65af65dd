/* The scheduler's LMDB. Key 0 holds the format version and the serials reserved; key N, job N's
 * JobRecord (state.proto). Keys are 64-bit big-endian, and each value ends with its XXH3-64. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "proto/state.pb-c.h"

enum { MN_STORE_VERSION = 1 };

struct mn_store;

/* Without `syncs`, a commit outlasts the process but not the machine. */
int mn_store_open(const char *folder, bool syncs, struct mn_store **out, struct mn_error *err);
void mn_store_close(struct mn_store *store);

/* Returns a serial above all that any earlier scheduler of this store can have used. */
int mn_store_reserve_serials(struct mn_store *store, uint64_t *first, struct mn_error *err);

/* Calls `take` for each job, in order. */
typedef int mn_store_reader(void *context, const Mn__JobRecord *record, struct mn_error *err);
int mn_store_read_jobs(struct mn_store *store, mn_store_reader *take, void *context,
                       struct mn_error *err);

int mn_store_put(struct mn_store *store, uint64_t job, const void *record, size_t bytes,
                 struct mn_error *err);
