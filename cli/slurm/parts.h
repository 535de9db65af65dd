/* The three kinds of process behind `monsoon slurm`. */
#pragma once

#include "cli/flags.h"
#include "cli/slurm/meeting.h"

/* Started by srun. Runs this rank's daemons until the run has a verdict, and gives its status. */
int mn_slurm_serve(const struct mn_meeting *meeting, int *status, struct mn_error *err);

/* Started by the rank that has the scheduler, which is at `address`. Submits the job or finds it
 * again, follows it, and gives the verdict. */
void mn_slurm_lead(const struct mn_meeting *meeting, const struct mn_usage *usage,
                   const char *address);

/* Started by a batch script. Runs srun, and gives the job's status. */
int mn_slurm_launch(const struct mn_meeting *meeting, int *status, struct mn_error *err);

/* As mn_signals_open, with SIGUSR1 and SIGUSR2 too, which our children then ignore. */
int mn_slurm_open_signals(int *fd, struct mn_error *err);

/* Waits that long at most, and returns whether a signal has asked the run to stop. */
bool mn_slurm_await_signal(int fd, int64_t wait_ms);
