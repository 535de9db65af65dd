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
struct jack {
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
    struct jack near_listener, far_listener;
    bool is_deaf; /* for want of descriptors, until the next tidying */
    struct jack **jacks;
    size_t jack_count, backed_up_count;
    /* To be read in turn: the first `surveyed_count` before the next survey, and the rest after. */
    struct jack **ready;
    size_t ready_count, surveyed_count;
    int64_t tidy_at_ms;
};

struct mn_connections *mn_connections_new(struct mn_connections_config config) {
    struct mn_connections *board = mn_alloc(1, sizeof *board);
    *board = (struct mn_connections){config, mn_line_host(), .epoll = -1,
                                     .near_listener = {.fd = -1, .is_near = true},
                                     .far_listener = {.fd = -1}};
    return board;
}

static void close_if_open(int fd) {
    if (fd >= 0) close(fd);
}

void mn_connections_free(struct mn_connections *board) {
    if (!board) return;
    for (size_t i = 0; i < board->jack_count; i++) {
        mn_line_free(board->jacks[i]->line);
        free(board->jacks[i]);
    }
    close_if_open(board->near_listener.fd);
    close_if_open(board->far_listener.fd);
    close_if_open(board->epoll);
    free(board->jacks);
    free(board->ready);
    free(board);
}

static bool watch(struct mn_connections *board, int change, struct jack *jack, uint32_t events) {
    if (board->epoll < 0) board->epoll = epoll_create1(EPOLL_CLOEXEC);
    return epoll_ctl(board->epoll, change, jack->fd, &(struct epoll_event){events, {jack}}) == 0;
}

/* Keeps the order. Returns where it was. */
static size_t remove_from(struct jack **jacks, size_t *count, const struct jack *jack) {
    size_t place = 0;
    while (jacks[place] != jack) place++;
    for (size_t i = place + 1; i < *count; i++) jacks[i - 1] = jacks[i];
    --*count;
    return place;
}

static void leave_ready(struct mn_connections *board, struct jack *jack) {
    if (jack->is_ready &&
        remove_from(board->ready, &board->ready_count, jack) < board->surveyed_count)
        board->surveyed_count--;
    jack->is_ready = false;
}

static void join_ready(struct mn_connections *board, struct jack *jack) {
    if (!jack->is_ready) MN_APPEND(board->ready, board->ready_count, jack);
    jack->is_ready = true;
}

static void forget(struct mn_connections *board, struct jack *jack) {
    remove_from(board->jacks, &board->jack_count, jack);
    free(jack);
}

static void hang_up(struct mn_connections *board, struct jack *jack) {
    /* A forked child may hold the socket too, so closing alone would not end the watch. */
    watch(board, EPOLL_CTL_DEL, jack, 0);
    leave_ready(board, jack);
    board->backed_up_count -= jack->is_backed_up;
    mn_line_free(jack->line);
    /* What a near server has dropped is sent again over TCP, in case it would drop that too. */
    if (jack->is_near && !jack->is_answered)
        *jack = (struct jack){-1, NULL, jack->peer, mn_now_ms(), .is_near = true};
    else
        forget(board, jack);
}

/* Returns false if it had to hang up. */
static bool write_out(struct mn_connections *board, struct jack *jack) {
    if (!mn_line_write(jack->line)) {
        hang_up(board, jack);
        return false;
    }
    board->backed_up_count -= jack->is_backed_up;
    jack->is_backed_up = mn_line_has_unwritten(jack->line);
    board->backed_up_count += jack->is_backed_up;
    if (jack->is_backed_up) jack->wrote_ms = mn_now_ms();
    if (jack->awaits_room == mn_line_awaits_room(jack->line)) return true;
    jack->awaits_room = !jack->awaits_room;
    watch(board, EPOLL_CTL_MOD, jack, jack->awaits_room ? EPOLLIN | EPOLLOUT : EPOLLIN);
    return true;
}

static void turn_on(int fd, int level, int option) {
    setsockopt(fd, level, option, &(int){1}, sizeof(int));
}

