#include "lib/transport/address.h"

#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/text.h"

int mn_address_parse(const char *text, struct mn_address *out, struct mn_error *err) {
    const char *colon = strrchr(text, ':'), *host = text;
    size_t length = colon ? (size_t)(colon - text) : 0;
    bool bracketed = length >= 2 && text[0] == '[' && text[length - 1] == ']';
    if (bracketed) host++, length -= 2;
    int64_t port;
    if (length == 0 || length >= sizeof out->host || (!bracketed && memchr(host, ':', length)) ||
        !mn_parse_integer(colon + 1, &port) || port < 0 || port > 65535)
        return mn_fail(err, MN_EINVAL, "\"%s\" is not HOST:PORT, as in 10.0.0.5:7400 or [::1]:0",
                       text);
    snprintf(out->host, sizeof out->host, "%.*s", (int)length, host);
    out->port = (int)port;
    return MN_OK;
}

struct mn_address_text mn_address_text(const struct mn_address *address) {
    struct mn_address_text out;
    snprintf(out.text, sizeof out.text, strchr(address->host, ':') ? "[%s]:%d" : "%s:%d",
             address->host, address->port);
    return out;
}

int mn_address_look_up(const struct mn_address *address, struct mn_socket_name *name,
                       struct mn_error *err) {
    char port[16];
    snprintf(port, sizeof port, "%d", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found;
    int code = getaddrinfo(address->host, port, &hints, &found);
    if (code != 0)
        return mn_fail(err, MN_EIO, "cannot resolve %s: %s", address->host, gai_strerror(code));
    const struct addrinfo *best = found;
    for (const struct addrinfo *each = found->ai_next; each; each = each->ai_next)
        if (each->ai_family == AF_INET && best->ai_family != AF_INET) best = each;
    memcpy(&name->storage, best->ai_addr, best->ai_addrlen);
    name->size = best->ai_addrlen;
    freeaddrinfo(found);
    return MN_OK;
}

static int set_host(struct mn_address *address, const struct mn_socket_name *name,
                    struct mn_error *err) {
    int code = getnameinfo((const struct sockaddr *)&name->storage, name->size, address->host,
                           sizeof address->host, NULL, 0, NI_NUMERICHOST);
    return code ? mn_fail(err, MN_EIO, "cannot print an address: %s", gai_strerror(code)) : MN_OK;
}

int mn_address_resolve(struct mn_address *address, struct mn_error *err) {
    struct mn_socket_name name;
    MN_TRY(mn_address_look_up(address, &name, err));
    return set_host(address, &name, err);
}

bool mn_address_is_any(const struct mn_address *address) {
    return strcmp(address->host, "0.0.0.0") == 0 || strcmp(address->host, "::") == 0;
}

int mn_address_facing(const struct mn_address *remote, struct mn_address *local,
                      struct mn_error *err) {
    struct mn_socket_name far, near = {.size = sizeof near.storage};
    MN_TRY(mn_address_look_up(remote, &far, err));
    int fd = socket(far.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool routed = fd >= 0 && connect(fd, (struct sockaddr *)&far.storage, far.size) == 0 &&
                  getsockname(fd, (struct sockaddr *)&near.storage, &near.size) == 0;
    int code =
        routed ? set_host(local, &near, err) : mn_fail_errno(err, "no route to %s", remote->host);
    if (fd >= 0) close(fd);
    return code;
}

void mn_address_of_this_host(struct mn_address *address) {
    if (gethostname(address->host, sizeof address->host) != 0)
        snprintf(address->host, sizeof address->host, "localhost");
}
