#include "scheduler/jobs/job_record.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "scheduler/jobs/job_spec.h"
#include "scheduler/jobs/job_status.h"

/* A running job is stored often, so it takes only the latest of its notes along. */
enum { RUNNING_NOTES = 200, NOTE_BYTES = 256 << 10 };

static void describe_map(const struct mn_job *job, Mn__JobRecord *record) {
    const struct mn_shard_map *map = job->training.map;
    record->map = (Mn__ShardMap *)&map->message;
    for (size_t i = 0; i < map->message.n_servers; i++)
        MN_APPEND(record->servers, record->n_servers, &map->members[i].server->record);
    record->n_is_complete = map->message.n_holders;
    record->is_complete = mn_alloc(record->n_is_complete, sizeof *record->is_complete);
    for (size_t i = 0; i < record->n_is_complete; i++)
        record->is_complete[i] = map->holders[i].is_complete;
    record->has_is_restoring = true;
    record->is_restoring = mn_recovery_is_restoring(&job->recovery);
    record->has_loaded_era = record->has_awaits_first_checkpoint = record->has_unsaved_steps = true;
    record->loaded_era = job->recovery.loaded_era;
    record->awaits_first_checkpoint = job->training.awaits_first_checkpoint;
    record->unsaved_steps = job->checkpoints.unsaved.steps;
}

/* Returns the array to free. */
static char **describe_notes(const struct mn_job *job, Mn__JobDetail *detail) {
    const struct mn_notes *notes = &job->info.notes;
    size_t count = MN_MIN(notes->count, mn_job_is_running(job) ? RUNNING_NOTES : MN_KEPT_NOTES);
    char **lines = mn_alloc(count, sizeof *lines);
    count = mn_notes_read(notes, &(uint64_t){notes->count - count}, lines, count);
    for (size_t bytes = 0; detail->n_notes < count && bytes < NOTE_BYTES;)
        bytes += strlen(lines[count - ++detail->n_notes]);
    detail->notes = lines + count - detail->n_notes;
    return lines;
}

uint8_t *mn_job_take_secrets(struct mn_job *job, size_t *bytes) {
    if (job->were_secrets_sought || mn_job_has_ended(job)) return NULL;
    job->were_secrets_sought = true;
    Mn__JobSpec *redacted = mn_message_copy(job->info.spec);
    mn_job_redact_spec(redacted);
    if (mn_message_equal(redacted, job->info.spec)) {
        mn_message_free(redacted);
        return NULL;
    }
    job->redacted_spec = redacted;
    return mn_message_pack(job->info.spec, bytes);
}

