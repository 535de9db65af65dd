/* Where a benchmark's job runs: on a cluster of its own, or on the user's. One job at a time. */
#pragma once

#include "cli/jobs/remote.h"
#include "cli/local/local_cluster.h"

struct mn_bench_site;

/* `local` is used if `cluster_path` is NULL. `signals` is from mn_signals_open(false, ...). */
int mn_bench_site_open(const char *cluster_path, const struct mn_local_cluster_config *local,
                       int signals, struct mn_bench_site **out, struct mn_error *err);

/* Cancels a job that has not ended. Accepts NULL. */
void mn_bench_site_close(struct mn_bench_site *site);

/* For shipping a job's files. */
const struct mn_remote *mn_bench_site_remote(const struct mn_bench_site *site);

/* NULL on the user's cluster. */
struct mn_local_cluster *mn_bench_site_local(const struct mn_bench_site *site);

/* Asks the scheduler nothing, and starts again the local daemons that were killed. */
int mn_bench_site_pause(struct mn_bench_site *site, int pause_ms, struct mn_error *err);

/* Fails if the cluster has too few slots or servers for the job ever to start. */
int mn_bench_site_submit(struct mn_bench_site *site, Mn__JobSpec *spec, struct mn_error *err);

/* Pauses, then gives the job's status with all its notes, valid until the site's next call. It
 * fails if the job failed or was cancelled, and on Ctrl-C. */
int mn_bench_site_look(struct mn_bench_site *site, int pause_ms, const Mn__JobStatus **status,
                       struct mn_error *err);

/* Stops the job with a last cut, and waits for it to succeed. */
int mn_bench_site_finish(struct mn_bench_site *site, const Mn__JobStatus **status,
                         struct mn_error *err);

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
