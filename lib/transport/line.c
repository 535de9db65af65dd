#include "lib/transport/line.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/transport/zmtp.h"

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

struct mn_line {
    int fd;
    const struct mn_cluster *cluster; /* NULL if we have called */
    uint64_t server, host;
    struct mn_line_pass pass;
    enum stage stage;
    uint64_t caller;

    struct outgoing *first, *last;
    size_t queued;

    struct mn_frames message; /* so far */
    struct mn_zmtp_head head;
    uint8_t *frame; /* NULL between frames */
    size_t filled_bytes;
    /* So that a small message, or the end of one and the start of the next, takes one read. */
    uint8_t ahead[AHEAD_BYTES];
    size_t ahead_start, ahead_end;
};

static struct outgoing *add_outgoing(struct mn_line *line) {
    struct outgoing *outgoing = mn_alloc(1, sizeof *outgoing);
    *(line->first ? &line->last->next : &line->first) = outgoing;
    line->queued++;
    return line->last = outgoing;
}

static void drop_first(struct mn_line *line) {
    struct outgoing *outgoing = line->first;
    line->first = outgoing->next;
    line->queued--;
    mn_packet_release(&outgoing->packet);
    free(outgoing);
}

static void queue_handshake(struct mn_line *line, struct mn_zmtp_handshake handshake) {
    struct outgoing *outgoing = add_outgoing(line);
    outgoing->is_handshake = true;
    outgoing->packet.header = mn_copy_bytes(handshake.bytes, handshake.size);
    outgoing->unwritten[outgoing->part_count++] =
        (struct iovec){outgoing->packet.header, handshake.size};
}

struct mn_line *mn_line_call(int fd, struct mn_line_pass pass, uint64_t routing_id) {
    struct mn_line *line = mn_alloc(1, sizeof *line);
    line->fd = fd;
    line->pass = pass;
    queue_handshake(line, mn_zmtp_call(&pass, routing_id));
    return line;
}

struct mn_line *mn_line_answer(int fd, const struct mn_cluster *cluster, uint64_t server,
                               uint64_t host) {
    struct mn_line *line = mn_alloc(1, sizeof *line);
    line->fd = fd;
    line->cluster = cluster;
    line->server = server;
    line->host = host;
    queue_handshake(line, mn_zmtp_greeting());
    return line;
}

void mn_frames_release(struct mn_frames *frames) {
    free(frames->header);
    free(frames->payload);
    *frames = (struct mn_frames){0};
}

void mn_line_free(struct mn_line *line) {
    if (!line) return;
    shutdown(line->fd, SHUT_RDWR); /* a forked child may hold the socket too */
    close(line->fd);
    while (line->first) drop_first(line);
    mn_frames_release(&line->message);
    free(line->frame);
    free(line);
}

bool mn_line_is_open(const struct mn_line *line) {
    return line->stage == MESSAGES;
}

uint64_t mn_line_caller(const struct mn_line *line) {
    return line->caller;
}

uint64_t mn_line_job(const struct mn_line *line) {
    return line->pass.job;
}

bool mn_line_awaits_room(const struct mn_line *line) {
    return line->first && (line->first->is_handshake || mn_line_is_open(line));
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
static void write_spans(struct mn_line *line, struct outgoing *outgoing) {
    struct mn_packet *packet = &outgoing->packet;
    struct iovec parts[PAYLOAD_PART + MN_BATCH_CHUNKS],
        *payload = outgoing->unwritten + PAYLOAD_PART;
    memcpy(parts, outgoing->unwritten, PAYLOAD_PART * sizeof *parts);
    memcpy(parts + PAYLOAD_PART, packet->spans, packet->span_count * sizeof *parts);
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = PAYLOAD_PART + packet->span_count};
    bool is_next = outgoing == line->first && mn_line_is_open(line);
    ssize_t written = is_next ? sendmsg(line->fd, &message, MSG_NOSIGNAL) : 0;
    size_t sent_bytes = (size_t)MN_MAX(written, 0), lead_bytes = 0;
    for (size_t i = 0; i < PAYLOAD_PART; i++) lead_bytes += parts[i].iov_len;
    if (sent_bytes == lead_bytes + packet->payload_bytes) {
        drop_first(line);
        return;
    }
    mn_packet_settle(packet, sent_bytes - MN_MIN(sent_bytes, lead_bytes));
    payload->iov_base = packet->payload;
    pass_written(outgoing, sent_bytes);
}

void mn_line_queue(struct mn_line *line, struct mn_packet *packet) {
    if (line->queued >= MN_UNSENT_MESSAGES) return;
    struct outgoing *outgoing = add_outgoing(line);
    add_frame(outgoing, packet->header,
              (struct mn_zmtp_head){packet->header_bytes, .has_more = packet->payload_bytes > 0});
    if (packet->payload_bytes)
        add_frame(outgoing, packet->payload,
                  (struct mn_zmtp_head){.frame_bytes = packet->payload_bytes});
    outgoing->packet = *packet;
    outgoing->packet.address = NULL;
    packet->payload = packet->header = NULL;
    packet->spans = NULL;
    if (outgoing->packet.spans) write_spans(line, outgoing);
}

bool mn_line_write(struct mn_line *line) {
    for (; mn_line_awaits_room(line); drop_first(line)) {
        struct outgoing *outgoing = line->first;
        struct msghdr parts = {.msg_iov = outgoing->unwritten + outgoing->first_unwritten,
                               .msg_iovlen = outgoing->part_count - outgoing->first_unwritten};
        ssize_t written = sendmsg(line->fd, &parts, MSG_NOSIGNAL);
        if (written < 0) return errno == EAGAIN || errno == EINTR;
        if (!pass_written(outgoing, (size_t)written)) break;
    }
    return true;
}

