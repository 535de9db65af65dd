/* What the server and worker commands have in common. */
#pragma once

#include "cli/flags.h"
#include "proto/cluster_file.h"

struct mn_node_flags {
    const char *cluster_path, *state_folder;
    bool quiet;
};

/* clang-format off */
#define MN_NODE_FLAGS(node)                                                                        \
    {"cluster", "FILE", "The scheduler's cluster.json (or MONSOON_CLUSTER)", .text = &(node).cluster_path}, \
    {"state", "DIR", "A folder for this node's files; it is created", .text = &(node).state_folder}, \
    {"quiet", NULL, "Log errors only", .present = &(node).quiet}
/* clang-format on */

/* Names the log, makes the state folder and reads the cluster file, waiting for it to appear if the
 * scheduler has yet to start. `*path` is absolute; free it. */
int mn_node_open(const char *role, const struct mn_node_flags *flags, struct mn_cluster *cluster,
                 char **path, struct mn_error *err);
