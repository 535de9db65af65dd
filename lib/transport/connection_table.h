/* A process's connections (see connection.h): those to and from servers that need no encryption,
 * and so are spared libzmq's I/O thread, with four hand-overs for each round trip.
 *
 * A near connection is a Unix socket with no name in any file system. Each end checks that the
 * other runs as the same user. A far connection is TCP on a trusted network. On both, each end
 * proves who it is: see credentials.h. A connection that breaks loses its packets. */
#pragma once

#include "lib/transport/address.h"
#include "lib/transport/connection.h"

struct mn_connection_table;

/* A caller gets the id that it has with libzmq, where both ends apply their `routing_mask`. */
struct mn_connection_table_config {
    uint64_t id, routing_mask;
    const struct mn_cluster *cluster; /* outlives the table */
};
struct mn_connection_table *mn_connection_table_new(struct mn_connection_table_config config);
void mn_connection_table_free(struct mn_connection_table *table);

/* For a server. If the system refuses the first, there are just no near connections. The second
 * fills in the port that was taken. */
void mn_connection_table_listen_near(struct mn_connection_table *table);
int mn_connection_table_listen_far(struct mn_connection_table *table, struct mn_address *address,
                                   struct mn_error *err);

/* Takes an answer to a caller that has a connection, or a packet to a server that has a near
 * connection. One that `is_near` makes that connection if it can. Returns whether the packet was
 * taken. */
bool mn_connection_table_send(struct mn_connection_table *table, struct mn_packet *packet);

/* Calls the server at a resolved address, unless it has a far connection. */
void mn_connection_table_send_far(struct mn_connection_table *table,
                                  const struct mn_address *address, struct mn_packet *packet);
void mn_connection_table_disconnect_far(struct mn_connection_table *table, uint64_t server);

/* Whether packets wait for room. Only a survey moves them on. */
bool mn_connection_table_is_backed_up(const struct mn_connection_table *table);

/* Survey when the descriptor (which may be -1) is readable, and at once while it is stirred. */
int mn_connection_table_fd(const struct mn_connection_table *table);
bool mn_connection_table_is_stirred(const struct mn_connection_table *table);
void mn_connection_table_survey(struct mn_connection_table *table);

/* Call it now and then: it drops connections that have not opened in time. */
void mn_connection_table_tidy(struct mn_connection_table *table, int64_t now_ms);

struct mn_arrival {
    uint64_t from;
    bool is_from_caller;
    uint64_t job;            /* that such a caller works for; 0 for a member */
    struct mn_frames frames; /* the receiver's */
};

/* Gives one message at most from each connection that the survey found ready, and then returns
 * false. */
bool mn_connection_table_receive(struct mn_connection_table *table, struct mn_arrival *arrival);
