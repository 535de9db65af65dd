/* Files at any location of url.h. Calls block, retry what may pass, and give up within a bound;
 * any thread may make them. Addresses and credentials come from this process's environment, as
 * docs/reference/stores.md lists. Errors name the location, without its credentials. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

#define MN_UNKNOWN_BYTES UINT64_MAX

struct mn_object {
    char *location;
    char *name;     /* below the folder that was listed; it passes mn_is_inner_path */
    char *version;  /* differs whenever the contents do; NULL if the store cannot tell */
    uint64_t bytes; /* or MN_UNKNOWN_BYTES */
};

struct mn_listing {
    struct mn_object *objects; /* sorted by name */
    size_t count;
    bool is_folder; /* otherwise the one object is the location itself */
};

/* A file, or all the files under a folder, which must have some. Release the listing after a
 * failure too. */
int mn_store_list(const char *location, struct mn_listing *listing, struct mn_error *err);
void mn_listing_release(struct mn_listing *listing);

/* One file. `*is_missing`, which may be NULL, tells a failure for want of it from any other. */
int mn_store_find(const char *location, struct mn_object *object, bool *is_missing,
                  struct mn_error *err);
void mn_object_release(struct mn_object *object);

/* Writes the object to `fd`, from `offset` on. A broken transfer is resumed, so no byte comes
 * twice, and one whose object has changed meanwhile fails. */
int mn_store_read(const struct mn_object *object, uint64_t offset, int fd, struct mn_error *err);

/* Copies a local file to `location`, making folders as needed and replacing what was there. */
int mn_store_upload(const char *path, const char *location, struct mn_error *err);

/* Learns early whether files could be put in the folder `location`, leaving nothing there. */
int mn_store_check_writable(const char *location, struct mn_error *err);
