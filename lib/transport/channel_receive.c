/* A channel's waiting, admitting and reading. */
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/transport/channel_parts.h"

/* Nobody says when a server is gone for good, so a link that is not used is closed. */
enum { UNUSED_MS = 60000 };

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
            zmq_recv(channel->gate.socket, frames[i].bytes, ZAP_FRAME_BYTES, ZMQ_DONTWAIT);
        if (frames[i].size < 0) return;
        zmq_getsockopt(channel->gate.socket, ZMQ_RCVMORE, &more, &(size_t){sizeof more});
    }
    char key[41] = "";
    if (frame_is(&frames[MECHANISM], "CURVE", 5) && frames[KEY].size == 32)
        zmq_z85_encode(key, frames[KEY].bytes, 32);
    bool admitted = identify(channel, key, &(struct mn_event){0});
    uint64_t job = admitted ? 0 : find_job(channel, key);
    if (job) snprintf(key, sizeof key, "%s%" PRIu64, job_prefix, job);
    zmq_send(channel->gate.socket, "1.0", 3, ZMQ_SNDMORE);
    zmq_send(channel->gate.socket, frames[SERIAL].bytes,
             (size_t)MN_MIN(frames[SERIAL].size, ZAP_FRAME_BYTES), ZMQ_SNDMORE);
    zmq_send(channel->gate.socket, admitted || job ? "200" : "400", 3, ZMQ_SNDMORE);
    zmq_send(channel->gate.socket, "", 0, ZMQ_SNDMORE);
    zmq_send(channel->gate.socket, key, strlen(key), ZMQ_SNDMORE);
    zmq_send(channel->gate.socket, "", 0, 0);
}

static void close_unused_links(struct mn_channel *channel, int64_t now_ms) {
    for (size_t i = channel->link_count; i-- > 0;) {
        struct link *link = &channel->links[i];
        if (link->used_ms > now_ms - UNUSED_MS) continue;
        mn_channel_close_link(channel, link);
        *link = channel->links[--channel->link_count];
    }
}

static void expose_payload(struct mn_channel *channel, struct mn_event *event) {
    void *data = zmq_msg_data(&channel->payload);
    event->payload_bytes = zmq_msg_size(&channel->payload);
    mn_channel_keep_frames_mapped(channel, event->payload_bytes);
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
    bool listening = socket == channel->listener.socket;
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

static bool read_line(struct mn_channel *channel, struct mn_event *event) {
    struct mn_arrival arrival;
    if (!mn_connections_receive(channel->connections, &arrival)) return false;
    channel->frames = arrival.frames;
    event->from = arrival.from;
    event->rights = arrival.job ? MN_RIGHTS_TASK : MN_RIGHTS_MEMBER;
    event->job = arrival.job;
    struct mn_error err;
    if (decode(channel, &arrival.frames, event, &err) == MN_OK) {
        event->payload = arrival.frames.payload;
        event->payload_bytes = arrival.frames.payload_bytes;
        mn_channel_keep_frames_mapped(channel, event->payload_bytes);
    } else if (arrival.is_from_caller) {
        refuse(channel, arrival.from, &arrival.frames, err.text);
    }
    for (size_t i = 0; i < channel->link_count && !arrival.is_from_caller; i++) {
        if (channel->links[i].peer != arrival.from) continue;
        note_answer(&channel->links[i]);
        channel->links[i].used_ms = event->now_ms;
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
    size_t sockets = channel->link_count + CONNECTIONS;
    others[CONNECTIONS] = (struct pollfd){mn_connections_fd(channel->connections), POLLIN, 0};
    others[WAKE] = (struct pollfd){wake_fd, POLLIN, 0};
    for (;;) {
        bool is_ready = mn_connections_is_stirred(channel->connections);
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
        if (is_ready || others[CONNECTIONS].revents || others[WAKE].revents) return true;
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
    mn_frames_release(&channel->frames);
    if (channel->unreachable_count > 0) {
        event->from = channel->unreachable[--channel->unreachable_count];
        event->is_unreachable = true;
        return false;
    }
    if (read_line(channel, event)) return false;
    close_unused_links(channel, event->now_ms);
    mn_connections_tidy(channel->connections, event->now_ms);
    bool is_any_ready = await_any(channel, deadline_ms, wake_fd);
    event->now_ms = mn_now_ms();
    if (!is_any_ready) return false;

    const struct pollfd *others = channel->items + channel->link_count;
    bool is_woken = others[WAKE].revents != 0;
    if (others[CONNECTIONS].revents || mn_connections_is_stirred(channel->connections))
        mn_connections_survey(channel->connections);
    if (has_message(&channel->gate)) check_credentials(channel);
    if (!read_socket(channel, event)) read_line(channel, event);
    return is_woken;
}
