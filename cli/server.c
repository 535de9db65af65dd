#include <stdlib.h>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/daemon_flags.h"
#include "server/daemon.h"

int mn_command_server(int argc, char **argv, struct mn_error *err) {
    struct mn_node_flags node = {0};
    struct mn_cluster cluster;
    struct mn_server_options options = {.cluster = &cluster};
    const char *memory = NULL;
    const struct mn_flag flags[] = {
        MN_NODE_FLAGS(node),
        {"listen", "HOST:PORT", "Default: the interface that reaches the scheduler, any port",
         .text = &options.listen},
        {"advertise", "HOST", "The name by which tasks reach this host",
         .text = &options.advertise},
        {"memory", "SIZE", "The most to use for shards, such as 8G (default: all)",
         .text = &memory},
        {0},
    };
    const struct mn_usage usage = {
        "server",
        "--cluster FILE [FLAGS]",
        "Runs a server, which holds shards of models and applies pushes to them.",
        "monsoon server --cluster cluster.json --memory 8G",
        flags,
        NULL};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    if (memory && !mn_parse_size(memory, &options.memory_bytes))
        return mn_fail(err, MN_EUSAGE, "--memory takes a size such as 512M or 8G, not \"%s\"",
                       memory);
    char *path;
    MN_TRY(mn_node_open("server", &node, &cluster, &path, err));
    free(path);
    options.quiet = node.quiet;
    options.state_folder = node.state_folder;
    return mn_server_run(&options, err);
}
