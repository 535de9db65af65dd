/* The signals by which Slurm asks a run to stop. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/error.h"

/* As mn_signals_open, with SIGUSR1 and SIGUSR2 too, which our children then ignore. */
int mn_slurm_open_signals(int *fd, struct mn_error *err);

/* Waits that long at most, and returns whether a signal has asked the run to stop. */
bool mn_slurm_await_signal(int fd, int64_t wait_ms);
