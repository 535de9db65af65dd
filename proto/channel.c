#include "proto/channel.h"

#include <errno.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <zmq.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "proto/shortcuts.h"

enum {
    QUEUE_MESSAGES = 16384,
    LAST_WORDS_MS = 50,
    /* ZeroMQ never reconnects after some refusals, and a name may have moved: a link that has had
     * no answer for this long is dialled afresh. */
    REDIAL_MS = 5000,
    /* Nobody says when a server is gone for good, so a link that is not used is closed. */
    UNUSED_MS = 60000,
    /* The first redial may follow an idle spell after a letter that needed no answer. */
    FIRST_COMPLAINT_DIAL = 2,
    COMPLAINT_DIALS = 10,
};

/* What is polled after the links. */
enum { LISTENER, GATE, SHORTCUTS, WAKE, OTHER_ITEMS };

/* Asking a socket whether it has a message costs a system call. The answer can change only when the
 * socket is used or its descriptor is readable, so the others are not asked. */
struct watched {
    void *socket; /* may be NULL */
    int fd;
    bool is_stirred;
};

struct link {
    uint64_t peer;
    struct watched watched;
    int64_t dialled_ms, used_ms;
    int64_t unanswered_since_ms; /* on this socket */
    unsigned vain_dials;         /* since the last answer */
};

struct mn_channel {
    struct mn_cluster cluster;
    uint64_t id;
    /* Whoever dials under a peer's routing id takes over its connection, and node ids are no
     * secret. So a routing id is the id XOR this, which only members know. */
    uint64_t routing_mask;
    char task_key[41]; /* a listener's */
    mn_person_finder *find_person;
    void *people;
    void *context;
    struct watched listener, gate;
    struct link *links;
    size_t link_count;
    struct pollfd *items;
    struct mn_shortcuts *shortcuts;
    size_t turn;
    bool is_scheduler;
    uint64_t *unreachable; /* peers that the scheduler has yet to be told of */
    size_t unreachable_count;
    char *complaint;
    struct mn_decoder *decoder;
    zmq_msg_t payload;
    float *aligned_payload;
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
    set_option(socket, ZMQ_SNDHWM, QUEUE_MESSAGES);
    set_option(socket, ZMQ_IPV6, address && strchr(address->host, ':'));
    return watched;
}

/* Each frame is a block from malloc. glibc keeps free memory up to twice the largest block that it
 * has seen freed; with less than the frames in flight, each would be faulted in afresh. */
static void keep_frames_mapped(void) {
    void *volatile block = malloc((size_t)2 * MN_MAX_FRAME_BYTES);
    free(block);
}

int mn_channel_new(const struct mn_cluster *cluster, struct mn_channel **out,
                   struct mn_error *err) {
    struct mn_channel *channel = mn_alloc(1, sizeof *channel);
    keep_frames_mapped();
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
    struct mn_cluster tasks =
        cluster->rights == MN_RIGHTS_MEMBER ? mn_cluster_for_tasks(cluster) : *cluster;
    channel->shortcuts = mn_shortcuts_new((struct mn_shortcuts_config){
        channel->id, channel->routing_mask, mn_cluster_secret_number(&tasks)});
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
    mn_shortcuts_free(channel->shortcuts);
    mn_decoder_free(channel->decoder);
    free(channel->aligned_payload);
    free(channel->items);
    free(channel->unreachable);
    free(channel->complaint);
    free(channel->links);
    free(channel);
}

uint64_t mn_channel_id(const struct mn_channel *channel) {
    return channel->id;
}

