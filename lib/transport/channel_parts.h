/* What the files behind channel.h share. */
#pragma once

#include <poll.h>
#include <zmq.h>

#include "lib/transport/channel.h"
#include "lib/transport/connections.h"

/* What is polled after the links. */
enum { LISTENER, GATE, CONNECTIONS, WAKE, OTHER_ITEMS };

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
    struct mn_address far; /* instead, for a far line; no host until it is resolved */
    int64_t dialled_ms, used_ms;
    int64_t unanswered_since_ms; /* on this socket */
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
    struct watched listener, gate;
    struct link *links;
    size_t link_count;
    struct pollfd *items;
    struct mn_connections *connections;
    size_t turn;
    bool is_scheduler;
    uint64_t *unreachable; /* peers that the scheduler has yet to be told of */
    size_t unreachable_count;
    char *complaint;
    struct mn_decoder *decoder;
    zmq_msg_t payload;
    struct mn_frames frames; /* instead, of a message from a line */
    float *aligned_payload;
    bool keeps_frames_mapped;
};

void mn_channel_close_link(struct mn_channel *channel, struct link *link);
void mn_channel_keep_frames_mapped(struct mn_channel *channel, size_t payload_bytes);
