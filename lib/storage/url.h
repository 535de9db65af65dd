/* Locations as people write them: a local path, or a file:, http(s)://, s3://, (s)webhdfs:// or
 * hdfs:// URL. Nothing here does I/O. Every string returned is the caller's to free. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "lib/base/error.h"

/* Whether it names something that is not a local file, by a known scheme or not. */
bool mn_url_is_remote(const char *location);

/* Refuses an unknown scheme, or a URL that lacks a part. */
int mn_url_check(const char *location, struct mn_error *err);

/* The path that a local location stands for. */
char *mn_url_local_path(const char *location);

/* The location of `name`, a relative path of plain text, inside `folder`. It keeps the query. */
char *mn_url_join(const char *folder, const char *name);

/* The location of `name` in the folder that holds `file`. */
char *mn_url_beside(const char *file, const char *name);

/* The last part of the path as plain text, or else the bucket or host. */
char *mn_url_name(const char *location);

/* Whether `name` is a relative path that stays inside a folder: no part is empty, "." or "..". */
bool mn_is_inner_path(const char *name);

#define MN_ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

enum mn_scheme {
    MN_SCHEME_NONE,
    MN_SCHEME_FILE,
    MN_SCHEME_HTTP,
    MN_SCHEME_HTTPS,
    MN_SCHEME_S3,
    MN_SCHEME_WEBHDFS,
    MN_SCHEME_SWEBHDFS,
    MN_SCHEME_HDFS,
    MN_SCHEME_UNKNOWN,
};

/* The parts lie inside the location, in this order, each ending where the next begins. As in
 * Amazon's tools, the key of an s3:// URL is plain text, with no escapes and no query. */
struct mn_url {
    enum mn_scheme scheme;
    const char *authority, *path, *query; /* the query is empty, or starts with its '?' */
};

struct mn_url mn_url_split(const char *location);

char *mn_url_authority(const struct mn_url *url);
char *mn_url_plain_path(const struct mn_url *url);

/* Escapes all but letters, digits, "-._~" and the characters of `kept`. */
char *mn_url_escape(const char *text, const char *kept);
char *mn_url_unescape(const char *text, size_t bytes);
