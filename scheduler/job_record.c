/* A job as the scheduler stores it, and back again. */
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "scheduler/job_parts.h"

enum { STORED_NOTES = 200 };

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
    record->is_restoring = job->shard_spec.restore || job->must_roll_back;
}

uint8_t *mn_job_take_record(struct mn_job *job, size_t *bytes) {
    if (!job->is_dirty) return NULL;
    job->is_dirty = false;
    char *notes[STORED_NOTES];
    Mn__JobStatus status = mn_job_status(job);
    mn_job_read_notes(job, job->notes.count - MN_MIN(job->notes.count, STORED_NOTES), notes,
                      STORED_NOTES, &status);
    Mn__JobRecord record = {MN_MESSAGE(job_record),
                            job->spec,
                            &status,
                            job->submitter,
                            job->request_serial,
                            job->was_stopped,
                            .n_seats = job->seats ? job->spec->workers : 0,
                            .model = job->layout ? job->layout->model : NULL,
                            .milestones = job->layout ? &job->milestones : NULL,
                            .n_checkpoints = job->checkpoints.kept_count,
                            .checkpoints = job->checkpoints.kept};
    Mn__SeatRecord *seats = mn_alloc(record.n_seats, sizeof *seats);
    record.seats = mn_alloc(record.n_seats, sizeof *record.seats);
    for (size_t rank = 0; job->seats && rank < record.n_seats; rank++) {
        const struct mn_seat *seat = &job->seats[rank];
        seats[rank] =
            (Mn__SeatRecord){MN_MESSAGE(seat_record), seat->order.task,
                             seat->worker ? &seat->worker->record : NULL, seat->has_exited};
        record.seats[rank] = &seats[rank];
    }
    if (job->map) describe_map(job, &record);

    uint8_t *packed = mn_resize(NULL, mn__job_record__get_packed_size(&record), 1);
    *bytes = mn__job_record__pack(&record, packed);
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
    struct mn_holder *holders = mn_alloc(map->n_holders, sizeof *holders);
    for (size_t i = 0; i < map->n_holders; i++)
        if (map->holders[i])
            holders[i] = (struct mn_holder){
                mn_roster_recall(context->roster, record->servers[map->holders[i] - 1],
                                 context->now_ms),
                map->tenures[i], record->is_complete[i] || i % MN_PLACES == 0};
    mn_shards_publish(job, holders, map->generation + 1, map->era, 0);
    job->must_roll_back = record->is_restoring;
    return MN_OK;
}

static int recall_run(struct mn_job *job, const Mn__JobRecord *record,
                      const struct mn_job_context *context, struct mn_error *err) {
    if (record->n_seats != job->spec->workers || !record->model != !record->milestones)
        return mn_fail(err, MN_EINVAL, "it lacks its tasks or its progress");
    job->seats = mn_alloc(record->n_seats, sizeof *job->seats);
    for (uint32_t rank = 0; rank < record->n_seats; rank++) {
        const Mn__SeatRecord *seat = record->seats[rank];
        if (seat->worker)
            mn_crew_seat(job, rank,
                         mn_roster_recall(context->roster, seat->worker, context->now_ms),
                         seat->task);
        job->seats[rank].has_exited = seat->has_exited;
        /* Otherwise a task that froze meanwhile would keep its seat for ever. */
        if (seat->worker && record->map) job->seats[rank].heard_ms = context->now_ms;
    }
    if (!record->model) return MN_OK;
    MN_TRY(mn_job_accept_model(job, record->model, err));
    job->milestones = *record->milestones;
    job->milestones.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&mn__milestones__descriptor);
    for (size_t i = 0; i < record->n_checkpoints; i++)
        MN_APPEND(job->checkpoints.kept, job->checkpoints.kept_count,
                  mn_message_copy(record->checkpoints[i]));
    return record->map ? recall_map(job, record, context, err) : MN_OK;
}

int mn_job_recall(const Mn__JobRecord *record, const struct mn_job_context *context,
                  struct mn_job **out, struct mn_error *err) {
    const Mn__JobStatus *status = record->status;
    Mn__Request request = {MN_MESSAGE(request), record->request_serial,
                           .body_case = MN__REQUEST__BODY_SUBMIT, .submit = record->spec};
    if ((unsigned)status->state > MN__JOB_STATUS__STATE__CANCELLED ||
        status->n_notes > status->note_count)
        return mn_fail(err, MN_EINVAL, "its status makes no sense");
    struct mn_job *job;
    MN_TRY(mn_job_new(status->id, record->submitter, &request, &job, err));
    job->state = status->state;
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
    job->notes.first = job->notes.count = status->note_count - status->n_notes;
    for (size_t i = 0; i < status->n_notes; i++) mn_notes_add(&job->notes, status->notes[i]);
    *out = job;
    return MN_OK;
}
