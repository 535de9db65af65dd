/* A job as the scheduler stores it, and back again. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "scheduler/jobs/job_parts.h"

/* A running job is stored often, so it takes only the latest of its notes along. */
enum { RUNNING_NOTES = 200, NOTE_BYTES = 256 << 10 };

static void describe_map(const struct mn_job *job, Mn__JobRecord *record) {
    const struct mn_shard_map *map = job->map;
    record->map = (Mn__ShardMap *)&map->message;
    for (size_t i = 0; i < map->message.n_servers; i++)
        MN_APPEND(record->servers, record->n_servers, &map->members[i].server->record);
    record->n_is_complete = map->message.n_holders;
    record->is_complete = mn_alloc(record->n_is_complete, sizeof *record->is_complete);
    for (size_t i = 0; i < record->n_is_complete; i++)
        record->is_complete[i] = map->holders[i].is_complete;
    record->has_is_restoring = true;
    record->is_restoring =
        job->shard_spec.restore || job->must_roll_back || job->recovery.is_rebuild;
}

/* Returns the array to free. */
static char **describe_notes(const struct mn_job *job, Mn__JobDetail *detail) {
    size_t count = MN_MIN(job->notes.count, mn_job_is_running(job) ? RUNNING_NOTES : MN_KEPT_NOTES),
           bytes = 0;
    char **lines = mn_alloc(count, sizeof *lines);
    count = mn_notes_read(&job->notes, &(uint64_t){job->notes.count - count}, lines, count);
    while (detail->n_notes < count && bytes < NOTE_BYTES)
        bytes += strlen(lines[count - ++detail->n_notes]);
    detail->notes = lines + count - detail->n_notes;
    return lines;
}

uint8_t *mn_job_take_secrets(struct mn_job *job, size_t *bytes) {
    if (job->were_secrets_sought || job->state > MN__JOB_STATUS__STATE__RUNNING) return NULL;
    job->were_secrets_sought = true;
    Mn__JobSpec *redacted = mn_message_copy(job->spec);
    mn_job_redact_spec(redacted);
    if (mn_message_equal(redacted, job->spec)) {
        mn_message_free(redacted);
        return NULL;
    }
    job->redacted_spec = redacted;
    uint8_t *packed = mn_resize(NULL, mn__job_spec__get_packed_size(job->spec), 1);
    *bytes = mn__job_spec__pack(job->spec, packed);
    return packed;
}

uint8_t *mn_job_take_record(struct mn_job *job, size_t *bytes) {
    if (!job->is_dirty) return NULL;
    job->is_dirty = false;
    Mn__JobStatus status = mn_job_status(job);
    status.note_count = job->notes.count;
    status.reason = job->reason;
    Mn__JobDetail detail = {MN_MESSAGE(job_detail), .n_tasks = job->task_count,
                            .tasks = job->tasks};
    char **notes = describe_notes(job, &detail);
    uint64_t memory_bytes[1 + MN_MAX_ROLES];
    for (size_t kind = 0; kind <= job->spec->n_roles; kind++)
        memory_bytes[kind] = job->needs[kind].memory_bytes;
    Mn__JobRecord record = {MN_MESSAGE(job_record),
                            .spec = job->redacted_spec ? job->redacted_spec : job->spec,
                            .status = &status,
                            .submitter = job->submitter,
                            .request_serial = job->request_serial,
                            .was_stopped = job->was_stopped,
                            .n_seats = job->seat_count,
                            .model = job->layout ? job->layout->model : NULL,
                            .milestones = job->layout ? &job->milestones : NULL,
                            .n_checkpoints = job->checkpoints.kept_count,
                            .checkpoints = job->checkpoints.kept,
                            .n_memory_bytes = 1 + job->spec->n_roles,
                            .memory_bytes = memory_bytes,
                            .has_saves_ordered = true,
                            .saves_ordered = job->saves_ordered,
                            .has_restarts = true,
                            .restarts = job->restarts,
                            .detail = &detail,
                            .has_is_redacted = true,
                            .is_redacted = job->redacted_spec != NULL,
                            .checkpoint_model = job->checkpoints.model,
                            .has_loaded_era = job->map != NULL,
                            .loaded_era = job->recovery.loaded_era,
                            .has_awaits_first_checkpoint = job->map != NULL,
                            .awaits_first_checkpoint = job->checkpoints.awaits_first,
                            .has_unsaved_steps = job->map != NULL,
                            .unsaved_steps = job->custody.unsaved,
                            .has_outcome = job->is_ending,
                            .outcome = job->outcome};
    Mn__SeatRecord *seats = mn_alloc(record.n_seats, sizeof *seats);
    record.seats = mn_alloc(record.n_seats, sizeof *record.seats);
    for (size_t rank = 0; rank < record.n_seats; rank++) {
        const struct mn_seat *seat = &job->seats[rank];
        seats[rank] = (Mn__SeatRecord){MN_MESSAGE(seat_record),
                                       .task = seat->order.task,
                                       .worker = seat->worker ? &seat->worker->record : NULL,
                                       .has_exited = seat->has_exited,
                                       .address = job->addresses[rank],
                                       .has_is_unheard = true,
                                       .is_unheard = !seat->heard_ms,
                                       .has_has_left = seat->has_left,
                                       .has_left = seat->has_left,
                                       .has_is_saved = seat->custody.is_saved,
                                       .is_saved = seat->custody.is_saved};
        record.seats[rank] = &seats[rank];
    }
    if (job->map) describe_map(job, &record);

    uint8_t *packed = mn_resize(NULL, mn__job_record__get_packed_size(&record), 1);
    *bytes = mn__job_record__pack(&record, packed);
    free(notes);
    free(seats);
    free(record.seats);
    free(record.servers);
    free(record.is_complete);
    return packed;
}

