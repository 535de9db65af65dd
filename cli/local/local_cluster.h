/* A cluster of this process's children on loopback: the ordinary daemons, which end with their
 * parent however it ends. */
#pragma once

#include <stdint.h>

#include "cli/progress.h"
#include "lib/control/control.h"
#include "lib/transport/cluster_file.h"

struct mn_local_cluster;

struct mn_local_cluster_config {
    uint32_t servers, workers;
    uint32_t slots;               /* of each worker */
    int64_t timeout_s;            /* the silence after which a process is dead */
    const char *const *variables; /* for the tasks; see mn_process_spec */
    const char
        *state_folder;       /* outlasts the cluster, and may have an earlier one's jobs; or NULL */
    size_t row_memory_bytes; /* for each server; 0 for an equal part of half the host's */
    bool is_trusted;         /* tensors are not encrypted */
};

/* Also opens `*control` to its scheduler, for the caller to close. */
int mn_local_cluster_start(const struct mn_local_cluster_config *config,
                           struct mn_local_cluster **out, struct mn_control **control,
                           struct mn_error *err);

/* Stops the daemons and waits for them. */
void mn_local_cluster_stop(struct mn_local_cluster *local);

/* Has its state outlast it, and returns that folder. */
const char *mn_local_cluster_keep(struct mn_local_cluster *local);

/* Says on standard error where a job can be watched. The token is left out unless that is a
 * terminal, or a file that nobody else can read. */
void mn_local_cluster_show_dashboard(const struct mn_local_cluster *local,
                                     struct mn_control *control, uint64_t job);

enum mn_local_role { MN_LOCAL_SCHEDULER, MN_LOCAL_WORKER, MN_LOCAL_SERVER };
void mn_local_cluster_signal(const struct mn_local_cluster *local, enum mn_local_role role,
                             uint32_t index, int signal_number);

/* Call on SIGCHLD. Starts again the daemons that were killed, and says so; fails if one has failed.
 */
int mn_local_cluster_tend(struct mn_local_cluster *local, struct mn_progress *progress,
                          struct mn_error *err);
