/* Waits for a job to end, showing its log and progress. It outlasts a restart of the scheduler. */
#pragma once

#include "cli/jobs/remote.h"
#include "cli/local/local_cluster.h"

struct mn_follow_config {
    const struct mn_remote *remote; /* has the job, and the deadline */
    bool shows_log;                 /* and the progress, on standard error */
    bool prints_json;               /* the last status */

    /* For a standing cluster. */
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

/* Says if the ended job has outputs that did not reach its --output. Only its owner is told. */
void mn_warn_of_strayed_outputs(const struct mn_remote *remote);

/* Shows a training job's iteration, loss and speed, once it has any. Makes `*progress` then,
 * counting from `first`. */
void mn_follow_show_training(struct mn_progress **progress, const Mn__JobStatus *status,
                             uint64_t first);
