#include "lib/transport/connections.h"

#include <errno.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/un.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

enum { MOST_READY = 64, TIDY_MS = 1000, NEAR_RETRY_MS = 5000, ADMISSION_MS = 30000 };
/* A frozen server may never read again, and nobody says when it has been given up. */
enum { STALLED_MS = 30000 };

/* A line, or a listener, or the memory of a vain call. */
struct connection {
    int fd;
    struct mn_line *line;
    uint64_t peer; /* 0 until a caller has said who it is */
    int64_t since_ms, wrote_ms;
    bool is_near, is_answered, is_ready, awaits_room, is_backed_up;
};

struct mn_connections {
    struct mn_connections_config own;
    uint64_t host;
    int epoll;
    struct connection near_listener, far_listener;
    bool is_deaf; /* for want of descriptors, until the next tidying */
    struct connection **all;
    size_t count, backed_up_count;
    /* To be read in turn: the first `surveyed_count` before the next survey, and the rest after. */
    struct connection **ready;
    size_t ready_count, surveyed_count;
    int64_t tidy_at_ms;
};

struct mn_connections *mn_connections_new(struct mn_connections_config config) {
    struct mn_connections *connections = mn_alloc(1, sizeof *connections);
    *connections = (struct mn_connections){config, mn_line_host(), .epoll = -1,
                                           .near_listener = {.fd = -1, .is_near = true},
                                           .far_listener = {.fd = -1}};
    return connections;
}

static void close_if_open(int fd) {
    if (fd >= 0) close(fd);
}

void mn_connections_free(struct mn_connections *connections) {
    if (!connections) return;
    for (size_t i = 0; i < connections->count; i++) {
        mn_line_free(connections->all[i]->line);
        free(connections->all[i]);
    }
    close_if_open(connections->near_listener.fd);
    close_if_open(connections->far_listener.fd);
    close_if_open(connections->epoll);
    free(connections->all);
    free(connections->ready);
    free(connections);
}

static bool watch(struct mn_connections *connections, int change, struct connection *connection,
                  uint32_t events) {
    if (connections->epoll < 0) connections->epoll = epoll_create1(EPOLL_CLOEXEC);
    return epoll_ctl(connections->epoll, change, connection->fd,
                     &(struct epoll_event){events, {connection}}) == 0;
}

/* Keeps the order. Returns where it was. */
static size_t remove_from(struct connection **all, size_t *count,
                          const struct connection *connection) {
    size_t place = 0;
    while (all[place] != connection) place++;
    for (size_t i = place + 1; i < *count; i++) all[i - 1] = all[i];
    --*count;
    return place;
}

static void leave_ready(struct mn_connections *connections, struct connection *connection) {
    if (connection->is_ready && remove_from(connections->ready, &connections->ready_count,
                                            connection) < connections->surveyed_count)
        connections->surveyed_count--;
    connection->is_ready = false;
}

static void join_ready(struct mn_connections *connections, struct connection *connection) {
    if (!connection->is_ready) MN_APPEND(connections->ready, connections->ready_count, connection);
    connection->is_ready = true;
}

static void forget(struct mn_connections *connections, struct connection *connection) {
    remove_from(connections->all, &connections->count, connection);
    free(connection);
}

static void hang_up(struct mn_connections *connections, struct connection *connection) {
    /* A forked child may hold the socket too, so closing alone would not end the watch. */
    watch(connections, EPOLL_CTL_DEL, connection, 0);
    leave_ready(connections, connection);
    connections->backed_up_count -= connection->is_backed_up;
    mn_line_free(connection->line);
    /* What a near server has dropped is sent again over TCP, in case it would drop that too. */
    if (connection->is_near && !connection->is_answered)
        *connection = (struct connection){-1, NULL, connection->peer, mn_now_ms(), .is_near = true};
    else
        forget(connections, connection);
}

/* Returns false if it had to hang up. */
static bool write_out(struct mn_connections *connections, struct connection *connection) {
    if (!mn_line_write(connection->line)) {
        hang_up(connections, connection);
        return false;
    }
    connections->backed_up_count -= connection->is_backed_up;
    connection->is_backed_up = mn_line_has_unwritten(connection->line);
    connections->backed_up_count += connection->is_backed_up;
    if (connection->is_backed_up) connection->wrote_ms = mn_now_ms();
    if (connection->awaits_room == mn_line_awaits_room(connection->line)) return true;
    connection->awaits_room = !connection->awaits_room;
    watch(connections, EPOLL_CTL_MOD, connection,
          connection->awaits_room ? EPOLLIN | EPOLLOUT : EPOLLIN);
    return true;
}

static void turn_on(int fd, int level, int option) {
    setsockopt(fd, level, option, &(int){1}, sizeof(int));
}

