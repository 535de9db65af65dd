#include "scheduler/web/http.h"

#include <ctype.h>
#include <errno.h>
#include <microhttpd.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "lib/base/library.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"

enum {
    /* Well under the usual limit of 1,024 descriptors, which the cluster's nodes need too. */
    MAX_CONNECTIONS = 256,
    IDLE_S = 15,
    STREAM_BYTES = 64 << 10,
};

#define SYMBOLS(X)                                                                                 \
    X(MHD_start_daemon)                                                                            \
    X(MHD_stop_daemon)                                                                             \
    X(MHD_lookup_connection_value)                                                                 \
    X(MHD_create_response_from_buffer)                                                             \
    X(MHD_create_response_from_callback)                                                           \
    X(MHD_add_response_header)                                                                     \
    X(MHD_queue_response)                                                                          \
    X(MHD_destroy_response)

MN_LIBRARY(mhd, MN_MICROHTTPD_LIBRARY, SYMBOLS, NULL);

struct mn_http {
    int listener, stop_fd;
    mn_http_handler *handler;
    void *context;
    pthread_t starter;
    struct MHD_Daemon *daemon; /* which then owns the listener */
};

/* A page may load nothing from elsewhere, run no inline script, and sit in no frame; and nothing
 * here may be embedded by another site, cached, or named in a Referer. */
