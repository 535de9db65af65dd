/* How the two ends of a connection know each other, whether or not it is encrypted.
 *
 * Any process may take a socket's name or port that a server does not hold: on another host, or
 * after its death. So a password opens only the server that was called (and by a Unix socket, only
 * on this host), and the caller sends nothing more until that server has given its proof. */
#pragma once

#include "lib/transport/cluster_file.h"

struct mn_credentials {
    uint64_t job; /* 0 for a member */
    char password[41], proof[41];
};

/* The same for all processes that can reach one another's nameless Unix sockets, and never 0. */
uint64_t mn_host_id(void);

/* `host` is 0 for TCP. */
struct mn_credentials mn_credentials_for(const struct mn_cluster *caller, uint64_t server,
                                         uint64_t host);

/* For a server: checks the job and the password, and fills in the proof. Over TCP a cluster file's
 * token is a password too, so that a plain ZeroMQ socket can call. */
bool mn_credentials_check(const struct mn_cluster *cluster, uint64_t server, uint64_t host,
                          struct mn_credentials *credentials);

/* A key for one TLS connection, and the identity under which the caller names it.
 *
 * The identity holds the job and a random number, sealed to the servers' public key. The key is a
 * hash of those under the caller's secret key. So it proves both ends, as CURVE does: only a holder
 * of the job's key can call, and not even another task of that job can pose as the server. */
struct mn_preshared_key {
    uint64_t job;
    uint8_t identity[88], key[32];
};
bool mn_preshared_key_draw(const struct mn_cluster *caller, uint64_t server,
                           struct mn_preshared_key *out);

/* For a server: fills in the job and the key, unless the identity was not sealed to it. */
bool mn_preshared_key_find(const struct mn_cluster *cluster, uint64_t server,
                           struct mn_preshared_key *key);
