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

json_t *mn_json_whole(bool is_known, uint64_t value) {
    return is_known ? json_integer((json_int_t)value) : json_null();
}

json_t *mn_json_real(bool is_known, double value) {
    return is_known && isfinite(value) ? json_real(value) : json_null();
}

static json_t *node_id(uint64_t id) {
    return json_sprintf("%016" PRIx64, id);
}

json_t *mn_json_time_ms(uint64_t time_ms) {
    return mn_json_whole(time_ms > 0, time_ms);
}

void mn_json_set(json_t *object, const char *name, json_t *value) {
    json_object_set_new_nocheck(object, name, value);
}

static void set_resources(json_t *object, const Mn__Resources *resources) {
    mn_json_set(object, "gpus", json_integer(resources ? resources->gpus : 0));
    mn_json_set(object, "cores", json_integer(resources ? resources->cores : 0));
    mn_json_set(object, "memory_bytes",
                mn_json_whole(true, resources ? resources->memory_bytes : 0));
}

static json_t *summary_json(const Mn__JobStatus *status) {
    json_t *job = json_object();
    mn_json_set(job, "id", json_sprintf("%" PRIu64, status->id));
    mn_json_set(job, "name", mn_json_text(status->name));
    mn_json_set(job, "user", mn_json_text(status->user));
    mn_json_set(job, "state", json_string(mn_job_state_name(status->state)));
    mn_json_set(job, "reason", mn_json_text(status->reason));
    mn_json_set(job, "queue", mn_json_text(status->queue ? status->queue : MN_DEFAULT_QUEUE));
    mn_json_set(job, "priority", json_integer(status->priority));
    mn_json_set(job, "submitted_ms", mn_json_time_ms(status->submitted_ms));
    mn_json_set(job, "started_ms", mn_json_time_ms(status->started_ms));
    mn_json_set(job, "ended_ms", mn_json_time_ms(status->ended_ms));
    mn_json_set(job, "attempt", json_integer(MN_MAX(status->attempt, 1)));
    mn_json_set(job, "attempts", json_integer(MN_MAX(status->attempts, 1)));
    mn_json_set(job, "progress", mn_json_real(status->has_progress, status->progress));
    mn_json_set(job, "iteration", mn_json_whole(true, status->iteration));
    mn_json_set(job, "max_iteration", mn_json_whole(true, status->end_iteration));
    mn_json_set(job, "loss", mn_json_real(status->has_loss, status->loss));
    mn_json_set(job, "samples_per_second", json_real(mn_job_samples_per_second(status)));
    mn_json_set(job, "framework", mn_json_text(status->framework));
    mn_json_set(job, "workers", json_integer(status->workers));
    mn_json_set(job, "min_workers", mn_json_whole(status->has_min_workers, status->min_workers));
    mn_json_set(job, "max_workers", mn_json_whole(status->has_max_workers, status->max_workers));
    set_resources(job, status->needs);
    mn_json_set(job, "servers", json_integer(status->servers));
    mn_json_set(job, "replicas", json_integer(status->copies));
    mn_json_set(job, "checkpoint", mn_json_whole(status->has_checkpoint, status->checkpoint));
    mn_json_set(job, "model_loss", mn_json_text(status->model_loss));
    mn_json_set(job, "kept_bytes", mn_json_whole(status->has_kept_bytes, status->kept_bytes));
    mn_json_set(job, "saved_iteration",
                mn_json_whole(status->has_saved_iteration, status->saved_iteration));
    mn_json_set(job, "redone_iterations", mn_json_whole(true, status->redone_iterations));
    return job;
}

