#include "lib/transport/connection_table.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <sys/un.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/transport/io_threads.h"
#include "lib/transport/relay.h"
#include "lib/transport/tls.h"

enum { MOST_READY = 64, TIDY_MS = 1000, NEAR_RETRY_MS = 5000, ADMISSION_MS = 30000 };
/* A frozen server may never read again, and nobody says when it has been given up. */
enum { STALLED_MS = 30000 };
enum { TROUBLE_PAUSE_MS = 30000 };
enum { MOVING_MS = 3000 /* a few retransmissions */ };
/* A sender has no more large messages on their way to one server than this. */
enum { MOST_STREAMS = MN_IN_FLIGHT_BYTES / MN_BATCH_BYTES };

enum role {
    LISTENING,
    UNDECIDED, /* its first byte will say whether it is TLS */
    RELAYED,
    DIRECT, /* this thread reads and writes it */
    THREADED,
    CLOSED, /* it is freed at the next survey, since an event may still name it */
};

struct entry {
    enum role role;
    int fd;
    union {
        struct mn_relay *relay;
        struct mn_connection *connection;
        struct mn_io_slot *slot;
    };
    struct peer *peer; /* NULL until a caller has said who it is */
    size_t stream;
    int64_t since_ms, wrote_ms;
    bool is_near, is_accepted, is_open, is_ready, awaits_room, is_backed_up;
    LIST_ENTRY(entry) link;
    TAILQ_ENTRY(entry) ready_link;
};

struct peer_key {
    uint64_t id;
    bool is_near, is_accepted;
};

/* It has its first stream, unless it is the memory of a near server that was dialled in vain. */
struct peer {
    struct peer_key key;
    uint64_t job;
    struct entry *streams[MOST_STREAMS];
    size_t dialled_streams, turn;
    int64_t failed_ms;
};

struct mn_connection_table {
    struct mn_connection_table_config own;
    uint64_t host;
    int epoll;
    struct entry near_listener, far_listener;
    struct mn_socket_name curve_name; /* of size 0 if there is none */
    bool is_paused;                   /* for want of descriptors, until the next tidying */
    LIST_HEAD(, entry) entries, closed;
    struct peer **peers; /* in the order of their keys */
    size_t peer_count, far_server_count, backed_up_count;
    /* To be read in turn. So many reads are left before the next survey. */
    TAILQ_HEAD(, entry) ready;
    size_t ready_count, reads_left, takes_left;
    struct mn_io_threads *threads;
    int64_t tidy_at_ms, next_trouble_ms;
    uint32_t round_trip_ms;
    const char *trouble;
};

static bool is_encrypted(const struct mn_connection_table *table) {
    return !*table->own.cluster->tensor_token;
}

static void note_trouble(struct mn_connection_table *table, const char *trouble) {
    if (mn_now_ms() < table->next_trouble_ms) return;
    table->next_trouble_ms = mn_now_ms() + TROUBLE_PAUSE_MS;
    table->trouble = trouble;
}

/* After a call that should have given a descriptor. */
static bool lacks_descriptors(struct mn_connection_table *table) {
    if (errno != EMFILE && errno != ENFILE) return false;
    note_trouble(table, "Out of file descriptors, so new connections have to wait; raise the "
                        "limit (ulimit -n, or systemd's LimitNOFILE)");
    return true;
}

const char *mn_connection_table_take_trouble(struct mn_connection_table *table) {
    const char *trouble = table->trouble;
    table->trouble = NULL;
    return trouble;
}

/* Peers */

static int compare_keys(struct peer_key a, struct peer_key b) {
    if (a.id != b.id) return a.id < b.id ? -1 : 1;
    return 2 * (a.is_near - b.is_near) + a.is_accepted - b.is_accepted;
}

