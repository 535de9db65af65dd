#include "lib/transport/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/transport/tls.h"

enum {
    AHEAD_BYTES = 4096,
    PAYLOAD_PART = 3, /* of what is written: after a head, the header, and a head */
};

/* What the other side is to say next. */
enum stage { GREETING, HELLO, INITIATE, WELCOME, READY, MESSAGES };

struct outgoing {
    struct outgoing *next;
    struct mn_packet packet;
    uint8_t heads[2][MN_ZMTP_HEAD_BYTES];
    struct iovec unwritten[PAYLOAD_PART + 1];
    size_t first_unwritten, part_count;
    bool is_handshake;
};

struct mn_connection {
    struct mn_connection_config config;
    bool is_accepted;
    struct mn_tls *tls; /* NULL in the clear */
    struct mn_credentials credentials;
    enum stage stage;
    struct mn_caller caller;

    struct outgoing *first, *last;
    size_t queued;

    struct mn_frames message; /* so far */
    struct mn_zmtp_head head;
    uint8_t *frame; /* NULL between frames */
    size_t filled_bytes;
    /* So that a small message, or the end of one and the start of the next, takes one read. */
    uint8_t ahead[AHEAD_BYTES];
    size_t ahead_start, ahead_end;
    bool is_starved; /* those bytes are too few to make anything of */
};

static struct outgoing *add_outgoing(struct mn_connection *connection) {
    struct outgoing *outgoing = mn_alloc(1, sizeof *outgoing);
    *(connection->first ? &connection->last->next : &connection->first) = outgoing;
    connection->queued++;
    return connection->last = outgoing;
}

static void drop_first(struct mn_connection *connection) {
    struct outgoing *outgoing = connection->first;
    connection->first = outgoing->next;
    connection->queued--;
    mn_packet_release(&outgoing->packet);
    free(outgoing);
}

static void queue_handshake(struct mn_connection *connection, struct mn_zmtp_handshake handshake) {
    struct outgoing *outgoing = add_outgoing(connection);
    outgoing->is_handshake = true;
    outgoing->packet.header = mn_copy_bytes(handshake.bytes, handshake.size);
    outgoing->unwritten[outgoing->part_count++] =
        (struct iovec){outgoing->packet.header, handshake.size};
}

static struct mn_connection *make(const struct mn_connection_config *config, bool is_accepted) {
    struct mn_tls *tls = NULL;
    if (config->is_encrypted) {
        tls = (is_accepted ? mn_tls_accept : mn_tls_dial)(config->fd, config->cluster,
                                                          config->server);
        if (!tls) return NULL;
    }
    struct mn_connection *connection = mn_alloc(1, sizeof *connection);
    connection->config = *config;
    connection->is_accepted = is_accepted;
    connection->tls = tls;
    return connection;
}

struct mn_connection *mn_connection_dial(const struct mn_connection_config *config,
                                         struct mn_caller caller) {
    struct mn_connection *connection = make(config, false);
    if (!connection) return NULL;
    connection->credentials = mn_credentials_for(config->cluster, config->server, config->host);
    queue_handshake(connection, mn_zmtp_call(&connection->credentials, caller));
    return connection;
}

struct mn_connection *mn_connection_accept(const struct mn_connection_config *config) {
    struct mn_connection *connection = make(config, true);
    if (connection) queue_handshake(connection, mn_zmtp_greeting());
    return connection;
}

void mn_frames_release(struct mn_frames *frames) {
    free(frames->header);
    free(frames->payload);
    *frames = (struct mn_frames){0};
}

void mn_connection_free(struct mn_connection *connection) {
    if (!connection) return;
    mn_tls_free(connection->tls);
    shutdown(connection->config.fd, SHUT_RDWR); /* a forked child may hold the socket too */
    close(connection->config.fd);
    while (connection->first) drop_first(connection);
    mn_frames_release(&connection->message);
    free(connection->frame);
    free(connection);
}

