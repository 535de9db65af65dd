#include "lib/transport/relay.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/base/memory.h"

enum { BUFFER_BYTES = 64 << 10 };

/* A socket, and what it has given that the other has yet to take. */
struct side {
    int fd;
    size_t start, end;
    char bytes[BUFFER_BYTES];
};

struct mn_relay {
    struct side sides[2];
};

struct mn_relay *mn_relay_new(int fd, int other_fd) {
    struct mn_relay *relay = mn_alloc(1, sizeof *relay);
    relay->sides[0].fd = fd;
    relay->sides[1].fd = other_fd;
    return relay;
}

void mn_relay_free(struct mn_relay *relay) {
    for (int side = 0; relay && side < 2; side++) {
        shutdown(relay->sides[side].fd, SHUT_RDWR); /* a forked child may hold the socket too */
        close(relay->sides[side].fd);
    }
    free(relay);
}

static bool is_empty(const struct side *side) {
    return side->start == side->end;
}

/* A socket is read only when its earlier bytes have gone, so its last words are passed on. */
static bool move(struct side *from, int to) {
    if (is_empty(from)) {
        ssize_t count = recv(from->fd, from->bytes, sizeof from->bytes, 0);
        if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
        from->start = 0;
        from->end = (size_t)count;
    }
    ssize_t count = send(to, from->bytes + from->start, from->end - from->start, MSG_NOSIGNAL);
    if (count < 0) return errno == EAGAIN || errno == EINTR;
    from->start += (size_t)count;
    return true;
}

bool mn_relay_pump(struct mn_relay *relay) {
    bool is_open = move(&relay->sides[0], relay->sides[1].fd);
    return move(&relay->sides[1], relay->sides[0].fd) && is_open;
}

int mn_relay_fd(const struct mn_relay *relay, int side) {
    return relay->sides[side].fd;
}

uint32_t mn_relay_events(const struct mn_relay *relay, int side) {
    return (is_empty(&relay->sides[side]) ? EPOLLIN : 0) |
           (is_empty(&relay->sides[!side]) ? 0 : EPOLLOUT);
}
