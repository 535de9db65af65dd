/* Gives the tasks of `monsoon run` the variables that torchrun gives its processes, so that a
 * script which uses torch.distributed runs as it is. */
#pragma once

#include "lib/base/error.h"

/* Keeps a loopback port from other programs until `*fd` is closed. Rank 0 can still listen on it.
 */
int mn_torchrun_reserve_port(int *fd, int *port, struct mn_error *err);

/* In this process's environment. The caller's own choice of address, port or interface stays. */
void mn_torchrun_set_variables(const char *rank, const char *workers, const char *port);
