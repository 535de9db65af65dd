/* Passes bytes both ways between two sockets that do not block. A server's port takes our own TLS
 * and also CURVE, and libzmq cannot be handed a connection that has been accepted; so a CURVE
 * caller's is relayed to it. The relay sees only what is encrypted. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct mn_relay;

/* Takes over the sockets. */
struct mn_relay *mn_relay_new(int fd, int other_fd);
void mn_relay_free(struct mn_relay *relay);

/* Moves what it can. Returns false once either end has closed. */
bool mn_relay_pump(struct mn_relay *relay);

/* Side 0 or 1, and the epoll events on it that call for a pump. */
int mn_relay_fd(const struct mn_relay *relay, int side);
uint32_t mn_relay_events(const struct mn_relay *relay, int side);
