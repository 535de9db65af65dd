#include "lib/transport/channel.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/transport/channel_parts.h"

enum {
    LAST_WORDS_MS = 50,
    /* ZeroMQ never reconnects after some refusals, and a name may have moved: a link that has had
     * no answer for this long is dialled afresh. */
    REDIAL_MS = 5000,
    /* The first redial may follow an idle spell after a packet that needed no answer. */
    FIRST_COMPLAINT_DIAL = 2,
    COMPLAINT_DIALS = 10,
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
    int64_t frame_bytes = MN_MAX_FRAME_BYTES;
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
void mn_channel_keep_frames_mapped(struct mn_channel *channel, size_t payload_bytes) {
    if (channel->keeps_frames_mapped || payload_bytes < MN_BATCH_BYTES / 2) return;
    channel->keeps_frames_mapped = true;
    void *volatile block = malloc((size_t)2 * MN_MAX_FRAME_BYTES);
    free(block);
}

int mn_channel_new(const struct mn_cluster *cluster, struct mn_channel **out,
                   struct mn_error *err) {
    struct mn_channel *channel = mn_alloc(1, sizeof *channel);
    channel->cluster = *cluster;
    channel->decoder = mn_decoder_new();
    channel->items = mn_alloc(OTHER_ITEMS, sizeof *channel->items);
    zmq_msg_init(&channel->payload);
    channel->context = zmq_ctx_new();
    if (!channel->context || getrandom(&channel->id, sizeof channel->id, 0) < 0) {
        mn_error_set_errno(err, "cannot start ZeroMQ");
        mn_channel_free(channel);
        return MN_EIO;
    }
    zmq_ctx_set(channel->context, ZMQ_MAX_SOCKETS, 2 * MN_MAX_SERVERS);
    channel->id |= 0x80; /* not the scheduler's; and ZeroMQ reserves a first byte of zero */
    channel->routing_mask = mn_cluster_secret_number(cluster) & ~UINT64_C(0x80);
    channel->connections = mn_connections_new(
        (struct mn_connections_config){channel->id, channel->routing_mask, &channel->cluster});
    *out = channel;
    return MN_OK;
}

void mn_channel_free(struct mn_channel *channel) {
    if (!channel) return;
    for (size_t i = 0; i < channel->link_count; i++) {
        if (!channel->links[i].watched.socket) continue;
        if (channel->links[i].peer == MN_SCHEDULER)
            set_option(channel->links[i].watched.socket, ZMQ_LINGER, LAST_WORDS_MS);
        zmq_close(channel->links[i].watched.socket);
    }
    if (channel->listener.socket) zmq_close(channel->listener.socket);
    if (channel->gate.socket) zmq_close(channel->gate.socket);
    zmq_msg_close(&channel->payload);
    while (channel->context && zmq_ctx_term(channel->context) != 0 && errno == EINTR) continue;
    mn_connections_free(channel->connections);
    mn_frames_release(&channel->frames);
    mn_decoder_free(channel->decoder);
    free(channel->aligned_payload);
    free(channel->items);
    free(channel->unreachable);
    free(channel->complaint);
    free(channel->job_keys);
    free(channel->links);
    free(channel);
}

uint64_t mn_channel_id(const struct mn_channel *channel) {
    return channel->id;
}

int mn_channel_listen(struct mn_channel *channel, struct mn_address *address, enum mn_listener role,
                      struct mn_error *err) {
    MN_TRY(mn_address_resolve(address, err));
    const struct mn_cluster *cluster = &channel->cluster;
    channel->is_scheduler = role == MN_LISTEN_AS_SCHEDULER;
    if (!channel->is_scheduler) mn_connections_listen_near(channel->connections);
    if (!channel->is_scheduler && *cluster->tensor_token)
        return mn_connections_listen_far(channel->connections, address, err);

    /* The gate comes first: without one, ZeroMQ admits anyone who knows our public key. */
    channel->gate = open_socket(channel, ZMQ_REP, NULL);
    if (!channel->gate.socket || zmq_bind(channel->gate.socket, "inproc://zeromq.zap.01") != 0)
        return mn_fail_errno(err, "cannot set up authentication");
    channel->listener = open_socket(channel, ZMQ_ROUTER, address);
    if (!channel->listener.socket) return mn_fail_errno(err, "cannot open a socket");
    set_option(channel->listener.socket, ZMQ_ROUTER_MANDATORY, 1);
    set_option(channel->listener.socket, ZMQ_ROUTER_HANDOVER, 1);
    set_option(channel->listener.socket, ZMQ_BACKLOG, MN_MAX_WORKERS);
    if (!channel->is_scheduler)
        set_option(channel->listener.socket, ZMQ_RCVHWM, MN_QUEUED_MESSAGES);
    set_option(channel->listener.socket, ZMQ_CURVE_SERVER, 1);
    set_key(channel->listener.socket, ZMQ_CURVE_SECRETKEY,
            channel->is_scheduler ? cluster->scheduler.secret_key : cluster->member.secret_key);

