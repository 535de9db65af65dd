#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"

static enum mn_scheme find_scheme(const char *name, size_t bytes) {
    static const struct {
        const char *name;
        enum mn_scheme scheme;
    } known[] = {{"file", MN_SCHEME_FILE},
                 {"http", MN_SCHEME_HTTP},
                 {"https", MN_SCHEME_HTTPS},
                 {"s3", MN_SCHEME_S3},
                 {"s3a", MN_SCHEME_S3},
                 {"webhdfs", MN_SCHEME_WEBHDFS},
                 {"swebhdfs", MN_SCHEME_SWEBHDFS},
                 {"hdfs", MN_SCHEME_HDFS}};
    for (size_t i = 0; i < MN_COUNT(known); i++)
        if (strlen(known[i].name) == bytes && strncasecmp(name, known[i].name, bytes) == 0)
            return known[i].scheme;
    return MN_SCHEME_UNKNOWN;
}

struct mn_url mn_url_split(const char *location) {
    const char *colon = location + strspn(location, MN_ALPHANUMERIC "+.-");
    struct mn_url url = {MN_SCHEME_NONE, location, location, location + strlen(location)};
    if (colon == location || *colon != ':') return url;
    enum mn_scheme scheme = find_scheme(location, (size_t)(colon - location));
    bool has_authority = strncmp(colon, "://", 3) == 0;
    if (!has_authority && scheme != MN_SCHEME_FILE &&
        (scheme == MN_SCHEME_UNKNOWN || colon[1] != '/'))
        return url;
    bool has_query = scheme != MN_SCHEME_FILE && scheme != MN_SCHEME_S3;
    url.scheme = scheme;
    url.path = url.authority = colon + (has_authority ? 3 : 1);
    if (has_authority) url.path += strcspn(url.path, has_query ? "/?" : "/");
    if (has_query) url.query = url.path + strcspn(url.path, "?");
    return url;
}

static bool has_escapes(const struct mn_url *url) {
    return url->scheme != MN_SCHEME_NONE && url->scheme != MN_SCHEME_S3;
}

char *mn_url_authority(const struct mn_url *url) {
    return mn_format("%.*s", (int)(url->path - url->authority), url->authority);
}

char *mn_url_plain_path(const struct mn_url *url) {
    return has_escapes(url) ? mn_url_unescape(url->path, (size_t)(url->query - url->path))
                            : mn_format("%s", url->path);
}

char *mn_url_escape(const char *text, const char *kept) {
    char *escaped = mn_alloc(3 * strlen(text) + 1, 1), *end = escaped;
    for (; *text; text++) {
        if (strchr(MN_ALPHANUMERIC "-._~", *text) || strchr(kept, *text))
            *end++ = *text;
        else
            end += sprintf(end, "%%%02X", (unsigned char)*text);
    }
    return escaped;
}

char *mn_url_unescape(const char *text, size_t bytes) {
    char *plain = mn_alloc(bytes + 1, 1), *end = plain;
    for (size_t i = 0; i < bytes; i++) {
        bool is_escape = text[i] == '%' && i + 2 < bytes && isxdigit((unsigned char)text[i + 1]) &&
                         isxdigit((unsigned char)text[i + 2]);
        long value = is_escape ? strtol((char[]){text[i + 1], text[i + 2], '\0'}, NULL, 16) : 0;
        *end++ = value ? (char)value : text[i];
        if (value) i += 2;
    }
    return plain;
}

bool mn_url_is_remote(const char *location) {
    enum mn_scheme scheme = mn_url_split(location).scheme;
    return scheme != MN_SCHEME_NONE && scheme != MN_SCHEME_FILE;
}

static const char *find_flaw(const struct mn_url *url, const char *authority) {
    switch (url->scheme) {
    case MN_SCHEME_NONE: return NULL;
    case MN_SCHEME_UNKNOWN:
        return "the known schemes are file, http, https, s3, webhdfs, swebhdfs and hdfs";
    case MN_SCHEME_FILE:
        if (*authority && strcmp(authority, "localhost") != 0)
            return "a file: URL names no host; write file:///PATH, with three slashes";
        return *url->path ? NULL : "it has no path";
    case MN_SCHEME_S3:
        if (strpbrk(authority, ":@"))
            return "write s3://BUCKET/KEY; the address comes from AWS_ENDPOINT_URL, and the keys "
                   "from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
        return *authority && !authority[strspn(authority, MN_ALPHANUMERIC "._-")]
                   ? NULL
                   : "it needs the name of a bucket, as in s3://BUCKET/KEY";
    case MN_SCHEME_HDFS: return *url->path == '/' ? NULL : "it has no path";
    default: return *authority ? NULL : "it has no host";
    }
}

int mn_url_check(const char *location, struct mn_error *err) {
    if (!*location) return mn_fail(err, MN_EINVAL, "a path or URL cannot be empty");
    struct mn_url url = mn_url_split(location);
    char *authority = mn_url_authority(&url);
    const char *flaw = find_flaw(&url, authority);
    free(authority);
    if (!flaw) return MN_OK;
    char *shown = mn_redact(location);
    mn_error_set(err, MN_EINVAL, "cannot use the URL %.500s: %s", shown, flaw);
    free(shown);
    return MN_EINVAL;
}

char *mn_url_local_path(const char *location) {
    struct mn_url url = mn_url_split(location);
    return mn_url_plain_path(&url);
}

static char *join_at(const char *location, const struct mn_url *url, const char *end,
                     const char *name) {
    char *last = has_escapes(url) ? mn_url_escape(name, "/") : mn_copy_text(name);
    bool has_slash = end > url->path && end[-1] == '/';
    char *joined = mn_format("%.*s%s%s%s", (int)(end - location), location, has_slash ? "" : "/",
                             last, url->query);
    free(last);
    return joined;
}

char *mn_url_join(const char *folder, const char *name) {
    struct mn_url url = mn_url_split(folder);
    return join_at(folder, &url, url.query, name);
}

/* Stores take "." and ".." for names, so the leading ones are resolved here. */
char *mn_url_beside(const char *file, const char *name) {
    struct mn_url url = mn_url_split(file);
    const char *end = memrchr(url.path, '/', (size_t)(url.query - url.path));
    if (!mn_url_is_remote(file) && !end) return mn_copy_text(name);
    while (end && mn_url_is_remote(file)) {
        bool goes_up = strncmp(name, "../", 3) == 0 && end > url.path;
        if (!goes_up && strncmp(name, "./", 2) != 0) break;
        if (goes_up) end = memrchr(url.path, '/', (size_t)(end - url.path));
        name += goes_up ? 3 : 2;
    }
    return join_at(file, &url, end ? end : url.path, name);
}

char *mn_url_name(const char *location) {
    struct mn_url url = mn_url_split(location);
    char *path = mn_url_plain_path(&url), *authority = mn_url_authority(&url);
    for (size_t end = strlen(path); end > 0 && path[end - 1] == '/';) path[--end] = '\0';
    const char *user_end = strrchr(authority, '@'), *host = user_end ? user_end + 1 : authority;
    char *name = *path ? mn_copy_text(mn_path_name(path))
                       : mn_format("%.*s", (int)strcspn(host, ":,"), host);
    free(path);
    free(authority);
    return name;
}

bool mn_is_inner_path(const char *name) {
    for (;; name++) {
        size_t bytes = strcspn(name, "/");
        if (bytes <= 2 && strspn(name, ".") == bytes) return false;
        name += bytes;
        if (!*name) return true;
    }
}
