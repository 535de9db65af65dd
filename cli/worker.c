#include <stdlib.h>

#include "base/process.h"
#include "cli/commands.h"
#include "cli/daemon_flags.h"
#include "cli/host.h"
#include "proto/message.h"
#include "worker/daemon.h"

int mn_command_worker(int argc, char **argv, struct mn_error *err) {
    struct mn_node_flags node = {0};
    int64_t slots = mn_core_count(), cores = mn_core_count(), gpus = -1;
    size_t memory_bytes = 0;
    const struct mn_flag flags[] = {
        MN_NODE_FLAGS(node),
        {"slots", "N", "How many tasks may run here (default: one a core)", .integer = &slots,
         .min = 1, .max = MN_MAX_WORKERS},
        {"gpus", "G", "The GPUs that tasks may reserve (default: all that are visible)",
         .integer = &gpus, .max = MN_MAX_GPUS},
        {"cores", "C", "Likewise the cores (default: all)", .integer = &cores, .min = 1,
         .max = MN_MAX_CORES},
        {"memory", "SIZE", "Likewise the memory (default: all)", .size = &memory_bytes},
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
    struct mn_worker_options options = {
        &cluster, path, (uint32_t)slots, .quiet = node.quiet,
        .capacity = mn_resources((uint32_t)(gpus < 0 ? mn_host_gpus() : gpus), (uint32_t)cores,
                                 memory_bytes ? memory_bytes : mn_host_memory_bytes())};
    int code = mn_worker_run(&options, err);
    free(path);
    return code;
}