/* Where it is, or belongs. */
static size_t place_of(const struct mn_connection_table *table, struct peer_key key) {
    size_t low = 0;
    for (size_t high = table->peer_count; low < high;) {
        size_t middle = (low + high) / 2;
        if (compare_keys(table->peers[middle]->key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct peer *find_peer(const struct mn_connection_table *table, struct peer_key key) {
    size_t place = place_of(table, key);
    bool is_there = place < table->peer_count && compare_keys(table->peers[place]->key, key) == 0;
    return is_there ? table->peers[place] : NULL;
}

static struct peer *add_peer(struct mn_connection_table *table, struct peer_key key) {
    size_t place = place_of(table, key);
    struct peer *peer = mn_alloc(1, sizeof *peer);
    *peer = (struct peer){key, .failed_ms = mn_now_ms()};
    MN_APPEND(table->peers, table->peer_count, NULL);
    memmove(table->peers + place + 1, table->peers + place,
            (table->peer_count - 1 - place) * sizeof *table->peers);
    table->far_server_count += !key.is_near && !key.is_accepted;
    return table->peers[place] = peer;
}

static void forget_peer(struct mn_connection_table *table, struct peer *peer) {
    size_t place = place_of(table, peer->key);
    assert(table->peers[place] == peer && !peer->streams[0]);
    memmove(table->peers + place, table->peers + place + 1,
            (--table->peer_count - place) * sizeof *table->peers);
    table->far_server_count -= !peer->key.is_near && !peer->key.is_accepted;
    free(peer);
}

/* Entries */

static bool watch_fd(struct mn_connection_table *table, int change, int fd, struct entry *entry,
                     uint32_t events) {
    if (table->epoll < 0) table->epoll = epoll_create1(EPOLL_CLOEXEC);
    return epoll_ctl(table->epoll, change, fd, &(struct epoll_event){events, {entry}}) == 0;
}

static bool watch(struct mn_connection_table *table, int change, struct entry *entry,
                  uint32_t events) {
    return watch_fd(table, change, entry->fd, entry, events);
}

static void set_ready(struct mn_connection_table *table, struct entry *entry, bool is_ready) {
    if (entry->is_ready == is_ready) return;
    entry->is_ready = is_ready;
    if (is_ready) {
        TAILQ_INSERT_TAIL(&table->ready, entry, ready_link);
        table->ready_count++;
    } else {
        TAILQ_REMOVE(&table->ready, entry, ready_link);
        table->ready_count--;
    }
}

static void set_backed_up(struct mn_connection_table *table, struct entry *entry, bool is_so) {
    table->backed_up_count += (size_t)is_so - entry->is_backed_up;
    entry->is_backed_up = is_so;
}

/* A forked child may hold the socket too, so closing alone would not end the watch. */
static void stop_watching(struct mn_connection_table *table, struct entry *entry) {
    watch(table, EPOLL_CTL_DEL, entry, 0);
    set_ready(table, entry, false);
    set_backed_up(table, entry, false);
}

static void close_entry(struct mn_connection_table *table, struct entry *entry) {
    assert(entry->role != LISTENING && entry->role != CLOSED);
    if (entry->role == THREADED)
        mn_io_threads_drop(table->threads, entry->slot);
    else
        stop_watching(table, entry);
    if (entry->role == RELAYED) {
        watch_fd(table, EPOLL_CTL_DEL, mn_relay_fd(entry->relay, 1), entry, 0);
        mn_relay_free(entry->relay);
    }
    if (entry->role == DIRECT) mn_connection_free(entry->connection);
    if (entry->role == UNDECIDED) close(entry->fd);
    if (entry->peer) entry->peer->streams[entry->stream] = NULL;
    entry->role = CLOSED;
    LIST_REMOVE(entry, link);
    LIST_INSERT_HEAD(&table->closed, entry, link);
}

/* A peer's streams end together, so that neither side goes on sending into one that is dead. Only a
 * further stream that never opened is not missed. */
static void disconnect(struct mn_connection_table *table, struct entry *entry) {
    struct peer *peer = entry->peer;
    bool ends_peer = peer && (entry->stream == 0 || entry->is_open);
    close_entry(table, entry);
    if (!ends_peer) return;
    for (size_t i = 0; i < MOST_STREAMS; i++)
        if (peer->streams[i]) close_entry(table, peer->streams[i]);
    /* What a near server has dropped is sent again over TCP, in case it would drop that too. */
    if (peer->key.is_near && !peer->key.is_accepted)
        peer->failed_ms = mn_now_ms();
    else
        forget_peer(table, peer);
}

static void free_closed(struct mn_connection_table *table) {
    for (struct entry *entry = LIST_FIRST(&table->closed), *next; entry; entry = next) {
        next = LIST_NEXT(entry, link);
        free(entry);
    }
    LIST_INIT(&table->closed);
}

static void write_out(struct mn_connection_table *table, struct entry *entry) {
    if (!mn_connection_write(entry->connection)) {
        disconnect(table, entry);
        return;
    }
    set_backed_up(table, entry, mn_connection_has_unwritten(entry->connection));
    if (entry->is_backed_up) entry->wrote_ms = mn_now_ms();
    if (entry->awaits_room == mn_connection_awaits_room(entry->connection)) return;
    entry->awaits_room = !entry->awaits_room;
    watch(table, EPOLL_CTL_MOD, entry, entry->awaits_room ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

static void turn_on(int fd, int level, int option) {
    setsockopt(fd, level, option, &(int){1}, sizeof(int));
}

static bool is_of_this_user(int fd) {
    struct ucred other;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other}) == 0 &&
           other.uid == geteuid();
}

/* Takes over the socket. Gives NULL if that is -1, or of no use. */
static struct entry *add_entry(struct mn_connection_table *table, int fd, bool is_near) {
    if (fd < 0) return NULL;
    struct entry *entry = mn_alloc(1, sizeof *entry);
    *entry = (struct entry){UNDECIDED, fd, .since_ms = mn_now_ms(), .is_near = is_near};
    LIST_INSERT_HEAD(&table->entries, entry, link);
    if ((is_near && !is_of_this_user(fd)) || !watch(table, EPOLL_CTL_ADD, entry, EPOLLIN)) {
        close_entry(table, entry);
        return NULL;
    }
    if (is_near) {
        /* The system cuts this down to its limit. */
        setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){MN_IN_FLIGHT_BYTES}, sizeof(int));
    } else {
        turn_on(fd, IPPROTO_TCP, TCP_NODELAY);
        turn_on(fd, SOL_SOCKET, SO_KEEPALIVE); /* nothing else tells of a vanished host */
    }
    return entry;
}

static void begin_handshake(struct mn_connection_table *table, struct entry *entry) {
    const struct mn_connection_table_config *own = &table->own;
    struct mn_connection_config config = {.fd = entry->fd,
                                          .cluster = own->cluster,
                                          .server =
                                              entry->is_accepted ? own->id : entry->peer->key.id,
                                          .host = entry->is_near ? table->host : 0,
                                          .is_encrypted = !entry->is_near && is_encrypted(table)};
    struct mn_caller caller = {own->id ^ own->routing_mask, (uint8_t)entry->stream};
    entry->connection =
        entry->is_accepted ? mn_connection_accept(&config) : mn_connection_dial(&config, caller);
    if (entry->connection) {
        entry->role = DIRECT;
        write_out(table, entry);
    } else {
        note_trouble(table, "Cannot encrypt a connection: OpenSSL does not offer TLS 1.3 with "
                            "AES-128-GCM; check its configuration");
        disconnect(table, entry);
    }
}

/* Without threads it stays as it is. */
static void move_to_thread(struct mn_connection_table *table, struct entry *entry) {
    if (entry->role != DIRECT || entry->is_near || !entry->is_open || !table->own.io_threads)
        return;
    if (!table->threads && (table->threads = mn_io_threads_new(table->own.io_threads)) &&
        !watch_fd(table, EPOLL_CTL_ADD, mn_io_threads_fd(table->threads), NULL, EPOLLIN)) {
        mn_io_threads_free(table->threads);
        table->threads = NULL;
    }
    if (!table->threads) {
        table->own.io_threads = 0;
        return;
    }
    stop_watching(table, entry);
    entry->slot = mn_io_threads_adopt(table->threads, entry->connection, entry);
    entry->role = THREADED;
}

struct mn_connection_table *mn_connection_table_new(struct mn_connection_table_config config) {
    struct mn_connection_table *table = mn_alloc(1, sizeof *table);
    *table = (struct mn_connection_table){config, mn_host_id(), .epoll = -1,
                                          .near_listener = {.fd = -1, .is_near = true},
                                          .far_listener = {.fd = -1}};
    TAILQ_INIT(&table->ready);
    return table;
}

static void close_if_open(int fd) {
    if (fd >= 0) close(fd);
}

void mn_connection_table_free(struct mn_connection_table *table) {
    if (!table) return;
    while (!LIST_EMPTY(&table->entries)) close_entry(table, LIST_FIRST(&table->entries));
    mn_io_threads_free(table->threads);
    free_closed(table);
    for (size_t i = 0; i < table->peer_count; i++) free(table->peers[i]);
    close_if_open(table->near_listener.fd);
    close_if_open(table->far_listener.fd);
    close_if_open(table->epoll);
    free(table->peers);
    free(table);
}

/* Listening and dialling */

static struct mn_socket_name nameless(const char *text) {
    struct mn_socket_name name = {.storage.ss_family = AF_UNIX};
    struct sockaddr_un *address = (struct sockaddr_un *)&name.storage;
    int size = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "%s", text);
    name.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)size);
    return name;
}