uint8_t *mn_job_take_record(struct mn_job *job, size_t *bytes) {
    if (!job->info.is_dirty) return NULL;
    job->info.is_dirty = false;
    Mn__JobStatus status = mn_job_status(job);
    status.reason = job->info.reason;
    Mn__JobDetail detail = {MN_MESSAGE(job_detail), .n_tasks = job->attempt.task_count,
                            .tasks = job->attempt.tasks};
    char **notes = describe_notes(job, &detail);
    uint64_t memory_bytes[1 + MN_MAX_ROLES];
    for (size_t kind = 0; kind <= job->info.spec->n_roles; kind++)
        memory_bytes[kind] = job->attempt.needs[kind].memory_bytes;
    Mn__JobRecord record = {MN_MESSAGE(job_record),
                            .spec = job->redacted_spec ? job->redacted_spec : job->info.spec,
                            .status = &status,
                            .submitter = job->submitter,
                            .request_serial = job->request_serial,
                            .was_stopped = job->info.was_stopped,
                            .n_slots = job->attempt.slot_count,
                            .model = job->training.layout ? job->training.layout->model : NULL,
                            .milestones = job->training.layout ? &job->training.milestones : NULL,
                            .n_checkpoints = job->checkpoints.kept_count,
                            .checkpoints = job->checkpoints.kept,
                            .n_memory_bytes = 1 + job->info.spec->n_roles,
                            .memory_bytes = memory_bytes,
                            .has_saves_ordered = true,
                            .saves_ordered = job->attempt.saves.ordered,
                            .has_restarts = true,
                            .restarts = job->attempt.restarts,
                            .detail = &detail,
                            .has_is_redacted = true,
                            .is_redacted = job->redacted_spec != NULL,
                            .checkpoint_model = job->checkpoints.model,
                            .inheritance = job->checkpoints.inheritance,
                            .has_outcome = job->training.stage == MN_FLUSHING,
                            .outcome = job->outcome,
                            .has_is_cancelled = job->is_cancelled,
                            .is_cancelled = job->is_cancelled};
    Mn__SlotRecord *slots = mn_alloc(record.n_slots, sizeof *slots);
    record.slots = mn_alloc(record.n_slots, sizeof *record.slots);
    for (size_t rank = 0; rank < record.n_slots; rank++) {
        const struct mn_slot *slot = &job->attempt.slots[rank];
        slots[rank] = (Mn__SlotRecord){MN_MESSAGE(slot_record),
                                       .task = slot->order.task,
                                       .worker = slot->worker ? &slot->worker->record : NULL,
                                       .has_exited = slot->has_exited,
                                       .address = job->attempt.addresses[rank],
                                       .has_is_unheard = true,
                                       .is_unheard = !slot->heard_ms,
                                       .has_has_left = slot->has_left,
                                       .has_left = slot->has_left,
                                       .has_is_saved = slot->steps.is_saved,
                                       .is_saved = slot->steps.is_saved};
        record.slots[rank] = &slots[rank];
    }
    if (job->training.stage != MN_UNPLACED) describe_map(job, &record);

    uint8_t *packed = mn_message_pack(&record, bytes);
    free(notes);
    free(slots);
    free(record.slots);
    free(record.servers);
    free(record.is_complete);
    return packed;
}

static void load_slots(struct mn_attempt *attempt, const Mn__JobRecord *record,
                       const struct mn_job_context *context) {
    mn_attempt_open(attempt, (uint32_t)record->n_slots - mn_attempt_role_slots(attempt));
    for (uint32_t rank = 0; rank < record->n_slots; rank++) {
        const Mn__SlotRecord *stored = record->slots[rank];
        struct mn_slot *slot = &attempt->slots[rank];
        if (stored->worker)
            mn_attempt_fill(attempt, rank,
                            mn_roster_load(context->roster, stored->worker, context->now_ms),
                            stored->task, context);
        slot->has_exited = stored->has_exited;
        slot->has_left = stored->has_left;
        slot->steps.is_saved = slot->steps.may_exit = stored->is_saved;
        attempt->addresses[rank] = mn_copy_text(stored->address);
        attempt->address_count += stored->address != NULL;
        /* Otherwise a task that froze meanwhile would keep its slot for ever. */
        if (stored->worker && record->map && !stored->is_unheard && rank < attempt->worker_ranks)
            slot->heard_ms = context->now_ms;
    }
}

static int load_run(struct mn_job *job, const Mn__JobRecord *record,
                    const struct mn_job_context *context, struct mn_error *err) {
    size_t others = mn_attempt_role_slots(&job->attempt), slots = record->n_slots;
    /* One that is writing its last weights has no tasks. */
    size_t most = record->has_outcome ? 0 : others + job->info.current.workers;
    if ((slots && (slots <= others || slots > most)) || !record->model != !record->milestones)
        return mn_fail(err, MN_EINVAL, "it lacks its tasks or its progress");
    job->attempt.queue = mn_registry_queue(context->registry, job->info.spec->queue);
    if (slots) load_slots(&job->attempt, record, context);
    if (!record->model) return MN_OK;
    MN_TRY(mn_training_accept_model(&job->training, record->model, err));
    mn_memory_measure(&job->recovery.memory);
    job->training.milestones = *record->milestones;
    job->training.milestones.base =
        (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&mn__milestones__descriptor);
    job->outcome = record->outcome;
    return record->map ? mn_recovery_load(&job->recovery, record, context, err) : MN_OK;
}

