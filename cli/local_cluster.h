/* A cluster of this process's children on loopback: the ordinary daemons, which end with their
 * parent however it ends. */
#pragma once

#include <stdint.h>

#include "cli/progress.h"
#include "proto/cluster_file.h"

struct mn_local_cluster;

struct mn_local_cluster_config {
    uint32_t servers, slots;
    const char *const *variables; /* for the tasks; see mn_process_spec */
};

int mn_local_cluster_start(const struct mn_local_cluster_config *config,
                           struct mn_local_cluster **out, struct mn_error *err);

/* Stops the daemons and waits for them. */
void mn_local_cluster_stop(struct mn_local_cluster *local);

const struct mn_cluster *mn_local_cluster_file(const struct mn_local_cluster *local);

/* Call on SIGCHLD. Starts again the daemons that were killed, and says so; fails if one has failed.
 */
int mn_local_cluster_tend(struct mn_local_cluster *local, struct mn_progress *progress,
                          struct mn_error *err);
