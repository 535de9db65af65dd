/* Where a benchmark's job runs: on a cluster of its own, or on the user's. One job at a time. */
#pragma once

#include "cli/jobs/remote.h"
#include "cli/local/local_cluster.h"

/* Starts zeroed. */
struct mn_bench_site {
    struct mn_local_cluster *local; /* NULL on the user's cluster */
    struct mn_remote remote;        /* its job is 0 once that has ended */
    const Mn__JobStatus
        *status; /* the latest, with all its notes, valid until the site's next call */

    int signals;
    int64_t complaint_ms;
    struct mn_cpu_reading *readings; /* of our own servers, at `load_start_us` */
    size_t reading_count;
    int64_t load_start_us;
};

/* `local` is used if `cluster_path` is NULL. `signals` is from mn_signals_open(false, ...). Close
 * the site whatever this returns. */
int mn_bench_site_open(struct mn_bench_site *site, const char *cluster_path,
                       const struct mn_local_cluster_config *local, int signals,
                       struct mn_error *err);

/* Cancels a job that has not ended. */
void mn_bench_site_close(struct mn_bench_site *site);

/* Asks the scheduler nothing, and starts again the local daemons that were killed. */
int mn_bench_site_pause(struct mn_bench_site *site, int pause_ms, struct mn_error *err);

/* The job needs all its workers and servers. Fails if the cluster has too few for it ever to start.
 */
int mn_bench_site_submit(struct mn_bench_site *site, Mn__JobSpec *spec, struct mn_error *err);

/* Likewise for a synthetic job in plain async mode, whose tasks run `monsoon` with the words of
 * `command`. It releases those. */
int mn_bench_site_submit_tasks(struct mn_bench_site *site, Mn__JobSpec spec,
                               struct mn_words *command, struct mn_error *err);

/* Pauses, then renews `status`. It fails if the job failed or was cancelled, and on Ctrl-C. */
int mn_bench_site_look(struct mn_bench_site *site, int pause_ms, struct mn_error *err);

/* How many of the job's notes begin so. */
size_t mn_bench_site_count_notes(const struct mn_bench_site *site, const char *start);

/* Stops the job with a last cut, and waits for it to succeed. */
int mn_bench_site_finish(struct mn_bench_site *site, struct mn_error *err);

/* Of the servers that hold a shard, between the two calls below. On the user's cluster these are
 * the servers' own readings of the latest second, and other jobs count too. */
struct mn_server_load {
    double cores, busiest_cores; /* of all together, and of one */
    double peak_bytes;           /* of the largest */
    double host_busy;            /* the most that the cores of a server's host were, from 0 to 1 */
};
int mn_bench_site_start_load(struct mn_bench_site *site, struct mn_error *err);
int mn_bench_site_read_load(struct mn_bench_site *site, struct mn_server_load *load,
                            struct mn_error *err);
