#include <unistd.h>

#include "cli/commands.h"
#include "cli/daemons/daemon_flags.h"
#include "cli/daemons/drain.h"
#include "cli/daemons/host.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "server/daemon.h"

enum { LOOK_US = 250000, COMPLAINT_MS = 3000 };

/* At boot, the network or the scheduler's name may come later than we do. */
static void await_route(struct mn_cluster *cluster) {
    struct mn_address here;
    struct mn_error err;
    for (int64_t complaint_ms = 0;
         mn_address_facing(&cluster->scheduler_address, &here, &err) != MN_OK; usleep(LOOK_US)) {
        mn_cluster_follow(cluster);
        if (mn_now_ms() < complaint_ms) continue;
        mn_log("waiting for the network: %s", err.text);
        complaint_ms = mn_now_ms() + COMPLAINT_MS;
    }
}

int mn_command_server(int argc, char **argv, struct mn_error *err) {
    struct mn_node_flags node = {0};
    struct mn_server_options options = {0};
    int64_t drain_s = 0;
    const char *memory = NULL, *row_memory = NULL;
    const struct mn_flag flags[] = {
        MN_NODE_FLAGS(node),
        {"listen", "HOST:PORT", "Default: the interface that reaches the scheduler, any port",
         .text = &options.listen},
        {"advertise", "HOST", "The name by which tasks reach this host",
         .text = &options.advertise},
        {"memory", "SIZE", "For shards, such as 8G (default: 90% of the host's or its cgroup's)",
         .text = &memory},
        {"row-memory", "SIZE",
         "Of that, the most for tables' rows; the rest go to --state (default: what is free)",
         .text = &row_memory},
        {"drain-timeout", "SECONDS", "On SIGTERM, drain for this long at most (default 0)",
         .integer = &drain_s, .max = INT32_MAX},
        {0},
    };
    const struct mn_usage usage = {
        .command = "server",
        .synopsis = "--cluster FILE [FLAGS]",
        .about = "Runs a server, which holds shards of models and applies pushes to them.",
        .example = "monsoon server --cluster cluster.json --state /var/lib/monsoon --memory 8G",
        .flags = flags};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    if (memory && !mn_parse_size(memory, &options.memory_bytes))
        return mn_fail(err, MN_EUSAGE, "--memory takes a size such as 512M or 8G, not \"%s\"",
                       memory);
    if (row_memory &&
        (!mn_parse_size(row_memory, &options.row_memory_bytes) || !options.row_memory_bytes))
        return mn_fail(err, MN_EUSAGE, "--row-memory takes a size such as 512M or 8G, not \"%s\"",
                       row_memory);
    if (row_memory && !node.state_folder)
        return mn_fail(err, MN_EUSAGE, "--row-memory needs --state, where the other rows go");
    /* With all of it, the kernel would kill the server before a growing table met its limit. */
    if (!options.memory_bytes) options.memory_bytes = mn_host_memory_bytes() / 10 * 9;
    MN_TRY(mn_node_open("server", &node, &options.lifecycle, err));
    options.lifecycle->shutdown = drain_s ? mn_server_shutdown : NULL;
    options.lifecycle->shutdown_ms = 1000 * drain_s;
    options.cluster = &options.lifecycle->cluster;
    if (!options.listen || !options.advertise) await_route(&options.lifecycle->cluster);
    options.quiet = node.quiet;
    options.state_folder = node.state_folder;
    return mn_server_run(&options, err);
}
