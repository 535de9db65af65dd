#include <stdlib.h>

#include "base/process.h"
#include "cli/commands.h"
#include "cli/daemon_flags.h"
#include "proto/message.h"
#include "worker/daemon.h"

int mn_command_worker(int argc, char **argv, struct mn_error *err) {
    struct mn_node_flags node = {0};
    int64_t slots = mn_core_count();
    const struct mn_flag flags[] = {
        MN_NODE_FLAGS(node),
        {"slots", "N", "How many tasks may run here (default: one a core)", .integer = &slots,
         .min = 1, .max = MN_MAX_WORKERS},
        {0},
    };
    const struct mn_usage usage = {
        "worker",
        "--cluster FILE [FLAGS]",
        "Runs a worker, which starts the tasks that the scheduler places on this host.",
        "monsoon worker --cluster cluster.json --slots 4",
        flags,
        NULL};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    struct mn_cluster cluster;
    char *path;
    MN_TRY(mn_node_open("worker", &node, &cluster, &path, err));
    int code = mn_worker_run(
        &(struct mn_worker_options){&cluster, path, (uint32_t)slots, node.quiet}, err);
    free(path);
    return code;
}
