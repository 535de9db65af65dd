/* Runs one job on a local cluster, showing its log and progress until it ends. */
#pragma once

#include "cli/local_cluster.h"
#include "proto/message.h"

struct mn_follow_config {
    struct mn_local_cluster *local;
    const Mn__JobSpec *spec;
    uint64_t first_iteration, end_iteration;
    int signals; /* from mn_signals_open */
};

/* The first SIGINT, SIGTERM or SIGHUP stops the job with a last cut; a second gives it up. */
int mn_follow_job(const struct mn_follow_config *config, struct mn_error *err);
