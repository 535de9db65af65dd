#include <inttypes.h>

#include "cli/commands.h"
#include "cli/jobs/remote.h"
#include "lib/control/node_json.h"

static void print_node(const Mn__NodeStatus *node) {
    char use[400];
    if (node->role == MN__NODE_STATUS__ROLE__WORKER)
        snprintf(use, sizeof use, "tasks %" PRIu32 "/%" PRIu32, node->load, node->slots);
    else if (node->role == MN__NODE_STATUS__ROLE__SERVER)
        snprintf(use, sizeof use, "%s, shards %" PRIu32 ", chunks %" PRIu64, node->address,
                 node->load, node->chunks);
    else
        snprintf(use, sizeof use, "%s, ended jobs keep %.1f of %.0f MB", node->address,
                 (double)node->kept_bytes / 1e6, (double)node->kept_bytes_limit / 1e6);
    const Mn__Usage *usage = node->state == MN__NODE_STATUS__STATE__DEAD ? NULL : node->usage;
    char cpu[32] = "-", memory[32] = "-";
    if (usage && usage->has_cpu_busy) snprintf(cpu, sizeof cpu, "%.0f%%", 100 * usage->cpu_busy);
    if (usage && usage->memory_bytes)
        snprintf(memory, sizeof memory, "%.0f%%",
                 100 * (double)usage->memory_used_bytes / (double)usage->memory_bytes);
    mn_print_line("%016" PRIx64 "  %-9s  %-8s  %-16s  %7" PRIu32 "  %4s  %6s  %s", node->id,
                  mn_node_role_name(node->role), mn_node_state_name(node->state), node->host,
                  node->pid, cpu, memory, use);
    if (node->state == MN__NODE_STATUS__STATE__DEAD) return;
    if (node->fault) mn_print_line("  It takes no new work: %s", node->fault);
    if (node->sole_user)
        mn_print_line("  It cannot isolate tasks, so it takes only the jobs of %s",
                      node->sole_user);
}

static int list_nodes(struct mn_remote *remote, struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(LIST_NODES, list_nodes, true), &response, err));
    if (remote->as_json) {
        mn_print_json(mn_nodes_json(response->nodes));
        return MN_OK;
    }
    mn_print_line("%-16s  %-9s  %-8s  %-16s  %7s  %4s  %6s", "ID", "ROLE", "STATE", "HOST", "PID",
                  "CPU", "MEMORY");
    for (size_t i = 0; i < response->nodes->n_nodes; i++) print_node(response->nodes->nodes[i]);
    return MN_OK;
}

int mn_command_nodes(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {.command = "nodes",
                                   .synopsis = "[FLAGS]",
                                   .about = "Lists a cluster's scheduler, servers and workers.",
                                   .example = "monsoon nodes --cluster cluster.json"};
    return mn_remote_run(usage, MN_TAKES_NOTHING, list_nodes, argc, argv, err);
}