static struct mn_socket_name near_name(const struct mn_connection_table *table, uint64_t server) {
    char text[32];
    snprintf(text, sizeof text, "monsoon-%016" PRIx64, server ^ table->host);
    return nameless(text);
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
                                   const char *curve_name, struct mn_error *err) {
    struct mn_socket_name name;
    MN_TRY(mn_address_look_up(address, &name, err));
    if (!start_listener(table, &table->far_listener, &name))
        return mn_fail_errno(err, "cannot listen on %s", mn_address_text(address).text);
    address->port =
        ntohs(name.storage.ss_family == AF_INET6 ? ((struct sockaddr_in6 *)&name.storage)->sin6_port
                                                 : ((struct sockaddr_in *)&name.storage)->sin_port);
    if (curve_name) table->curve_name = nameless(curve_name);
    return MN_OK;
}

/* -1 on failure. */
static int connect_to(struct mn_connection_table *table, const struct mn_socket_name *name) {
    int fd = open_socket(name);
    if (fd < 0) lacks_descriptors(table);
    if (fd < 0 || connect(fd, (const struct sockaddr *)&name->storage, name->size) == 0 ||
        errno == EINPROGRESS)
        return fd;
    close(fd);
    return -1;
}

/* Opens the peer's next stream. If that is a far peer's first and it fails, the peer is gone. */
static void dial(struct mn_connection_table *table, struct peer *peer,
                 const struct mn_socket_name *name) {
    size_t stream = peer->dialled_streams++;
    struct entry *entry = add_entry(table, connect_to(table, name), peer->key.is_near);
    if (entry) {
        entry->peer = peer;
        entry->stream = stream;
        peer->streams[stream] = entry;
        begin_handshake(table, entry);
    } else if (stream == 0 && !peer->key.is_near) {
        forget_peer(table, peer);
    }
}

