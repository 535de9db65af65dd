#include "lib/transport/channel.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <zmq.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "lib/transport/connection_table.h"

enum {
    LAST_WORDS_MS = 50,
    /* ZeroMQ never reconnects after some refusals, and a name may have moved: a link that has had
     * no answer for this long is dialled afresh. */
    REDIAL_MS = 5000,
    /* The first redial may follow an idle spell after a packet that needed no answer. */
    FIRST_COMPLAINT_DIAL = 2,
    COMPLAINT_DIALS = 10,
};

enum { MOST_IO_THREADS = 64, MOST_DEFAULT_IO_THREADS = 8 };

/* What is polled. The first three are libzmq's. */
enum { DEALER, LISTENER, GATE, CONNECTIONS, WAKE, ITEMS };

/* Asking a socket whether it has a message costs a system call. The answer can change only when the
 * socket is used or its descriptor is readable, so the others are not asked. */
struct watched {
    void *socket; /* may be NULL */
    int fd;
    bool is_stirred;
};

struct link {
    uint64_t peer;
    struct mn_address address; /* no host until it is resolved */
    int64_t dialled_ms, used_ms;
    int64_t unanswered_since_ms; /* and since it was dialled */
    unsigned vain_dials;         /* since the last answer */
};

struct job_key {
    uint64_t job;
    char public_key[41];
};

struct mn_channel {
    struct mn_cluster cluster;
    uint64_t id;
    /* Whoever dials under a peer's routing id takes over its connection, and node ids are no
     * secret. So a routing id is the id XOR this, which only members know. */
    uint64_t routing_mask;
    mn_job_lister *list_job;
    void *jobs;
    struct job_key *job_keys; /* as last listed, since each takes 50 us to derive */
    size_t job_key_count;
    mn_person_finder *find_person;
    void *people;
    void *context;
    struct watched sockets[CONNECTIONS]; /* the dealer is the scheduler's link */
    struct link **links;                 /* in the order of their peers */
    size_t link_count;
    int64_t tidy_at_ms;
    struct mn_connection_table *connections;
    size_t turn;
    bool is_scheduler;
    uint64_t *unreachable; /* peers that the scheduler has yet to be told of */
    size_t unreachable_count;
    char *complaint;
    struct mn_decoder *decoder;
    zmq_msg_t payload;
    struct mn_frames frames[MN_MOST_EVENTS]; /* instead, of messages from connections */
    size_t frames_count;
    float *aligned_payload;
    bool keeps_frames_mapped;
};

static void set_option(void *socket, int option, int value) {
    zmq_setsockopt(socket, option, &value, sizeof value);
}

static void set_key(void *socket, int option, const char *key) {
    zmq_setsockopt(socket, option, key, strlen(key) + 1);
}

static struct watched open_socket(struct mn_channel *channel, int type,
                                  const struct mn_address *address) {
    void *socket = zmq_socket(channel->context, type);
    struct watched watched = {socket, -1, true};
    if (!socket) return watched;
    zmq_getsockopt(socket, ZMQ_FD, &watched.fd, &(size_t){sizeof watched.fd});
    int64_t frame_bytes =
        channel->is_scheduler || type == ZMQ_DEALER ? MN_MAX_CONTROL_BYTES : MN_MAX_FRAME_BYTES;
    zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &frame_bytes, sizeof frame_bytes);
    set_option(socket, ZMQ_LINGER, 0);
    set_option(socket, ZMQ_TCP_KEEPALIVE, 1); /* nothing else tells of a vanished host */
    set_option(socket, ZMQ_SNDHWM, MN_UNSENT_MESSAGES);
    set_option(socket, ZMQ_IPV6, address && strchr(address->host, ':'));
    return watched;
}

/* Each frame is a block from malloc. glibc keeps free memory up to twice the largest block that it
 * has seen freed; with less than the frames in flight, each would be faulted in afresh. A
 * process that only ever sees small frames is spared the hoard. */
