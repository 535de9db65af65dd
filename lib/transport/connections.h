/* A process's lines (see line.h): those to and from servers that need no encryption, and so are
 * spared libzmq's I/O thread, with four hand-overs for each round trip.
 *
 * A near line is a Unix socket with no name in any file system. Each end checks that the other runs
 * as the same user. A far line is TCP on a trusted network. On both, each end proves who it is: see
 * line_pass.h. A line that breaks loses its packets. */
#pragma once

#include "lib/transport/address.h"
#include "lib/transport/line.h"

struct mn_connections;

/* A caller gets the id that it has with libzmq, where both ends apply their `routing_mask`. */
struct mn_connections_config {
    uint64_t id, routing_mask;
    const struct mn_cluster *cluster; /* outlives the connections */
};
struct mn_connections *mn_connections_new(struct mn_connections_config config);
void mn_connections_free(struct mn_connections *connections);

/* For a server. If the system refuses the first, there are just no near lines. The second fills in
 * the port that was taken. */
void mn_connections_listen_near(struct mn_connections *connections);
int mn_connections_listen_far(struct mn_connections *connections, struct mn_address *address,
                              struct mn_error *err);

/* Takes an answer to a caller that has a line, or a packet to a server that has a near line. One
 * that `is_near` makes that line if it can. Returns whether the packet was taken. */
bool mn_connections_send(struct mn_connections *connections, struct mn_packet *packet);

/* Calls the server at a resolved address, unless it has a far line. */
void mn_connections_send_far(struct mn_connections *connections, const struct mn_address *address,
                             struct mn_packet *packet);
void mn_connections_hang_up_far(struct mn_connections *connections, uint64_t server);

/* Whether packets wait for room. Only a survey moves them on. */
bool mn_connections_is_backed_up(const struct mn_connections *connections);

/* Survey when the descriptor (which may be -1) is readable, and at once while it is stirred. */
int mn_connections_fd(const struct mn_connections *connections);
bool mn_connections_is_stirred(const struct mn_connections *connections);
void mn_connections_survey(struct mn_connections *connections);

/* Call it now and then: it drops lines that have not opened in time. */
void mn_connections_tidy(struct mn_connections *connections, int64_t now_ms);

struct mn_arrival {
    uint64_t from;
    bool is_from_caller;
    uint64_t job;            /* that such a caller works for; 0 for a member */
    struct mn_frames frames; /* the receiver's */
};

/* Gives one message at most from each line that the survey found ready, and then returns false. */
bool mn_connections_receive(struct mn_connections *connections, struct mn_arrival *arrival);