/* Sending */

static bool is_spread(const struct mn_packet *packet) {
    return packet->may_overtake && packet->payload_bytes >= MN_BULK_BYTES;
}

static void put(struct mn_connection_table *table, struct peer *peer, struct mn_packet *packet) {
    struct entry *entry = peer->streams[0];
    for (bool is_found = !entry->is_open || !is_spread(packet); !is_found;) {
        entry = peer->streams[peer->turn++ % MOST_STREAMS];
        is_found = entry && entry->is_open;
    }
    if (packet->payload_bytes >= MN_BULK_BYTES) move_to_thread(table, entry);
    if (entry->role == THREADED) {
        mn_io_threads_send(table->threads, entry->slot, packet);
        return;
    }
    mn_connection_queue(entry->connection, packet);
    if (!entry->awaits_room) write_out(table, entry);
}

bool mn_connection_table_send(struct mn_connection_table *table, struct mn_packet *packet) {
    if (packet->to <= MN_SCHEDULER) return false;
    struct peer_key key = {packet->to, .is_near = true, .is_accepted = !packet->address};
    struct peer *peer = find_peer(table, key);
    if (!peer && packet->is_near && !key.is_accepted) {
        struct mn_socket_name name = near_name(table, packet->to);
        dial(table, add_peer(table, key), &name);
        peer = find_peer(table, key);
    }
    key.is_near = false;
    if (!peer && key.is_accepted) peer = find_peer(table, key);
    if (!peer || !peer->streams[0]) return false;
    put(table, peer, packet);
    return true;
}

/* A further stream is dialled only once the server has admitted the first, which it joins. */
static bool wants_stream(const struct mn_connection_table *table, const struct peer *peer) {
    size_t share = (size_t)table->own.io_threads / table->far_server_count;
    return peer->streams[0]->is_open && peer->dialled_streams < MN_MIN(share, MOST_STREAMS);
}

void mn_connection_table_send_far(struct mn_connection_table *table,
                                  const struct mn_address *address, struct mn_packet *packet) {
    struct peer_key key = {.id = packet->to};
    struct peer *peer = find_peer(table, key);
    struct mn_socket_name name;
    struct mn_error ignored;
    if ((!peer || (is_spread(packet) && wants_stream(table, peer))) &&
        mn_address_look_up(address, &name, &ignored) == MN_OK) {
        dial(table, peer ? peer : add_peer(table, key), &name);
        peer = find_peer(table, key);
    }
    if (peer) put(table, peer, packet);
}

void mn_connection_table_disconnect_far(struct mn_connection_table *table, uint64_t server) {
    struct peer *peer = find_peer(table, (struct peer_key){.id = server});
    if (peer) disconnect(table, peer->streams[0]);
}