static const char *const safety_headers[][2] = {
    {"Content-Security-Policy",
     "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
     "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
    {"Cross-Origin-Resource-Policy", "same-origin"},
    {"Referrer-Policy", "no-referrer"},
    {"X-Content-Type-Options", "nosniff"},
    {"X-Frame-Options", "DENY"},
    {"Cache-Control", "no-store"},
};

const char *mn_http_header(const struct mn_http_request *request, const char *name) {
    return mhd.MHD_lookup_connection_value(request->connection, MHD_HEADER_KIND, name);
}

const char *mn_http_argument(const struct mn_http_request *request, const char *name) {
    return mhd.MHD_lookup_connection_value(request->connection, MHD_GET_ARGUMENT_KIND, name);
}

static ssize_t read_stream(void *context, uint64_t offset, char *buffer, size_t room) {
    const struct mn_http_stream *stream = context;
    ssize_t bytes = stream->read(stream->context, offset, buffer, room);
    return bytes > 0 ? bytes : MHD_CONTENT_READER_END_WITH_ERROR;
}

static void close_stream(void *context) {
    struct mn_http_stream *stream = context;
    stream->close(stream->context);
    free(stream);
}

static struct MHD_Response *make_response(const struct mn_http_reply *reply) {
    struct MHD_Response *response;
    if (reply->stream.read) {
        void *stream = mn_copy_bytes(&reply->stream, sizeof reply->stream);
        response = mhd.MHD_create_response_from_callback(reply->bytes, STREAM_BYTES, read_stream,
                                                         stream, close_stream);
        if (!response) close_stream(stream);
    } else {
        response = mhd.MHD_create_response_from_buffer(
            reply->bytes, reply->text ? reply->text : (void *)reply->constant,
            reply->text ? MHD_RESPMEM_MUST_FREE : MHD_RESPMEM_PERSISTENT);
        if (!response) free(reply->text);
    }
    return response;
}

/* Escaped as RFC 8187 has it, so that no name can end the header or add to it. */
static void name_attachment(struct MHD_Response *response, const char *name) {
    char value[1024] = "attachment; filename*=UTF-8''";
    for (size_t at = strlen(value); *name && at + 4 < sizeof value; name++) {
        unsigned char c = (unsigned char)*name;
        bool is_plain = (c < 0x80 && isalnum(c)) || strchr("._-", c);
        at += (size_t)snprintf(value + at, sizeof value - at, is_plain ? "%c" : "%%%02X", c);
    }
    mhd.MHD_add_response_header(response, "Content-Disposition", value);
}

static enum MHD_Result send_reply(struct MHD_Connection *connection,
                                  const struct mn_http_reply *reply) {
    struct MHD_Response *response = make_response(reply);
    if (!response) return MHD_NO;
    mhd.MHD_add_response_header(response, "Content-Type", reply->type);
    for (size_t i = 0; i < MN_COUNT(safety_headers); i++)
        mhd.MHD_add_response_header(response, safety_headers[i][0], safety_headers[i][1]);
    if (reply->status == MHD_HTTP_UNAUTHORIZED)
        mhd.MHD_add_response_header(response, "WWW-Authenticate", "Bearer");
    if (reply->allow) mhd.MHD_add_response_header(response, "Allow", reply->allow);
    if (reply->file_name) name_attachment(response, reply->file_name);
    enum MHD_Result result = mhd.MHD_queue_response(connection, reply->status, response);
    mhd.MHD_destroy_response(response);
    return result;
}

/* Called for the headers, for each piece of a body, and once more. An answer to the first call
 * would close the connection. No route reads a body. */
static enum MHD_Result serve(void *context, struct MHD_Connection *connection, const char *path,
                             const char *method, const char *version, const char *body,
                             size_t *body_bytes, void **has_begun) {
    (void)version, (void)body;
    struct mn_http *http = context;
    if (!*has_begun || *body_bytes > 0) {
        *has_begun = http;
        *body_bytes = 0;
        return MHD_YES;
    }
    struct mn_http_reply reply =
        http->handler(http->context, &(struct mn_http_request){method, path, connection});
    enum MHD_Result result = send_reply(connection, &reply);
    free(reply.file_name);
    return result;
}

static int start_daemon(struct mn_http *http, struct mn_error *err) {
    MN_TRY(mn_library_load(&mhd_library, err));
    http->daemon = mhd.MHD_start_daemon(
        MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, serve, http,
        MHD_OPTION_LISTEN_SOCKET, http->listener, MHD_OPTION_CONNECTION_LIMIT,
        (unsigned)MAX_CONNECTIONS, MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_S, MHD_OPTION_END);
    return http->daemon ? MN_OK : mn_fail(err, MN_EIO, "libmicrohttpd does not start");
}

static void *await_first_client(void *context) {
    struct mn_http *http = context;
    struct pollfd watched[] = {{http->listener, POLLIN, 0}, {http->stop_fd, POLLIN, 0}};
    while (poll(watched, MN_COUNT(watched), -1) < 0 && errno == EINTR) continue;
    struct mn_error err;
    if (!watched[1].revents && start_daemon(http, &err) != MN_OK)
        mn_log("there is no dashboard: %s", err.text);
    if (!http->daemon) close(http->listener);
    return NULL;
}

int mn_http_listen(struct mn_address *address, int *fd, struct mn_error *err) {
    MN_TRY(mn_address_resolve(address, err));
    struct mn_socket_name name;
    MN_TRY(mn_address_look_up(address, &name, err));
    struct sockaddr_in6 bound = {0}; /* an IPv4 address has its port in the same place */
    *fd = socket(name.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*fd >= 0 && setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(*fd, (struct sockaddr *)&name.storage, name.size) == 0 &&
        listen(*fd, MAX_CONNECTIONS) == 0 &&
        getsockname(*fd, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) == 0) {
        address->port = ntohs(bound.sin6_port);
        return MN_OK;
    }
    mn_error_set_errno(err, "cannot listen on %s", mn_address_text(address).text);
    if (*fd >= 0) close(*fd);
    return MN_EIO;
}

int mn_http_start(int fd, mn_http_handler *handler, void *context, struct mn_http **out,
                  struct mn_error *err) {
    struct mn_http *http = mn_alloc(1, sizeof *http);
    *http = (struct mn_http){fd, eventfd(0, EFD_CLOEXEC), handler, .context = context};
    if (http->stop_fd >= 0 && pthread_create(&http->starter, NULL, await_first_client, http) == 0) {
        *out = http;
        return MN_OK;
    }
    if (http->stop_fd >= 0) close(http->stop_fd);
    close(fd);
    free(http);
    return mn_fail(err, MN_EIO, "cannot start the dashboard's thread");
}

void mn_http_stop(struct mn_http *http) {
    if (!http) return;
    eventfd_write(http->stop_fd, 1);
    pthread_join(http->starter, NULL);
    if (http->daemon) mhd.MHD_stop_daemon(http->daemon);
    close(http->stop_fd);
    free(http);
}
