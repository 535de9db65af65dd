/* One rank: a worker, and whichever roles it holds. It only starts and watches processes, so that
 * nothing can keep it from its beats. */
#pragma once

#include "cli/slurm/rendezvous.h"

/* Started by srun. Runs this rank's daemons until the run has a verdict, and gives its status. */
int mn_slurm_serve(const struct mn_rendezvous *rendezvous, int *status, struct mn_error *err);
