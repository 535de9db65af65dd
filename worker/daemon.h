/* The worker's shell: sockets, signals, the clock and the task processes. */
#pragma once

#include <stdint.h>

#include "proto/cluster_file.h"

struct mn_worker_options {
    const struct mn_cluster *cluster;
    const char *cluster_path; /* absolute, for the tasks */
    uint32_t slots;
    bool quiet;
    Mn__Resources capacity;
};

/* Runs until SIGTERM or SIGINT. No task outlives it. */
int mn_worker_run(const struct mn_worker_options *options, struct mn_error *err);