/* Takes over the socket. The jack has no line if that is -1, or of no use. */
static struct jack *plug_in(struct mn_connections *board, struct jack contents) {
    struct jack *jack = mn_copy_bytes(&contents, sizeof contents);
    MN_APPEND(board->jacks, board->jack_count, jack);
    jack->since_ms = mn_now_ms();
    struct ucred other;
    bool is_stranger = jack->is_near && (getsockopt(jack->fd, SOL_SOCKET, SO_PEERCRED, &other,
                                                    &(socklen_t){sizeof other}) != 0 ||
                                         other.uid != geteuid());
    if (jack->fd < 0 || is_stranger || !watch(board, EPOLL_CTL_ADD, jack, EPOLLIN)) {
        close_if_open(jack->fd);
        return jack;
    }
    if (jack->is_near) {
        /* The system cuts this down to its limit. */
        setsockopt(jack->fd, SOL_SOCKET, SO_SNDBUF, &(int){MN_IN_FLIGHT_BYTES}, sizeof(int));
    } else {
        turn_on(jack->fd, IPPROTO_TCP, TCP_NODELAY);
        turn_on(jack->fd, SOL_SOCKET, SO_KEEPALIVE); /* nothing else tells of a vanished host */
    }
    const struct mn_connections_config *own = &board->own;
    uint64_t host = jack->is_near ? board->host : 0;
    jack->line = jack->is_answered
                     ? mn_line_answer(jack->fd, own->cluster, own->id, host)
                     : mn_line_call(jack->fd, mn_line_pass_for(own->cluster, jack->peer, host),
                                    own->id ^ own->routing_mask);
    return jack;
}

static struct mn_socket_name near_name(const struct mn_connections *board, uint64_t server) {
    struct mn_socket_name name = {.storage.ss_family = AF_UNIX};
    char *path = ((struct sockaddr_un *)&name.storage)->sun_path;
    int size = snprintf(path + 1, 32, "monsoon-%016" PRIx64, server ^ board->host);
    name.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)size);
    return name;
}

static int open_socket(const struct mn_socket_name *name) {
    return socket(name->storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static bool start_listener(struct mn_connections *board, struct jack *listener,
                           struct mn_socket_name *name) {
    int fd = listener->fd = open_socket(name);
    if (fd < 0) return false;
    turn_on(fd, SOL_SOCKET, SO_REUSEADDR);
    if (name->storage.ss_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    return bind(fd, (struct sockaddr *)&name->storage, name->size) == 0 &&
           getsockname(fd, (struct sockaddr *)&name->storage, &name->size) == 0 &&
           listen(fd, MN_MAX_WORKERS) == 0 && watch(board, EPOLL_CTL_ADD, listener, EPOLLIN);
}

void mn_connections_listen_near(struct mn_connections *board) {
    struct mn_socket_name name = near_name(board, board->own.id);
    if (start_listener(board, &board->near_listener, &name)) return;
    close_if_open(board->near_listener.fd);
    board->near_listener.fd = -1;
}

int mn_connections_listen_far(struct mn_connections *board, struct mn_address *address,
                              struct mn_error *err) {
    struct mn_socket_name name;
    MN_TRY(mn_address_look_up(address, &name, err));
    if (!start_listener(board, &board->far_listener, &name))
        return mn_fail_errno(err, "cannot listen on %s", mn_address_text(address).text);
    address->port =
        ntohs(name.storage.ss_family == AF_INET6 ? ((struct sockaddr_in6 *)&name.storage)->sin6_port
                                                 : ((struct sockaddr_in *)&name.storage)->sin_port);
    return MN_OK;
}

static struct jack *call(struct mn_connections *board, uint64_t server,
                         struct mn_socket_name name) {
    int fd = open_socket(&name);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&name.storage, name.size) != 0 &&
        errno != EINPROGRESS) {
        close(fd);
        fd = -1;
    }
    return plug_in(board,
                   (struct jack){fd, .peer = server, .is_near = name.storage.ss_family == AF_UNIX});
}

static struct jack *find(const struct mn_connections *board, struct jack like) {
    for (size_t i = 0; i < board->jack_count; i++) {
        struct jack *jack = board->jacks[i];
        if (jack->peer == like.peer && jack->is_near == like.is_near &&
            jack->is_answered == like.is_answered)
            return jack;
    }
    return NULL;
}

static void put(struct mn_connections *board, struct jack *jack, struct mn_packet *packet) {
    mn_line_queue(jack->line, packet);
    if (!jack->awaits_room) write_out(board, jack);
}

bool mn_connections_send(struct mn_connections *board, struct mn_packet *packet) {
    if (packet->to <= MN_SCHEDULER) return false;
    struct jack wanted = {.peer = packet->to, .is_near = true, .is_answered = !packet->address};
    struct jack *jack = find(board, wanted);
    if (!jack && packet->is_near) jack = call(board, packet->to, near_name(board, packet->to));
    wanted.is_near = false;
    if (!jack && wanted.is_answered) jack = find(board, wanted);
    if (!jack || !jack->line) return false;
    put(board, jack, packet);
    return true;
}

void mn_connections_send_far(struct mn_connections *board, const struct mn_address *address,
                             struct mn_packet *packet) {
    struct jack *jack = find(board, (struct jack){.peer = packet->to});
    struct mn_socket_name name;
    struct mn_error ignored;
    if (!jack && mn_address_look_up(address, &name, &ignored) == MN_OK)
        jack = call(board, packet->to, name);
    if (jack && jack->line)
        put(board, jack, packet);
    else if (jack)
        forget(board, jack);
}

void mn_connections_hang_up_far(struct mn_connections *board, uint64_t server) {
    struct jack *jack = find(board, (struct jack){.peer = server});
    if (jack) hang_up(board, jack);
}

bool mn_connections_is_backed_up(const struct mn_connections *board) {
    return board->backed_up_count > 0;
}

int mn_connections_fd(const struct mn_connections *board) {
    return board->epoll;
}

bool mn_connections_is_stirred(const struct mn_connections *board) {
    return board->ready_count > 0;
}

static void set_deaf(struct mn_connections *board, bool is_deaf) {
    board->is_deaf = is_deaf;
    watch(board, EPOLL_CTL_MOD, &board->near_listener, is_deaf ? 0 : EPOLLIN);
    watch(board, EPOLL_CTL_MOD, &board->far_listener, is_deaf ? 0 : EPOLLIN);
}

static void answer(struct mn_connections *board, const struct jack *listener) {
    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) {
        if (errno == EMFILE || errno == ENFILE) set_deaf(board, true); /* or we would spin */
        return;
    }
    struct jack *jack =
        plug_in(board, (struct jack){fd, .is_near = listener->is_near, .is_answered = true});
    if (jack->line)
        write_out(board, jack);
    else
        forget(board, jack);
}

