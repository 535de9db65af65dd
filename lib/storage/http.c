#include "lib/storage/http.h"

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/library.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/settings.h"
#include "lib/storage/url.h"

enum {
    DEFAULT_TIMEOUT_S = 30,
    LONGEST_CONNECT_S = 10,
    LONGEST_ANSWER_S = 3600, /* of one that is no file's contents, however it trickles */
    LONGEST_RETRY_AFTER_S = 300,
    MOST_REDIRECTS = 10,
    LARGEST_REPLY_BYTES = 256 << 20, /* an old NameNode lists a folder in one */
    BUFFER_BYTES = 256 << 10,
};

#define SYMBOLS(X)                                                                                 \
    X(curl_global_init)                                                                            \
    X(curl_easy_init)                                                                              \
    X(curl_easy_reset)                                                                             \
    X(curl_easy_setopt)                                                                            \
    X(curl_easy_perform)                                                                           \
    X(curl_easy_getinfo)                                                                           \
    X(curl_easy_strerror)                                                                          \
    X(curl_easy_cleanup)                                                                           \
    X(curl_slist_append)                                                                           \
    X(curl_slist_free_all)                                                                         \
    X(curl_getdate)

static bool start_curl(void);
MN_LIBRARY(loaded, MN_CURL_LIBRARY, SYMBOLS, start_curl);
static pthread_key_t handle_key;

static bool start_curl(void) {
    return loaded.curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK &&
           pthread_key_create(&handle_key, loaded.curl_easy_cleanup) == 0;
}

static int take_handle(CURL **handle, struct mn_error *err) {
    MN_TRY(mn_library_load(&loaded_library, err));
    if (!(*handle = pthread_getspecific(handle_key)))
        pthread_setspecific(handle_key, *handle = loaded.curl_easy_init());
    return *handle ? MN_OK : mn_fail(err, MN_ENOMEM, "out of memory for a connection");
}

struct exchange {
    const struct mn_http_call *request;
    struct mn_http_response *reply;
    struct mn_error *err;
    int code; /* of a callback that stopped the transfer */
    bool has_body_begun;
    uint64_t sent_bytes, unwanted_bytes;
    int64_t timeout_s, moved_ms; /* the latter is when `moved_bytes` last changed */
    curl_off_t moved_bytes;
    char why[CURL_ERROR_SIZE];
};

void mn_http_response_release(struct mn_http_response *reply) {
    char *texts[] = {reply->etag,        reply->last_modified, reply->date,  reply->location,
                     reply->type,        reply->length,        reply->range, reply->region,
                     reply->retry_after, reply->body,          reply->url};
    for (size_t i = 0; i < MN_COUNT(texts); i++) free(texts[i]);
    *reply = (struct mn_http_response){0};
}

static size_t on_header(char *data, size_t one, size_t bytes, void *context) {
    (void)one;
    struct mn_http_response *reply = ((struct exchange *)context)->reply;
    char *line = mn_format("%.*s", (int)bytes, data);
    for (size_t end = strlen(line); end && strchr(" \t\r\n", line[end - 1]);) line[--end] = '\0';
    if (strncmp(line, "HTTP/", 5) == 0) {
        mn_http_response_release(reply);
        reply->status = strtol(line + strcspn(line, " "), NULL, 10);
    }
    const struct {
        const char *name;
        char **value;
    } kept[] = {{"ETag:", &reply->etag},
                {"Last-Modified:", &reply->last_modified},
                {"Date:", &reply->date},
                {"Location:", &reply->location},
                {"Content-Type:", &reply->type},
                {"Content-Length:", &reply->length},
                {"Content-Range:", &reply->range},
                {"x-amz-bucket-region:", &reply->region},
                {"Retry-After:", &reply->retry_after}};
    for (size_t i = 0; i < MN_COUNT(kept); i++) {
        size_t length = strlen(kept[i].name);
        if (*kept[i].value || strncasecmp(line, kept[i].name, length) != 0) continue;
        *kept[i].value = mn_copy_text(line + length + strspn(line + length, " \t"));
    }
    free(line);
    return bytes;
}

uint64_t mn_http_object_bytes(const struct mn_http_response *reply) {
    const char *slash = reply->range ? strchr(reply->range, '/') : NULL;
    const char *text = slash ? slash + 1 : reply->status == 206 ? NULL : reply->length;
    int64_t bytes;
    return text && mn_parse_integer(text, &bytes) && bytes >= 0 ? (uint64_t)bytes
                                                                : MN_UNKNOWN_BYTES;
}

