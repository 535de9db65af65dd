#include "lib/control/node_json.h"

#include <inttypes.h>
#include <math.h>

#include "lib/base/memory.h"
#include "lib/control/job_json.h"

const char *mn_node_role_name(Mn__NodeStatus__Role role) {
    static const char *const names[] = {"server", "worker", "scheduler"};
    return (size_t)role < MN_COUNT(names) ? names[role] : "unknown";
}

const char *mn_node_state_name(Mn__NodeStatus__State state) {
    static const char *const names[] = {"alive", "suspect", "dead", "draining", "faulty"};
    return (size_t)state < MN_COUNT(names) ? names[state] : "unknown";
}

static json_t *part(bool is_known, float value) {
    return mn_json_real(is_known, round(1000.0 * value) / 1000);
}

static json_t *gpu_json(const Mn__GpuUsage *gpu) {
    return json_pack("{so so so so}", "name", mn_json_text(gpu->name), "busy",
                     part(gpu->has_busy, gpu->busy), "memory_used_bytes",
                     mn_json_whole(gpu->has_memory_used_bytes, gpu->memory_used_bytes),
                     "memory_bytes", mn_json_whole(gpu->has_memory_bytes, gpu->memory_bytes));
}

static json_t *usage_json(const Mn__Usage *usage) {
    json_t *gpus = json_array();
    for (size_t i = 0; i < usage->n_gpus; i++)
        json_array_append_new(gpus, gpu_json(usage->gpus[i]));
    json_t *object = json_object();
    mn_json_set(object, "cores", mn_json_whole(usage->has_cores, usage->cores));
    mn_json_set(object, "cpu_busy", part(usage->has_cpu_busy, usage->cpu_busy));
    mn_json_set(object, "memory_bytes",
                mn_json_whole(usage->has_memory_bytes, usage->memory_bytes));
    mn_json_set(object, "memory_used_bytes",
                mn_json_whole(usage->has_memory_used_bytes, usage->memory_used_bytes));
    mn_json_set(object, "process_cores", part(usage->has_process_cores, usage->process_cores));
    mn_json_set(object, "process_memory_bytes",
                mn_json_whole(usage->has_process_memory_bytes, usage->process_memory_bytes));
    mn_json_set(object, "gpus", gpus);
    return object;
}

static json_t *resources_json(const Mn__Resources *resources) {
    return json_pack("{sI sI sI}", "gpus", (json_int_t)resources->gpus, "cores",
                     (json_int_t)resources->cores, "memory_bytes",
                     (json_int_t)resources->memory_bytes);
}

static json_t *node_json(const Mn__NodeStatus *node) {
    json_t *object =
        json_pack("{so ss so sI ss}", "id", json_sprintf("%016" PRIx64, node->id), "role",
                  mn_node_role_name(node->role), "host", mn_json_text(node->host), "pid",
                  (json_int_t)node->pid, "state", mn_node_state_name(node->state));
    if (node->role == MN__NODE_STATUS__ROLE__WORKER) {
        mn_json_set(object, "slots", json_integer(node->slots));
        mn_json_set(object, "tasks", json_integer(node->load));
    } else {
        mn_json_set(object, "address", mn_json_text(node->address));
    }
    if (node->role == MN__NODE_STATUS__ROLE__SERVER) {
        mn_json_set(object, "shards", json_integer(node->load));
        mn_json_set(object, "chunks", json_integer((json_int_t)node->chunks));
    }
    if (node->capacity) mn_json_set(object, "capacity", resources_json(node->capacity));
    if (node->reserved) mn_json_set(object, "reserved", resources_json(node->reserved));
    if (node->fault) mn_json_set(object, "fault", mn_json_text(node->fault));
    if (node->sole_user) mn_json_set(object, "sole_user", mn_json_text(node->sole_user));
    if (node->has_kept_bytes) {
        mn_json_set(object, "kept_bytes", json_integer((json_int_t)node->kept_bytes));
        mn_json_set(object, "kept_bytes_limit", json_integer((json_int_t)node->kept_bytes_limit));
    }
    if (node->dashboard) mn_json_set(object, "dashboard", mn_json_text(node->dashboard));
    mn_json_set(object, "usage", node->usage ? usage_json(node->usage) : json_null());
    return object;
}

json_t *mn_nodes_json(const Mn__NodeList *nodes) {
    json_t *list = json_array();
    for (size_t i = 0; i < nodes->n_nodes; i++)
        json_array_append_new(list, node_json(nodes->nodes[i]));
    return list;
}
