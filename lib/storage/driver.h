/* One kind of store. store.c names the location in errors and repeats a call that fails with
 * MN_ETIMEOUT, so each call here makes one try, and must be safe to make again. */
#pragma once

#include "lib/storage/store.h"

/* Codes that never leave storage/. */
enum { MN_STORE_MISSING = -1, MN_STORE_FOLDER = -2, MN_STORE_DENIED = -3 };

/* Where an object's bytes go. */
struct mn_download {
    const struct mn_object *object;
    int fd;
    uint64_t offset; /* of the next byte that is wanted */
};

int mn_download_write(struct mn_download *sink, const void *data, size_t bytes,
                      struct mn_error *err);
int mn_fail_changed(struct mn_error *err);

/* A part of an open file, or else of a string. */
struct mn_upload {
    int fd;
    const char *text;
    uint64_t offset, bytes;
};

struct mn_store_driver {
    /* Sets the object's version and size. */
    int (*find)(const char *location, struct mn_object *object, struct mn_error *err);
    /* Adds one page of the folder `name` below `root`; `name` is "" or ends with a slash. `*cursor`
     * is NULL at first, and is replaced after each page, by NULL after the last. An added name that
     * ends with a slash is a folder to be listed in turn. A failure adds nothing. */
    int (*list)(const char *root, const char *name, char **cursor, struct mn_listing *listing,
                struct mn_error *err);
    int (*read)(struct mn_download *sink, struct mn_error *err);
    int (*upload)(const struct mn_upload *upload, const char *location, struct mn_error *err);
    int (*check_writable)(const char *location, struct mn_error *err);
};

extern const struct mn_store_driver mn_store_local, mn_store_web, mn_store_s3, mn_store_webhdfs;

/* Takes `name` and `version`, which may be NULL. */
void mn_listing_add(struct mn_listing *listing, char *name, char *version, uint64_t bytes);
void mn_listing_cut(struct mn_listing *listing, size_t count);
void mn_listing_sort(struct mn_listing *listing); /* and keeps each name once */

/* As mn_store_list, but the folder may hold no files. */
int mn_store_list_any(const char *location, struct mn_listing *listing, struct mn_error *err);

/* do code = call(); while (mn_retry(&retry, &code, err)); */
struct mn_retry {
    int failures;
    bool is_patient; /* giving up would lose a job's results */
};

/* Pauses and returns true if another try is due; otherwise makes a passing failure final. */
bool mn_retry(struct mn_retry *retry, int *code, struct mn_error *err);

/* The next mn_retry of this thread pauses at least until then. */
void mn_retry_not_before(int64_t time_ms);
