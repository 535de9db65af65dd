/* A web server on libmicrohttpd, which is loaded when the first client comes. One thread answers
 * every request in turn, and never waits for a client. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#include "lib/transport/address.h"

struct mn_http;

struct mn_http_request {
    const char *method, *path; /* with its escapes undone */
    void *connection;
};

/* Both give NULL if there is none. */
const char *mn_http_header(const struct mn_http_request *request, const char *name);
const char *mn_http_argument(const struct mn_http_request *request, const char *name);

/* A body that is made as the client takes it. `read` gives the bytes that it put, or -1 to break
 * the connection. */
struct mn_http_stream {
    void *context;
    ssize_t (*read)(void *context, uint64_t offset, char *buffer, size_t room);
    void (*close)(void *context);
};

/* The body is one of three. The server takes over `text`, `stream` and `file_name`. */
struct mn_http_reply {
    unsigned status;
    const char *type;
    uint64_t bytes;
    const char *constant;
    char *text;
    struct mn_http_stream stream;
    char *file_name;   /* to save it under, or NULL */
    const char *allow; /* the right method, with status 405 */
};

typedef struct mn_http_reply mn_http_handler(void *context, const struct mn_http_request *request);

/* Resolves `address`, and fills in the port that was taken. */
int mn_http_listen(struct mn_address *address, int *fd, struct mn_error *err);

/* Takes over `fd`, even on failure. */
int mn_http_start(int fd, mn_http_handler *handler, void *context, struct mn_http **out,
                  struct mn_error *err);

/* Waits for the request in hand, and closes every connection. Accepts NULL. */
void mn_http_stop(struct mn_http *http);