char *mn_http_version(const struct mn_http_response *reply) {
    if (reply->etag) return mn_copy_text(reply->etag);
    if (!reply->last_modified) return NULL;
    /* A date counts whole seconds, so a file that was just written can change and keep it. */
    time_t now = reply->date ? loaded.curl_getdate(reply->date, NULL) : time(NULL);
    return now > loaded.curl_getdate(reply->last_modified, NULL)
               ? mn_copy_text(reply->last_modified)
               : NULL;
}

static bool is_success(long status) {
    return status >= 200 && status < 300;
}

static bool is_same_version(const struct mn_http_response *reply, const char *version) {
    return !version || (!reply->etag && !reply->last_modified) ||
           (reply->etag && strcmp(reply->etag, version) == 0) ||
           (reply->last_modified && strcmp(reply->last_modified, version) == 0);
}

/* A server may ignore the range, or start earlier than it was asked to. */
static int line_up(struct exchange *exchange) {
    const struct mn_http_response *reply = exchange->reply;
    const struct mn_download *sink = exchange->request->sink;
    uint64_t bytes = mn_http_object_bytes(reply), start = 0;
    if (!is_same_version(reply, sink->object->version) ||
        (bytes != sink->object->bytes && MN_MAX(bytes, sink->object->bytes) != MN_UNKNOWN_BYTES))
        return mn_fail_changed(exchange->err);
    if (reply->status == 206 && (!reply->range || strncmp(reply->range, "bytes ", 6) != 0 ||
                                 (start = strtoull(reply->range + 6, NULL, 10)) > sink->offset))
        return mn_fail(exchange->err, MN_EIO, "the server sent another range than was asked for");
    exchange->unwanted_bytes = sink->offset - start;
    return MN_OK;
}

static int keep_body(struct mn_http_response *reply, const char *data, size_t bytes,
                     struct mn_error *err) {
    size_t total = reply->body_bytes + bytes;
    char *grown =
        total <= LARGEST_REPLY_BYTES ? realloc(reply->body, mn_room_for(total + 1)) : NULL;
    if (!grown) return mn_fail(err, MN_EIO, "the server's answer is too long");
    memcpy(grown + reply->body_bytes, data, bytes);
    grown[total] = '\0';
    reply->body = grown;
    reply->body_bytes = total;
    return MN_OK;
}

static int take_body(struct exchange *exchange, const char *data, size_t bytes) {
    const struct mn_http_call *request = exchange->request;
    if (!request->sink || !is_success(exchange->reply->status))
        return keep_body(exchange->reply, data, bytes, exchange->err);
    if (!exchange->has_body_begun && request->asks_range) MN_TRY(line_up(exchange));
    exchange->has_body_begun = true;
    size_t skipped = MN_MIN(bytes, exchange->unwanted_bytes);
    exchange->unwanted_bytes -= skipped;
    return mn_download_write(request->sink, data + skipped, bytes - skipped, exchange->err);
}

static size_t on_body(char *data, size_t one, size_t bytes, void *context) {
    (void)one;
    struct exchange *exchange = context;
    if (exchange->request->wants_no_body) return 0;
    exchange->code = take_body(exchange, data, bytes);
    return exchange->code == MN_OK ? bytes : 0;
}

static size_t on_room(char *room, size_t one, size_t bytes, void *context) {
    (void)one;
    struct exchange *exchange = context;
    const struct mn_upload *body = exchange->request->body;
    uint64_t offset = body->offset + exchange->sent_bytes;
    ssize_t got = (ssize_t)MN_MIN(bytes, body->bytes - exchange->sent_bytes);
    if (!got) return 0;
    if (body->text)
        memcpy(room, body->text + offset, (size_t)got);
    else if ((got = pread(body->fd, room, (size_t)got, (off_t)offset)) <= 0)
        exchange->code =
            got ? mn_fail_errno(exchange->err, "reading failed") : mn_fail_changed(exchange->err);
    if (got <= 0) return CURL_READFUNC_ABORT;
    exchange->sent_bytes += (uint64_t)got;
    return (size_t)got;
}

/* Any byte is a sign of life. S3 sends only a blank every few seconds while it joins an upload's
 * parts, which is less than the lowest speed that libcurl can be told to accept. */
static int on_progress(void *context, curl_off_t receiving, curl_off_t received, curl_off_t sending,
                       curl_off_t sent) {
    (void)receiving, (void)sending;
    struct exchange *exchange = context;
    if (received + sent != exchange->moved_bytes) exchange->moved_ms = mn_now_ms();
    exchange->moved_bytes = received + sent;
    if (mn_now_ms() - exchange->moved_ms <= exchange->timeout_s * 1000) return 0;
    exchange->code = mn_fail(exchange->err, MN_ETIMEOUT, "the server was silent for %" PRId64 " s",
                             exchange->timeout_s);
    return 1;
}

