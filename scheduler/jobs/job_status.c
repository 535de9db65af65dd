#include "scheduler/jobs/job_status.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "scheduler/jobs/job_spec.h"

static void add_progress(const struct mn_job *job, Mn__JobStatus *status) {
    status->has_progress = true;
    if (job->state == MN__JOB_STATUS__STATE__SUCCEEDED && !job->info.was_stopped)
        status->progress = 1;
    else if (job->attempt.has_progress)
        status->progress = job->attempt.progress;
    else if (job->training.end_iteration > job->training.first_iteration)
        status->progress = (float)(job->training.iteration - job->training.first_iteration) /
                           (float)(job->training.end_iteration - job->training.first_iteration);
    else
        status->has_progress = false;
}

/* NULL unless one of the job's servers waits for room on its disk. */
static char *stall_of(const struct mn_job *job) {
    const struct mn_shard_map *map = job->training.map;
    for (size_t i = 0; map && i < map->message.n_servers; i++) {
        const Mn__ShardState *state = map->members[i].is_stalled
                                          ? mn_shard_map_state(map, &map->members[i], job->info.id)
                                          : NULL;
        if (state && state->stall) return state->stall;
    }
    return NULL;
}

Mn__JobStatus mn_job_status(const struct mn_job *job) {
    const struct mn_checkpoints *checkpoints = &job->checkpoints;
    const Mn__JobSpec *spec = job->info.spec;
    /* clang-format off */
    Mn__JobStatus status = {
        MN_MESSAGE(job_status), .id = job->info.id, .state = job->state,
        .reason = (char *)job->info.reason, .name = spec->name, .user = spec->user,
        .iteration = mn_job_shown_iteration(job),
        .first_iteration = job->training.first_iteration,
        .end_iteration = job->training.end_iteration,
        .totals = (Mn__Totals *)&job->training.totals,
        .has_loss = job->training.has_loss, .loss = job->training.loss,
        .workers = mn_attempt_workers(&job->attempt),
        .redone_iterations = job->training.redone_iterations,
        .note_count = job->info.notes.count,
        .has_recalled_note_count = job->loaded_note_count > 0,
        .recalled_note_count = job->loaded_note_count,
        .has_checkpoint = checkpoints->kept_count > 0,
        .queue = spec->queue ? spec->queue : MN_DEFAULT_QUEUE,
        .has_priority = true, .priority = spec->priority,
        .has_submitted_ms = job->submitted_ms > 0, .submitted_ms = job->submitted_ms,
        .has_started_ms = job->started_ms > 0, .started_ms = job->started_ms,
        .has_ended_ms = job->ended_ms > 0, .ended_ms = job->ended_ms,
        .has_attempt = true, .attempt = job->attempt.number,
        .has_attempts = true, .attempts = MN_MAX(spec->attempts, 1),
        .needs = (Mn__Resources *)&job->attempt.needs[0],
        .has_min_workers = true, .min_workers = spec->min_workers,
        .has_max_workers = true, .max_workers = spec->workers,
        .framework = spec->framework,
        .has_exit_status = job->attempt.exit_status > 0, .exit_status = job->attempt.exit_status,
        .has_saves_asked = true, .saves_asked = job->attempt.saves.asked,
        .has_saves_done = true, .saves_done = job->attempt.saves.done,
        .has_saved_iteration = job->attempt.saves.has_iteration,
        .saved_iteration = job->attempt.saves.iteration,
        .has_step = true, .step = job->info.step};
    /* clang-format on */
    add_progress(job, &status);
    if (job->training.stage == MN_FLUSHING) status.reason = "writing its last weights";
    if (job->state == MN__JOB_STATUS__STATE__RUNNING && stall_of(job))
        status.reason = stall_of(job);
    status.save_failure = job->attempt.saves.failure;
    status.model_loss = job->model_loss;
    status.checkpoint_failure = checkpoints->failure;
    status.has_is_checkpoint_due = status.is_checkpoint_due =
        checkpoints->tried < checkpoints->wanted;
    if (status.has_checkpoint)
        status.checkpoint = mn_checkpoint_shown_iteration(mn_checkpoints_newest(checkpoints));
    if (job->training.stage != MN_UNPLACED) {
        status.servers = (uint32_t)job->training.map->message.n_servers;
        status.copies = mn_training_copies(&job->training);
    }
    return status;
}

/* The scheduler's own words come first, and end with a colon where a task's follow. */
static void cut_at_colon(char *reason) {
    char *colon = reason ? strstr(reason, ": ") : NULL;
    if (colon) *colon = '\0';
}

void mn_job_hide_last_words(Mn__JobStatus *status) {
    if (status->state == MN__JOB_STATUS__STATE__FAILED) cut_at_colon(status->reason);
    for (size_t i = 0; i < status->n_tasks; i++) cut_at_colon(status->tasks[i]->reason);
}

/* Sums what the servers last said. Free the result, and the status's array. */
static Mn__TableState *add_tables(const struct mn_job *job, Mn__JobStatus *status) {
    const struct mn_shard_map *map = job->training.map;
    size_t count = status->n_tables = map ? job->training.layout->model->n_tables : 0;
    Mn__TableState *sums = mn_alloc(count, sizeof *sums);
    status->tables = mn_alloc(count, sizeof *status->tables);
    for (size_t i = 0; i < count; i++)
        *(status->tables[i] = &sums[i]) = (Mn__TableState){
            MN_MESSAGE(table_state), .name = job->training.layout->model->tables[i]->name};
    for (size_t server = 0; count && server < map->message.n_servers; server++) {
        const Mn__ShardState *state = mn_shard_map_state(map, &map->members[server], job->info.id);
        for (size_t i = 0; state && i < MN_MIN(state->n_tables, count); i++) {
            const Mn__TableState *part = state->tables[i];
            sums[i].rows += part->rows;
            sums[i].bytes += part->bytes;
            sums[i].memory_bytes += part->memory_bytes;
            sums[i].hits += part->hits;
            sums[i].misses += part->misses;
            sums[i].evictions += part->evictions;
        }
    }
    return sums;
}

Mn__JobStatus *mn_job_add_details(const struct mn_job *job, Mn__JobStatus status, bool is_owners) {
    const struct mn_shard_map *map = job->training.map;
    status.n_shards = map ? map->message.n_servers : 0;
    status.shards = mn_alloc(status.n_shards, sizeof *status.shards);
    Mn__ShardStatus *shards = mn_alloc(status.n_shards, sizeof *shards);
    for (size_t i = 0; map && i < status.n_shards; i++) {
        const Mn__NodeRecord *server = &map->members[i].server->record;
        shards[i] =
            (Mn__ShardStatus){MN_MESSAGE(shard_status), .node = server->id, .host = server->host,
                              .chunks = map->members[i].chunks, .primary_chunks = 0};
        status.shards[i] = &shards[i];
    }
    for (size_t i = 0; map && i < map->message.n_holders; i += MN_PLACES)
        shards[map->message.holders[i] - 1].primary_chunks++;
    Mn__TableState *tables = add_tables(job, &status);
    status.has_is_detailed = status.is_detailed = true;
    status.n_tasks = job->attempt.task_count;
    status.tasks = job->attempt.tasks;

    Mn__JobSpec *shown = mn_message_copy(job->info.spec);
    mn_job_redact_spec(shown);
    status.n_command = is_owners ? shown->n_command : 0;
    status.command = shown->command;
    status.spec = is_owners ? shown : NULL;
    Mn__JobStatus *copy = mn_message_copy(&status);
    mn_message_free(shown);
    free(status.shards);
    free(shards);
    free(status.tables);
    free(tables);
    return copy;
}