static void keep_frames_mapped(struct mn_channel *channel, size_t payload_bytes) {
    if (channel->keeps_frames_mapped || payload_bytes < MN_BATCH_BYTES / 2) return;
    channel->keeps_frames_mapped = true;
    void *volatile block = malloc((size_t)2 * MN_MAX_FRAME_BYTES);
    free(block);
}

/* On two cores or fewer, a thread's wake-ups cost more than it can win. */
static int choose_io_threads(int *count, struct mn_error *err) {
    const char *text = getenv("MONSOON_IO_THREADS");
    int cores = mn_core_count();
    int64_t wanted = cores > 2 ? MN_MIN(cores / 2, MOST_DEFAULT_IO_THREADS) : 0;
    if (text && *text &&
        (!mn_parse_integer(text, &wanted) || wanted < 0 || wanted > MOST_IO_THREADS))
        return mn_fail(err, MN_EINVAL, "MONSOON_IO_THREADS takes a number from 0 to %d, not \"%s\"",
                       MOST_IO_THREADS, text);
    *count = (int)wanted;
    return MN_OK;
}

static bool is_listed(void *context, uint64_t job) {
    const struct mn_channel *channel = context;
    uint64_t listed = 0;
    for (size_t i = 0; channel->list_job && (listed = channel->list_job(channel->jobs, i)); i++)
        if (listed == job) break;
    return listed == job;
}

int mn_channel_new(const struct mn_cluster *cluster, struct mn_channel **out,
                   struct mn_error *err) {
    int io_threads = 0;
    MN_TRY(choose_io_threads(&io_threads, err));
    struct mn_channel *channel = mn_alloc(1, sizeof *channel);
    channel->cluster = *cluster;
    channel->decoder = mn_decoder_new();
    zmq_msg_init(&channel->payload);
    channel->context = zmq_ctx_new();
    if (!channel->context || getrandom(&channel->id, sizeof channel->id, 0) < 0) {
        mn_error_set_errno(err, "cannot start ZeroMQ");
        mn_channel_free(channel);
        return MN_EIO;
    }
    channel->id |= 0x80; /* not the scheduler's; and ZeroMQ reserves a first byte of zero */
    channel->routing_mask = mn_cluster_secret_number(cluster) & ~UINT64_C(0x80);
    channel->connections = mn_connection_table_new((struct mn_connection_table_config){
        channel->id, channel->routing_mask, &channel->cluster, io_threads, is_listed, channel});
    *out = channel;
    return MN_OK;
}

static void release_frames(struct mn_channel *channel) {
    while (channel->frames_count > 0) mn_frames_release(&channel->frames[--channel->frames_count]);
}

void mn_channel_free(struct mn_channel *channel) {
    if (!channel) return;
    if (channel->sockets[DEALER].socket)
        set_option(channel->sockets[DEALER].socket, ZMQ_LINGER, LAST_WORDS_MS);
    for (size_t i = 0; i < MN_COUNT(channel->sockets); i++)
        if (channel->sockets[i].socket) zmq_close(channel->sockets[i].socket);
    for (size_t i = 0; i < channel->link_count; i++) free(channel->links[i]);
    zmq_msg_close(&channel->payload);
    while (channel->context && zmq_ctx_term(channel->context) != 0 && errno == EINTR) continue;
    mn_connection_table_free(channel->connections);
    release_frames(channel);
    mn_decoder_free(channel->decoder);
    free(channel->aligned_payload);
    free(channel->unreachable);
    free(channel->complaint);
    free(channel->job_keys);
    free(channel->links);
    free(channel);
}

uint64_t mn_channel_id(const struct mn_channel *channel) {
    return channel->id;
}