void mn_connections_survey(struct mn_connections *board) {
    struct epoll_event events[MOST_READY];
    for (int i = 0, count = epoll_wait(board->epoll, events, MOST_READY, 0); i < count; i++) {
        struct jack *jack = events[i].data.ptr;
        if (!jack->line)
            answer(board, jack);
        else if ((!(events[i].events & EPOLLOUT) || write_out(board, jack)) &&
                 events[i].events != EPOLLOUT)
            join_ready(board, jack);
    }
    board->surveyed_count = board->ready_count;
}

void mn_connections_tidy(struct mn_connections *board, int64_t now_ms) {
    if (now_ms < board->tidy_at_ms) return;
    board->tidy_at_ms = now_ms + TIDY_MS;
    if (board->is_deaf) set_deaf(board, false);
    for (size_t i = board->jack_count; i-- > 0;) {
        struct jack *jack = board->jacks[i];
        bool is_stalled = jack->is_near && !jack->is_answered && jack->awaits_room &&
                          now_ms > jack->wrote_ms + STALLED_MS;
        if (!jack->line && now_ms > jack->since_ms + NEAR_RETRY_MS)
            forget(board, jack);
        else if (is_stalled || (jack->line && !mn_line_is_open(jack->line) &&
                                now_ms > jack->since_ms + ADMISSION_MS))
            hang_up(board, jack);
    }
}

/* A caller takes over from its earlier line. It cannot speak as the scheduler. */
static bool admit(struct mn_connections *board, struct jack *jack) {
    struct jack named = *jack;
    named.peer = mn_line_caller(jack->line) ^ board->own.routing_mask;
    if (named.peer <= MN_SCHEDULER) return false;
    struct jack *earlier = find(board, named);
    if (earlier) hang_up(board, earlier);
    jack->peer = named.peer;
    return true;
}

static bool read_in(struct mn_connections *board, struct jack *jack, struct mn_arrival *arrival) {
    enum mn_line_news news = mn_line_read(jack->line, &arrival->frames);
    if (news == MN_LINE_BROKEN ||
        (news == MN_LINE_OPENED && jack->is_answered && !admit(board, jack))) {
        hang_up(board, jack);
        return false;
    }
    arrival->from = jack->peer;
    arrival->is_from_caller = jack->is_answered;
    arrival->job = jack->is_answered ? mn_line_job(jack->line) : 0;
    if (news != MN_LINE_QUIET && mn_line_has_read_ahead(jack->line)) join_ready(board, jack);
    if (!jack->awaits_room) write_out(board, jack); /* our side of the handshake */
    return news == MN_LINE_MESSAGE;
}

bool mn_connections_receive(struct mn_connections *board, struct mn_arrival *arrival) {
    while (board->surveyed_count > 0) {
        struct jack *jack = board->ready[0];
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a jack leaves the list before it is freed */
        leave_ready(board, jack);
        if (read_in(board, jack, arrival)) return true;
    }
    return false;
}
