/* A cluster of this process's children on loopback: the ordinary daemons, which end with their
 * parent however it ends. */
#pragma once

#include <stdint.h>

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

/* Fails if a daemon has ended. Call it on SIGCHLD. */
int mn_local_cluster_check(struct mn_local_cluster *local, struct mn_error *err);