static int open_listener(struct mn_channel *channel, const struct mn_address *address,
                         struct mn_error *err) {
    /* The gate comes first: without one, ZeroMQ admits anyone who knows our public key. */
    channel->sockets[GATE] = open_socket(channel, ZMQ_REP, NULL);
    void *gate = channel->sockets[GATE].socket;
    if (!gate || zmq_bind(gate, "inproc://zeromq.zap.01") != 0)
        return mn_fail_errno(err, "cannot set up authentication");
    channel->sockets[LISTENER] = open_socket(channel, ZMQ_ROUTER, address);
    void *listener = channel->sockets[LISTENER].socket;
    if (!listener) return mn_fail_errno(err, "cannot open a socket");
    set_option(listener, ZMQ_ROUTER_MANDATORY, 1);
    set_option(listener, ZMQ_ROUTER_HANDOVER, 1);
    set_option(listener, ZMQ_BACKLOG, MN_MAX_WORKERS);
    if (!channel->is_scheduler) set_option(listener, ZMQ_RCVHWM, MN_QUEUED_MESSAGES);
    set_option(listener, ZMQ_CURVE_SERVER, 1);
    const struct mn_cluster *cluster = &channel->cluster;
    set_key(listener, ZMQ_CURVE_SECRETKEY,
            channel->is_scheduler ? cluster->scheduler.secret_key : cluster->member.secret_key);
    return MN_OK;
}

/* The port is ours, and passes CURVE callers on to libzmq. */
static int listen_as_server(struct mn_channel *channel, struct mn_address *address,
                            struct mn_error *err) {
    mn_connection_table_listen_near(channel->connections);
    if (*channel->cluster.tensor_token)
        return mn_connection_table_listen_far(channel->connections, address, NULL, err);
    MN_TRY(open_listener(channel, NULL, err));
    char endpoint[64];
    snprintf(endpoint, sizeof endpoint, "ipc://@monsoon-curve-%016" PRIx64, channel->id);
    if (zmq_bind(channel->sockets[LISTENER].socket, endpoint) != 0)
        return mn_fail_errno(err, "cannot listen on a Unix socket");
    return mn_connection_table_listen_far(channel->connections, address, strchr(endpoint, '@') + 1,
                                          err);
}

int mn_channel_listen(struct mn_channel *channel, struct mn_address *address, enum mn_listener role,
                      struct mn_error *err) {
    MN_TRY(mn_address_resolve(address, err));
    channel->is_scheduler = role == MN_LISTEN_AS_SCHEDULER;
    if (!channel->is_scheduler) return listen_as_server(channel, address, err);
    MN_TRY(open_listener(channel, address, err));
    void *listener = channel->sockets[LISTENER].socket;
    char endpoint[320];
    size_t endpoint_bytes = sizeof endpoint;
    snprintf(endpoint, sizeof endpoint, "tcp://%s", mn_address_text(address).text);
    if (zmq_bind(listener, endpoint) != 0 ||
        zmq_getsockopt(listener, ZMQ_LAST_ENDPOINT, endpoint, &endpoint_bytes) != 0)
        return mn_fail_errno(err, "cannot listen on %s", mn_address_text(address).text);
    address->port = (int)strtol(strrchr(endpoint, ':') + 1, NULL, 10);
    return MN_OK;
}

void mn_channel_admit_people(struct mn_channel *channel, mn_person_finder *find, void *context) {
    channel->find_person = find;
    channel->people = context;
}

void mn_channel_admit_jobs(struct mn_channel *channel, mn_job_lister *list, void *context) {
    channel->list_job = list;
    channel->jobs = context;
}

static void close_link(struct mn_channel *channel, const struct link *link) {
    struct watched *dealer = &channel->sockets[DEALER];
    if (link->peer != MN_SCHEDULER) {
        mn_connection_table_disconnect_far(channel->connections, link->peer);
    } else if (dealer->socket) {
        zmq_close(dealer->socket);
        *dealer = (struct watched){0};
    }
}