int mn_channel_listen(struct mn_channel *channel, struct mn_address *address, enum mn_listener role,
                      struct mn_error *err) {
    MN_TRY(mn_address_resolve(address, err));
    /* The gate comes first: without one, ZeroMQ admits anyone who knows our public key. */
    channel->gate = open_socket(channel, ZMQ_REP, NULL);
    if (!channel->gate.socket || zmq_bind(channel->gate.socket, "inproc://zeromq.zap.01") != 0)
        return mn_fail_errno(err, "cannot set up authentication");
    channel->listener = open_socket(channel, ZMQ_ROUTER, address);
    if (!channel->listener.socket) return mn_fail_errno(err, "cannot open a socket");
    set_option(channel->listener.socket, ZMQ_ROUTER_MANDATORY, 1);
    set_option(channel->listener.socket, ZMQ_ROUTER_HANDOVER, 1);
    set_option(channel->listener.socket, ZMQ_BACKLOG, MN_MAX_WORKERS);
    const struct mn_cluster *cluster = &channel->cluster;
    struct mn_cluster tasks = mn_cluster_for_tasks(cluster);
    memcpy(channel->task_key, tasks.own.public_key, sizeof channel->task_key);
    channel->is_scheduler = role == MN_LISTEN_AS_SCHEDULER;
    if (!channel->is_scheduler)
        set_option(channel->listener.socket, ZMQ_RCVHWM, MN_QUEUED_MESSAGES);
    if (!channel->is_scheduler && *cluster->tensor_token) {
        set_option(channel->listener.socket, ZMQ_PLAIN_SERVER, 1);
    } else {
        set_option(channel->listener.socket, ZMQ_CURVE_SERVER, 1);
        set_key(channel->listener.socket, ZMQ_CURVE_SECRETKEY,
                channel->is_scheduler ? cluster->scheduler.secret_key : cluster->member.secret_key);
    }

    char endpoint[320];
    size_t endpoint_bytes = sizeof endpoint;
    snprintf(endpoint, sizeof endpoint, "tcp://%s", mn_address_text(address).text);
    if (zmq_bind(channel->listener.socket, endpoint) != 0 ||
        zmq_getsockopt(channel->listener.socket, ZMQ_LAST_ENDPOINT, endpoint, &endpoint_bytes) != 0)
        return mn_fail_errno(err, "cannot listen on %s", mn_address_text(address).text);
    address->port = (int)strtol(strrchr(endpoint, ':') + 1, NULL, 10);
    if (!channel->is_scheduler) mn_shortcuts_listen(channel->shortcuts);
    return MN_OK;
}

void mn_channel_admit_people(struct mn_channel *channel, mn_person_finder *find, void *context) {
    channel->find_person = find;
    channel->people = context;
}

/* Fills in the event's rights. Returns false if the key has none. */
static bool identify(const struct mn_channel *channel, const char *key, struct mn_event *event) {
    if (!key) return false;
    if (strcmp(key, channel->cluster.member.public_key) == 0) return true;
    event->rights = MN_RIGHTS_TASK;
    if (strcmp(key, channel->task_key) == 0) return true;
    event->rights = MN_RIGHTS_PERSON;
    event->person = channel->find_person ? channel->find_person(channel->people, key) : NULL;
    return event->person != NULL;
}

enum { ZAP_FRAMES = 8, ZAP_FRAME_BYTES = 256 };
struct zap_frame {
    uint8_t bytes[ZAP_FRAME_BYTES];
    int size;
};

static bool frame_is(const struct zap_frame *frame, const void *bytes, size_t size) {
    return size > 0 && (size_t)frame->size == size && sodium_memcmp(frame->bytes, bytes, size) == 0;
}

/* Answers one ZAP request (ZeroMQ RFC 27). The peer's key becomes its connection's user id. */
static void check_credentials(struct mn_channel *channel) {
    enum { SERIAL = 1, MECHANISM = 5, KEY = 6, PASSWORD = 7 };
    struct zap_frame frames[ZAP_FRAMES + 1] = {0};
    for (int i = 0, more = 1; more; i = MN_MIN(i + 1, ZAP_FRAMES)) {
        frames[i].size =
            zmq_recv(channel->gate.socket, frames[i].bytes, ZAP_FRAME_BYTES, ZMQ_DONTWAIT);
        if (frames[i].size < 0) return;
        zmq_getsockopt(channel->gate.socket, ZMQ_RCVMORE, &more, &(size_t){sizeof more});
    }
    const char *token = channel->cluster.tensor_token;
    char key[41] = "";
    if (frame_is(&frames[MECHANISM], "CURVE", 5) && frames[KEY].size == 32)
        zmq_z85_encode(key, frames[KEY].bytes, 32);
    if (frame_is(&frames[MECHANISM], "PLAIN", 5) &&
        frame_is(&frames[PASSWORD], token, strlen(token)))
        memcpy(key, channel->task_key, sizeof key);
    bool admitted = identify(channel, key, &(struct mn_event){0});
    zmq_send(channel->gate.socket, "1.0", 3, ZMQ_SNDMORE);
    zmq_send(channel->gate.socket, frames[SERIAL].bytes,
             (size_t)MN_MIN(frames[SERIAL].size, ZAP_FRAME_BYTES), ZMQ_SNDMORE);
    zmq_send(channel->gate.socket, admitted ? "200" : "400", 3, ZMQ_SNDMORE);
    zmq_send(channel->gate.socket, "", 0, ZMQ_SNDMORE);
    zmq_send(channel->gate.socket, key, strlen(key), ZMQ_SNDMORE);
    zmq_send(channel->gate.socket, "", 0, 0);
}

