/* A process's connections to and from servers (see connection.h). One that breaks loses its
 * packets.
 *
 * A near connection is a Unix socket with no name in any file system. Each end checks that the
 * other runs as the same user. A far connection is TCP, in TLS unless the network is trusted. On
 * both, each end proves who it is: see credentials.h.
 *
 * The calling thread does the work itself, which spares a round trip four wake-ups. But a far
 * connection that has carried a large payload moves to an I/O thread, if there are any. A caller
 * with more threads than servers opens further connections, or streams, to each. Only packets that
 * `may_overtake` take those, so all others arrive in order. */
#pragma once

#include "lib/transport/address.h"
#include "lib/transport/connection.h"

struct mn_connection_table;

enum { MN_BULK_BYTES = 128 << 10 }; /* a payload that is worth a thread's waking */

/* A caller gets the id that it has with libzmq, where both ends apply their `routing_mask`. */
struct mn_connection_table_config {
    uint64_t id, routing_mask;
    const struct mn_cluster *cluster; /* outlives the table */
    int io_threads;                   /* started when they are first needed */
    /* Whether a job's tasks may call under TLS. NULL admits all that have their key. */
    bool (*admits_job)(void *context, uint64_t job);
    void *context;
};
struct mn_connection_table *mn_connection_table_new(struct mn_connection_table_config config);
void mn_connection_table_free(struct mn_connection_table *table);

/* For a server. If the system refuses the first, there are just no near connections. The second
 * fills in the port that was taken. Unless the network is trusted, a caller there that does not
 * speak TLS is relayed to the nameless Unix socket `curve_name`, if that is not NULL. */
void mn_connection_table_listen_near(struct mn_connection_table *table);
int mn_connection_table_listen_far(struct mn_connection_table *table, struct mn_address *address,
                                   const char *curve_name, struct mn_error *err);

/* Takes an answer to a caller that has a connection, or a packet to a server that has a near
 * connection. One that `is_near` makes that connection if it can. Returns whether the packet was
 * taken. */
bool mn_connection_table_send(struct mn_connection_table *table, struct mn_packet *packet);

/* Dials the server at a resolved address, unless it has a far connection. */
void mn_connection_table_send_far(struct mn_connection_table *table,
                                  const struct mn_address *address, struct mn_packet *packet);
void mn_connection_table_disconnect_far(struct mn_connection_table *table, uint64_t server);

/* Whether a message is on its way over a far connection to that server, however slowly. Only
 * connections whose mean round trip is at least `least_trip_ms` count. */
bool mn_connection_table_is_moving(const struct mn_connection_table *table, uint64_t server,
                                   uint32_t least_trip_ms);

/* The longest mean round trip to a far server that any tidying has found. It is TCP's own measure,
 * so it includes the link's queues, and no wait for a process. */
uint32_t mn_connection_table_round_trip_ms(const struct mn_connection_table *table);

/* Whether packets wait for room, and only a survey will move them on. */
bool mn_connection_table_is_backed_up(const struct mn_connection_table *table);

/* NULL, or what has lately kept a connection from being made, for a fault of this process's own. */
const char *mn_connection_table_take_trouble(struct mn_connection_table *table);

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

/* Gives the messages that the survey found, one at most from each connection that this thread
 * reads, and then returns false. */
bool mn_connection_table_receive(struct mn_connection_table *table, struct mn_arrival *arrival);