static int recall_map(struct mn_job *job, const Mn__JobRecord *record,
                      const struct mn_job_context *context, struct mn_error *err) {
    const Mn__ShardMap *map = record->map;
    MN_TRY(mn_layout_check_map(job->layout, map, err));
    bool fits = record->n_servers == map->n_servers && record->n_is_complete == map->n_holders;
    for (size_t i = 0; i < record->n_servers; i++) fits &= record->servers[i]->address != NULL;
    if (!fits) return mn_fail(err, MN_EINVAL, "its servers do not fit its shard map");

    /* The policy is the stored one: the servers' arrays are laid out for it. */
    job->policy = *map->policy;
    job->policy.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&mn__policy__descriptor);
    if (!job->seats) mn_seats_settle(job, job->policy.workers);
    struct mn_holder *holders = mn_alloc(map->n_holders, sizeof *holders);
    for (size_t i = 0; i < map->n_holders; i++)
        if (map->holders[i])
            holders[i] = (struct mn_holder){
                mn_roster_recall(context->roster, record->servers[map->holders[i] - 1],
                                 context->now_ms),
                map->tenures[i], record->is_complete[i] || i % MN_PLACES == 0};
    job->recovery.loaded_era = record->loaded_era;
    job->checkpoints.awaits_first = record->awaits_first_checkpoint;
    job->custody.unsaved = MN_MIN(record->unsaved_steps, MN_OF_EXITED_TASK);
    mn_stored_model_rewind(job, mn_checkpoints_newest(&job->checkpoints));
    /* Manifests of version 0.1 do not say this. */
    for (size_t i = 0; i < job->checkpoints.kept_count; i++) {
        job->checkpoints.kept[i]->has_round_tickets = true;
        job->checkpoints.kept[i]->round_tickets = job->policy.is_sync ? job->policy.workers : 0;
    }
    mn_shards_publish(job, holders, map->generation + 1, map->era,
                      mn_recovery_begin_restart(job, map, context));
    job->is_ending = record->has_outcome;
    job->outcome = record->outcome;
    if (job->is_ending) mn_checkpoints_want(&job->checkpoints);
    job->must_roll_back = record->is_restoring;
    return MN_OK;
}

static void recall_seats(struct mn_job *job, const Mn__JobRecord *record,
                         const struct mn_job_context *context) {
    mn_seats_open(job, (uint32_t)record->n_seats - mn_seats_of_roles(&job->current));
    for (uint32_t rank = 0; rank < record->n_seats; rank++) {
        const Mn__SeatRecord *seat = record->seats[rank];
        if (seat->worker)
            mn_seats_fill(job, rank,
                          mn_roster_recall(context->roster, seat->worker, context->now_ms),
                          seat->task, context);
        job->seats[rank].has_exited = seat->has_exited;
        job->seats[rank].has_left = seat->has_left;
        job->seats[rank].custody.is_saved = job->seats[rank].custody.may_exit = seat->is_saved;
        job->addresses[rank] = mn_copy_text(seat->address);
        job->address_count += seat->address != NULL;
        /* Otherwise a task that froze meanwhile would keep its seat for ever. */
        if (seat->worker && record->map && !seat->is_unheard && rank < job->worker_ranks)
            job->seats[rank].heard_ms = context->now_ms;
    }
}