static bool dial_scheduler(struct mn_channel *channel, const struct mn_address *address) {
    channel->sockets[DEALER] = open_socket(channel, ZMQ_DEALER, address);
    void *socket = channel->sockets[DEALER].socket;
    if (!socket) return false;
    uint64_t routing_id = channel->id ^ channel->routing_mask;
    zmq_setsockopt(socket, ZMQ_ROUTING_ID, &routing_id, sizeof routing_id);
    set_key(socket, ZMQ_CURVE_SERVERKEY, channel->cluster.scheduler.public_key);
    set_key(socket, ZMQ_CURVE_PUBLICKEY, channel->cluster.own.public_key);
    set_key(socket, ZMQ_CURVE_SECRETKEY, channel->cluster.own.secret_key);
    char *endpoint = mn_format("tcp://%s", mn_address_text(address).text);
    zmq_connect(socket, endpoint);
    free(endpoint);
    return true;
}

/* Leaves the link without a host if the address is of no use just now. A server's connection is
 * made by the first packet that finds none. */
static void dial(struct mn_channel *channel, struct link *link, const char *address_text) {
    close_link(channel, link);
    *link = (struct link){link->peer, .dialled_ms = mn_now_ms(), .unanswered_since_ms = MN_NEVER,
                          .vain_dials = link->vain_dials};
    struct mn_address address = channel->cluster.scheduler_address;
    struct mn_error ignored;
    if (address_text && mn_address_parse(address_text, &address, &ignored) != MN_OK) return;
    if (mn_address_resolve(&address, &ignored) != MN_OK) return;
    if (link->peer != MN_SCHEDULER || dial_scheduler(channel, &address)) link->address = address;
}

static void redial(struct mn_channel *channel, struct link *link, const char *address) {
    if (!address) mn_cluster_follow(&channel->cluster);
    dial(channel, link, address);
    if (++link->vain_dials % COMPLAINT_DIALS != FIRST_COMPLAINT_DIAL || !address) return;
    free(channel->complaint);
    channel->complaint =
        mn_format("Waiting for the server at %s; it is overloaded, or out of reach "
                  "(check its --advertise, and any firewall)",
                  address);
}

char *mn_channel_take_complaint(struct mn_channel *channel) {
    const char *trouble = mn_connection_table_take_trouble(channel->connections);
    if (trouble) return mn_copy_text(trouble);
    char *complaint = channel->complaint;
    channel->complaint = NULL;
    return complaint;
}

static int compare_to_link(const void *peer, const void *link) {
    uint64_t wanted = *(const uint64_t *)peer, found = (*(struct link *const *)link)->peer;
    return (wanted > found) - (wanted < found);
}

static struct link *find_link(const struct mn_channel *channel, uint64_t peer) {
    if (channel->link_count == 0) return NULL;
    struct link **found =
        bsearch(&peer, channel->links, channel->link_count, sizeof *found, compare_to_link);
    return found ? *found : NULL;
}

static struct link *add_link(struct mn_channel *channel, const struct mn_packet *packet) {
    struct link *link = mn_copy_bytes(&(struct link){.peer = packet->to}, sizeof *link);
    MN_APPEND(channel->links, channel->link_count, link);
    size_t place = channel->link_count - 1;
    for (; place > 0 && channel->links[place - 1]->peer > link->peer; place--)
        channel->links[place] = channel->links[place - 1];
    channel->links[place] = link;
    dial(channel, link, packet->address);
    return link;
}

static struct link *link_for(struct mn_channel *channel, const struct mn_packet *packet) {
    struct link *link = find_link(channel, packet->to);
    if (!link) link = add_link(channel, packet);
    int64_t now_ms = mn_now_ms();
    int64_t silent_since_ms = *link->address.host ? link->unanswered_since_ms : link->dialled_ms;
    if (silent_since_ms < now_ms - REDIAL_MS) {
        /* On a thin link one message can take longer than that, and a redial would lose it. */
        if (mn_connection_table_is_moving(channel->connections, link->peer, 0))
            link->unanswered_since_ms = now_ms;
        else
            redial(channel, link, packet->address);
    }
    link->unanswered_since_ms = MN_MIN(link->unanswered_since_ms, now_ms);
    link->used_ms = now_ms;
    return link;
}

