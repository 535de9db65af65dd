#include "storage/namenode.h"

#include <pwd.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"
#include "storage/http.h"
#include "storage/redact.h"
#include "storage/settings.h"
#include "storage/url_parts.h"

enum { MOST_NODES = 8, LARGEST_TOKEN_BYTES = 64 << 10, PLAIN_PORT = 9870, SECURE_PORT = 9871 };

/* Only a hint of where to begin, so clusters can share it. */
static atomic_size_t last_active;

struct session {
    const struct mn_namenode_call *call;
    bool is_secure;
    char *origins[MOST_NODES];
    size_t node_count;
    char *token; /* or NULL */
    struct mn_http_reply reply;
};

static int find_nodes(struct session *session, struct mn_error *err) {
    struct mn_url url = mn_url_split(session->call->location);
    if (url.scheme == MN_SCHEME_HDFS) {
        const char *address = mn_setting("MONSOON_WEBHDFS");
        if (address) url = mn_url_split(address);
        if (url.scheme != MN_SCHEME_WEBHDFS && url.scheme != MN_SCHEME_SWEBHDFS &&
            url.scheme != MN_SCHEME_HTTP && url.scheme != MN_SCHEME_HTTPS)
            return mn_fail(err, MN_EINVAL,
                           "HDFS is reached through WebHDFS; set MONSOON_WEBHDFS to the "
                           "NameNode's web address, such as webhdfs://HOST:9870");
    }
    session->is_secure = url.scheme == MN_SCHEME_SWEBHDFS || url.scheme == MN_SCHEME_HTTPS;
    const char *scheme = session->is_secure ? "https" : "http";
    char *list = mn_url_authority(&url), *rest;
    for (char *node = strtok_r(list, ",", &rest); node && session->node_count < MOST_NODES;
         node = strtok_r(NULL, ",", &rest)) {
        const char *colon = strrchr(node, ':');
        session->origins[session->node_count++] =
            colon && !strpbrk(colon, "]@")
                ? mn_format("%s://%s", scheme, node)
                : mn_format("%s://%s:%d", scheme, node,
                            session->is_secure ? SECURE_PORT : PLAIN_PORT);
    }
    free(list);
    return session->node_count ? MN_OK : mn_fail(err, MN_EINVAL, "no NameNode is named");
}

/* The value of a parameter in the location's own query, or NULL. */
static const char *find_parameter(const char *location, const char *name) {
    for (const char *at = mn_url_split(location).query; *at; at += 1 + strcspn(at + 1, "&"))
        if (strncmp(at + 1, name, strlen(name)) == 0) return at + 1 + strlen(name);
    return NULL;
}

/* The file is read each time, so that a long job sees a renewed token. */
static int find_token(struct session *session, struct mn_error *err) {
    const char *given = find_parameter(session->call->location, "delegation=");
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
    struct mn_http_request request = {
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
    char *url = mn_format("%s/webhdfs/v1%s?op=%s%s%s%s", origin, path, call->operation, caller,
                          *parts.query ? "&" : "", parts.query + (*parts.query != '\0'));
    bool is_put = strcmp(call->method, "PUT") == 0;
    int code = send_to(session, url, is_put ? &(struct mn_upload){0} : NULL, negotiates, err);
    free(url);
    free(caller);
    free(path);
    free(plain);
    return code;
}

/* A DataNode finds a token in the redirect. HttpFS redirects to itself, and asks again who we are.
 */
static int follow_redirect(struct session *session, const char *origin, bool negotiates,
                           struct mn_error *err) {
    char *url = mn_copy_text(session->reply.location);
    enum mn_scheme scheme = mn_url_split(url).scheme;
    bool is_same = strncmp(url, origin, strlen(origin)) == 0 && url[strlen(origin)] == '/';
    int code = scheme == MN_SCHEME_HTTPS || (scheme == MN_SCHEME_HTTP && !session->is_secure)
                   ? send_to(session, url, session->call->body, negotiates && is_same, err)
                   : mn_fail(err, MN_EIO, "the NameNode redirects to an address that is not %s",
                             session->is_secure ? "https" : "http");
    free(url);
    return code;
}

static int judge(const struct session *session, struct mn_error *err) {
    const struct mn_http_reply *reply = &session->reply;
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
    MN_TRY(send_to_namenode(session, origin, false, err));
    bool negotiates = session->reply.status == 401 && !session->token;
    if (negotiates) MN_TRY(send_to_namenode(session, origin, true, err));
    if (session->reply.status / 100 == 3 && session->reply.location)
        MN_TRY(follow_redirect(session, origin, negotiates, err));
    else if (session->call->body && session->reply.status / 100 == 2)
        return mn_fail(err, MN_EIO, "the server named no DataNode to take the data");
    return judge(session, err);
}

static int ask_any_node(struct session *session, struct mn_error *err) {
    MN_TRY(find_nodes(session, err));
    MN_TRY(find_token(session, err));
    const struct mn_sink *sink = session->call->sink;
    uint64_t offset = sink ? sink->offset : 0;
    for (size_t first = last_active, i = 0; i < session->node_count; i++) {
        size_t node = (first + i) % session->node_count;
        int code = ask_node(session, session->origins[node], err);
        /* Once bytes have come, the offset in the operation is out of date. */
        if (code == MN_ETIMEOUT && (!sink || sink->offset == offset)) continue;
        last_active = node;
        return code;
    }
    if (session->node_count > 1) mn_error_prefix(err, "no NameNode is active");
    return MN_ETIMEOUT;
}

int mn_namenode_ask(const struct mn_namenode_call *call, json_t **answer, struct mn_error *err) {
    struct session session = {.call = call};
    int code = ask_any_node(&session, err);
    if (answer) *answer = code == MN_OK ? json_loads(session.reply.body, 0, NULL) : NULL;
    for (size_t i = 0; i < session.node_count; i++) free(session.origins[i]);
    free(session.token);
    mn_http_reply_release(&session.reply);
    return code;
}
