#include "lib/storage/hdfs/hdfs_address.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/settings.h"
#include "lib/storage/url.h"

enum { PLAIN_PORT = 9870, SECURE_PORT = 9871 };

/* In USER@HOST:PORT, of which only the host must be there. */
static const char *find_host(const char *node, size_t *bytes) {
    const char *at = strrchr(node, '@'), *host = at ? at + 1 : node;
    const char *colon = strrchr(host, ':');
    *bytes = colon && !strchr(colon, ']') ? (size_t)(colon - host) : strlen(host);
    return host;
}

/* A gateway is a web server like any other, with the usual ports. */
static void take_nodes(const struct mn_url *url, bool is_gateway, struct mn_hdfs_address *address) {
    bool is_secure = url->scheme == MN_SCHEME_SWEBHDFS || url->scheme == MN_SCHEME_HTTPS;
    const char *scheme = is_secure ? "https" : "http";
    char *list = mn_url_authority(url), *rest;
    for (char *node = strtok_r(list, ",", &rest); node; node = strtok_r(NULL, ",", &rest)) {
        size_t bytes;
        const char *host = find_host(node, &bytes);
        MN_APPEND(address->origins, address->node_count,
                  host[bytes] || is_gateway ? mn_format("%s://%s", scheme, node)
                                            : mn_format("%s://%s:%d", scheme, node,
                                                        is_secure ? SECURE_PORT : PLAIN_PORT));
    }
    free(list);
}

/* Whether a list with commas has the host of `wanted`, and if `ports_count`, no other port. */
static bool lists_host(const char *list, size_t list_bytes, const char *wanted, bool ports_count) {
    size_t wanted_bytes, bytes;
    wanted = find_host(wanted, &wanted_bytes);
    char *copy = mn_format("%.*s", (int)list_bytes, list), *rest;
    bool is_listed = false;
    for (char *node = strtok_r(copy, ",", &rest); node; node = strtok_r(NULL, ",", &rest)) {
        const char *host = find_host(node, &bytes);
        is_listed |= bytes == wanted_bytes && strncasecmp(host, wanted, bytes) == 0 &&
                     (!ports_count || !host[bytes] || strcmp(host + bytes, wanted + bytes) == 0);
    }
    free(copy);
    return is_listed;
}

/* Takes the address of [NAME,...=]ADDRESS, if that is the cluster `wanted` or none is named. An
 * entry with names has only those; one without goes by the hosts of its NameNodes. */
static int read_entry(const char *entry, const char *wanted, struct mn_hdfs_address *address,
                      struct mn_error *err) {
    size_t name_bytes = strcspn(entry, "=/");
    bool has_names = entry[name_bytes] == '=';
    struct mn_url url = mn_url_split(has_names ? entry + name_bytes + 1 : entry);
    bool is_web = url.scheme == MN_SCHEME_HTTP || url.scheme == MN_SCHEME_HTTPS;
    if (!is_web && url.scheme != MN_SCHEME_WEBHDFS && url.scheme != MN_SCHEME_SWEBHDFS)
        return mn_fail(err, MN_EINVAL,
                       "HDFS is reached through WebHDFS; set MONSOON_WEBHDFS to the NameNode's web "
                       "address, such as webhdfs://HOST:9870");
    if (*wanted &&
        !(has_names ? lists_host(entry, name_bytes, wanted, true)
                    : lists_host(url.authority, (size_t)(url.path - url.authority), wanted, false)))
        return MN_OK;
    const char *end = strstr(url.path, "/webhdfs/v1");
    if (!end) end = url.query;
    while (end > url.path && end[-1] == '/') end--;
    address->path = mn_format("%.*s", (int)(end - url.path), url.path);
    take_nodes(&url, is_web && *address->path, address);
    return MN_OK;
}

/* No address is guessed for a host that the setting lacks: it would be sent another's token. */
static int find_in_setting(const char *wanted, struct mn_hdfs_address *address,
                           struct mn_error *err) {
    const char *setting = mn_setting("MONSOON_WEBHDFS");
    if (!setting) return read_entry("", wanted, address, err);
    char *entries = mn_copy_text(setting), *rest;
    int code = MN_OK;
    for (char *entry = strtok_r(entries, " \t\r\n", &rest);
         entry && code == MN_OK && !address->path; entry = strtok_r(NULL, " \t\r\n", &rest))
        code = read_entry(entry, wanted, address, err);
    free(entries);
    if (code != MN_OK || address->path) return code;
    size_t bytes;
    const char *host = find_host(wanted, &bytes);
    return mn_fail(err, MN_EINVAL,
                   "MONSOON_WEBHDFS has no cluster \"%.200s\"; add %.200s=webhdfs://HOST:9870 to "
                   "it, or write hdfs:///PATH for its first cluster",
                   host, host);
}

int mn_hdfs_address_find(const char *location, struct mn_hdfs_address *address,
                         struct mn_error *err) {
    *address = (struct mn_hdfs_address){0};
    struct mn_url url = mn_url_split(location);
    if (url.scheme == MN_SCHEME_HDFS) {
        char *wanted = mn_url_authority(&url);
        int code = find_in_setting(wanted, address, err);
        free(wanted);
        MN_TRY(code);
    } else {
        address->path = mn_copy_text("");
        take_nodes(&url, false, address);
    }
    return address->node_count ? MN_OK : mn_fail(err, MN_EINVAL, "no NameNode is named");
}

void mn_hdfs_address_release(struct mn_hdfs_address *address) {
    for (size_t i = 0; i < address->node_count; i++) free(address->origins[i]);
    free(address->origins);
    free(address->path);
    *address = (struct mn_hdfs_address){0};
}
