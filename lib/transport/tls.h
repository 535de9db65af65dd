/* TLS 1.3 with AES-128-GCM over a socket that does not block. OpenSSL does all of the protocol.
 * There are no certificates: both ends prove a pre-shared key (see credentials.h), and a fresh
 * X25519 exchange keeps recorded traffic secret even from whoever later gets the cluster file.
 *
 * One thread at a time may use it. Reading and writing both move the handshake on. */
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include "lib/transport/credentials.h"

struct mn_tls;

enum { MN_TLS_FIRST_BYTE = 22 }; /* of what a caller sends */

/* The socket stays the caller's, and it and the cluster outlive the result. These give NULL if
 * OpenSSL cannot be set up. */
struct mn_tls *mn_tls_dial(int fd, const struct mn_cluster *cluster, uint64_t server);
struct mn_tls *mn_tls_accept(int fd, const struct mn_cluster *cluster, uint64_t server);
void mn_tls_free(struct mn_tls *tls);

/* Whether the handshake is over. The job is then the one whose key was proved, or 0 for members'.
 */
bool mn_tls_is_open(const struct mn_tls *tls);
uint64_t mn_tls_job(const struct mn_tls *tls);

/* Both return the bytes moved, which may be 0 for now, or -1 once the connection is broken. Bytes
 * that have been taken may still wait here for the socket; a write of no parts sends them. */
ssize_t mn_tls_write(struct mn_tls *tls, const struct iovec *parts, size_t count);
ssize_t mn_tls_read(struct mn_tls *tls, const struct iovec *places, size_t count);

bool mn_tls_has_unsent(const struct mn_tls *tls);

/* Whether to read again even though the socket may have nothing. */
bool mn_tls_has_read_ahead(const struct mn_tls *tls);