/* `totals` may be NULL. */
static json_t *rounds_json(const Mn__RoundTotals *totals) {
    if (!totals) return json_null();
    json_t *rounds = json_object();
    mn_json_set(rounds, "count", mn_json_whole(true, totals->rounds));
    mn_json_set(rounds, "late_fragments", mn_json_whole(true, totals->late_rounds));
    mn_json_set(rounds, "steps", mn_json_whole(true, totals->steps));
    mn_json_set(rounds, "start_steps", mn_json_whole(true, totals->start_steps));
    mn_json_set(rounds, "local_steps", mn_json_whole(totals->local_steps > 0, totals->local_steps));
    mn_json_set(rounds, "steps_per_round",
                mn_json_real(totals->rounds > 0,
                             (double)totals->steps / (double)MN_MAX(totals->rounds, 1)));
    mn_json_set(rounds, "sent_bytes", mn_json_whole(true, totals->sent_bytes));
    mn_json_set(rounds, "received_bytes", mn_json_whole(true, totals->received_bytes));
    mn_json_set(rounds, "wait_ms", json_real((double)totals->wait_us / 1000));
    mn_json_set(rounds, "elapsed_ms", json_real((double)totals->elapsed_us / 1000));
    return rounds;
}

static json_t *task_json(const Mn__TaskStatus *status) {
    json_t *task = json_object();
    mn_json_set(task, "rank", json_integer(status->rank));
    mn_json_set(task, "role", mn_json_text(status->role));
    mn_json_set(task, "state", json_string(mn_task_state_name(status->state)));
    mn_json_set(task, "reason", mn_json_text(status->reason ? status->reason : ""));
    mn_json_set(task, "host", mn_json_text(status->host));
    mn_json_set(task, "node", node_id(status->node));
    mn_json_set(task, "attempt", json_integer(status->attempt));
    mn_json_set(task, "started_ms", mn_json_time_ms(status->started_ms));
    mn_json_set(task, "ended_ms", mn_json_time_ms(status->ended_ms));
    mn_json_set(task, "progress", mn_json_real(status->has_progress, status->progress));
    mn_json_set(task, "rounds", rounds_json(status->rounds));
    return task;
}

static json_t *shard_json(const Mn__ShardStatus *status) {
    json_t *shard = json_object();
    mn_json_set(shard, "host", mn_json_text(status->host));
    mn_json_set(shard, "node", node_id(status->node));
    mn_json_set(shard, "chunks", json_integer(status->chunks));
    mn_json_set(shard, "primary_chunks", json_integer(status->primary_chunks));
    return shard;
}

static json_t *table_json(const Mn__TableState *state) {
    json_t *table = json_object();
    uint64_t lookups = state->hits + state->misses;
    mn_json_set(table, "name", mn_json_text(state->name ? state->name : ""));
    mn_json_set(table, "rows", json_integer((json_int_t)state->rows));
    mn_json_set(table, "bytes", json_integer((json_int_t)state->bytes));
    mn_json_set(table, "memory_bytes", json_integer((json_int_t)state->memory_bytes));
    mn_json_set(table, "hits", json_integer((json_int_t)state->hits));
    mn_json_set(table, "misses", json_integer((json_int_t)state->misses));
    mn_json_set(table, "hit_rate",
                lookups ? json_real((double)state->hits / (double)lookups) : json_null());
    mn_json_set(table, "evictions", json_integer((json_int_t)state->evictions));
    return table;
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
    mn_json_set(job, "command", command);
    mn_json_set(job, "tasks", tasks);
    mn_json_set(job, "shards", shards);
    json_t *tables = json_array();
    for (size_t i = 0; i < status->n_tables; i++)
        json_array_append_new(tables, table_json(status->tables[i]));
    mn_json_set(job, "tables", tables);
    return job;
}

json_t *mn_queue_json(const Mn__QueueStatus *status) {
    json_t *queue = json_object();
    mn_json_set(queue, "name", mn_json_text(status->queue->name));
    mn_json_set(queue, "share", json_integer(status->queue->share));
    mn_json_set(queue, "use", mn_json_real(true, status->use));
    mn_json_set(queue, "queued", json_integer(status->queued));
    mn_json_set(queue, "running", json_integer(status->running));
    mn_json_set(queue, "tasks", json_integer(status->tasks));
    set_resources(queue, status->reserved);
    return queue;
}