    char endpoint[320];
    size_t endpoint_bytes = sizeof endpoint;
    snprintf(endpoint, sizeof endpoint, "tcp://%s", mn_address_text(address).text);
    if (zmq_bind(channel->listener.socket, endpoint) != 0 ||
        zmq_getsockopt(channel->listener.socket, ZMQ_LAST_ENDPOINT, endpoint, &endpoint_bytes) != 0)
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

void mn_channel_close_link(struct mn_channel *channel, struct link *link) {
    if (link->watched.socket) zmq_close(link->watched.socket);
    if (*link->far.host) mn_connections_hang_up_far(channel->connections, link->peer);
}

/* Leaves the link without a socket or a host if the address is of no use just now. */
static void dial(struct mn_channel *channel, struct link *link, const char *address_text) {
    mn_channel_close_link(channel, link);
    *link = (struct link){link->peer, .dialled_ms = mn_now_ms(), .unanswered_since_ms = MN_NEVER,
                          .vain_dials = link->vain_dials};
    const struct mn_cluster *cluster = &channel->cluster;
    struct mn_address address = cluster->scheduler_address;
    struct mn_error ignored;
    if (address_text && mn_address_parse(address_text, &address, &ignored) != MN_OK) return;
    if (mn_address_resolve(&address, &ignored) != MN_OK) return;
    if (address_text && *cluster->tensor_token) {
        link->far = address;
        return;
    }
    link->watched = open_socket(channel, ZMQ_DEALER, &address);
    if (!link->watched.socket) return;
    uint64_t routing_id = channel->id ^ channel->routing_mask;
    zmq_setsockopt(link->watched.socket, ZMQ_ROUTING_ID, &routing_id, sizeof routing_id);
    set_key(link->watched.socket, ZMQ_CURVE_SERVERKEY,
            address_text ? cluster->member.public_key : cluster->scheduler.public_key);
    set_key(link->watched.socket, ZMQ_CURVE_PUBLICKEY, cluster->own.public_key);
    set_key(link->watched.socket, ZMQ_CURVE_SECRETKEY, cluster->own.secret_key);
    char *endpoint = mn_format("tcp://%s", mn_address_text(&address).text);
    zmq_connect(link->watched.socket, endpoint);
    free(endpoint);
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
    char *complaint = channel->complaint;
    channel->complaint = NULL;
    return complaint;
}

static struct link *link_for(struct mn_channel *channel, const struct mn_packet *packet) {
    size_t i = 0;
    while (i < channel->link_count && channel->links[i].peer != packet->to) i++;
    if (i == channel->link_count) {
        channel->links = mn_resize(channel->links, ++channel->link_count, sizeof *channel->links);
        channel->items =
            mn_resize(channel->items, channel->link_count + OTHER_ITEMS, sizeof *channel->items);
        channel->links[i] = (struct link){.peer = packet->to};
        dial(channel, &channel->links[i], packet->address);
    }
    struct link *link = &channel->links[i];
    int64_t now_ms = mn_now_ms();
    bool is_dialled = link->watched.socket || *link->far.host;
    int64_t silent_since_ms = is_dialled ? link->unanswered_since_ms : link->dialled_ms;
    if (silent_since_ms < now_ms - REDIAL_MS) redial(channel, link, packet->address);
    link->unanswered_since_ms = MN_MIN(link->unanswered_since_ms, now_ms);
    link->used_ms = now_ms;
    return link;
}

static void free_payload(void *payload, void *hint) {
    (void)hint;
    free(payload);
}

static void send_packet(struct mn_channel *channel, struct mn_packet *packet) {
    mn_channel_keep_frames_mapped(channel, packet->payload_bytes);
    if (mn_connections_send(channel->connections, packet)) return;
    struct watched *watched = &channel->listener;
    if (packet->address || packet->to == MN_SCHEDULER) {
        struct link *link = link_for(channel, packet);
        if (*link->far.host) mn_connections_send_far(channel->connections, &link->far, packet);
        watched = &link->watched;
    }
    void *socket = watched->socket;
    if (!socket) return;
    mn_packet_settle(packet, 0);
    watched->is_stirred = true;
    uint64_t routing_id = packet->to ^ channel->routing_mask;
    if (socket == channel->listener.socket &&
        zmq_send(socket, &routing_id, sizeof routing_id, ZMQ_DONTWAIT | ZMQ_SNDMORE) < 0) {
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

bool mn_channel_is_backed_up(const struct mn_channel *channel) {
    return mn_connections_is_backed_up(channel->connections);
}
