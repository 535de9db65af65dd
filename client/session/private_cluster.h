/* A private cluster for a process that no worker started: a child `monsoon run --embedded`, whose
 * job has one task, a stand-in that lends us its place. The child ends when this process does. */
#pragma once

#include "client/task/task.h"
#include "lib/transport/cluster_file.h"

/* The line that the stand-in prints: this, its job and task, and the path of its cluster file. */
#define MN_PRIVATE_CLUSTER_GREETING "monsoon " MN_VERSION " lends"

/* `program` may be NULL. `*child` starts as 0, and is to be stopped even if this fails. */
int mn_private_cluster_start(const char *program, pid_t *child, struct mn_task_config *config,
                             struct mn_cluster *cluster, struct mn_error *err);

/* If so, `*child` becomes 0. */
bool mn_private_cluster_has_ended(pid_t *child);

/* Waits until its processes and files are gone. Accepts 0. */
void mn_private_cluster_stop(pid_t child);
