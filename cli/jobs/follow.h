/* Waits for a job to end, showing its log and progress. It outlasts a restart of the scheduler. */
#pragma once

#include "cli/local/local_cluster.h"
#include "lib/control/control.h"

enum mn_follow_log {
    MN_LOG_NOWHERE,
    MN_LOG_WITH_PROGRESS /* on standard error */
};

struct mn_follow_config {
    struct mn_control *control;
    uint64_t job;
    int64_t deadline_ms;
    enum mn_follow_log log;
    bool prints_json; /* the last status */

    /* For a standing cluster. */
    const char *cluster_path; /* the flag's value */
    const char *fetch_folder; /* gets the outputs of a job that succeeds; may be NULL */

    /* For a job on our own cluster, which is submitted here. The first SIGINT, SIGTERM or SIGHUP
     * stops it with a last cut, and a second gives it up. */
    struct mn_local_cluster *local;
    Mn__JobSpec *spec;
    int signals;      /* from mn_signals_open */
    int *stop_signal; /* if not NULL, gets the signal that has ended the job before its time */
};

/* Fails, with the job's reason, unless the job succeeded. */
int mn_follow_job(const struct mn_follow_config *config, struct mn_error *err);