static void load_attempt(struct mn_job *job, const Mn__JobRecord *record) {
    const Mn__JobStatus *status = record->status;
    job->state = status->state;
    job->is_cancelled = record->is_cancelled;
    job->submitter = record->submitter;
    job->request_serial = record->request_serial;
    job->submitted_ms = status->submitted_ms;
    job->started_ms = status->started_ms;
    job->ended_ms = status->ended_ms;
    job->attempt.number = MN_MAX(status->attempt, 1);
    job->attempt.restarts = record->restarts;
    job->attempt.exit_status = status->exit_status;
    job->attempt.saves = (struct mn_saves){.asked = status->saves_asked,
                                           .ordered = record->saves_ordered,
                                           .done = status->saves_done,
                                           .has_iteration = status->has_saved_iteration,
                                           .iteration = status->saved_iteration,
                                           .failure = mn_copy_text(status->save_failure)};
    job->model_loss = mn_copy_text(status->model_loss);
    job->checkpoints.failure = mn_copy_text(record->map ? NULL : status->checkpoint_failure);
    if (record->inheritance) job->checkpoints.inheritance = mn_message_copy(record->inheritance);
    if (record->checkpoint_model)
        job->checkpoints.model = mn_message_copy(record->checkpoint_model);
    for (size_t i = 0; i < record->n_checkpoints; i++)
        MN_APPEND(job->checkpoints.kept, job->checkpoints.kept_count,
                  mn_message_copy(record->checkpoints[i]));
    job->attempt.has_progress = status->has_progress && !record->model;
    job->attempt.progress = status->progress;
    mn_job_enter_step(&job->info, status->step);
    for (size_t kind = 0; kind < record->n_memory_bytes && kind <= record->spec->n_roles; kind++)
        job->attempt.needs[kind].memory_bytes = record->memory_bytes[kind];
    for (size_t i = 0; record->detail && i < record->detail->n_tasks; i++)
        MN_APPEND(job->attempt.tasks, job->attempt.task_count,
                  mn_message_copy(record->detail->tasks[i]));
}

int mn_job_load(const Mn__JobRecord *record, const struct mn_job_context *context,
                struct mn_job **out, struct mn_error *err) {
    const Mn__JobStatus *status = record->status;
    size_t note_count = record->detail ? record->detail->n_notes : status->n_notes;
    char **notes = record->detail ? record->detail->notes : status->notes;
    bool has_next_step = record->has_outcome && record->outcome == MN__JOB_STATUS__STATE__RUNNING;
    if ((unsigned)status->state > MN__JOB_STATUS__STATE__CANCELLED ||
        note_count > status->note_count ||
        (size_t)status->step + has_next_step > record->spec->n_steps ||
        (record->n_checkpoints && !record->model && !record->checkpoint_model) ||
        (record->inheritance && !record->inheritance->tables_of) ||
        (unsigned)record->outcome > MN__JOB_STATUS__STATE__CANCELLED)
        return mn_fail(err, MN_EINVAL, "its status makes no sense");
    MN_TRY(mn_job_check_spec(record->spec, err));
    struct mn_job *job = mn_job_new(status->id, record->spec, context->time_ms);
    load_attempt(job, record);
    job->info.is_dirty = false;
    if (mn_job_is_running(job) && load_run(job, record, context, err) != MN_OK) {
        mn_job_free(job);
        return err->code;
    }
    mn_job_explain(&job->info, "%s", status->reason);
    job->info.was_stopped = record->was_stopped;
    job->training.iteration = status->iteration;
    job->training.first_iteration = status->first_iteration;
    job->training.end_iteration = status->end_iteration;
    job->training.redone_iterations = status->redone_iterations;
    job->training.totals = *status->totals;
    job->training.totals.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&mn__totals__descriptor);
    job->training.has_loss = status->has_loss;
    job->training.loss = status->loss;
    job->info.notes.first = job->info.notes.count = status->note_count - note_count;
    for (size_t i = 0; i < note_count; i++) mn_notes_add(&job->info.notes, notes[i]);
    job->loaded_note_count = job->info.notes.count;
    *out = job;
    return MN_OK;
}
