/* One connection that carries packets, framed as in zmtp.h, in the clear or inside TLS. One thread
 * at a time reads and writes it, and never blocks. A payload is written from where it lies, and
 * read into the block that its reader gets. */
#pragma once

#include "lib/transport/zmtp.h"
#include "proto/message.h"

struct mn_connection;

struct mn_connection_config {
    int fd;                           /* a socket that does not block */
    const struct mn_cluster *cluster; /* outlives the connection */
    uint64_t server, host;            /* see credentials.h */
    bool is_encrypted;
};

/* Both take over the socket, unless they give NULL because TLS cannot be set up. */
struct mn_connection *mn_connection_dial(const struct mn_connection_config *config,
                                         struct mn_caller caller);
struct mn_connection *mn_connection_accept(const struct mn_connection_config *config);
void mn_connection_free(struct mn_connection *connection);
int mn_connection_fd(const struct mn_connection *connection);

/* Whether the handshake is over. An accepted connection then knows who has called, and for which
 * job (0 for a member). */
bool mn_connection_is_open(const struct mn_connection *connection);
struct mn_caller mn_connection_caller(const struct mn_connection *connection);
uint64_t mn_connection_job(const struct mn_connection *connection);

/* Takes the packet's header and payload, unless too many packets wait already. */
void mn_connection_queue(struct mn_connection *connection, struct mn_packet *packet);

/* Writes what the socket takes, but no packet until the connection is open. Returns false if the
 * connection is broken. */
bool mn_connection_write(struct mn_connection *connection);
bool mn_connection_has_unwritten(const struct mn_connection *connection);
bool mn_connection_awaits_room(const struct mn_connection *connection);

/* The blocks are from malloc. */
struct mn_frames {
    uint8_t *header;
    void *payload;
    size_t header_bytes, payload_bytes;
    size_t count; /* those after the second are dropped */
};
void mn_frames_release(struct mn_frames *frames);

enum mn_connection_news {
    MN_CONNECTION_QUIET,
    MN_CONNECTION_OPENED,
    MN_CONNECTION_MESSAGE, /* `*message` is the caller's */
    MN_CONNECTION_BROKEN,  /* or closed, or refused, or a frame is too large */
};
enum mn_connection_news mn_connection_read(struct mn_connection *connection,
                                           struct mn_frames *message);

/* Whether to read again even though the socket may have nothing. */
bool mn_connection_has_read_ahead(const struct mn_connection *connection);
