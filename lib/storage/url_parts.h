/* A location taken apart, for the files of storage/. */
#pragma once

#include "lib/storage/url.h"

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

/* Each of these returns a string for the caller to free. */
char *mn_url_authority(const struct mn_url *url);
char *mn_url_plain_path(const struct mn_url *url);

/* Escapes all but letters, digits, "-._~" and the characters of `kept`. */
char *mn_url_escape(const char *text, const char *kept);
char *mn_url_unescape(const char *text, size_t bytes);
