/* What the server and worker commands have in common. */
#pragma once

#include "cli/flags.h"
#include "lib/node/lifecycle.h"

struct mn_node_flags {
    const char *cluster_path, *state_folder, *http;
    bool quiet, ignores_sigterm;
};

/* clang-format off */
#define MN_NODE_FLAGS(node)                                                                        \
    {"cluster", "FILE", "The scheduler's cluster.json (or MONSOON_CLUSTER)", .text = &(node).cluster_path}, \
    {"state", "DIR", "A folder for this node's files; it is created", .text = &(node).state_folder}, \
    {"http", "HOST:PORT", "Answer /healthz and /readyz there", .text = &(node).http},              \
    {"quiet", NULL, "Log errors only", .present = &(node).quiet},                                  \
    {"ignore-sigterm", .present = &(node).ignores_sigterm}
/* clang-format on */

/* Names the log, makes the state folder, starts answering on --http, and reads the cluster file,
 * waiting for it to appear if the scheduler has yet to start. A process is one node, so what this
 * gives is never freed. */
int mn_node_open(const char *role, const struct mn_node_flags *flags, struct mn_lifecycle **out,
                 struct mn_error *err);
