/* One connection that carries packets in the clear, framed as in zmtp.h. The calling thread does
 * the reading and writing itself, and never blocks. A payload is written from where it lies, and
 * read into the block that its reader gets. */
#pragma once

#include "lib/transport/line_pass.h"
#include "proto/message.h"

struct mn_line;

/* Both take over a socket that does not block. For `server` and `host` see line_pass.h. The cluster
 * outlives the line. */
struct mn_line *mn_line_call(int fd, struct mn_line_pass pass, uint64_t routing_id);
struct mn_line *mn_line_answer(int fd, const struct mn_cluster *cluster, uint64_t server,
                               uint64_t host);
void mn_line_free(struct mn_line *line);

/* Whether the handshake is over. An answered line then knows who has called, and for which
 * job (0 for a member). */
bool mn_line_is_open(const struct mn_line *line);
uint64_t mn_line_caller(const struct mn_line *line);
uint64_t mn_line_job(const struct mn_line *line);

/* Takes the packet's header and payload, unless too many packets wait already. */
void mn_line_queue(struct mn_line *line, struct mn_packet *packet);

/* Writes what the socket takes, but no packet until the line is open. Returns false if the line is
 * broken. */
bool mn_line_write(struct mn_line *line);
bool mn_line_has_unwritten(const struct mn_line *line);
bool mn_line_awaits_room(const struct mn_line *line);

/* The blocks are from malloc. */
struct mn_frames {
    uint8_t *header;
    void *payload;
    size_t header_bytes, payload_bytes;
    size_t count; /* those after the second are dropped */
};
void mn_frames_release(struct mn_frames *frames);

enum mn_line_news {
    MN_LINE_QUIET,
    MN_LINE_OPENED,
    MN_LINE_MESSAGE, /* `*message` is the caller's */
    MN_LINE_BROKEN,  /* or closed, or refused, or a frame is too large */
};
enum mn_line_news mn_line_read(struct mn_line *line, struct mn_frames *message);

/* Whether to read again even though the socket may have nothing. */
bool mn_line_has_read_ahead(const struct mn_line *line);
