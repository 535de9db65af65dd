/* The scheduler's LMDB. Key 0 holds the format version and the serials reserved; key N, job N's
 * JobRecord, and the last key of all the Registry (state.proto). Keys are 64-bit big-endian, and
 * each value ends with its XXH3-64. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

enum { MN_STORE_VERSION = 1 };

struct mn_store;

/* Without `syncs`, a commit outlasts the process but not the machine. */
int mn_store_open(const char *folder, bool syncs, struct mn_store **out, struct mn_error *err);
void mn_store_close(struct mn_store *store);

/* Returns a serial above all that any earlier scheduler of this store can have used. */
int mn_store_reserve_serials(struct mn_store *store, uint64_t *first, struct mn_error *err);

/* Calls `take` for each record, in order. */
typedef int mn_store_reader(void *context, uint64_t key, const uint8_t *record, size_t bytes,
                            struct mn_error *err);
int mn_store_read_all(struct mn_store *store, mn_store_reader *take, void *context,
                      struct mn_error *err);

/* The same for a store that is not open, which is left as it is. */
int mn_store_read_folder(const char *folder, mn_store_reader *take, void *context,
                         struct mn_error *err);

/* NULL if there is none. It lasts until the store is next changed. */
const uint8_t *mn_store_get(struct mn_store *store, uint64_t id, size_t *bytes);

/* Has the file system set aside so many bytes beyond the pages in use, which later commits can
 * count on though the disk fills up. */
int mn_store_make_room(struct mn_store *store, size_t bytes, struct mn_error *err);

/* A `record` of NULL deletes the entry. After MN_EIO nothing has changed, and it can be tried
 * again; after any other error the store is of no more use. */
int mn_store_put(struct mn_store *store, uint64_t id, const void *record, size_t bytes,
                 struct mn_error *err);
