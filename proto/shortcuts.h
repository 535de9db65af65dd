/* Headers between a task and a server that share memory go through a Unix socket, which spares them
 * four hops between ZeroMQ's threads and the encryption. Each end checks that the other runs as the
 * same user, and the task proves that it is of the cluster. The sockets have no name in any file
 * system, and whatever cannot go this way goes the usual one. */
#pragma once

#include "proto/message.h"

struct mn_shortcuts;

/* A peer gets the id that it has on the usual way, where both ends apply their `routing_mask`.
 * `secret` is known to all members and tasks of the cluster. */
struct mn_shortcuts_config {
    uint64_t id, routing_mask, secret;
};
struct mn_shortcuts *mn_shortcuts_new(struct mn_shortcuts_config config);
void mn_shortcuts_free(struct mn_shortcuts *shortcuts);

/* For a server. If the system refuses, there are just no shortcuts. */
void mn_shortcuts_listen(struct mn_shortcuts *shortcuts);

/* Returns whether the letter has gone. One that `is_near` makes the connection if need be. */
bool mn_shortcuts_send(struct mn_shortcuts *shortcuts, const struct mn_letter *letter);

/* When this is readable (it may be -1), call mn_shortcuts_survey. */
int mn_shortcuts_fd(const struct mn_shortcuts *shortcuts);
void mn_shortcuts_survey(struct mn_shortcuts *shortcuts);

struct mn_near_header {
    uint64_t from;
    const uint8_t *bytes; /* until the next call */
    size_t size;
};

/* Gives one header from each connection that the survey found ready, and then returns false. */
bool mn_shortcuts_receive(struct mn_shortcuts *shortcuts, struct mn_near_header *header);
