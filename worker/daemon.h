/* The worker's shell: sockets, signals, the clock and the task processes. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#include "lib/node/lifecycle.h"
#include "worker/runner/task_setup.h"

struct mn_worker_options {
    const struct mn_cluster *cluster;
    const char *cluster_path; /* absolute, for the tasks of jobs with no JobFiles */
    uint32_t slots;
    bool quiet;
    bool is_private; /* its cluster is one user's, and lasts for one job */
    Mn__Resources capacity;
    const char *state_folder; /* for the tasks' folders; NULL means $TMPDIR */
    uid_t task_user;          /* that they run as; 0 for our own */
    struct mn_lifecycle *lifecycle;

    /* As in a setup. */
    bool guards;
    enum mn_isolation isolation;
    char exceptions[MN_EXCEPTIONS_BYTES];
    const char *sole_user; /* whose jobs alone it takes, or NULL */
};

/* Runs until its lifecycle says to stop. No task outlives it. */
int mn_worker_run(const struct mn_worker_options *options, struct mn_error *err);