static int on_rewind(void *context, curl_off_t offset, int origin) {
    if (origin != SEEK_SET) return CURL_SEEKFUNC_CANTSEEK;
    ((struct exchange *)context)->sent_bytes = (uint64_t)offset;
    return CURL_SEEKFUNC_OK;
}

/* A task's command must not inherit a connection that we have authenticated. */
static int on_socket(void *context, curl_socket_t fd, curlsocktype purpose) {
    (void)context, (void)purpose;
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return CURL_SOCKOPT_OK;
}

#define SET(option, value) loaded.curl_easy_setopt(handle, CURLOPT_##option, value)

static void set_transfer(CURL *handle, struct exchange *exchange) {
    const struct mn_http_call *request = exchange->request;
    SET(URL, request->url);
    SET(PATH_AS_IS, request->is_web ? 0L : 1L);
    SET(USERAGENT, "monsoon/" MN_VERSION);
    SET(NOSIGNAL, 1L);
    SET(ERRORBUFFER, exchange->why);
    SET(CONNECTTIMEOUT, (long)MN_MIN(exchange->timeout_s, LONGEST_CONNECT_S));
    if (!request->sink && (!request->body || request->body->text))
        SET(TIMEOUT, (long)MN_MAX(exchange->timeout_s, LONGEST_ANSWER_S));
    SET(TCP_KEEPALIVE, 1L);
    SET(NOPROGRESS, 0L);
    SET(XFERINFOFUNCTION, on_progress);
    SET(XFERINFODATA, exchange);
    SET(BUFFERSIZE, (long)BUFFER_BYTES);
    SET(SOCKOPTFUNCTION, on_socket);
    SET(HEADERFUNCTION, on_header);
    SET(HEADERDATA, exchange);
    SET(WRITEFUNCTION, on_body);
    SET(WRITEDATA, exchange);
    SET(NOBODY, strcmp(request->method, "HEAD") == 0 ? 1L : 0L);
    SET(CUSTOMREQUEST, request->method);
    if (request->form) SET(POSTFIELDS, request->form);
    if (!request->body) return;
    SET(UPLOAD, 1L);
    SET(INFILESIZE_LARGE, (curl_off_t)request->body->bytes);
    SET(READFUNCTION, on_room);
    SET(READDATA, exchange);
    SET(SEEKFUNCTION, on_rewind);
    SET(SEEKDATA, exchange);
}

/* The libcurl in a tarball or wheel was built for Debian, whose list of authorities other systems
 * keep elsewhere. NULL leaves the choice to libcurl. */
static const char *find_system_authorities(void) {
    static const char *const others[] = {"/etc/pki/tls/certs/ca-bundle.crt",
                                         "/etc/ssl/ca-bundle.pem"};
    if (access("/etc/ssl/certs/ca-certificates.crt", F_OK) == 0) return NULL;
    for (size_t i = 0; i < MN_COUNT(others); i++)
        if (access(others[i], R_OK) == 0) return others[i];
    return NULL;
}

static void set_trust(CURL *handle, const struct mn_http_call *request) {
    bool is_secure = mn_url_split(request->url).scheme == MN_SCHEME_HTTPS;
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    SET(PROTOCOLS_STR, is_secure ? "https" : "http,https");
#else
    SET(PROTOCOLS, (long)(CURLPROTO_HTTPS | (is_secure ? 0 : CURLPROTO_HTTP)));
#endif
    const char *authorities = request->authority_file;
    if (!authorities) authorities = mn_setting("SSL_CERT_FILE");
    if (!authorities) authorities = find_system_authorities();
    if (authorities) SET(CAINFO, authorities);
    if (request->is_web) {
        /* After some redirects libcurl would go on with a GET, and lose the upload. */
        SET(FOLLOWLOCATION, request->body ? 0L : 1L);
        SET(MAXREDIRS, (long)MOST_REDIRECTS);
        SET(NETRC, (long)CURL_NETRC_OPTIONAL);
    }
    if (request->negotiates) {
        SET(HTTPAUTH, CURLAUTH_NEGOTIATE);
        SET(USERPWD, ":");
    }
    if (request->key_id) {
        SET(AWS_SIGV4, request->signing_scope);
        SET(USERNAME, request->key_id);
        SET(PASSWORD, request->secret_key);
    }
}

