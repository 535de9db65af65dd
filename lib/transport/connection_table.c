#include "lib/transport/connection_table.h"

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

/* A connection, or a listener, or the memory of a vain call. */
struct entry {
    int fd;
    struct mn_connection *connection;
    uint64_t peer; /* 0 until a caller has said who it is */
    int64_t since_ms, wrote_ms;
    bool is_near, is_answered, is_ready, awaits_room, is_backed_up;
};

struct mn_connection_table {
    struct mn_connection_table_config own;
    uint64_t host;
    int epoll;
    struct entry near_listener, far_listener;
    bool is_deaf; /* for want of descriptors, until the next tidying */
    struct entry **all;
    size_t count, backed_up_count;
    /* To be read in turn: the first `surveyed_count` before the next survey, and the rest after. */
    struct entry **ready;
    size_t ready_count, surveyed_count;
    int64_t tidy_at_ms;
};

struct mn_connection_table *mn_connection_table_new(struct mn_connection_table_config config) {
    struct mn_connection_table *table = mn_alloc(1, sizeof *table);
    *table = (struct mn_connection_table){config, mn_host_id(), .epoll = -1,
                                          .near_listener = {.fd = -1, .is_near = true},
                                          .far_listener = {.fd = -1}};
    return table;
}

static void close_if_open(int fd) {
    if (fd >= 0) close(fd);
}

void mn_connection_table_free(struct mn_connection_table *table) {
    if (!table) return;
    for (size_t i = 0; i < table->count; i++) {
        mn_connection_free(table->all[i]->connection);
        free(table->all[i]);
    }
    close_if_open(table->near_listener.fd);
    close_if_open(table->far_listener.fd);
    close_if_open(table->epoll);
    free(table->all);
    free(table->ready);
    free(table);
}

static bool watch(struct mn_connection_table *table, int change, struct entry *entry,
                  uint32_t events) {
    if (table->epoll < 0) table->epoll = epoll_create1(EPOLL_CLOEXEC);
    return epoll_ctl(table->epoll, change, entry->fd, &(struct epoll_event){events, {entry}}) == 0;
}

/* Keeps the order. Returns where it was. */
static size_t remove_from(struct entry **all, size_t *count, const struct entry *entry) {
    size_t place = 0;
    while (all[place] != entry) place++;
    for (size_t i = place + 1; i < *count; i++) all[i - 1] = all[i];
    --*count;
    return place;
}

static void leave_ready(struct mn_connection_table *table, struct entry *entry) {
    if (entry->is_ready &&
        remove_from(table->ready, &table->ready_count, entry) < table->surveyed_count)
        table->surveyed_count--;
    entry->is_ready = false;
}

static void join_ready(struct mn_connection_table *table, struct entry *entry) {
    if (!entry->is_ready) MN_APPEND(table->ready, table->ready_count, entry);
    entry->is_ready = true;
}

static void forget(struct mn_connection_table *table, struct entry *entry) {
    remove_from(table->all, &table->count, entry);
    free(entry);
}

static void disconnect(struct mn_connection_table *table, struct entry *entry) {
    /* A forked child may hold the socket too, so closing alone would not end the watch. */
    watch(table, EPOLL_CTL_DEL, entry, 0);
    leave_ready(table, entry);
    table->backed_up_count -= entry->is_backed_up;
    mn_connection_free(entry->connection);
    /* What a near server has dropped is sent again over TCP, in case it would drop that too. */
    if (entry->is_near && !entry->is_answered)
        *entry = (struct entry){-1, NULL, entry->peer, mn_now_ms(), .is_near = true};
    else
        forget(table, entry);
}

/* Returns false if it had to disconnect. */
static bool write_out(struct mn_connection_table *table, struct entry *entry) {
    if (!mn_connection_write(entry->connection)) {
        disconnect(table, entry);
        return false;
    }
    table->backed_up_count -= entry->is_backed_up;
    entry->is_backed_up = mn_connection_has_unwritten(entry->connection);
    table->backed_up_count += entry->is_backed_up;
    if (entry->is_backed_up) entry->wrote_ms = mn_now_ms();
    if (entry->awaits_room == mn_connection_awaits_room(entry->connection)) return true;
    entry->awaits_room = !entry->awaits_room;
    watch(table, EPOLL_CTL_MOD, entry, entry->awaits_room ? EPOLLIN | EPOLLOUT : EPOLLIN);
    return true;
}

static void turn_on(int fd, int level, int option) {
    setsockopt(fd, level, option, &(int){1}, sizeof(int));
}

