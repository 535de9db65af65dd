#include <inttypes.h>

#include "base/memory.h"
#include "cli/commands.h"
#include "cli/remote.h"

static const char *role_name(const Mn__NodeStatus *node) {
    static const char *const names[] = {"server", "worker", "scheduler"};
    return (size_t)node->role < MN_COUNT(names) ? names[node->role] : "unknown";
}

static const char *state_name(const Mn__NodeStatus *node) {
    static const char *const names[] = {"alive", "suspect", "dead", "draining"};
    return (size_t)node->state < MN_COUNT(names) ? names[node->state] : "unknown";
}

static json_t *node_json(const Mn__NodeStatus *node) {
    json_t *object = json_pack("{so ss so sI ss}", "id", json_sprintf("%016" PRIx64, node->id),
                               "role", role_name(node), "host", mn_json_text(node->host), "pid",
                               (json_int_t)node->pid, "state", state_name(node));
    if (node->role == MN__NODE_STATUS__ROLE__WORKER) {
        json_object_set_new(object, "slots", json_integer(node->slots));
        json_object_set_new(object, "tasks", json_integer(node->load));
    } else {
        json_object_set_new(object, "address", mn_json_text(node->address));
    }
    if (node->role == MN__NODE_STATUS__ROLE__SERVER) {
        json_object_set_new(object, "shards", json_integer(node->load));
        json_object_set_new(object, "chunks", json_integer((json_int_t)node->chunks));
    }
    return object;
}

static void print_node(const Mn__NodeStatus *node) {
    char use[400];
    if (node->role == MN__NODE_STATUS__ROLE__WORKER)
        snprintf(use, sizeof use, "tasks %" PRIu32 "/%" PRIu32, node->load, node->slots);
    else if (node->role == MN__NODE_STATUS__ROLE__SERVER)
        snprintf(use, sizeof use, "%s, shards %" PRIu32 ", chunks %" PRIu64, node->address,
                 node->load, node->chunks);
    else
        snprintf(use, sizeof use, "%s", node->address);
    mn_print_line("%016" PRIx64 "  %-9s  %-8s  %-16s  %7" PRIu32 "  %s", node->id, role_name(node),
                  state_name(node), node->host, node->pid, use);
}

static void print_nodes(const Mn__NodeList *nodes, bool as_json) {
    if (as_json) {
        json_t *list = json_array();
        for (size_t i = 0; i < nodes->n_nodes; i++)
            json_array_append_new(list, node_json(nodes->nodes[i]));
        mn_print_json(list);
        return;
    }
    mn_print_line("%-16s  %-9s  %-8s  %-16s  %7s", "ID", "ROLE", "STATE", "HOST", "PID");
    for (size_t i = 0; i < nodes->n_nodes; i++) print_node(nodes->nodes[i]);
}

int mn_command_nodes(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    const struct mn_flag flags[] = {MN_REMOTE_FLAGS(remote), MN_JSON_FLAG(remote), {0}};
    const struct mn_usage usage = {"nodes",
                                   "[FLAGS]",
                                   "Lists a cluster's scheduler, servers and workers.",
                                   "monsoon nodes --cluster cluster.json",
                                   flags,
                                   NULL};
    const Mn__Response *response;
    int code = mn_remote_start(&remote, usage, argc, argv, NULL, err);
    if (code == MN_OK)
        code = mn_remote_ask(&remote, MN_REQUEST(LIST_NODES, list_nodes, true), &response, err);
    if (code == MN_OK) print_nodes(response->nodes, remote.as_json);
    mn_control_close(remote.control);
    return code;
}
