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

static json_t *whole(bool is_known, uint64_t value) {
    return is_known ? json_integer((json_int_t)value) : json_null();
}

static json_t *part(bool is_known, float value) {
    return is_known && isfinite(value) ? json_real(round(1000.0 * value) / 1000) : json_null();
}

static json_t *gpu_json(const Mn__GpuUsage *gpu) {
    return json_pack("{so so so so}", "name", mn_json_text(gpu->name), "busy",
                     part(gpu->has_busy, gpu->busy), "memory_used_bytes",
                     whole(gpu->has_memory_used_bytes, gpu->memory_used_bytes), "memory_bytes",
                     whole(gpu->has_memory_bytes, gpu->memory_bytes));
}

static json_t *usage_json(const Mn__Usage *usage) {
    json_t *gpus = json_array();
    for (size_t i = 0; i < usage->n_gpus; i++)
        json_array_append_new(gpus, gpu_json(usage->gpus[i]));
    json_t *object = json_object();
    json_object_set_new(object, "cores", whole(usage->has_cores, usage->cores));
    json_object_set_new(object, "cpu_busy", part(usage->has_cpu_busy, usage->cpu_busy));
    json_object_set_new(object, "memory_bytes",
                        whole(usage->has_memory_bytes, usage->memory_bytes));
    json_object_set_new(object, "memory_used_bytes",
                        whole(usage->has_memory_used_bytes, usage->memory_used_bytes));
    json_object_set_new(object, "process_cores",
                        part(usage->has_process_cores, usage->process_cores));
    json_object_set_new(object, "process_memory_bytes",
                        whole(usage->has_process_memory_bytes, usage->process_memory_bytes));
    json_object_set_new(object, "gpus", gpus);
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
        json_object_set_new(object, "slots", json_integer(node->slots));
        json_object_set_new(object, "tasks", json_integer(node->load));
    } else {
        json_object_set_new(object, "address", mn_json_text(node->address));
    }
    if (node->role == MN__NODE_STATUS__ROLE__SERVER) {
        json_object_set_new(object, "shards", json_integer(node->load));
        json_object_set_new(object, "chunks", json_integer((json_int_t)node->chunks));
    }
    if (node->capacity) json_object_set_new(object, "capacity", resources_json(node->capacity));
    if (node->reserved) json_object_set_new(object, "reserved", resources_json(node->reserved));
    if (node->fault) json_object_set_new(object, "fault", mn_json_text(node->fault));
    if (node->sole_user) json_object_set_new(object, "sole_user", mn_json_text(node->sole_user));
    if (node->has_kept_bytes) {
        json_object_set_new(object, "kept_bytes", json_integer((json_int_t)node->kept_bytes));
        json_object_set_new(object, "kept_bytes_limit",
                            json_integer((json_int_t)node->kept_bytes_limit));
    }
    if (node->dashboard) json_object_set_new(object, "dashboard", mn_json_text(node->dashboard));
    json_object_set_new(object, "usage", node->usage ? usage_json(node->usage) : json_null());
    return object;
}

json_t *mn_nodes_json(const Mn__NodeList *nodes) {
    json_t *list = json_array();
    for (size_t i = 0; i < nodes->n_nodes; i++)
        json_array_append_new(list, node_json(nodes->nodes[i]));
    return list;
}