static void free_payload(void *payload, void *hint) {
    (void)hint;
    free(payload);
}

static void send_packet(struct mn_channel *channel, struct mn_packet *packet) {
    keep_frames_mapped(channel, packet->payload_bytes);
    if (mn_connection_table_send(channel->connections, packet)) return;
    bool is_dialled = packet->address || packet->to == MN_SCHEDULER;
    const struct link *link = is_dialled ? link_for(channel, packet) : NULL;
    if (link && packet->to != MN_SCHEDULER) {
        if (*link->address.host)
            mn_connection_table_send_far(channel->connections, &link->address, packet);
        return;
    }
    struct watched *watched = &channel->sockets[link ? DEALER : LISTENER];
    void *socket = watched->socket;
    if (!socket) return;
    mn_packet_settle(packet, 0);
    watched->is_stirred = true;
    uint64_t routing_id = packet->to ^ channel->routing_mask;
    if (!link && zmq_send(socket, &routing_id, sizeof routing_id, ZMQ_DONTWAIT | ZMQ_SNDMORE) < 0) {
        if (errno == EHOSTUNREACH && channel->is_scheduler)
            MN_APPEND(channel->unreachable, channel->unreachable_count, packet->to);
        return;
    }
    int more = packet->payload_bytes ? ZMQ_SNDMORE : 0;
    if (zmq_send(socket, packet->header, packet->header_bytes, ZMQ_DONTWAIT | more) < 0 || !more)
        return;
    zmq_msg_t frame;
    if (zmq_msg_init_data(&frame, packet->payload, packet->payload_bytes,
                          packet->is_lent ? NULL : free_payload, NULL) != 0)
        abort();
    packet->payload = NULL;
    if (zmq_msg_send(&frame, socket, ZMQ_DONTWAIT) < 0) zmq_msg_close(&frame);
}

void mn_channel_send(struct mn_channel *channel, struct mn_outbox *outbox, bool log) {
    for (size_t i = 0; i < outbox->packet_count; i++) send_packet(channel, &outbox->packets[i]);
    for (size_t i = 0; log && i < outbox->log_line_count; i++) mn_log("%s", outbox->log_lines[i]);
    mn_outbox_empty(outbox);
}

bool mn_channel_is_crawling(const struct mn_channel *channel, uint64_t server) {
    enum { SLOW_TRIP_MS = 100 };
    return mn_connection_table_is_moving(channel->connections, server, SLOW_TRIP_MS);
}

uint32_t mn_channel_round_trip_ms(const struct mn_channel *channel) {
    return mn_connection_table_round_trip_ms(channel->connections);
}

bool mn_channel_is_backed_up(const struct mn_channel *channel) {
    return mn_connection_table_is_backed_up(channel->connections);
}

/* Waiting, admitting and reading. */

/* Nobody says when a server is gone for good, so a link that is not used is closed. */
enum { UNUSED_MS = 60000, TIDY_MS = 1000 };

/* A connection's user id is its key, or for a task this and the job's id. No key has a space. */
static const char job_prefix[] = "job ";

/* Fills in the event's rights. Returns false if the user has none. */
static bool identify(const struct mn_channel *channel, const char *user, struct mn_event *event) {
    if (!user) return false;
    if (strcmp(user, channel->cluster.member.public_key) == 0) return true;
    if (strncmp(user, job_prefix, strlen(job_prefix)) == 0) {
        event->rights = MN_RIGHTS_TASK;
        event->job = strtoull(user + strlen(job_prefix), NULL, 10);
        return true;
    }
    event->rights = MN_RIGHTS_PERSON;
    event->person = channel->find_person ? channel->find_person(channel->people, user) : NULL;
    return event->person != NULL;
}

