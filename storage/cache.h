/* The host's cache of remote files, which processes share. A file is fetched once however many ask
 * for it, again when its version changes, and is evicted only while nobody holds it. */
#pragma once

#include "storage/store.h"

/* A read-only local file that stays in place until it is released, or the process ends. */
struct mn_cached {
    char *path;
    int lock;
};

/* A local object is its own copy. Release `cached` after a failure too. */
int mn_cache_get(const struct mn_object *object, struct mn_cached *cached, struct mn_error *err);
void mn_cached_release(struct mn_cached *cached); /* accepts a zeroed one */

/* A local path for the file at `location`, good for the life of the process. Free `*path`. */
int mn_cache_localize(const char *location, char **path, struct mn_error *err);

/* Puts the locations that were localized back in place of their paths. Returns the error's code. */
int mn_cache_explain(struct mn_error *err);
