/* How the two ends of a line know each other, though nothing on it is encrypted.
 *
 * Any process may take a socket's name or port that a server does not hold: on another host, or
 * after its death. So a password opens only the server that was called (and by a Unix socket, only
 * on this host), and the caller sends nothing more until that server has given its proof. */
#pragma once

#include "lib/transport/cluster_file.h"

struct mn_line_pass {
    uint64_t job; /* 0 for a member */
    char password[41], proof[41];
};

/* The same for all processes that can reach one another's nameless Unix sockets, and never 0. */
uint64_t mn_line_host(void);

/* `host` is 0 for TCP. */
struct mn_line_pass mn_line_pass_for(const struct mn_cluster *caller, uint64_t server,
                                     uint64_t host);

/* For a server: checks the job and the password, and fills in the proof. Over TCP a cluster file's
 * token is a password too, so that a plain ZeroMQ socket can call. */
bool mn_line_pass_check(const struct mn_cluster *cluster, uint64_t server, uint64_t host,
                        struct mn_line_pass *pass);
