/* Messages as cores see them: events in, an outbox out. Nothing here touches a socket.
 *
 * On the wire a message is a header frame ("MN", a 16-bit little-endian version, an Envelope) and,
 * if it carries values, a payload frame of little-endian floats. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

#include "lib/base/error.h"
#include "proto/wire.pb-c.h"

enum {
    MN_WIRE_VERSION = 1,
    MN_MAX_FRAME_BYTES = 8 << 20,
    MN_MAX_CONTROL_BYTES =
        64 << 20,               /* of a frame to or from the scheduler, which may have a model */
    MN_BATCH_BYTES = 512 << 10, /* the most values that one payload carries */
    MN_BATCH_CHUNKS = 64,       /* and the most chunks that one message names */
    MN_MOST_EVENTS = 8,         /* that a server takes in one step */
    MN_MAX_WORKERS = 1024,
    MN_MAX_SERVERS = 1024,
    MN_MAX_GPUS = 64, /* on one worker */
    MN_MAX_CORES = 65536,
    MN_TICKET_SPAN = 4096, /* no ticket is leased this far past an unfinished one */
    MN_HEARTBEAT_MS = 500,
    MN_PLACES = 3, /* for each chunk in a shard map: two replicas, and one on the move */
    MN_IN_FLIGHT_BYTES = 4 * MN_BATCH_BYTES, /* of payloads, from one sender to one server */
    MN_UNSENT_MESSAGES = 16384,              /* to one peer; any more are dropped */
    MN_QUEUED_MESSAGES = 4, /* that a server reads ahead from one peer; TCP holds back the rest */
};

/* Every process draws a random id. The scheduler's is fixed. */
#define MN_SCHEDULER UINT64_C(1)

#define MN_DEFAULT_QUEUE "default"

/* Starts an initialiser: `Mn__Push push = {MN_MESSAGE(push), .ticket = 7};` */
#define MN_MESSAGE(name) .base = PROTOBUF_C_MESSAGE_INIT(&mn__##name##__descriptor)

/* A pointer to an envelope around `body`, good until the end of the block. */
#define MN_ENVELOPE(CASE, field, body)                                                             \
    (&(Mn__Envelope){MN_MESSAGE(envelope), .body_case = MN__ENVELOPE__BODY_##CASE, .field = (body)})

static inline Mn__Resources mn_resources(uint32_t gpus, uint32_t cores, uint64_t memory_bytes) {
    return (Mn__Resources){MN_MESSAGE(resources),       .has_gpus = true, .gpus = gpus,
                           .has_cores = true,           .cores = cores,   .has_memory_bytes = true,
                           .memory_bytes = memory_bytes};
}

/* What a peer's key allows. */
enum mn_rights {
    MN_RIGHTS_MEMBER, /* everything: the nodes and the operator */
    MN_RIGHTS_TASK,   /* to work for one job */
    MN_RIGHTS_PERSON, /* to submit jobs, and to manage those */
};

#define MN_BEYOND_TASKS_RIGHTS                                                                     \
    "a task's cluster file does not allow that; it is only for work on its own job"

/* Borrowed for one step of a core. */
struct mn_event {
    int64_t now_ms;
    const Mn__Envelope *message; /* NULL: only time has passed */
    uint64_t from;
    bool is_unreachable; /* no message: a packet to `from` found its connection closed */
    const float *payload;
    size_t payload_bytes;
    enum mn_rights rights; /* as the sender's key has proved them */
    const char *person;    /* the name, with MN_RIGHTS_PERSON */
    uint64_t job;          /* with MN_RIGHTS_TASK */
};

struct mn_packet {
    uint64_t to;
    char *address; /* to dial, or NULL if the peer has dialled us or is the scheduler */
    uint8_t *header;
    size_t header_bytes;
    void *payload;
    size_t payload_bytes;
    bool is_lent;      /* the payload is not the packet's; see `takes_loans` */
    bool is_near;      /* to a server that may be on this host */
    bool may_overtake; /* nothing has to be sent again if it arrives out of order */
    /* In place of `payload`: where its parts lie until the core's next step. */
    struct iovec *spans;
    size_t span_count;
};

/* Starts zeroed. The shell empties it after each step. */
struct mn_outbox {
    struct mn_packet *packets;
    size_t packet_count, packet_capacity;
    char **log_lines;
    size_t log_line_count;
    /* Set by a shell that sends after every step, and frees a core whose packets are lent only
     * after the channel. Arrays may then be sent from where they lie. */
    bool takes_loans;
};

/* Returns the packet, so that the caller can give it a payload from malloc. */
struct mn_packet *mn_outbox_send(struct mn_outbox *outbox, uint64_t to,
                                 const Mn__Envelope *envelope);
/* To a server, which is dialled if need be. Takes over the payload, which may be NULL. */
struct mn_packet *mn_outbox_send_to_server(struct mn_outbox *outbox,
                                           const Mn__ServerAddress *server,
                                           const Mn__Envelope *envelope, void *payload,
                                           size_t payload_bytes);

/* Gives the outbox's latest packet a payload of up to MN_BATCH_CHUNKS spans, which stay as they are
 * for the rest of this step. A connection then copies only what its socket does not take at once.
 */
void mn_outbox_gather(struct mn_outbox *outbox, const struct iovec *spans, size_t count);

/* Turns any spans into a payload of the packet's own, whose first `sent_bytes` are left unset. */
void mn_packet_settle(struct mn_packet *packet, size_t sent_bytes);

/* Takes over a packet from another outbox. */
void mn_outbox_add(struct mn_outbox *outbox, const struct mn_packet *packet);
void mn_packet_release(struct mn_packet *packet);

void mn_outbox_refuse(struct mn_outbox *outbox, uint64_t to, const char *reason);
void mn_outbox_log(struct mn_outbox *outbox, const char *format, ...) MN_PRINTF(2, 3);
void mn_outbox_empty(struct mn_outbox *outbox);
void mn_outbox_release(struct mn_outbox *outbox);

/* Unpacks headers into a bounded arena. A message lasts until the next call. */
struct mn_decoder;
struct mn_decoder *mn_decoder_new(void);
void mn_decoder_free(struct mn_decoder *decoder);
int mn_decode(struct mn_decoder *decoder, const uint8_t *header, size_t header_bytes,
              const Mn__Envelope **out, struct mn_error *err);

/* While it `keeps`, earlier messages outlast a call too. It does not if they take much room, and
 * returns whether it does. */
bool mn_decoder_keep(struct mn_decoder *decoder, bool keeps);

/* Whether a header that could not be decoded is a refusal, of whichever version. */
bool mn_header_is_refusal(const uint8_t *header, size_t header_bytes);

/* The encoding of any protobuf-c message. Free it. */
uint8_t *mn_message_pack(const void *message, size_t *bytes);

/* Deep copies and comparisons of any protobuf-c message. mn_message_free accepts NULL. */
void *mn_message_copy(const void *message);
void mn_message_free(void *message);
bool mn_message_equal(const void *a, const void *b);
