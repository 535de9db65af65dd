/* The host's cache of remote files, which processes share. A file is fetched once however many ask
 * for it, again when its version changes, and is evicted only while nobody holds it. */
#pragma once

#include "lib/storage/store.h"

/* A read-only local file that stays in place until it is released, or the process ends. */
struct mn_cached {
    char *path;
    int lock;
};

/* A local object is its own copy. Release `cached` after a failure too. */
int mn_cache_get(const struct mn_object *object, struct mn_cached *cached, struct mn_error *err);
void mn_cached_release(struct mn_cached *cached); /* accepts a zeroed one */

/* What a reader of very many files keeps of each, in order to ask the store about it only once
 * and hold it only while reading. It starts zeroed; free `version`. */
struct mn_sighting {
    char *version;
    uint64_t bytes;
    bool is_made;
};
int mn_cache_visit(const char *location, struct mn_sighting *sighting, struct mn_cached *cached,
                   struct mn_error *err);

/* Puts `location` in place of the copy's path in an error. */
void mn_cached_explain(const struct mn_cached *cached, const char *location, struct mn_error *err);

/* A local path for the file at `location`, good for the life of the process. Free `*path`.
 * `is_missing` is as for mn_store_find; a local file is not looked for. */
int mn_cache_localize(const char *location, char **path, bool *is_missing, struct mn_error *err);

/* Explains every path that was localized. Returns the error's code. */
int mn_cache_explain(struct mn_error *err);
