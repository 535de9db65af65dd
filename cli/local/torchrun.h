/* Gives the tasks of `monsoon run` the variables that torchrun gives its processes, so that a
 * script which uses torch.distributed runs as it is. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "cli/words.h"
#include "lib/base/error.h"

/* Keeps a loopback port from other programs until `*fd` is closed. Rank 0 can still listen on it.
 */
int mn_torchrun_reserve_port(int *fd, int *port, struct mn_error *err);

/* In this process's environment. The caller's own choice of address, port or interface stays. */
void mn_torchrun_set_variables(const char *rank, const char *workers, const char *port);

/* If those are set, adds the values for one of the task's processes. */
void mn_torchrun_add_member(uint32_t member, uint32_t members, bool has_gpu,
                            struct mn_words *variables);