/* Takes over the socket. The entry has no connection if that is -1, or of no use. */
static struct entry *add_entry(struct mn_connection_table *table, struct entry contents) {
    struct entry *entry = mn_copy_bytes(&contents, sizeof contents);
    MN_APPEND(table->all, table->count, entry);
    entry->since_ms = mn_now_ms();
    struct ucred other;
    bool is_stranger = entry->is_near && (getsockopt(entry->fd, SOL_SOCKET, SO_PEERCRED, &other,
                                                     &(socklen_t){sizeof other}) != 0 ||
                                          other.uid != geteuid());
    if (entry->fd < 0 || is_stranger || !watch(table, EPOLL_CTL_ADD, entry, EPOLLIN)) {
        close_if_open(entry->fd);
        return entry;
    }
    if (entry->is_near) {
        /* The system cuts this down to its limit. */
        setsockopt(entry->fd, SOL_SOCKET, SO_SNDBUF, &(int){MN_IN_FLIGHT_BYTES}, sizeof(int));
    } else {
        turn_on(entry->fd, IPPROTO_TCP, TCP_NODELAY);
        turn_on(entry->fd, SOL_SOCKET, SO_KEEPALIVE); /* nothing else tells of a vanished host */
    }
    const struct mn_connection_table_config *own = &table->own;
    uint64_t host = entry->is_near ? table->host : 0;
    entry->connection =
        entry->is_answered
            ? mn_connection_accept(entry->fd, own->cluster, own->id, host)
            : mn_connection_dial(entry->fd, mn_credentials_for(own->cluster, entry->peer, host),
                                 own->id ^ own->routing_mask);
    return entry;
}

static struct mn_socket_name near_name(const struct mn_connection_table *table, uint64_t server) {
    struct mn_socket_name name = {.storage.ss_family = AF_UNIX};
    char *path = ((struct sockaddr_un *)&name.storage)->sun_path;
    int size = snprintf(path + 1, 32, "monsoon-%016" PRIx64, server ^ table->host);
    name.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)size);
    return name;
}

static int open_socket(const struct mn_socket_name *name) {
    return socket(name->storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static bool start_listener(struct mn_connection_table *table, struct entry *listener,
                           struct mn_socket_name *name) {
    int fd = listener->fd = open_socket(name);
    if (fd < 0) return false;
    turn_on(fd, SOL_SOCKET, SO_REUSEADDR);
    if (name->storage.ss_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    return bind(fd, (struct sockaddr *)&name->storage, name->size) == 0 &&
           getsockname(fd, (struct sockaddr *)&name->storage, &name->size) == 0 &&
           listen(fd, MN_MAX_WORKERS) == 0 && watch(table, EPOLL_CTL_ADD, listener, EPOLLIN);
}

void mn_connection_table_listen_near(struct mn_connection_table *table) {
    struct mn_socket_name name = near_name(table, table->own.id);
    if (start_listener(table, &table->near_listener, &name)) return;
    close_if_open(table->near_listener.fd);
    table->near_listener.fd = -1;
}

int mn_connection_table_listen_far(struct mn_connection_table *table, struct mn_address *address,
                                   struct mn_error *err) {
    struct mn_socket_name name;
    MN_TRY(mn_address_look_up(address, &name, err));
    if (!start_listener(table, &table->far_listener, &name))
        return mn_fail_errno(err, "cannot listen on %s", mn_address_text(address).text);
    address->port =
        ntohs(name.storage.ss_family == AF_INET6 ? ((struct sockaddr_in6 *)&name.storage)->sin6_port
                                                 : ((struct sockaddr_in *)&name.storage)->sin_port);
    return MN_OK;
}

static struct entry *call(struct mn_connection_table *table, uint64_t server,
                          struct mn_socket_name name) {
    int fd = open_socket(&name);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&name.storage, name.size) != 0 &&
        errno != EINPROGRESS) {
        close(fd);
        fd = -1;
    }
    return add_entry(
        table, (struct entry){fd, .peer = server, .is_near = name.storage.ss_family == AF_UNIX});
}

static struct entry *find(const struct mn_connection_table *table, struct entry like) {
    for (size_t i = 0; i < table->count; i++) {
        struct entry *entry = table->all[i];
        if (entry->peer == like.peer && entry->is_near == like.is_near &&
            entry->is_answered == like.is_answered)
            return entry;
    }
    return NULL;
}

static void put(struct mn_connection_table *table, struct entry *entry, struct mn_packet *packet) {
    mn_connection_queue(entry->connection, packet);
    if (!entry->awaits_room) write_out(table, entry);
}

bool mn_connection_table_send(struct mn_connection_table *table, struct mn_packet *packet) {
    if (packet->to <= MN_SCHEDULER) return false;
    struct entry wanted = {.peer = packet->to, .is_near = true, .is_answered = !packet->address};
    struct entry *entry = find(table, wanted);
    if (!entry && packet->is_near) entry = call(table, packet->to, near_name(table, packet->to));
    wanted.is_near = false;
    if (!entry && wanted.is_answered) entry = find(table, wanted);
    if (!entry || !entry->connection) return false;
    put(table, entry, packet);
    return true;
}

void mn_connection_table_send_far(struct mn_connection_table *table,
                                  const struct mn_address *address, struct mn_packet *packet) {
    struct entry *entry = find(table, (struct entry){.peer = packet->to});
    struct mn_socket_name name;
    struct mn_error ignored;
    if (!entry && mn_address_look_up(address, &name, &ignored) == MN_OK)
        entry = call(table, packet->to, name);
    if (entry && entry->connection)
        put(table, entry, packet);
    else if (entry)
        forget(table, entry);
}

void mn_connection_table_disconnect_far(struct mn_connection_table *table, uint64_t server) {
    struct entry *entry = find(table, (struct entry){.peer = server});
    if (entry) disconnect(table, entry);
}

bool mn_connection_table_is_backed_up(const struct mn_connection_table *table) {
    return table->backed_up_count > 0;
}

int mn_connection_table_fd(const struct mn_connection_table *table) {
    return table->epoll;
}

bool mn_connection_table_is_stirred(const struct mn_connection_table *table) {
    return table->ready_count > 0;
}

static void set_deaf(struct mn_connection_table *table, bool is_deaf) {
    table->is_deaf = is_deaf;
    watch(table, EPOLL_CTL_MOD, &table->near_listener, is_deaf ? 0 : EPOLLIN);
    watch(table, EPOLL_CTL_MOD, &table->far_listener, is_deaf ? 0 : EPOLLIN);
}

static void answer(struct mn_connection_table *table, const struct entry *listener) {
    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) {
        if (errno == EMFILE || errno == ENFILE) set_deaf(table, true); /* or we would spin */
        return;
    }
    struct entry *entry =
        add_entry(table, (struct entry){fd, .is_near = listener->is_near, .is_answered = true});
    if (entry->connection)
        write_out(table, entry);
    else
        forget(table, entry);
}