int mn_connection_fd(const struct mn_connection *connection) {
    return connection->config.fd;
}

bool mn_connection_is_open(const struct mn_connection *connection) {
    return connection->stage == MESSAGES;
}

struct mn_caller mn_connection_caller(const struct mn_connection *connection) {
    return connection->caller;
}

uint64_t mn_connection_job(const struct mn_connection *connection) {
    return connection->credentials.job;
}

static bool may_write(const struct mn_connection *connection) {
    return connection->first && (!connection->tls || mn_tls_is_open(connection->tls)) &&
           (connection->first->is_handshake || mn_connection_is_open(connection));
}

static bool has_unsent_records(const struct mn_connection *connection) {
    return connection->tls && mn_tls_has_unsent(connection->tls);
}

bool mn_connection_awaits_room(const struct mn_connection *connection) {
    return may_write(connection) || has_unsent_records(connection);
}

/* Both return the bytes moved, which may be 0 for now, or -1 once the connection is broken. */
static ssize_t send_parts(struct mn_connection *connection, struct iovec *parts, size_t count) {
    if (connection->tls) return mn_tls_write(connection->tls, parts, count);
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t size = sendmsg(connection->config.fd, &message, MSG_NOSIGNAL);
    return size < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : size;
}

static ssize_t receive_parts(struct mn_connection *connection, struct iovec *places, size_t count) {
    if (connection->tls) return mn_tls_read(connection->tls, places, count);
    struct msghdr message = {.msg_iov = places, .msg_iovlen = count};
    ssize_t size = recvmsg(connection->config.fd, &message, 0);
    return size > 0 ? size : size < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : -1;
}

static void add_frame(struct outgoing *outgoing, void *bytes, struct mn_zmtp_head head) {
    uint8_t *head_bytes = outgoing->heads[outgoing->part_count / 2];
    outgoing->unwritten[outgoing->part_count++] =
        (struct iovec){head_bytes, mn_zmtp_write_head(head, head_bytes)};
    outgoing->unwritten[outgoing->part_count++] = (struct iovec){bytes, head.frame_bytes};
}

/* Returns whether that was all. */
static bool pass_written(struct outgoing *outgoing, size_t bytes) {
    for (; outgoing->first_unwritten < outgoing->part_count; outgoing->first_unwritten++) {
        struct iovec *part = &outgoing->unwritten[outgoing->first_unwritten];
        if (bytes < part->iov_len) {
            *part = (struct iovec){(char *)part->iov_base + bytes, part->iov_len - bytes};
            return false;
        }
        bytes -= part->iov_len;
    }
    return true;
}

/* Writes the frames' heads, the header and the spans. An error will show again at the next write.
 */
static void write_spans(struct mn_connection *connection, struct outgoing *outgoing) {
    struct mn_packet *packet = &outgoing->packet;
    struct iovec parts[PAYLOAD_PART + MN_BATCH_CHUNKS],
        *payload = outgoing->unwritten + PAYLOAD_PART;
    memcpy(parts, outgoing->unwritten, PAYLOAD_PART * sizeof *parts);
    memcpy(parts + PAYLOAD_PART, packet->spans, packet->span_count * sizeof *parts);

    bool is_next = outgoing == connection->first && mn_connection_is_open(connection);
    ssize_t written =
        is_next ? send_parts(connection, parts, PAYLOAD_PART + packet->span_count) : 0;
    size_t sent_bytes = (size_t)MN_MAX(written, 0), lead_bytes = 0;
    for (size_t i = 0; i < PAYLOAD_PART; i++) lead_bytes += parts[i].iov_len;
    if (sent_bytes == lead_bytes + packet->payload_bytes) {
        drop_first(connection);
        return;
    }
    mn_packet_settle(packet, sent_bytes - MN_MIN(sent_bytes, lead_bytes));
    payload->iov_base = packet->payload;
    pass_written(outgoing, sent_bytes);
}