/* Takes over the socket. The connection has no line if that is -1, or of no use. */
static struct connection *plug_in(struct mn_connections *connections, struct connection contents) {
    struct connection *connection = mn_copy_bytes(&contents, sizeof contents);
    MN_APPEND(connections->all, connections->count, connection);
    connection->since_ms = mn_now_ms();
    struct ucred other;
    bool is_stranger =
        connection->is_near && (getsockopt(connection->fd, SOL_SOCKET, SO_PEERCRED, &other,
                                           &(socklen_t){sizeof other}) != 0 ||
                                other.uid != geteuid());
    if (connection->fd < 0 || is_stranger ||
        !watch(connections, EPOLL_CTL_ADD, connection, EPOLLIN)) {
        close_if_open(connection->fd);
        return connection;
    }
    if (connection->is_near) {
        /* The system cuts this down to its limit. */
        setsockopt(connection->fd, SOL_SOCKET, SO_SNDBUF, &(int){MN_IN_FLIGHT_BYTES}, sizeof(int));
    } else {
        turn_on(connection->fd, IPPROTO_TCP, TCP_NODELAY);
        turn_on(connection->fd, SOL_SOCKET,
                SO_KEEPALIVE); /* nothing else tells of a vanished host */
    }
    const struct mn_connections_config *own = &connections->own;
    uint64_t host = connection->is_near ? connections->host : 0;
    connection->line =
        connection->is_answered
            ? mn_line_answer(connection->fd, own->cluster, own->id, host)
            : mn_line_call(connection->fd, mn_line_pass_for(own->cluster, connection->peer, host),
                           own->id ^ own->routing_mask);
    return connection;
}

static struct mn_socket_name near_name(const struct mn_connections *connections, uint64_t server) {
    struct mn_socket_name name = {.storage.ss_family = AF_UNIX};
    char *path = ((struct sockaddr_un *)&name.storage)->sun_path;
    int size = snprintf(path + 1, 32, "monsoon-%016" PRIx64, server ^ connections->host);
    name.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)size);
    return name;
}

static int open_socket(const struct mn_socket_name *name) {
    return socket(name->storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static bool start_listener(struct mn_connections *connections, struct connection *listener,
                           struct mn_socket_name *name) {
    int fd = listener->fd = open_socket(name);
    if (fd < 0) return false;
    turn_on(fd, SOL_SOCKET, SO_REUSEADDR);
    if (name->storage.ss_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    return bind(fd, (struct sockaddr *)&name->storage, name->size) == 0 &&
           getsockname(fd, (struct sockaddr *)&name->storage, &name->size) == 0 &&
           listen(fd, MN_MAX_WORKERS) == 0 && watch(connections, EPOLL_CTL_ADD, listener, EPOLLIN);
}

void mn_connections_listen_near(struct mn_connections *connections) {
    struct mn_socket_name name = near_name(connections, connections->own.id);
    if (start_listener(connections, &connections->near_listener, &name)) return;
    close_if_open(connections->near_listener.fd);
    connections->near_listener.fd = -1;
}

int mn_connections_listen_far(struct mn_connections *connections, struct mn_address *address,
                              struct mn_error *err) {
    struct mn_socket_name name;
    MN_TRY(mn_address_look_up(address, &name, err));
    if (!start_listener(connections, &connections->far_listener, &name))
        return mn_fail_errno(err, "cannot listen on %s", mn_address_text(address).text);
    address->port =
        ntohs(name.storage.ss_family == AF_INET6 ? ((struct sockaddr_in6 *)&name.storage)->sin6_port
                                                 : ((struct sockaddr_in *)&name.storage)->sin_port);
    return MN_OK;
}

static struct connection *call(struct mn_connections *connections, uint64_t server,
                               struct mn_socket_name name) {
    int fd = open_socket(&name);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&name.storage, name.size) != 0 &&
        errno != EINPROGRESS) {
        close(fd);
        fd = -1;
    }
    return plug_in(connections, (struct connection){fd, .peer = server,
                                                    .is_near = name.storage.ss_family == AF_UNIX});
}

static struct connection *find(const struct mn_connections *connections, struct connection like) {
    for (size_t i = 0; i < connections->count; i++) {
        struct connection *connection = connections->all[i];
        if (connection->peer == like.peer && connection->is_near == like.is_near &&
            connection->is_answered == like.is_answered)
            return connection;
    }
    return NULL;
}

static void put(struct mn_connections *connections, struct connection *connection,
                struct mn_packet *packet) {
    mn_line_queue(connection->line, packet);
    if (!connection->awaits_room) write_out(connections, connection);
}

bool mn_connections_send(struct mn_connections *connections, struct mn_packet *packet) {
    if (packet->to <= MN_SCHEDULER) return false;
    struct connection wanted = {
        .peer = packet->to, .is_near = true, .is_answered = !packet->address};
    struct connection *connection = find(connections, wanted);
    if (!connection && packet->is_near)
        connection = call(connections, packet->to, near_name(connections, packet->to));
    wanted.is_near = false;
    if (!connection && wanted.is_answered) connection = find(connections, wanted);
    if (!connection || !connection->line) return false;
    put(connections, connection, packet);
    return true;
}

void mn_connections_send_far(struct mn_connections *connections, const struct mn_address *address,
                             struct mn_packet *packet) {
    struct connection *connection = find(connections, (struct connection){.peer = packet->to});
    struct mn_socket_name name;
    struct mn_error ignored;
    if (!connection && mn_address_look_up(address, &name, &ignored) == MN_OK)
        connection = call(connections, packet->to, name);
    if (connection && connection->line)
        put(connections, connection, packet);
    else if (connection)
        forget(connections, connection);
}

void mn_connections_hang_up_far(struct mn_connections *connections, uint64_t server) {
    struct connection *connection = find(connections, (struct connection){.peer = server});
    if (connection) hang_up(connections, connection);
}

bool mn_connections_is_backed_up(const struct mn_connections *connections) {
    return connections->backed_up_count > 0;
}

int mn_connections_fd(const struct mn_connections *connections) {
    return connections->epoll;
}

bool mn_connections_is_stirred(const struct mn_connections *connections) {
    return connections->ready_count > 0;
}

static void set_deaf(struct mn_connections *connections, bool is_deaf) {
    connections->is_deaf = is_deaf;
    watch(connections, EPOLL_CTL_MOD, &connections->near_listener, is_deaf ? 0 : EPOLLIN);
    watch(connections, EPOLL_CTL_MOD, &connections->far_listener, is_deaf ? 0 : EPOLLIN);
}

static void answer(struct mn_connections *connections, const struct connection *listener) {
    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) {
        if (errno == EMFILE || errno == ENFILE) set_deaf(connections, true); /* or we would spin */
        return;
    }
    struct connection *connection = plug_in(
        connections, (struct connection){fd, .is_near = listener->is_near, .is_answered = true});
    if (connection->line)
        write_out(connections, connection);
    else
        forget(connections, connection);
}