void mn_connection_table_survey(struct mn_connection_table *table) {
    struct epoll_event events[MOST_READY];
    for (int i = 0, count = epoll_wait(table->epoll, events, MOST_READY, 0); i < count; i++) {
        struct entry *entry = events[i].data.ptr;
        if (!entry->connection)
            answer(table, entry);
        else if ((!(events[i].events & EPOLLOUT) || write_out(table, entry)) &&
                 events[i].events != EPOLLOUT)
            join_ready(table, entry);
    }
    table->surveyed_count = table->ready_count;
}

void mn_connection_table_tidy(struct mn_connection_table *table, int64_t now_ms) {
    if (now_ms < table->tidy_at_ms) return;
    table->tidy_at_ms = now_ms + TIDY_MS;
    if (table->is_deaf) set_deaf(table, false);
    for (size_t i = table->count; i-- > 0;) {
        struct entry *entry = table->all[i];
        bool is_stalled = entry->is_near && !entry->is_answered && entry->awaits_room &&
                          now_ms > entry->wrote_ms + STALLED_MS;
        if (!entry->connection && now_ms > entry->since_ms + NEAR_RETRY_MS)
            forget(table, entry);
        else if (is_stalled || (entry->connection && !mn_connection_is_open(entry->connection) &&
                                now_ms > entry->since_ms + ADMISSION_MS))
            disconnect(table, entry);
    }
}

/* A caller takes over from its earlier connection. It cannot speak as the scheduler. */
static bool admit(struct mn_connection_table *table, struct entry *entry) {
    struct entry named = *entry;
    named.peer = mn_connection_caller(entry->connection) ^ table->own.routing_mask;
    if (named.peer <= MN_SCHEDULER) return false;
    struct entry *earlier = find(table, named);
    if (earlier) disconnect(table, earlier);
    entry->peer = named.peer;
    return true;
}

static bool read_in(struct mn_connection_table *table, struct entry *entry,
                    struct mn_arrival *arrival) {
    enum mn_connection_news news = mn_connection_read(entry->connection, &arrival->frames);
    if (news == MN_CONNECTION_BROKEN ||
        (news == MN_CONNECTION_OPENED && entry->is_answered && !admit(table, entry))) {
        disconnect(table, entry);
        return false;
    }
    arrival->from = entry->peer;
    arrival->is_from_caller = entry->is_answered;
    arrival->job = entry->is_answered ? mn_connection_job(entry->connection) : 0;
    if (news != MN_CONNECTION_QUIET && mn_connection_has_read_ahead(entry->connection))
        join_ready(table, entry);
    if (!entry->awaits_room) write_out(table, entry); /* our side of the handshake */
    return news == MN_CONNECTION_MESSAGE;
}

bool mn_connection_table_receive(struct mn_connection_table *table, struct mn_arrival *arrival) {
    while (table->surveyed_count > 0) {
        struct entry *entry = table->ready[0];
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it leaves the list before it is freed */
        leave_ready(table, entry);
        if (read_in(table, entry, arrival)) return true;
    }
    return false;
}