void mn_connection_queue(struct mn_connection *connection, struct mn_packet *packet) {
    if (connection->queued >= MN_UNSENT_MESSAGES) return;
    struct outgoing *outgoing = add_outgoing(connection);
    add_frame(outgoing, packet->header,
              (struct mn_zmtp_head){packet->header_bytes, .has_more = packet->payload_bytes > 0});
    if (packet->payload_bytes)
        add_frame(outgoing, packet->payload,
                  (struct mn_zmtp_head){.frame_bytes = packet->payload_bytes});
    outgoing->packet = *packet;
    outgoing->packet.address = NULL;
    packet->payload = packet->header = NULL;
    packet->spans = NULL;
    if (outgoing->packet.spans) write_spans(connection, outgoing);
}

bool mn_connection_write(struct mn_connection *connection) {
    if (connection->tls && mn_tls_write(connection->tls, NULL, 0) < 0) return false;
    for (; may_write(connection); drop_first(connection)) {
        struct outgoing *outgoing = connection->first;
        ssize_t written = send_parts(connection, outgoing->unwritten + outgoing->first_unwritten,
                                     outgoing->part_count - outgoing->first_unwritten);
        if (written < 0) return false;
        if (!pass_written(outgoing, (size_t)written)) break;
    }
    return true;
}

bool mn_connection_has_unwritten(const struct mn_connection *connection) {
    return connection->first || has_unsent_records(connection);
}

static bool check_hello(struct mn_connection *connection, const uint8_t *command, size_t size) {
    const struct mn_connection_config *config = &connection->config;
    struct mn_credentials *credentials = &connection->credentials;
    return mn_zmtp_is_hello(command, size, credentials) &&
           (!connection->tls || mn_tls_job(connection->tls) == credentials->job) &&
           mn_credentials_check(config->cluster, config->server, config->host, credentials);
}

static enum mn_connection_news take_command(struct mn_connection *connection,
                                            const uint8_t *command, size_t size) {
    switch (connection->stage) {
    case HELLO:
        if (!check_hello(connection, command, size)) return MN_CONNECTION_BROKEN;
        queue_handshake(connection, mn_zmtp_welcome());
        connection->stage = INITIATE;
        return MN_CONNECTION_QUIET;
    case INITIATE:
        if (!mn_zmtp_is_initiate(command, size, &connection->caller)) return MN_CONNECTION_BROKEN;
        queue_handshake(connection, mn_zmtp_ready(connection->credentials.proof));
        connection->stage = MESSAGES;
        return MN_CONNECTION_OPENED;
    case WELCOME:
        connection->stage = READY;
        return mn_zmtp_is_welcome(command, size) ? MN_CONNECTION_QUIET : MN_CONNECTION_BROKEN;
    case READY:
        if (!mn_zmtp_is_ready(command, size, connection->credentials.proof))
            return MN_CONNECTION_BROKEN;
        connection->stage = MESSAGES;
        return MN_CONNECTION_OPENED;
    default: return MN_CONNECTION_QUIET;
    }
}

static enum mn_connection_news end_frame(struct mn_connection *connection) {
    uint8_t *frame = connection->frame;
    size_t size = connection->head.frame_bytes;
    struct mn_frames *message = &connection->message;
    enum mn_connection_news news =
        connection->head.has_more ? MN_CONNECTION_QUIET : MN_CONNECTION_MESSAGE;
    connection->frame = NULL;
    if (connection->head.is_command) {
        news = take_command(connection, frame, size);
        free(frame);
    } else if (++message->count == 1) {
        message->header = frame;
        message->header_bytes = size;
    } else if (message->count == 2) {
        message->payload = frame;
        message->payload_bytes = size;
    } else {
        free(frame);
    }
    return news;
}