void mn_connections_survey(struct mn_connections *connections) {
    struct epoll_event events[MOST_READY];
    for (int i = 0, count = epoll_wait(connections->epoll, events, MOST_READY, 0); i < count; i++) {
        struct connection *connection = events[i].data.ptr;
        if (!connection->line)
            answer(connections, connection);
        else if ((!(events[i].events & EPOLLOUT) || write_out(connections, connection)) &&
                 events[i].events != EPOLLOUT)
            join_ready(connections, connection);
    }
    connections->surveyed_count = connections->ready_count;
}

void mn_connections_tidy(struct mn_connections *connections, int64_t now_ms) {
    if (now_ms < connections->tidy_at_ms) return;
    connections->tidy_at_ms = now_ms + TIDY_MS;
    if (connections->is_deaf) set_deaf(connections, false);
    for (size_t i = connections->count; i-- > 0;) {
        struct connection *connection = connections->all[i];
        bool is_stalled = connection->is_near && !connection->is_answered &&
                          connection->awaits_room && now_ms > connection->wrote_ms + STALLED_MS;
        if (!connection->line && now_ms > connection->since_ms + NEAR_RETRY_MS)
            forget(connections, connection);
        else if (is_stalled || (connection->line && !mn_line_is_open(connection->line) &&
                                now_ms > connection->since_ms + ADMISSION_MS))
            hang_up(connections, connection);
    }
}

/* A caller takes over from its earlier line. It cannot speak as the scheduler. */
static bool admit(struct mn_connections *connections, struct connection *connection) {
    struct connection named = *connection;
    named.peer = mn_line_caller(connection->line) ^ connections->own.routing_mask;
    if (named.peer <= MN_SCHEDULER) return false;
    struct connection *earlier = find(connections, named);
    if (earlier) hang_up(connections, earlier);
    connection->peer = named.peer;
    return true;
}

static bool read_in(struct mn_connections *connections, struct connection *connection,
                    struct mn_arrival *arrival) {
    enum mn_line_news news = mn_line_read(connection->line, &arrival->frames);
    if (news == MN_LINE_BROKEN ||
        (news == MN_LINE_OPENED && connection->is_answered && !admit(connections, connection))) {
        hang_up(connections, connection);
        return false;
    }
    arrival->from = connection->peer;
    arrival->is_from_caller = connection->is_answered;
    arrival->job = connection->is_answered ? mn_line_job(connection->line) : 0;
    if (news != MN_LINE_QUIET && mn_line_has_read_ahead(connection->line))
        join_ready(connections, connection);
    if (!connection->awaits_room)
        write_out(connections, connection); /* our side of the handshake */
    return news == MN_LINE_MESSAGE;
}

bool mn_connections_receive(struct mn_connections *connections, struct mn_arrival *arrival) {
    while (connections->surveyed_count > 0) {
        struct connection *connection = connections->ready[0];
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it leaves the list before it is freed */
        leave_ready(connections, connection);
        if (read_in(connections, connection, arrival)) return true;
    }
    return false;
}