static int recall_run(struct mn_job *job, const Mn__JobRecord *record,
                      const struct mn_job_context *context, struct mn_error *err) {
    uint32_t others = mn_seats_of_roles(&job->current);
    if ((record->n_seats &&
         (record->n_seats <= others || record->n_seats > others + job->current.workers)) ||
        !record->model != !record->milestones)
        return mn_fail(err, MN_EINVAL, "it lacks its tasks or its progress");
    job->queue = mn_registry_queue(context->registry, job->spec->queue);
    if (record->n_seats) recall_seats(job, record, context);
    if (!record->model) return MN_OK;
    MN_TRY(mn_job_accept_model(job, record->model, err));
    job->milestones = *record->milestones;
    job->milestones.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&mn__milestones__descriptor);
    return record->map ? recall_map(job, record, context, err) : MN_OK;
}

static void recall_attempt(struct mn_job *job, const Mn__JobRecord *record) {
    const Mn__JobStatus *status = record->status;
    job->state = status->state;
    job->submitter = record->submitter;
    job->request_serial = record->request_serial;
    job->submitted_ms = status->submitted_ms;
    job->started_ms = status->started_ms;
    job->ended_ms = status->ended_ms;
    job->attempt = MN_MAX(status->attempt, 1);
    job->restarts = record->restarts;
    job->exit_status = status->exit_status;
    job->saves_asked = status->saves_asked;
    job->saves_ordered = record->saves_ordered;
    job->saves_done = status->saves_done;
    job->save_failure = mn_copy_text(status->save_failure);
    job->model_loss = mn_copy_text(status->model_loss);
    job->checkpoints.failure = mn_copy_text(record->map ? NULL : status->checkpoint_failure);
    if (record->checkpoint_model)
        job->checkpoints.model = mn_message_copy(record->checkpoint_model);
    for (size_t i = 0; i < record->n_checkpoints; i++)
        MN_APPEND(job->checkpoints.kept, job->checkpoints.kept_count,
                  mn_message_copy(record->checkpoints[i]));
    job->has_saved_iteration = status->has_saved_iteration;
    job->saved_iteration = status->saved_iteration;
    job->has_progress = status->has_progress && !record->model;
    job->progress = status->progress;
    mn_job_enter_step(job, status->step);
    for (size_t kind = 0; kind < MN_MIN(record->n_memory_bytes, 1 + job->spec->n_roles); kind++)
        job->needs[kind].memory_bytes = record->memory_bytes[kind];
    for (size_t i = 0; record->detail && i < record->detail->n_tasks; i++)
        MN_APPEND(job->tasks, job->task_count, mn_message_copy(record->detail->tasks[i]));
}

int mn_job_recall(const Mn__JobRecord *record, const struct mn_job_context *context,
                  struct mn_job **out, struct mn_error *err) {
    const Mn__JobStatus *status = record->status;
    size_t note_count = record->detail ? record->detail->n_notes : status->n_notes;
    char **notes = record->detail ? record->detail->notes : status->notes;
    if ((unsigned)status->state > MN__JOB_STATUS__STATE__CANCELLED ||
        note_count > status->note_count || status->step > record->spec->n_steps ||
        (record->n_checkpoints && !record->model && !record->checkpoint_model) ||
        (unsigned)record->outcome > MN__JOB_STATUS__STATE__CANCELLED)
        return mn_fail(err, MN_EINVAL, "its status makes no sense");
    MN_TRY(mn_job_check_spec(record->spec, err));
    struct mn_job *job = mn_job_new(status->id, record->spec, context);
    recall_attempt(job, record);
    job->is_dirty = false;
    if (mn_job_is_running(job) && recall_run(job, record, context, err) != MN_OK) {
        mn_job_free(job);
        return err->code;
    }
    snprintf(job->reason, sizeof job->reason, "%s", status->reason);
    job->was_stopped = record->was_stopped;
    job->iteration = status->iteration;
    job->first_iteration = status->first_iteration;
    job->end_iteration = status->end_iteration;
    job->redone_iterations = status->redone_iterations;
    job->totals = *status->totals;
    job->totals.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&mn__totals__descriptor);
    job->has_loss = status->has_loss;
    job->loss = status->loss;
    job->notes.first = job->notes.count = status->note_count - note_count;
    for (size_t i = 0; i < note_count; i++) mn_notes_add(&job->notes, notes[i]);
    job->recalled_note_count = job->notes.count;
    *out = job;
    return MN_OK;
}