static struct job_key key_of_job(const struct mn_channel *channel, uint64_t job, size_t hint) {
    for (size_t i = 0; i < channel->job_key_count; i++) {
        const struct job_key *known = &channel->job_keys[(hint + i) % channel->job_key_count];
        if (known->job == job) return *known;
    }
    struct job_key key = {.job = job};
    struct mn_cluster tasks = mn_cluster_for_job(&channel->cluster, job);
    memcpy(key.public_key, tasks.own.public_key, sizeof key.public_key);
    return key;
}

/* The listed job that has this key, or 0. */
static uint64_t find_job(struct mn_channel *channel, const char *public_key) {
    struct job_key *keys = NULL;
    size_t count = 0;
    uint64_t found = 0;
    for (uint64_t job; channel->list_job && (job = channel->list_job(channel->jobs, count));) {
        struct job_key key = key_of_job(channel, job, count);
        MN_APPEND(keys, count, key);
        if (strcmp(key.public_key, public_key) == 0) found = job;
    }
    free(channel->job_keys);
    channel->job_keys = keys;
    channel->job_key_count = count;
    return found;
}

enum { ZAP_FRAMES = 8, ZAP_FRAME_BYTES = 256 };
struct zap_frame {
    uint8_t bytes[ZAP_FRAME_BYTES];
    int size;
};

static bool frame_is(const struct zap_frame *frame, const void *bytes, size_t size) {
    return size > 0 && (size_t)frame->size == size && sodium_memcmp(frame->bytes, bytes, size) == 0;
}

/* Answers one ZAP request (ZeroMQ RFC 27). */
static void check_credentials(struct mn_channel *channel) {
    enum { SERIAL = 1, MECHANISM = 5, KEY = 6 };
    struct zap_frame frames[ZAP_FRAMES + 1] = {0};
    for (int i = 0, more = 1; more; i = MN_MIN(i + 1, ZAP_FRAMES)) {
        frames[i].size =
            zmq_recv(channel->sockets[GATE].socket, frames[i].bytes, ZAP_FRAME_BYTES, ZMQ_DONTWAIT);
        if (frames[i].size < 0) return;
        zmq_getsockopt(channel->sockets[GATE].socket, ZMQ_RCVMORE, &more, &(size_t){sizeof more});
    }
    char key[41] = "";
    if (frame_is(&frames[MECHANISM], "CURVE", 5) && frames[KEY].size == 32)
        zmq_z85_encode(key, frames[KEY].bytes, 32);
    bool admitted = identify(channel, key, &(struct mn_event){0});
    uint64_t job = admitted ? 0 : find_job(channel, key);
    if (job) snprintf(key, sizeof key, "%s%" PRIu64, job_prefix, job);
    zmq_send(channel->sockets[GATE].socket, "1.0", 3, ZMQ_SNDMORE);
    zmq_send(channel->sockets[GATE].socket, frames[SERIAL].bytes,
             (size_t)MN_MIN(frames[SERIAL].size, ZAP_FRAME_BYTES), ZMQ_SNDMORE);
    zmq_send(channel->sockets[GATE].socket, admitted || job ? "200" : "400", 3, ZMQ_SNDMORE);
    zmq_send(channel->sockets[GATE].socket, "", 0, ZMQ_SNDMORE);
    zmq_send(channel->sockets[GATE].socket, key, strlen(key), ZMQ_SNDMORE);
    zmq_send(channel->sockets[GATE].socket, "", 0, 0);
}

static void close_unused_links(struct mn_channel *channel, int64_t now_ms) {
    if (now_ms < channel->tidy_at_ms) return;
    channel->tidy_at_ms = now_ms + TIDY_MS;
    size_t kept = 0;
    for (size_t i = 0; i < channel->link_count; i++) {
        struct link *link = channel->links[i];
        if (link->used_ms > now_ms - UNUSED_MS) {
            channel->links[kept++] = link;
        } else {
            close_link(channel, link);
            free(link);
        }
    }
    channel->link_count = kept;
}