/* Leaves the link without a socket if the address is of no use just now. */
static void dial(struct mn_channel *channel, struct link *link, const char *address_text) {
    if (link->watched.socket) zmq_close(link->watched.socket);
    *link = (struct link){link->peer, .dialled_ms = mn_now_ms(), .unanswered_since_ms = MN_NEVER,
                          .vain_dials = link->vain_dials};
    const struct mn_cluster *cluster = &channel->cluster;
    struct mn_address address = cluster->scheduler_address;
    struct mn_error ignored;
    if (address_text && mn_address_parse(address_text, &address, &ignored) != MN_OK) return;
    if (mn_address_resolve(&address, &ignored) != MN_OK) return;
    link->watched = open_socket(channel, ZMQ_DEALER, &address);
    if (!link->watched.socket) return;
    uint64_t routing_id = channel->id ^ channel->routing_mask;
    zmq_setsockopt(link->watched.socket, ZMQ_ROUTING_ID, &routing_id, sizeof routing_id);
    if (address_text && *cluster->tensor_token) {
        zmq_setsockopt(link->watched.socket, ZMQ_PLAIN_USERNAME, "member", strlen("member"));
        zmq_setsockopt(link->watched.socket, ZMQ_PLAIN_PASSWORD, cluster->tensor_token,
                       strlen(cluster->tensor_token));
    } else {
        set_key(link->watched.socket, ZMQ_CURVE_SERVERKEY,
                address_text ? cluster->member.public_key : cluster->scheduler.public_key);
        set_key(link->watched.socket, ZMQ_CURVE_PUBLICKEY, cluster->own.public_key);
        set_key(link->watched.socket, ZMQ_CURVE_SECRETKEY, cluster->own.secret_key);
    }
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

static struct watched *socket_for(struct mn_channel *channel, const struct mn_letter *letter) {
    if (!letter->address && letter->to != MN_SCHEDULER) return &channel->listener;
    size_t i = 0;
    while (i < channel->link_count && channel->links[i].peer != letter->to) i++;
    if (i == channel->link_count) {
        channel->links = mn_resize(channel->links, ++channel->link_count, sizeof *channel->links);
        channel->items =
            mn_resize(channel->items, channel->link_count + OTHER_ITEMS, sizeof *channel->items);
        channel->links[i] = (struct link){.peer = letter->to};
        dial(channel, &channel->links[i], letter->address);
    }
    struct link *link = &channel->links[i];
    int64_t now_ms = mn_now_ms();
    int64_t silent_since_ms = link->watched.socket ? link->unanswered_since_ms : link->dialled_ms;
    if (silent_since_ms < now_ms - REDIAL_MS) redial(channel, link, letter->address);
    link->unanswered_since_ms = MN_MIN(link->unanswered_since_ms, now_ms);
    link->used_ms = now_ms;
    return &link->watched;
}

static void close_unused_links(struct mn_channel *channel, int64_t now_ms) {
    for (size_t i = channel->link_count; i-- > 0;) {
        struct link *link = &channel->links[i];
        if (link->used_ms > now_ms - UNUSED_MS) continue;
        if (link->watched.socket) zmq_close(link->watched.socket);
        *link = channel->links[--channel->link_count];
    }
}

static void free_payload(void *payload, void *hint) {
    (void)hint;
    free(payload);
}

static void send_letter(struct mn_channel *channel, struct mn_letter *letter) {
    if (mn_shortcuts_send(channel->shortcuts, letter)) return;
    struct watched *watched = socket_for(channel, letter);
    void *socket = watched->socket;
    if (!socket) return;
    watched->is_stirred = true;
    uint64_t routing_id = letter->to ^ channel->routing_mask;
    if (socket == channel->listener.socket &&
        zmq_send(socket, &routing_id, sizeof routing_id, ZMQ_DONTWAIT | ZMQ_SNDMORE) < 0) {
        if (errno == EHOSTUNREACH && channel->is_scheduler)
            MN_APPEND(channel->unreachable, channel->unreachable_count, letter->to);
        return;
    }
    int more = letter->payload_bytes ? ZMQ_SNDMORE : 0;
    if (zmq_send(socket, letter->header, letter->header_bytes, ZMQ_DONTWAIT | more) < 0 || !more)
        return;
    zmq_msg_t frame;
    if (zmq_msg_init_data(&frame, letter->payload, letter->payload_bytes,
                          letter->is_lent ? NULL : free_payload, NULL) != 0)
        abort();
    letter->payload = NULL;
    if (zmq_msg_send(&frame, socket, ZMQ_DONTWAIT) < 0) zmq_msg_close(&frame);
}

void mn_channel_send(struct mn_channel *channel, struct mn_outbox *outbox, bool log) {
    for (size_t i = 0; i < outbox->letter_count; i++) send_letter(channel, &outbox->letters[i]);
    for (size_t i = 0; log && i < outbox->log_line_count; i++) mn_log("%s", outbox->log_lines[i]);
    mn_outbox_empty(outbox);
}

static void expose_payload(struct mn_channel *channel, struct mn_event *event) {
    void *data = zmq_msg_data(&channel->payload);
    event->payload_bytes = zmq_msg_size(&channel->payload);
    if ((uintptr_t)data % sizeof(float) != 0) { /* small frames arrive at any address */
        channel->aligned_payload = mn_resize(channel->aligned_payload, event->payload_bytes, 1);
        data = memcpy(channel->aligned_payload, data, event->payload_bytes);
    }
    event->payload = data;
}

/* Reads all frames of one message: [sender's id, on the listener,] header [, payload]. */
static void read_message(struct mn_channel *channel, void *socket, struct mn_event *event) {
    bool listening = socket == channel->listener.socket;
    int id_bytes = sizeof event->from;
    if (listening) id_bytes = zmq_recv(socket, &event->from, sizeof event->from, ZMQ_DONTWAIT);
    if (listening) event->from ^= channel->routing_mask;
    zmq_msg_t header;
    zmq_msg_init(&header);
    int extra_frames = 0;
    bool read = id_bytes >= 0 && zmq_msg_recv(&header, socket, ZMQ_DONTWAIT) >= 0;
    for (bool more = read && zmq_msg_more(&header); more; extra_frames++)
        more = zmq_msg_recv(&channel->payload, socket, ZMQ_DONTWAIT) >= 0 &&
               zmq_msg_more(&channel->payload);

    /* A caller cannot speak as the scheduler, or be answered under an id of another size. */
    if (read && id_bytes == sizeof event->from && !(listening && event->from == MN_SCHEDULER)) {
        struct mn_error err;
        const uint8_t *bytes = zmq_msg_data(&header);
        size_t size = zmq_msg_size(&header);
        int code = listening && !identify(channel, zmq_msg_gets(&header, "User-Id"), event)
                       ? mn_fail(&err, MN_EINVAL, "this credential has been revoked")
                   : extra_frames > 1
                       ? mn_fail(&err, MN_EINVAL, "a message with too many frames")
                       : mn_decode(channel->decoder, bytes, size, &event->message, &err);
        if (code != MN_OK) event->message = NULL;
        if (code == MN_OK && extra_frames) expose_payload(channel, event);
        if (code != MN_OK && listening && !mn_header_is_refusal(bytes, size)) {
            struct mn_outbox outbox = {0};
            mn_outbox_refuse(&outbox, event->from, err.text);
            mn_channel_send(channel, &outbox, false);
            mn_outbox_release(&outbox);
        }
    }
    zmq_msg_close(&header);
}

static void note_answer(struct link *link) {
    link->unanswered_since_ms = MN_NEVER;
    link->vain_dials = 0;
}

/* Both ends have met the usual way first, so a header that cannot be read is simply dropped. */
static bool read_shortcut(struct mn_channel *channel, struct mn_event *event) {
    struct mn_near_header header;
    struct mn_error ignored;
    if (!mn_shortcuts_receive(channel->shortcuts, &header)) return false;
    event->from = header.from;
    event->rights = MN_RIGHTS_TASK;
    if (mn_decode(channel->decoder, header.bytes, header.size, &event->message, &ignored) != MN_OK)
        event->message = NULL;
    for (struct link *link = channel->links; link < channel->links + channel->link_count; link++) {
        if (link->peer != header.from) continue;
        note_answer(link);
        link->used_ms = event->now_ms;
    }
    return true;
}

/* Number `link_count` is the listener, and the next the gate. */
static struct watched *watched_at(struct mn_channel *channel, size_t index) {
    if (index < channel->link_count) return &channel->links[index].watched;
    return index == channel->link_count ? &channel->listener : &channel->gate;
}

static bool has_message(struct watched *watched) {
    int events = 0;
    if (watched->socket && watched->is_stirred &&
        zmq_getsockopt(watched->socket, ZMQ_EVENTS, &events, &(size_t){sizeof events}) != 0)
        return false; /* a signal: ask again */
    return watched->is_stirred = events & ZMQ_POLLIN;
}

/* Returns false at the deadline, and on a signal. */
static bool await_any(struct mn_channel *channel, int64_t deadline_ms, int wake_fd) {
    struct pollfd *items = channel->items, *others = items + channel->link_count;
    size_t sockets = channel->link_count + SHORTCUTS;
    others[SHORTCUTS] = (struct pollfd){mn_shortcuts_fd(channel->shortcuts), POLLIN, 0};
    others[WAKE] = (struct pollfd){wake_fd, POLLIN, 0};
    for (;;) {
        bool is_ready = false;
        for (size_t i = 0; i < sockets; i++) {
            struct watched *watched = watched_at(channel, i);
            is_ready = is_ready || has_message(watched);
            items[i] = (struct pollfd){watched->socket ? watched->fd : -1, POLLIN, 0};
        }
        int64_t wait_ms = deadline_ms == MN_NEVER ? -1 : MN_MAX(deadline_ms - mn_now_ms(), 0);
        int count = poll(items, channel->link_count + OTHER_ITEMS,
                         is_ready ? 0 : (int)MN_MIN(wait_ms, INT32_MAX));
        if (count < 0 || (count == 0 && !is_ready)) return false;
        for (size_t i = 0; i < sockets; i++) {
            struct watched *watched = watched_at(channel, i);
            watched->is_stirred |= items[i].revents != 0;
            is_ready = is_ready || has_message(watched);
        }
        if (is_ready || others[SHORTCUTS].revents || others[WAKE].revents) return true;
        if (wait_ms == 0) return false;
    }
}

/* Each socket gets its turn. */
static bool read_socket(struct mn_channel *channel, struct mn_event *event) {
    size_t links = channel->link_count;
    for (size_t tried = 0; tried <= links; tried++) {
        size_t i = channel->turn++ % (links + 1);
        if (!has_message(watched_at(channel, i))) continue;
        if (i < links) {
            event->from = channel->links[i].peer;
            note_answer(&channel->links[i]);
        }
        read_message(channel, watched_at(channel, i)->socket, event);
        return true;
    }
    return false;
}

bool mn_channel_receive(struct mn_channel *channel, int64_t deadline_ms, int wake_fd,
                        struct mn_event *event) {
    *event = (struct mn_event){.now_ms = mn_now_ms()};
    if (channel->unreachable_count > 0) {
        event->from = channel->unreachable[--channel->unreachable_count];
        event->is_unreachable = true;
        return false;
    }
    if (read_shortcut(channel, event)) return false;
    close_unused_links(channel, event->now_ms);
    bool is_any_ready = await_any(channel, deadline_ms, wake_fd);
    event->now_ms = mn_now_ms();
    if (!is_any_ready) return false;

    const struct pollfd *others = channel->items + channel->link_count;
    bool is_woken = others[WAKE].revents != 0;
    if (others[SHORTCUTS].revents) mn_shortcuts_survey(channel->shortcuts);
    if (has_message(&channel->gate)) check_credentials(channel);
    if (!read_socket(channel, event)) read_shortcut(channel, event);
    return is_woken;
}
