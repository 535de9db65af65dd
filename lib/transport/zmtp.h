/* ZeroMQ's wire protocol (ZMTP 3.0, RFC 23), as a DEALER and a ROUTER speak it under the PLAIN
 * mechanism (RFC 24). Bytes in and out; no I/O. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/transport/credentials.h"

enum {
    MN_ZMTP_GREETING_BYTES = 64,
    MN_ZMTP_HEAD_BYTES = 9,       /* at most, before a frame */
    MN_ZMTP_COMMAND_BYTES = 1024, /* at most, so that a stranger can claim no more */
};

struct mn_zmtp_head {
    uint64_t frame_bytes;
    bool is_command, has_more;
};

/* Both return the size of the head; the second 0 if it is not all there. */
size_t mn_zmtp_write_head(struct mn_zmtp_head head, uint8_t *out);
size_t mn_zmtp_read_head(const uint8_t *bytes, size_t size, struct mn_zmtp_head *head);

struct mn_zmtp_handshake {
    uint8_t bytes[256];
    size_t size;
};

/* Who has dialled. A stock ZeroMQ socket has only stream 0. */
struct mn_caller {
    uint64_t routing_id;
    uint8_t stream;
};

/* All of a caller's side of the handshake, which needs no answer on the way. Its user name is
 * "member" or "job-N". */
struct mn_zmtp_handshake mn_zmtp_call(const struct mn_credentials *credentials,
                                      struct mn_caller caller);

/* A listener's side: at once, after a right HELLO, and after an INITIATE. */
struct mn_zmtp_handshake mn_zmtp_greeting(void);
struct mn_zmtp_handshake mn_zmtp_welcome(void);
struct mn_zmtp_handshake mn_zmtp_ready(const char *proof);

/* Whether the other side has said what belongs at each point. */
bool mn_zmtp_is_greeting(const uint8_t bytes[MN_ZMTP_GREETING_BYTES]);
bool mn_zmtp_is_hello(const uint8_t *command, size_t size, struct mn_credentials *credentials);
bool mn_zmtp_is_initiate(const uint8_t *command, size_t size, struct mn_caller *caller);
bool mn_zmtp_is_welcome(const uint8_t *command, size_t size);
bool mn_zmtp_is_ready(const uint8_t *command, size_t size, const char *proof);