static void expose_payload(struct mn_channel *channel, struct mn_event *event) {
    void *data = zmq_msg_data(&channel->payload);
    event->payload_bytes = zmq_msg_size(&channel->payload);
    keep_frames_mapped(channel, event->payload_bytes);
    if ((uintptr_t)data % sizeof(float) != 0) { /* small frames arrive at any address */
        channel->aligned_payload = mn_resize(channel->aligned_payload, event->payload_bytes, 1);
        data = memcpy(channel->aligned_payload, data, event->payload_bytes);
    }
    event->payload = data;
}

static int decode(struct mn_channel *channel, const struct mn_frames *frames,
                  struct mn_event *event, struct mn_error *err) {
    const Mn__Envelope *message;
    if (frames->count > 2) return mn_fail(err, MN_EINVAL, "a message with too many frames");
    MN_TRY(mn_decode(channel->decoder, frames->header, frames->header_bytes, &message, err));
    event->message = message;
    return MN_OK;
}

static void refuse(struct mn_channel *channel, uint64_t caller, const struct mn_frames *frames,
                   const char *reason) {
    if (mn_header_is_refusal(frames->header, frames->header_bytes)) return;
    struct mn_outbox outbox = {0};
    mn_outbox_refuse(&outbox, caller, reason);
    mn_channel_send(channel, &outbox, false);
    mn_outbox_release(&outbox);
}

/* Reads all frames of one message: [sender's id, on the listener,] header [, payload]. */
static void read_message(struct mn_channel *channel, void *socket, struct mn_event *event) {
    bool listening = socket == channel->sockets[LISTENER].socket;
    int id_bytes = sizeof event->from;
    if (listening) id_bytes = zmq_recv(socket, &event->from, sizeof event->from, ZMQ_DONTWAIT);
    if (listening) event->from ^= channel->routing_mask;
    zmq_msg_t header;
    zmq_msg_init(&header);
    size_t extra_frames = 0;
    bool read = id_bytes >= 0 && zmq_msg_recv(&header, socket, ZMQ_DONTWAIT) >= 0;
    for (bool more = read && zmq_msg_more(&header); more; extra_frames++)
        more = zmq_msg_recv(&channel->payload, socket, ZMQ_DONTWAIT) >= 0 &&
               zmq_msg_more(&channel->payload);

    /* A caller cannot speak as the scheduler, or be answered under an id of another size. */
    if (read && id_bytes == sizeof event->from && !(listening && event->from == MN_SCHEDULER)) {
        struct mn_error err;
        struct mn_frames frames = {zmq_msg_data(&header), .header_bytes = zmq_msg_size(&header),
                                   .count = 1 + extra_frames};
        int code = listening && !identify(channel, zmq_msg_gets(&header, "User-Id"), event)
                       ? mn_fail(&err, MN_EINVAL, "this credential has been revoked")
                       : decode(channel, &frames, event, &err);
        if (code == MN_OK && extra_frames) expose_payload(channel, event);
        if (code != MN_OK && listening) refuse(channel, event->from, &frames, err.text);
    }
    zmq_msg_close(&header);
}

static void note_answer(struct link *link) {
    link->unanswered_since_ms = MN_NEVER;
    link->vain_dials = 0;
}

static bool read_connection(struct mn_channel *channel, struct mn_event *event) {
    struct mn_arrival arrival;
    if (!mn_connection_table_receive(channel->connections, &arrival)) return false;
    channel->frames[channel->frames_count++] = arrival.frames;
    event->from = arrival.from;
    event->rights = arrival.job ? MN_RIGHTS_TASK : MN_RIGHTS_MEMBER;
    event->job = arrival.job;
    struct mn_error err;
    if (decode(channel, &arrival.frames, event, &err) == MN_OK) {
        event->payload = arrival.frames.payload;
        event->payload_bytes = arrival.frames.payload_bytes;
        keep_frames_mapped(channel, event->payload_bytes);
    } else if (arrival.is_from_caller) {
        refuse(channel, arrival.from, &arrival.frames, err.text);
    }
    struct link *link = arrival.is_from_caller ? NULL : find_link(channel, arrival.from);
    if (link) {
        note_answer(link);
        link->used_ms = event->now_ms;
    }
    return true;
}