static struct curl_slist *list_headers(const struct mn_http_call *request) {
    struct curl_slist *list = NULL;
    for (size_t i = 0; i < MN_HTTP_MOST_HEADERS; i++)
        if (request->headers[i]) list = loaded.curl_slist_append(list, request->headers[i]);
    if (request->asks_range && request->sink->offset) {
        char *range = mn_format("Range: bytes=%" PRIu64 "-", request->sink->offset);
        list = loaded.curl_slist_append(list, range);
        free(range);
    }
    return list;
}

static int judge_transfer(const struct exchange *exchange, CURLcode result) {
    if (exchange->code != MN_OK) return exchange->code;
    const char *why = *exchange->why ? exchange->why : loaded.curl_easy_strerror(result);
    if (result == CURLE_WRITE_ERROR && exchange->request->wants_no_body) return MN_OK;
    switch (result) {
    case CURLE_OK: return MN_OK;
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM: return mn_fail(exchange->err, MN_ETIMEOUT, "%s", why);
    case CURLE_PEER_FAILED_VERIFICATION:
        return mn_fail(exchange->err, MN_EIO, "%s; SSL_CERT_FILE names the certificates to trust",
                       why);
    case CURLE_UNSUPPORTED_PROTOCOL:
        return mn_fail(exchange->err, MN_EIO,
                       "the server led to a protocol that is not allowed: %s", why);
    default: return mn_fail(exchange->err, MN_EIO, "%s", why);
    }
}

int mn_http_exchange(const struct mn_http_call *request, struct mn_http_response *reply,
                     struct mn_error *err) {
    CURL *handle;
    int64_t timeout_s = DEFAULT_TIMEOUT_S;
    mn_http_response_release(reply);
    MN_TRY(mn_setting_integer("MONSOON_STORE_TIMEOUT", 1, 86400, &timeout_s, err));
    MN_TRY(take_handle(&handle, err));
    struct exchange exchange = {.request = request,
                                .reply = reply,
                                .err = err,
                                .timeout_s = timeout_s,
                                .moved_ms = mn_now_ms()};
    struct curl_slist *headers = list_headers(request);
    SET(HTTPHEADER, headers);
    set_transfer(handle, &exchange);
    set_trust(handle, request);
    int code = judge_transfer(&exchange, loaded.curl_easy_perform(handle));
    const char *last_url = NULL;
    loaded.curl_easy_getinfo(handle, CURLINFO_EFFECTIVE_URL, &last_url);
    reply->url = mn_copy_text(last_url ? last_url : request->url);
    loaded.curl_easy_reset(handle);
    loaded.curl_slist_free_all(headers);
    if (!reply->body) reply->body = mn_copy_text("");
    return code;
}

/* Retry-After is a number of seconds, or a date by the server's clock. */
static int64_t read_retry_after_s(const struct mn_http_response *reply) {
    int64_t seconds;
    if (!reply->retry_after) return 0;
    if (mn_parse_integer(reply->retry_after, &seconds)) return MN_MAX(seconds, 0);
    time_t now = reply->date ? loaded.curl_getdate(reply->date, NULL) : -1;
    return MN_MAX(loaded.curl_getdate(reply->retry_after, NULL) - (now < 0 ? time(NULL) : now), 0);
}

static const char *explain_status(long status) {
    switch (status) {
    case 401: return "it needs credentials";
    case 403: return "access is denied";
    case 404:
    case 410: return "it does not exist";
    case 405:
    case 501: return "the server does not allow this";
    default: return status >= 500 ? "the server failed" : "the server refused";
    }
}

int mn_http_judge(const struct mn_http_response *reply, const char *detail, struct mn_error *err) {
    long status = reply->status;
    if (is_success(status)) return MN_OK;
    bool may_pass =
        status == 408 || status == 429 || status == 500 || (status > 501 && status < 505);
    int code = may_pass ? MN_ETIMEOUT : MN_EIO;
    if (status == 404 || status == 410) code = MN_STORE_MISSING;
    if (status == 403) code = MN_STORE_DENIED;
    mn_error_set(err, code, "%s (HTTP %ld)", detail ? detail : explain_status(status), status);
    int64_t pause_s = may_pass ? read_retry_after_s(reply) : 0;
    if (pause_s > LONGEST_RETRY_AFTER_S)
        return mn_fail(err, MN_EIO, "%s, and asks to be left alone for %" PRId64 " s", err->text,
                       pause_s);
    if (pause_s) mn_retry_not_before(mn_now_ms() + pause_s * 1000);
    return code;
}
