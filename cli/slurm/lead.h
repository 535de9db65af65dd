/* The job's leader. It may be killed and started again at any moment, on any rank, so all that it
 * knows comes from the command line, the rendezvous and the scheduler. */
#pragma once

#include "cli/flags.h"
#include "cli/slurm/rendezvous.h"

/* Started by the rank that has the scheduler, which is at `address`. Submits the job or finds it
 * again, follows it, and gives the verdict. */
void mn_slurm_lead(const struct mn_rendezvous *rendezvous, const struct mn_usage *usage,
                   const char *address);