static bool has_message(struct watched *watched) {
    int events = 0;
    if (watched->socket && watched->is_stirred &&
        zmq_getsockopt(watched->socket, ZMQ_EVENTS, &events, &(size_t){sizeof events}) != 0)
        return false; /* a signal: ask again */
    return watched->is_stirred = events & ZMQ_POLLIN;
}

/* Returns false at the deadline, and on a signal. */
static bool await_any(struct mn_channel *channel, int64_t deadline_ms, struct pollfd items[ITEMS]) {
    for (;;) {
        bool is_ready = mn_connection_table_is_stirred(channel->connections);
        for (size_t i = 0; i < MN_COUNT(channel->sockets); i++) {
            struct watched *watched = &channel->sockets[i];
            is_ready = is_ready || has_message(watched);
            items[i] = (struct pollfd){watched->socket ? watched->fd : -1, POLLIN, 0};
        }
        int64_t wait_ms = deadline_ms == MN_NEVER ? -1 : MN_MAX(deadline_ms - mn_now_ms(), 0);
        int count = poll(items, ITEMS, is_ready ? 0 : (int)MN_MIN(wait_ms, INT32_MAX));
        if (count < 0 || (count == 0 && !is_ready)) return false;
        for (size_t i = 0; i < MN_COUNT(channel->sockets); i++) {
            channel->sockets[i].is_stirred |= items[i].revents != 0;
            is_ready = is_ready || has_message(&channel->sockets[i]);
        }
        if (is_ready || items[CONNECTIONS].revents || items[WAKE].revents) return true;
        if (wait_ms == 0) return false;
    }
}

/* The dealer and the listener take turns. */
static bool read_socket(struct mn_channel *channel, struct mn_event *event) {
    for (int tried = 0; tried < 2; tried++) {
        struct watched *watched = &channel->sockets[channel->turn++ % 2 ? LISTENER : DEALER];
        if (!has_message(watched)) continue;
        if (watched == &channel->sockets[DEALER]) {
            event->from = MN_SCHEDULER;
            note_answer(find_link(channel, MN_SCHEDULER));
        }
        read_message(channel, watched->socket, event);
        return true;
    }
    return false;
}

bool mn_channel_receive(struct mn_channel *channel, int64_t deadline_ms, int wake_fd,
                        struct mn_event *event) {
    *event = (struct mn_event){.now_ms = mn_now_ms()};
    release_frames(channel);
    if (channel->unreachable_count > 0) {
        event->from = channel->unreachable[--channel->unreachable_count];
        event->is_unreachable = true;
        return false;
    }
    if (read_connection(channel, event)) return false;
    close_unused_links(channel, event->now_ms);
    mn_connection_table_tidy(channel->connections, event->now_ms);
    struct pollfd items[ITEMS] = {
        [CONNECTIONS] = {mn_connection_table_fd(channel->connections), POLLIN, 0},
        [WAKE] = {wake_fd, POLLIN, 0}};
    bool is_any_ready = await_any(channel, deadline_ms, items);
    event->now_ms = mn_now_ms();
    if (!is_any_ready) return false;

    bool is_woken = items[WAKE].revents != 0;
    if (items[CONNECTIONS].revents || mn_connection_table_is_stirred(channel->connections))
        mn_connection_table_survey(channel->connections);
    if (has_message(&channel->sockets[GATE])) check_credentials(channel);
    if (!read_socket(channel, event)) read_connection(channel, event);
    return is_woken;
}

bool mn_channel_receive_more(struct mn_channel *channel, struct mn_event *event) {
    *event = (struct mn_event){.now_ms = mn_now_ms()};
    bool has_more = channel->frames_count < MN_MOST_EVENTS &&
                    mn_decoder_keep(channel->decoder, true) && read_connection(channel, event);
    mn_decoder_keep(channel->decoder, false);
    return has_more;
}