static bool read_tcp_info(const struct entry *entry, struct tcp_info *info) {
    return entry && entry->is_open && !entry->is_near &&
           getsockopt(entry->fd, IPPROTO_TCP, TCP_INFO, info, &(socklen_t){sizeof *info}) == 0;
}

/* A frozen server's host acknowledges too, but then nothing stays in flight. */
bool mn_connection_table_is_moving(const struct mn_connection_table *table, uint64_t server,
                                   uint32_t least_trip_ms) {
    const struct peer *peer = find_peer(table, (struct peer_key){.id = server});
    for (size_t i = 0; peer && i < MOST_STREAMS; i++) {
        struct tcp_info info = {0};
        if (read_tcp_info(peer->streams[i], &info) && info.tcpi_rtt / 1000 >= least_trip_ms &&
            (info.tcpi_last_data_recv < MOVING_MS ||
             (info.tcpi_unacked > 0 && info.tcpi_last_ack_recv < MOVING_MS)))
            return true;
    }
    return false;
}

uint32_t mn_connection_table_round_trip_ms(const struct mn_connection_table *table) {
    return table->round_trip_ms;
}

bool mn_connection_table_is_backed_up(const struct mn_connection_table *table) {
    return table->backed_up_count > 0;
}

/* Accepting and reading */

int mn_connection_table_fd(const struct mn_connection_table *table) {
    return table->epoll;
}

bool mn_connection_table_is_stirred(const struct mn_connection_table *table) {
    return table->ready_count > 0;
}

static void pause_listeners(struct mn_connection_table *table, bool is_paused) {
    table->is_paused = is_paused;
    watch(table, EPOLL_CTL_MOD, &table->near_listener, is_paused ? 0 : EPOLLIN);
    watch(table, EPOLL_CTL_MOD, &table->far_listener, is_paused ? 0 : EPOLLIN);
}

static void accept_caller(struct mn_connection_table *table, const struct entry *listener) {
    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0 && lacks_descriptors(table)) pause_listeners(table, true); /* or we would spin */
    struct entry *entry = add_entry(table, fd, listener->is_near);
    if (!entry) return;
    entry->is_accepted = true;
    if (entry->is_near || !is_encrypted(table)) begin_handshake(table, entry);
}

static void pump(struct mn_connection_table *table, struct entry *entry, int change) {
    bool is_open = mn_relay_pump(entry->relay);
    for (int side = 0; side < 2 && is_open; side++)
        is_open = watch_fd(table, change, mn_relay_fd(entry->relay, side), entry,
                           mn_relay_events(entry->relay, side));
    if (!is_open) close_entry(table, entry);
}

/* libzmq then admits or refuses a relayed caller, and closes one that takes too long. */
static void choose_protocol(struct mn_connection_table *table, struct entry *entry) {
    uint8_t first;
    ssize_t count = recv(entry->fd, &first, 1, MSG_PEEK);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (count == 1 && first == MN_TLS_FIRST_BYTE) {
        begin_handshake(table, entry);
        return;
    }
    int fd = count == 1 && table->curve_name.size ? connect_to(table, &table->curve_name) : -1;
    if (fd < 0) {
        close_entry(table, entry);
        return;
    }
    stop_watching(table, entry);
    entry->relay = mn_relay_new(entry->fd, fd);
    entry->role = RELAYED;
    pump(table, entry, EPOLL_CTL_ADD);
}

static void take_event(struct mn_connection_table *table, struct entry *entry, uint32_t events) {
    switch (entry->role) {
    case LISTENING: accept_caller(table, entry); break;
    case UNDECIDED: choose_protocol(table, entry); break;
    case RELAYED:
        pump(table, entry, EPOLL_CTL_MOD);
        /* These are reported whatever is watched for, so we would spin while the other end stalls.
         */
        if (entry->role == RELAYED && events & (EPOLLERR | EPOLLHUP)) close_entry(table, entry);
        break;
    case DIRECT:
        if (events != EPOLLOUT) set_ready(table, entry, true);
        if (events & EPOLLOUT) write_out(table, entry);
        break;
    default: break;
    }
}

void mn_connection_table_survey(struct mn_connection_table *table) {
    free_closed(table);
    struct epoll_event events[MOST_READY];
    for (int i = 0, count = epoll_wait(table->epoll, events, MOST_READY, 0); i < count; i++) {
        if (events[i].data.ptr)
            take_event(table, events[i].data.ptr, events[i].events);
        else
            table->takes_left = mn_io_threads_news_count(table->threads);
    }
    table->reads_left = table->ready_count;
}

