#include "lib/control/job_json.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

const char *mn_job_state_name(Mn__JobStatus__State state) {
    static const char *const names[] = {"queued", "running", "succeeded", "failed", "cancelled"};
    return (size_t)state < MN_COUNT(names) ? names[state] : "unknown";
}

const char *mn_task_state_name(Mn__TaskStatus__State state) {
    static const char *const names[] = {"starting", "running", "succeeded",
                                        "failed",   "lost",    "stopped"};
    return (size_t)state < MN_COUNT(names) ? names[state] : "unknown";
}

double mn_job_samples_per_second(const Mn__JobStatus *status) {
    const Mn__Totals *totals = status->totals;
    return totals->elapsed_ms ? 1000.0 * (double)totals->samples / (double)totals->elapsed_ms : 0;
}

json_t *mn_json_text(const char *text) {
    json_t *value = text ? json_string(text) : json_null();
    if (value || !text) return value;
    char *ascii = mn_copy_text(text);
    for (char *c = ascii; *c; c++)
        if ((unsigned char)*c > 0x7f) *c = '?';
    value = json_string(ascii);
    free(ascii);
    return value;
}

static json_t *whole(bool is_known, uint64_t value) {
    return is_known ? json_integer((json_int_t)value) : json_null();
}

static json_t *real(bool is_known, double value) {
    return is_known && isfinite(value) ? json_real(value) : json_null();
}

static json_t *node_id(uint64_t id) {
    return json_sprintf("%016" PRIx64, id);
}

json_t *mn_json_time_ms(uint64_t time_ms) {
    return whole(time_ms > 0, time_ms);
}

static void set(json_t *object, const char *name, json_t *value) {
    json_object_set_new_nocheck(object, name, value);
}

static void set_resources(json_t *object, const Mn__Resources *resources) {
    set(object, "gpus", json_integer(resources ? resources->gpus : 0));
    set(object, "cores", json_integer(resources ? resources->cores : 0));
    set(object, "memory_bytes", whole(true, resources ? resources->memory_bytes : 0));
}

static json_t *summary_json(const Mn__JobStatus *status) {
    json_t *job = json_object();
    set(job, "id", json_sprintf("%" PRIu64, status->id));
    set(job, "name", mn_json_text(status->name));
    set(job, "user", mn_json_text(status->user));
    set(job, "state", json_string(mn_job_state_name(status->state)));
    set(job, "reason", mn_json_text(status->reason));
    set(job, "queue", mn_json_text(status->queue ? status->queue : MN_DEFAULT_QUEUE));
    set(job, "priority", json_integer(status->priority));
    set(job, "submitted_ms", mn_json_time_ms(status->submitted_ms));
    set(job, "started_ms", mn_json_time_ms(status->started_ms));
    set(job, "ended_ms", mn_json_time_ms(status->ended_ms));
    set(job, "attempt", json_integer(MN_MAX(status->attempt, 1)));
    set(job, "attempts", json_integer(MN_MAX(status->attempts, 1)));
    set(job, "progress", real(status->has_progress, status->progress));
    set(job, "iteration", whole(true, status->iteration));
    set(job, "max_iteration", whole(true, status->end_iteration));
    set(job, "loss", real(status->has_loss, status->loss));
    set(job, "samples_per_second", json_real(mn_job_samples_per_second(status)));
    set(job, "framework", mn_json_text(status->framework));
    set(job, "workers", json_integer(status->workers));
    set(job, "min_workers", whole(status->has_min_workers, status->min_workers));
    set(job, "max_workers", whole(status->has_max_workers, status->max_workers));
    set_resources(job, status->needs);
    set(job, "servers", json_integer(status->servers));
    set(job, "replicas", json_integer(status->copies));
    set(job, "checkpoint", whole(status->has_checkpoint, status->checkpoint));
    set(job, "model_loss", mn_json_text(status->model_loss));
    set(job, "kept_bytes", whole(status->has_kept_bytes, status->kept_bytes));
    set(job, "saved_iteration", whole(status->has_saved_iteration, status->saved_iteration));
    set(job, "redone_iterations", whole(true, status->redone_iterations));
    return job;
}

static json_t *task_json(const Mn__TaskStatus *status) {
    json_t *task = json_object();
    set(task, "rank", json_integer(status->rank));
    set(task, "role", mn_json_text(status->role));
    set(task, "state", json_string(mn_task_state_name(status->state)));
    set(task, "reason", mn_json_text(status->reason ? status->reason : ""));
    set(task, "host", mn_json_text(status->host));
    set(task, "node", node_id(status->node));
    set(task, "attempt", json_integer(status->attempt));
    set(task, "started_ms", mn_json_time_ms(status->started_ms));
    set(task, "ended_ms", mn_json_time_ms(status->ended_ms));
    set(task, "progress", real(status->has_progress, status->progress));
    return task;
}

static json_t *shard_json(const Mn__ShardStatus *status) {
    json_t *shard = json_object();
    set(shard, "host", mn_json_text(status->host));
    set(shard, "node", node_id(status->node));
    set(shard, "chunks", json_integer(status->chunks));
    set(shard, "primary_chunks", json_integer(status->primary_chunks));
    return shard;
}

json_t *mn_job_json(const Mn__JobStatus *status) {
    json_t *job = summary_json(status);
    if (!status->is_detailed) return job;
    json_t *tasks = json_array(), *shards = json_array();
    json_t *command = status->n_command ? json_array() : json_null();
    for (size_t i = 0; i < status->n_command; i++)
        json_array_append_new(command, mn_json_text(status->command[i]));
    for (size_t i = 0; i < status->n_tasks; i++)
        json_array_append_new(tasks, task_json(status->tasks[i]));
    for (size_t i = 0; i < status->n_shards; i++)
        json_array_append_new(shards, shard_json(status->shards[i]));
    set(job, "command", command);
    set(job, "tasks", tasks);
    set(job, "shards", shards);
    return job;
}

json_t *mn_queue_json(const Mn__QueueStatus *status) {
    json_t *queue = json_object();
    set(queue, "name", mn_json_text(status->queue->name));
    set(queue, "share", json_integer(status->queue->share));
    set(queue, "use", real(true, status->use));
    set(queue, "queued", json_integer(status->queued));
    set(queue, "running", json_integer(status->running));
    set(queue, "tasks", json_integer(status->tasks));
    set_resources(queue, status->reserved);
    return queue;
}
