/* Brings a job's outputs to this machine. */
#pragma once

#include "cli/jobs/artifacts.h"

/* All of them, with nothing on standard output. `cluster_path` is the flag's value, or NULL. */
int mn_fetch_quietly(const char *cluster_path, uint64_t job, const char *folder,
                     struct mn_error *err);