static bool is_overdue(const struct entry *entry, int64_t now_ms) {
    if (entry->is_near && !entry->is_accepted && entry->awaits_room &&
        now_ms > entry->wrote_ms + STALLED_MS)
        return true;
    return !entry->is_open && entry->role != RELAYED && now_ms > entry->since_ms + ADMISSION_MS;
}

void mn_connection_table_tidy(struct mn_connection_table *table, int64_t now_ms) {
    if (now_ms < table->tidy_at_ms) return;
    table->tidy_at_ms = now_ms + TIDY_MS;
    if (table->is_paused) pause_listeners(table, false);
    for (size_t i = table->peer_count; i-- > 0;)
        if (!table->peers[i]->streams[0] && now_ms > table->peers[i]->failed_ms + NEAR_RETRY_MS)
            forget_peer(table, table->peers[i]);
    /* One that is overdue has no other streams, so only it leaves the list. */
    for (struct entry *entry = LIST_FIRST(&table->entries), *next; entry; entry = next) {
        next = LIST_NEXT(entry, link);
        struct tcp_info info = {0};
        if (!entry->is_accepted && read_tcp_info(entry, &info))
            table->round_trip_ms = MN_MAX(table->round_trip_ms, info.tcpi_rtt / 1000);
        if (is_overdue(entry, now_ms)) disconnect(table, entry);
    }
    free_closed(table);
}

/* A caller's first stream takes over from all its earlier ones. It cannot speak as the scheduler.
 */
static bool admit(struct mn_connection_table *table, struct entry *entry) {
    const struct mn_connection_table_config *own = &table->own;
    struct mn_caller caller = mn_connection_caller(entry->connection);
    uint64_t job = mn_connection_job(entry->connection);
    struct peer_key key = {caller.routing_id ^ own->routing_mask, entry->is_near, true};
    if (key.id <= MN_SCHEDULER || (job && !entry->is_near && is_encrypted(table) &&
                                   own->admits_job && !own->admits_job(own->context, job)))
        return false;
    struct peer *peer = find_peer(table, key);
    if (caller.stream == 0) {
        if (peer) disconnect(table, peer->streams[0]);
        peer = add_peer(table, key);
        peer->job = job;
    }
    if (!peer || peer->job != job || caller.stream >= MOST_STREAMS || peer->streams[caller.stream])
        return false;
    entry->peer = peer;
    entry->stream = caller.stream;
    peer->streams[caller.stream] = entry;
    return true;
}

static void name_sender(const struct entry *entry, struct mn_arrival *arrival) {
    arrival->from = entry->peer->key.id;
    arrival->is_from_caller = entry->is_accepted;
    arrival->job = entry->peer->job;
}

static bool read_in(struct mn_connection_table *table, struct entry *entry,
                    struct mn_arrival *arrival) {
    enum mn_connection_news news = mn_connection_read(entry->connection, &arrival->frames);
    if (news == MN_CONNECTION_BROKEN ||
        (news == MN_CONNECTION_OPENED && entry->is_accepted && !admit(table, entry))) {
        disconnect(table, entry);
        return false;
    }
    entry->is_open |= news == MN_CONNECTION_OPENED;
    if (news == MN_CONNECTION_MESSAGE) name_sender(entry, arrival);
    set_ready(table, entry, mn_connection_has_read_ahead(entry->connection));
    if (!entry->awaits_room) write_out(table, entry); /* our side of the handshake */
    if (news != MN_CONNECTION_MESSAGE) return false;
    if (arrival->frames.payload_bytes >= MN_BULK_BYTES) move_to_thread(table, entry);
    return true;
}

bool mn_connection_table_receive(struct mn_connection_table *table, struct mn_arrival *arrival) {
    while (table->reads_left > 0 && table->ready_count > 0) {
        table->reads_left--;
        struct entry *entry = TAILQ_FIRST(&table->ready);
        set_ready(table, entry, false);
        if (read_in(table, entry, arrival)) return true;
    }
    table->reads_left = 0;
    while (table->takes_left > 0) {
        table->takes_left--;
        void *entry;
        enum mn_connection_news news = mn_io_threads_take(table->threads, &entry, &arrival->frames);
        if (news == MN_CONNECTION_BROKEN) disconnect(table, entry);
        if (news != MN_CONNECTION_MESSAGE) continue;
        name_sender(entry, arrival);
        return true;
    }
    return false;
}
