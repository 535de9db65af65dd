/* What the shells of a server and a worker share: when to stop, and what to say of their health. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "lib/transport/cluster_file.h"

/* Runs on a thread of its own between the first signal and the stop, while the node goes on. */
typedef void mn_shutdown_hook(const struct mn_cluster *cluster, uint64_t node, int64_t deadline_ms);

/* Starts zeroed but for the first four fields, and lasts as long as the process. */
struct mn_lifecycle {
    struct mn_cluster cluster;  /* its address follows the file's */
    mn_shutdown_hook *shutdown; /* may be NULL */
    int64_t shutdown_ms;
    bool ignores_sigterm; /* Slurm sends that to every process, when there is yet work to do */

    bool has_ignored_sigterm;
    struct mn_address_text scheduler; /* for messages */
    int64_t next_look_ms;
    struct mn_cluster parting_cluster;
    uint64_t node;
    pthread_t thread;

    /* For other threads. The times are 0 until it has first happened. */
    _Atomic int64_t stepped_ms, heard_ms;
    atomic_bool is_stopping, is_draining;
};

/* Reads the pending signals, from mn_signals_open. `node` is the channel's id. */
bool mn_lifecycle_should_stop(struct mn_lifecycle *lifecycle, int signals, uint64_t node);

/* Whether a SIGTERM has been ignored. Slurm may signal our children first, so this waits a moment
 * for one. */
bool mn_lifecycle_has_ignored_sigterm(struct mn_lifecycle *lifecycle);

/* Call with every event. Fails if the scheduler is of another version. */
int mn_lifecycle_observe(struct mn_lifecycle *lifecycle, const struct mn_event *event,
                         struct mn_error *err);

/* From any thread. Both give NULL if all is well, or else what is wrong. */
const char *mn_lifecycle_why_unhealthy(const struct mn_lifecycle *lifecycle);
const char *mn_lifecycle_why_unready(const struct mn_lifecycle *lifecycle);