bool mn_line_has_unwritten(const struct mn_line *line) {
    return line->first != NULL;
}

static enum mn_line_news take_command(struct mn_line *line, const uint8_t *command, size_t size) {
    switch (line->stage) {
    case HELLO:
        if (!mn_zmtp_is_hello(command, size, &line->pass) ||
            !mn_line_pass_check(line->cluster, line->server, line->host, &line->pass))
            return MN_LINE_BROKEN;
        queue_handshake(line, mn_zmtp_welcome());
        line->stage = INITIATE;
        return MN_LINE_QUIET;
    case INITIATE:
        if (!mn_zmtp_is_initiate(command, size, &line->caller)) return MN_LINE_BROKEN;
        queue_handshake(line, mn_zmtp_ready(line->pass.proof));
        line->stage = MESSAGES;
        return MN_LINE_OPENED;
    case WELCOME:
        line->stage = READY;
        return mn_zmtp_is_welcome(command, size) ? MN_LINE_QUIET : MN_LINE_BROKEN;
    case READY:
        if (!mn_zmtp_is_ready(command, size, line->pass.proof)) return MN_LINE_BROKEN;
        line->stage = MESSAGES;
        return MN_LINE_OPENED;
    default: return MN_LINE_QUIET;
    }
}

static enum mn_line_news end_frame(struct mn_line *line) {
    uint8_t *frame = line->frame;
    size_t size = line->head.frame_bytes;
    struct mn_frames *message = &line->message;
    enum mn_line_news news = line->head.has_more ? MN_LINE_QUIET : MN_LINE_MESSAGE;
    line->frame = NULL;
    if (line->head.is_command) {
        news = take_command(line, frame, size);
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

static bool begin_frame(struct mn_line *line) {
    size_t limit = line->head.is_command   ? MN_ZMTP_COMMAND_BYTES
                   : mn_line_is_open(line) ? MN_MAX_FRAME_BYTES
                                           : 0;
    line->filled_bytes = 0;
    if (limit > 0 && line->head.frame_bytes <= limit)
        line->frame = malloc(MN_MAX(line->head.frame_bytes, 1));
    return line->frame != NULL;
}

/* Goes through what has been read, until there is news or more is needed. */
static enum mn_line_news digest(struct mn_line *line) {
    for (;;) {
        const uint8_t *bytes = line->ahead + line->ahead_start;
        size_t size = line->ahead_end - line->ahead_start;
        if (line->stage == GREETING) {
            if (size < MN_ZMTP_GREETING_BYTES) return MN_LINE_QUIET;
            if (!mn_zmtp_is_greeting(bytes)) return MN_LINE_BROKEN;
            line->ahead_start += MN_ZMTP_GREETING_BYTES;
            line->stage = line->cluster ? HELLO : WELCOME;
        } else if (!line->frame) {
            size_t head_bytes = mn_zmtp_read_head(bytes, size, &line->head);
            if (head_bytes == 0) return MN_LINE_QUIET;
            if (!begin_frame(line)) return MN_LINE_BROKEN;
            line->ahead_start += head_bytes;
        } else {
            size = MN_MIN(size, line->head.frame_bytes - line->filled_bytes);
            memcpy(line->frame + line->filled_bytes, bytes, size);
            line->ahead_start += size;
            line->filled_bytes += size;
            if (line->filled_bytes < line->head.frame_bytes) return MN_LINE_QUIET;
            enum mn_line_news news = end_frame(line);
            if (news != MN_LINE_QUIET) return news;
        }
    }
}

enum intake { NONE_EVER, DRAINED, PERHAPS_MORE };

static enum intake take_in(struct mn_line *line) {
    line->ahead_end -= line->ahead_start;
    memmove(line->ahead, line->ahead + line->ahead_start, line->ahead_end);
    line->ahead_start = 0;
    struct iovec places[] = {{0}, {line->ahead + line->ahead_end, AHEAD_BYTES - line->ahead_end}};
    if (line->frame)
        places[0] = (struct iovec){line->frame + line->filled_bytes,
                                   line->head.frame_bytes - line->filled_bytes};
    ssize_t size = recvmsg(line->fd, &(struct msghdr){.msg_iov = places, .msg_iovlen = 2}, 0);
    if (size <= 0) return size < 0 && (errno == EAGAIN || errno == EINTR) ? DRAINED : NONE_EVER;
    size_t for_frame = MN_MIN((size_t)size, places[0].iov_len);
    line->filled_bytes += for_frame;
    line->ahead_end += (size_t)size - for_frame;
    return line->ahead_end == AHEAD_BYTES ? PERHAPS_MORE : DRAINED;
}

enum mn_line_news mn_line_read(struct mn_line *line, struct mn_frames *message) {
    /* One for the header, and one for the payload. No peer can keep us here for longer. */
    enum { MOST_READS = 2 };
    enum mn_line_news news = digest(line);
    enum intake intake = PERHAPS_MORE;
    for (int i = 0; i < MOST_READS && news == MN_LINE_QUIET && intake == PERHAPS_MORE; i++) {
        intake = take_in(line);
        news = intake == NONE_EVER ? MN_LINE_BROKEN : digest(line);
    }
    if (news != MN_LINE_MESSAGE) return news;
    *message = line->message;
    line->message = (struct mn_frames){0};
    return news;
}

bool mn_line_has_read_ahead(const struct mn_line *line) {
    return line->ahead_start < line->ahead_end;
}