static bool begin_frame(struct mn_connection *connection) {
    size_t limit = connection->head.is_command         ? MN_ZMTP_COMMAND_BYTES
                   : mn_connection_is_open(connection) ? MN_MAX_FRAME_BYTES
                                                       : 0;
    connection->filled_bytes = 0;
    if (limit > 0 && connection->head.frame_bytes <= limit)
        connection->frame = malloc(MN_MAX(connection->head.frame_bytes, 1));
    return connection->frame != NULL;
}

/* Goes through what has been read, until there is news or more is needed. */
static enum mn_connection_news digest(struct mn_connection *connection) {
    for (;;) {
        const uint8_t *bytes = connection->ahead + connection->ahead_start;
        size_t size = connection->ahead_end - connection->ahead_start;
        if (connection->stage == GREETING) {
            if (size < MN_ZMTP_GREETING_BYTES) return MN_CONNECTION_QUIET;
            if (!mn_zmtp_is_greeting(bytes)) return MN_CONNECTION_BROKEN;
            connection->ahead_start += MN_ZMTP_GREETING_BYTES;
            connection->stage = connection->is_accepted ? HELLO : WELCOME;
        } else if (!connection->frame) {
            size_t head_bytes = mn_zmtp_read_head(bytes, size, &connection->head);
            if (head_bytes == 0) return MN_CONNECTION_QUIET;
            if (!begin_frame(connection)) return MN_CONNECTION_BROKEN;
            connection->ahead_start += head_bytes;
        } else {
            size = MN_MIN(size, connection->head.frame_bytes - connection->filled_bytes);
            memcpy(connection->frame + connection->filled_bytes, bytes, size);
            connection->ahead_start += size;
            connection->filled_bytes += size;
            if (connection->filled_bytes < connection->head.frame_bytes) return MN_CONNECTION_QUIET;
            enum mn_connection_news news = end_frame(connection);
            if (news != MN_CONNECTION_QUIET) return news;
        }
    }
}

enum intake { NONE_EVER, DRAINED, PERHAPS_MORE };

static enum intake take_in(struct mn_connection *connection) {
    connection->ahead_end -= connection->ahead_start;
    memmove(connection->ahead, connection->ahead + connection->ahead_start, connection->ahead_end);
    connection->ahead_start = 0;
    struct iovec places[] = {
        {0}, {connection->ahead + connection->ahead_end, AHEAD_BYTES - connection->ahead_end}};
    if (connection->frame)
        places[0] = (struct iovec){connection->frame + connection->filled_bytes,
                                   connection->head.frame_bytes - connection->filled_bytes};
    ssize_t size = receive_parts(connection, places, MN_COUNT(places));
    if (size <= 0) return size < 0 ? NONE_EVER : DRAINED;
    size_t for_frame = MN_MIN((size_t)size, places[0].iov_len);
    connection->filled_bytes += for_frame;
    connection->ahead_end += (size_t)size - for_frame;
    return connection->ahead_end == AHEAD_BYTES ? PERHAPS_MORE : DRAINED;
}

enum mn_connection_news mn_connection_read(struct mn_connection *connection,
                                           struct mn_frames *message) {
    /* One for the header, and one for the payload. No peer can keep us here for longer. */
    enum { MOST_READS = 2 };
    enum mn_connection_news news = digest(connection);
    enum intake intake = PERHAPS_MORE;
    for (int i = 0; i < MOST_READS && news == MN_CONNECTION_QUIET && intake == PERHAPS_MORE; i++) {
        intake = take_in(connection);
        news = intake == NONE_EVER ? MN_CONNECTION_BROKEN : digest(connection);
    }
    connection->is_starved = news == MN_CONNECTION_QUIET;
    if (news != MN_CONNECTION_MESSAGE) return news;
    *message = connection->message;
    connection->message = (struct mn_frames){0};
    return news;
}

bool mn_connection_has_read_ahead(const struct mn_connection *connection) {
    return (connection->ahead_start < connection->ahead_end && !connection->is_starved) ||
           (connection->tls && mn_tls_has_read_ahead(connection->tls));
}
