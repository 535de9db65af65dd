/* A process's sockets: an optional listener, and a link to each peer that it dials. Everything over
 * TCP is encrypted, and a listener admits only the keys of members and of the jobs that it serves,
 * and the scheduler those of people; but on a trusted network, links to servers are in the clear.
 *
 * Links to servers go through connection_table.h. libzmq carries, under CURVE, the scheduler's
 * traffic and that of a stock ZeroMQ socket which calls a server.
 *
 * Sending never blocks. A packet that cannot be queued is dropped, which every core tolerates.
 * One thread at a time may use a channel. */
#pragma once

#include "lib/transport/cluster_file.h"
#include "proto/message.h"

struct mn_channel;

int mn_channel_new(const struct mn_cluster *cluster, struct mn_channel **out, struct mn_error *err);

/* Gives the scheduler's link a moment to deliver last words. */
void mn_channel_free(struct mn_channel *channel);

/* The id under which peers know this process. */
uint64_t mn_channel_id(const struct mn_channel *channel);

/* Resolves `address`, and fills in the port that was taken. */
enum mn_listener { MN_LISTEN_AS_SCHEDULER, MN_LISTEN_AS_SERVER };
int mn_channel_listen(struct mn_channel *channel, struct mn_address *address, enum mn_listener role,
                      struct mn_error *err);

/* Has the listener admit people too. `find` gives the name of whoever holds a public key (Z85), or
 * NULL. It is asked about every message, so a revocation reaches open connections. */
typedef const char *mn_person_finder(void *context, const char *public_key);
void mn_channel_admit_people(struct mn_channel *channel, mn_person_finder *find, void *context);

/* Has the listener admit the tasks of the jobs that `list` gives, from index 0 until it returns 0.
 * It is asked when one connects. An event says which job its sender works for, and the core must
 * check that the message is of that job. */
typedef uint64_t mn_job_lister(void *context, size_t index);
void mn_channel_admit_jobs(struct mn_channel *channel, mn_job_lister *list, void *context);

/* Sends the packets, logs the lines if `log` is set, and empties the outbox. */
void mn_channel_send(struct mn_channel *channel, struct mn_outbox *outbox, bool log);

/* Whether packets wait for room in a socket. They move on only during mn_channel_receive. */
bool mn_channel_is_backed_up(const struct mn_channel *channel);

/* NULL, or a line about a server that has long left our packets unanswered. Free it. The scheduler
 * may still hear that server, so nobody else would say why a job stands still. */
char *mn_channel_take_complaint(struct mn_channel *channel);

/* Returns with the next message, or without one at the deadline, on a signal, or when `wake_fd`
 * (-1 for none) is readable. The event lasts until the next call. A message that cannot be decoded
 * is refused here. Returns whether `wake_fd` is readable; a busy peer cannot starve it. */
bool mn_channel_receive(struct mn_channel *channel, int64_t deadline_ms, int wake_fd,
                        struct mn_event *event);

/* After that, up to MN_MOST_EVENTS in all: gives another message if one has come already. It is not
 * the scheduler's, and the earlier events last as long as this one. */
bool mn_channel_receive_more(struct mn_channel *channel, struct mn_event *event);

/* The longest mean round trip that a link to a server has had, with its queues; or 0. */
uint32_t mn_channel_round_trip_ms(const struct mn_channel *channel);

/* Whether messages are on their way to or from that server, over a slow link. */
bool mn_channel_is_crawling(const struct mn_channel *channel, uint64_t server);
