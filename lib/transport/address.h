/* HOST:PORT addresses. An IPv6 host stands in brackets. Names are resolved here, since ZeroMQ
 * cannot bind to one. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

#include "lib/base/error.h"

struct mn_address {
    char host[256];
    int port; /* 0: any free one */
};

struct mn_address_text {
    char text[272];
};

int mn_address_parse(const char *text, struct mn_address *out, struct mn_error *err);
struct mn_address_text mn_address_text(const struct mn_address *address);

struct mn_socket_name {
    struct sockaddr_storage storage;
    socklen_t size;
};

/* Both prefer IPv4. The second replaces the host with its number. */
int mn_address_look_up(const struct mn_address *address, struct mn_socket_name *name,
                       struct mn_error *err);
int mn_address_resolve(struct mn_address *address, struct mn_error *err);

/* Whether a resolved address means every interface. */
bool mn_address_is_any(const struct mn_address *address);

/* Sets `local->host` to the number of the interface that reaches `remote`. Sends nothing. */
int mn_address_facing(const struct mn_address *remote, struct mn_address *local,
                      struct mn_error *err);

/* Sets `address->host` to this machine's name. */
void mn_address_of_this_host(struct mn_address *address);
