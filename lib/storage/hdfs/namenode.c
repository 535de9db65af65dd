#include "lib/storage/hdfs/namenode.h"

#include <pwd.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "lib/base/error.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/http.h"
#include "lib/storage/redact.h"
#include "lib/storage/settings.h"
#include "lib/storage/url.h"

struct hdfs_address {
    char **origins; /* http(s)://HOST:PORT of each NameNode */
    size_t node_count;
    char *path; /* what a gateway puts before /webhdfs/v1, or "" */
};

/* Where a cluster's WebHDFS is: in a (s)webhdfs: URL itself, or for hdfs: in MONSOON_WEBHDFS. */

enum { PLAIN_PORT = 9870, SECURE_PORT = 9871 };

/* In USER@HOST:PORT, of which only the host must be there. */
static const char *find_host(const char *node, size_t *bytes) {
    const char *at = strrchr(node, '@'), *host = at ? at + 1 : node;
    const char *colon = strrchr(host, ':');
    *bytes = colon && !strchr(colon, ']') ? (size_t)(colon - host) : strlen(host);
    return host;
}

/* A gateway is a web server like any other, with the usual ports. */
static void take_nodes(const struct mn_url *url, bool is_gateway, struct hdfs_address *address) {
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
static int read_entry(const char *entry, const char *wanted, struct hdfs_address *address,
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
static int find_in_setting(const char *wanted, struct hdfs_address *address, struct mn_error *err) {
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

/* Release it after a failure too. */
static int hdfs_address_find(const char *location, struct hdfs_address *address,
                             struct mn_error *err) {
    *address = (struct hdfs_address){0};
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

static void hdfs_address_release(const struct hdfs_address *address) {
    for (size_t i = 0; i < address->node_count; i++) free(address->origins[i]);
    free(address->origins);
    free(address->path);
}

enum { LARGEST_TOKEN_BYTES = 64 << 10, MOST_DATANODES = 3 /* as a block has replicas */ };

/* Only a hint of where to begin, so clusters can share it. */
static atomic_size_t last_active;

struct session {
    const struct mn_namenode_call *call;
    struct hdfs_address address;
    char *token;    /* or NULL */
    char *datanode; /* HOST:PORT of the last redirect to another server, or NULL */
    char *excluded; /* the parameter that lists the DataNodes that have failed, or NULL */
    struct mn_http_response reply;
};

/* The value of a parameter in the location's own query, or NULL. */
static const char *find_parameter(const char *location, const char *name) {
    for (const char *at = mn_url_split(location).query; *at; at += 1 + strcspn(at + 1, "&"))
        if (strncmp(at + 1, name, strlen(name)) == 0) return at + 1 + strlen(name);
    return NULL;
}

/* A worker's token goes only to the NameNodes that the worker names. */
static bool may_have_token(const struct session *session) {
    if (!getenv(MN_LENT_CREDENTIALS) ||
        mn_url_split(session->call->location).scheme == MN_SCHEME_HDFS)
        return true;
    struct hdfs_address own;
    size_t known = 0;
    hdfs_address_find("hdfs:///", &own, &(struct mn_error){0});
    for (size_t i = 0; i < session->address.node_count; i++) {
        size_t j = 0;
        while (j < own.node_count && strcmp(own.origins[j], session->address.origins[i]) != 0) j++;
        known += j < own.node_count;
    }
    hdfs_address_release(&own);
    return known == session->address.node_count;
}

/* The file is read each time, so that a long job sees a renewed token. */
static int find_token(struct session *session, struct mn_error *err) {
    const char *given = find_parameter(session->call->location, "delegation=");
    if (!given && !may_have_token(session)) return MN_OK;
    const char *path = mn_setting("MONSOON_WEBHDFS_TOKEN_FILE");
    session->token = given ? mn_url_unescape(given, strcspn(given, "&"))
                           : mn_copy_text(mn_setting("MONSOON_WEBHDFS_TOKEN"));
    if (session->token || !path) return MN_OK;
    size_t bytes;
    MN_TRY(mn_file_read(path, LARGEST_TOKEN_BYTES, &session->token, &bytes, err));
    if (strlen(session->token) != bytes)
        return mn_fail(err, MN_EINVAL, "%s must hold the token's urlString as text", path);
    session->token[strcspn(session->token, " \t\r\n")] = '\0';
    return MN_OK;
}

static char *name_caller(const struct session *session, bool negotiates) {
    const char *location = session->call->location, *user = mn_setting("HADOOP_USER_NAME");
    if (negotiates || find_parameter(location, "delegation=") ||
        (!session->token && find_parameter(location, "user.name=")))
        return mn_copy_text("");
    char room[4096];
    struct passwd entry, *found = NULL;
    if (!user) getpwuid_r(geteuid(), &entry, room, sizeof room, &found);
    if (!user) user = found ? found->pw_name : "monsoon";
    char *value = mn_url_escape(session->token ? session->token : user, "");
    char *parameter = mn_format("&%s=%s", session->token ? "delegation" : "user.name", value);
    free(value);
    return parameter;
}

static int send_to(struct session *session, const char *url, const struct mn_upload *body,
                   bool negotiates, struct mn_error *err) {
    const struct mn_namenode_call *call = session->call;
    struct mn_http_call request = {
        .method = call->method,
        .url = url,
        .headers = {"X-XSRF-HEADER: monsoon",
                    body && body->bytes ? "Content-Type: application/octet-stream" : NULL},
        .body = body,
        .sink = call->sink,
        .negotiates = negotiates,
    };
    return mn_http_exchange(&request, &session->reply, err);
}

static int send_to_namenode(struct session *session, const char *origin, bool negotiates,
                            struct mn_error *err) {
    const struct mn_namenode_call *call = session->call;
    struct mn_url parts = mn_url_split(call->location);
    char *plain = mn_url_plain_path(&parts), *path = mn_url_escape(*plain ? plain : "/", "/");
    char *caller = name_caller(session, negotiates);
    char *url = mn_format("%s%s/webhdfs/v1%s?op=%s%s%s%s%s", origin, session->address.path, path,
                          call->operation, caller, session->excluded ? session->excluded : "",
                          *parts.query ? "&" : "", parts.query + (*parts.query != '\0'));
    bool is_put = strcmp(call->method, "PUT") == 0;
    int code = send_to(session, url, is_put ? &(struct mn_upload){0} : NULL, negotiates, err);
    free(url);
    free(caller);
    free(path);
    free(plain);
    return code;
}

/* A DataNode finds a token in the redirect. HttpFS and gateways redirect to themselves, and ask
 * again who we are. */
static int follow_redirect(struct session *session, const char *origin, bool negotiates,
                           struct mn_error *err) {
    struct mn_url from = mn_url_split(origin), to = mn_url_split(session->reply.location);
    bool is_secure = from.scheme == MN_SCHEME_HTTPS;
    if (to.scheme != MN_SCHEME_HTTPS && (to.scheme != MN_SCHEME_HTTP || is_secure))
        return mn_fail(err, MN_EIO, "the NameNode redirects to an address that is not %s",
                       is_secure ? "https" : "http");
    char *host = mn_url_authority(&to);
    const char *user_end = strrchr(from.authority, '@');
    bool is_same =
        to.scheme == from.scheme && strcmp(host, user_end ? user_end + 1 : from.authority) == 0;
    char *url =
        is_same ? mn_format("%s%s", origin, to.path) : mn_copy_text(session->reply.location);
    if (!is_same) session->datanode = mn_copy_text(host);
    int code = send_to(session, url, session->call->body, negotiates && is_same, err);
    free(url);
    free(host);
    return code;
}

static int judge(const struct session *session, struct mn_error *err) {
    const struct mn_http_response *reply = &session->reply;
    if (reply->status == 401 && !session->token)
        return mn_fail(err, MN_EIO,
                       "the NameNode wants a Kerberos ticket or MONSOON_WEBHDFS_TOKEN (HTTP 401)");
    const char *name = NULL, *message = "";
    json_t *answer = reply->status >= 300 ? json_loads(reply->body, 0, NULL) : NULL;
    json_unpack(answer, "{s:{s:s, s?s}}", "RemoteException", "exception", &name, "message",
                &message);
    char *safe = mn_redact_value(message, session->token);
    char *detail =
        name ? mn_format("%.100s: %.*s", name, (int)MN_MIN(strcspn(safe, "\n"), 300), safe) : NULL;
    int code = mn_http_judge(reply, detail, err);
    if (reply->status == 400) code = err->code = MN_EUSAGE;
    static const char *const passing[] = {"StandbyException", "RetriableException",
                                          "ObserverRetryOnActiveException", "SafeModeException"};
    /* A standby that cannot check a token wraps its own exception in another. */
    for (size_t i = 0; name && i < MN_COUNT(passing); i++)
        if (strcmp(name, passing[i]) == 0 || (reply->status == 403 && strstr(message, passing[i])))
            code = err->code = MN_ETIMEOUT;
    free(detail);
    free(safe);
    json_decref(answer);
    return code;
}

static int ask_node(struct session *session, const char *origin, struct mn_error *err) {
    mn_replace_text(&session->datanode, NULL);
    MN_TRY(send_to_namenode(session, origin, false, err));
    bool negotiates = session->reply.status == 401 && !session->token;
    if (negotiates) MN_TRY(send_to_namenode(session, origin, true, err));
    if (session->reply.status / 100 == 3 && session->reply.location)
        MN_TRY(follow_redirect(session, origin, negotiates, err));
    else if (session->call->body && session->reply.status / 100 == 2)
        return mn_fail(err, MN_EIO, "the server named no DataNode to take the data");
    return judge(session, err);
}

/* A NameNode goes on naming a dead DataNode for ten minutes, unless it is told not to. Hadoop's
 * client names the web address; the NameNode knows that one only by its host. */
static void exclude_datanode(struct session *session) {
    char *node = mn_url_escape(session->datanode, ""), *before = session->excluded;
    const char *port = strstr(node, "%3A");
    session->excluded =
        mn_format("%s%s%s,%.*s", before ? before : "&excludedatanodes=", before ? "," : "", node,
                  (int)(port ? (size_t)(port - node) : strlen(node)), node);
    free(before);
    free(node);
}

static int ask_other_datanodes(struct session *session, const char *origin, uint64_t offset,
                               struct mn_error *err) {
    const struct mn_download *sink = session->call->sink;
    for (int tried = 1; tried < MOST_DATANODES && (!sink || sink->offset == offset); tried++) {
        exclude_datanode(session);
        struct mn_error why;
        int code = ask_node(session, origin, &why);
        if (code == MN_OK) return MN_OK;
        if (!session->datanode) break; /* it has no other, and the first failure is the cause */
        *err = why;
        if (code != MN_ETIMEOUT) return code;
    }
    return MN_ETIMEOUT;
}

static int ask_any_node(struct session *session, struct mn_error *err) {
    MN_TRY(hdfs_address_find(session->call->location, &session->address, err));
    MN_TRY(find_token(session, err));
    const struct mn_download *sink = session->call->sink;
    uint64_t offset = sink ? sink->offset : 0;
    const struct hdfs_address *address = &session->address;
    for (size_t first = last_active, i = 0; i < address->node_count; i++) {
        size_t node = (first + i) % address->node_count;
        int code = ask_node(session, address->origins[node], err);
        if (code == MN_ETIMEOUT && session->datanode)
            code = ask_other_datanodes(session, address->origins[node], offset, err);
        /* Once bytes have come, the offset in the operation is out of date. */
        else if (code == MN_ETIMEOUT && (!sink || sink->offset == offset))
            continue;
        last_active = node;
        return code;
    }
    if (address->node_count > 1) mn_error_prefix(err, "no NameNode is active");
    return MN_ETIMEOUT;
}

int mn_namenode_ask(const struct mn_namenode_call *call, json_t **answer, struct mn_error *err) {
    struct session session = {.call = call};
    int code = ask_any_node(&session, err);
    if (answer) *answer = code == MN_OK ? json_loads(session.reply.body, 0, NULL) : NULL;
    hdfs_address_release(&session.address);
    free(session.datanode);
    free(session.excluded);
    free(session.token);
    mn_http_response_release(&session.reply);
    return code;
}
