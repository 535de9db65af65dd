#include "proto/shortcuts.h"

#include <errno.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"

enum { MOST_HEADER_BYTES = 32768, MOST_READY = 64, RETRY_MS = 5000 };

struct line {
    uint64_t peer;     /* 0 until a caller has said who it is */
    int fd;            /* -1 after a vain call */
    int64_t called_ms; /* 0 if the peer has called us */
};

struct hello {
    uint64_t routing_id, secret;
};

struct mn_shortcuts {
    struct mn_shortcuts_config own;
    int epoll, listener;
    struct line *lines;
    size_t line_count;
    struct epoll_event ready[MOST_READY];
    int ready_count;
    uint8_t header[MOST_HEADER_BYTES];
};

struct mn_shortcuts *mn_shortcuts_new(struct mn_shortcuts_config config) {
    struct mn_shortcuts *shortcuts = mn_alloc(1, sizeof *shortcuts);
    shortcuts->own = config;
    shortcuts->epoll = shortcuts->listener = -1;
    return shortcuts;
}

static void close_if_open(int fd) {
    if (fd >= 0) close(fd);
}

void mn_shortcuts_free(struct mn_shortcuts *shortcuts) {
    if (!shortcuts) return;
    for (size_t i = 0; i < shortcuts->line_count; i++) close_if_open(shortcuts->lines[i].fd);
    close_if_open(shortcuts->listener);
    close_if_open(shortcuts->epoll);
    free(shortcuts->lines);
    free(shortcuts);
}

static socklen_t name_for(uint64_t server, struct sockaddr_un *name) {
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    int size =
        snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "monsoon-%016" PRIx64, server);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)size);
}

static int open_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static bool watch(struct mn_shortcuts *shortcuts, int fd) {
    if (shortcuts->epoll < 0) shortcuts->epoll = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event wanted = {EPOLLIN, {.fd = fd}};
    return epoll_ctl(shortcuts->epoll, EPOLL_CTL_ADD, fd, &wanted) == 0;
}

/* A forked child may hold the socket too, so closing alone would not end the watch. */
static void hang_up(struct mn_shortcuts *shortcuts, struct line *line) {
    if (line->fd >= 0) epoll_ctl(shortcuts->epoll, EPOLL_CTL_DEL, line->fd, NULL);
    close_if_open(line->fd);
    *line = shortcuts->lines[--shortcuts->line_count];
}

static bool is_same_user(int fd) {
    struct ucred peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           peer.uid == geteuid();
}

void mn_shortcuts_listen(struct mn_shortcuts *shortcuts) {
    struct sockaddr_un name;
    socklen_t size = name_for(shortcuts->own.id, &name);
    int fd = open_socket();
    if (fd >= 0 && bind(fd, (struct sockaddr *)&name, size) == 0 &&
        listen(fd, MN_MAX_WORKERS) == 0 && watch(shortcuts, fd))
        shortcuts->listener = fd;
    else
        close_if_open(fd);
}

static struct line *call(struct mn_shortcuts *shortcuts, uint64_t server) {
    struct sockaddr_un name;
    socklen_t size = name_for(server, &name);
    struct hello hello = {shortcuts->own.id ^ shortcuts->own.routing_mask, shortcuts->own.secret};
    int fd = open_socket();
    if (fd >= 0 && !(connect(fd, (struct sockaddr *)&name, size) == 0 && is_same_user(fd) &&
                     send(fd, &hello, sizeof hello, MSG_NOSIGNAL) > 0 && watch(shortcuts, fd))) {
        close(fd);
        fd = -1;
    }
    MN_APPEND(shortcuts->lines, shortcuts->line_count, (struct line){server, fd, mn_now_ms()});
    return &shortcuts->lines[shortcuts->line_count - 1];
}

static struct line *line_to(const struct mn_shortcuts *shortcuts, uint64_t peer) {
    for (size_t i = 0; i < shortcuts->line_count; i++)
        if (shortcuts->lines[i].peer == peer) return &shortcuts->lines[i];
    return NULL;
}

bool mn_shortcuts_send(struct mn_shortcuts *shortcuts, const struct mn_letter *letter) {
    /* What is asked the usual way may get an answer with values, which needs that link. */
    bool may_go = !letter->address || letter->is_near;
    if (!may_go || letter->payload_bytes || letter->header_bytes > MOST_HEADER_BYTES) return false;
    struct line *line = line_to(shortcuts, letter->to);
    if (line && line->fd < 0 && mn_now_ms() > line->called_ms + RETRY_MS) {
        hang_up(shortcuts, line);
        line = NULL;
    }
    if (!line && letter->is_near) line = call(shortcuts, letter->to);
    return line && line->fd >= 0 &&
           send(line->fd, letter->header, letter->header_bytes, MSG_NOSIGNAL) > 0;
}

int mn_shortcuts_fd(const struct mn_shortcuts *shortcuts) {
    return shortcuts->epoll;
}

void mn_shortcuts_survey(struct mn_shortcuts *shortcuts) {
    shortcuts->ready_count = epoll_wait(shortcuts->epoll, shortcuts->ready, MOST_READY, 0);
}

static void answer_call(struct mn_shortcuts *shortcuts) {
    int fd = accept4(shortcuts->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0 && is_same_user(fd) && watch(shortcuts, fd)) {
        MN_APPEND(shortcuts->lines, shortcuts->line_count, (struct line){.fd = fd});
    } else if (fd >= 0) {
        close(fd);
    } else if (errno == EMFILE || errno == ENFILE) { /* it would stay readable for ever */
        close(shortcuts->listener);
        shortcuts->listener = -1;
    }
}

/* A peer that calls again has hung up before, and its old line will say so. */
static bool take_hello(struct mn_shortcuts *shortcuts, struct line *line, size_t size) {
    struct hello hello;
    memcpy(&hello, shortcuts->header, sizeof hello);
    line->peer = hello.routing_id ^ shortcuts->own.routing_mask;
    return size == sizeof hello && line->peer > MN_SCHEDULER &&
           sodium_memcmp(&hello.secret, &shortcuts->own.secret, sizeof hello.secret) == 0;
}

static bool read_line(struct mn_shortcuts *shortcuts, struct line *line,
                      struct mn_near_header *header) {
    ssize_t size = recv(line->fd, shortcuts->header, sizeof shortcuts->header, 0);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (size > 0 && line->peer) {
        *header = (struct mn_near_header){line->peer, shortcuts->header, (size_t)size};
        return true;
    }
    if (size > 0 && take_hello(shortcuts, line, (size_t)size)) return false;
    /* What a server has dropped is sent again the usual way, in case it would drop that too. */
    struct line vain = {line->peer, -1, mn_now_ms()};
    bool is_ours = line->called_ms != 0;
    hang_up(shortcuts, line);
    if (is_ours) MN_APPEND(shortcuts->lines, shortcuts->line_count, vain);
    return false;
}

bool mn_shortcuts_receive(struct mn_shortcuts *shortcuts, struct mn_near_header *header) {
    while (shortcuts->ready_count > 0) {
        int fd = shortcuts->ready[--shortcuts->ready_count].data.fd;
        size_t i = 0;
        while (i < shortcuts->line_count && shortcuts->lines[i].fd != fd) i++;
        if (fd == shortcuts->listener)
            answer_call(shortcuts);
        else if (i < shortcuts->line_count && read_line(shortcuts, &shortcuts->lines[i], header))
            return true;
    }
    return false;
}
