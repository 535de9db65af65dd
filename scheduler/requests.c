/* The scheduler's answers to people, and who may ask for what. */
#include <inttypes.h>
#include <string.h>

#include "scheduler/core_parts.h"
#include "scheduler/jobs/job_parts.h"

enum {
    NOTES_PER_STATUS = 256,
    MAX_OPEN_JOBS = 20000,
    MAX_SPEC_BYTES = 4 << 20,
    MAX_OPEN_BYTES = 256 << 20
};

struct call {
    struct mn_scheduler *scheduler;
    const struct mn_event *event;
    const Mn__Request *request;
    const struct mn_job_context *context;
    const char *person; /* NULL for the operator */
};

void mn_scheduler_respond(const struct mn_event *event, Mn__Response response,
                          struct mn_outbox *outbox) {
    response.serial = event->message->request->serial;
    mn_outbox_send(outbox, event->from, MN_ENVELOPE(RESPONSE, response, &response));
}

bool mn_scheduler_is_unsure(const struct mn_scheduler *scheduler, const struct mn_job *job,
                            int64_t now_ms) {
    return mn_job_is_recovering(job) &&
           now_ms < scheduler->listening_since_ms + 2 * scheduler->config.timeout_ms;
}

Mn__JobStatus mn_scheduler_job_status(const struct mn_scheduler *scheduler,
                                      const struct mn_job *job) {
    Mn__JobStatus status = mn_job_status(job);
    /* An end that has yet to be stored is one that a restart would forget. */
    if (scheduler->fault.is_stalled && job->is_active &&
        status.state > MN__JOB_STATUS__STATE__RUNNING)
        status.state = MN__JOB_STATUS__STATE__RUNNING;
    const char *fault = mn_scheduler_fault(scheduler, job->id);
    if (status.state <= MN__JOB_STATUS__STATE__RUNNING && fault &&
        (scheduler->fault.is_stalled || !*status.reason))
        status.reason = (char *)fault;
    return status;
}

static bool owns(const struct call *call, const struct mn_job *job) {
    return !call->person || strcmp(call->person, job->spec->user) == 0;
}

static int find_job(const struct call *call, uint64_t id, struct mn_job **job,
                    struct mn_error *err) {
    if ((*job = mn_scheduler_find_job(call->scheduler, id))) return MN_OK;
    bool is_past = id > 0 && id < mn_history_last_id(&call->scheduler->history);
    return mn_fail(err, MN_EINVAL, "there is no job %" PRIu64 "%s", id,
                   is_past ? " any more: it has passed out of the history" : "");
}

static int find_own_job(const struct call *call, uint64_t id, struct mn_job **job,
                        struct mn_error *err) {
    MN_TRY(find_job(call, id, job, err));
    if (owns(call, *job)) return MN_OK;
    return mn_fail(err, MN_EINVAL, "job %" PRIu64 " belongs to %s, and you are %s", id,
                   (*job)->spec->user, call->person);
}

/* `watch` may be NULL. */
static int show_job(const struct call *call, uint64_t id, const Mn__Watch *watch,
                    struct mn_error *err) {
    struct mn_job *job;
    MN_TRY(find_job(call, id, &job, err));
    if (mn_scheduler_is_unsure(call->scheduler, job, call->event->now_ms)) return MN_OK;
    char *notes[NOTES_PER_STATUS];
    Mn__JobStatus status = mn_scheduler_job_status(call->scheduler, job), *detailed = NULL;
    const struct mn_entry *entry = mn_history_find(&call->scheduler->history, id);
    status.has_kept_bytes = !entry->job;
    status.kept_bytes = entry->checkpoint_bytes + entry->file_bytes;
    if (watch)
        mn_job_read_notes(job, owns(call, job) ? watch->notes_seen : UINT64_MAX, notes,
                          NOTES_PER_STATUS, &status);
    if (watch && watch->wants_details) detailed = mn_job_add_details(job, status, owns(call, job));
    if (!owns(call, job) && !detailed) detailed = mn_message_copy(&status);
    if (!owns(call, job)) mn_job_hide_last_words(detailed);
    mn_scheduler_respond(call->event, MN_RESPONSE(JOB, job, detailed ? detailed : &status),
                         call->context->outbox);
    mn_message_free(detailed);
    return MN_OK;
}

static int submit(const struct call *call, struct mn_error *err) {
    struct mn_scheduler *scheduler = call->scheduler;
    uint64_t id =
        mn_history_find_request(&scheduler->history, call->event->from, call->request->serial);
    if (id) return scheduler->fault.is_stalled ? MN_OK : show_job(call, id, NULL, err);
    if (mn_scheduler_fault(scheduler, 0))
        return mn_fail(err, MN_EIO, "no new job is taken while the cluster is %s",
                       scheduler->fault.cause);

    Mn__JobSpec spec = *call->request->submit;
    if (call->person) spec.user = (char *)call->person;
    /* Without JobFiles a task has no runner, and so no sandbox. */
    Mn__JobFiles nothing = MN__JOB_FILES__INIT;
    if (call->person && !spec.job_files) spec.job_files = &nothing;
    MN_TRY(mn_job_check_spec(&spec, err));
    MN_TRY(mn_registry_check_queue(&scheduler->registry, spec.queue, err));
    if (mn__job_spec__get_packed_size(&spec) > MAX_SPEC_BYTES)
        return mn_fail(err, MN_EINVAL,
                       "a job's command and list of files take %d MB at most; ship an archive",
                       MAX_SPEC_BYTES >> 20);
    if (scheduler->planner.job_count >= MAX_OPEN_JOBS ||
        scheduler->open_spec_bytes >= MAX_OPEN_BYTES)
        return mn_fail(err, MN_EINVAL, "the queues are full, with %zu jobs",
                       scheduler->planner.job_count);
    id = mn_history_last_id(&scheduler->history) + 1;
    struct mn_job *earlier = NULL;
    if (spec.resumes) MN_TRY(find_own_job(call, spec.resumes, &earlier, err));
    struct mn_job *job = mn_job_new(id, &spec, call->context);
    if (earlier && mn_job_inherit(job, earlier, err) != MN_OK) {
        mn_job_free(job);
        return err->code;
    }
    job->submitter = call->event->from;
    job->request_serial = call->request->serial;
    mn_scheduler_enrol(scheduler, job);
    mn_bulletin_add(&scheduler->bulletin, MN_NEWS_QUEUED, id, NULL);
    mn_scheduler_supervise(scheduler, call->context);
    return show_job(call, id, NULL, err);
}

static int change_job(const struct call *call, uint64_t id, struct mn_error *err) {
    struct mn_job *job;
    MN_TRY(find_own_job(call, id, &job, err));
    switch (call->request->body_case) {
    case MN__REQUEST__BODY_STOP: mn_job_stop(job, call->context); break;
    case MN__REQUEST__BODY_CANCEL: mn_job_cancel(job, call->context); break;
    case MN__REQUEST__BODY_CHECKPOINT: mn_job_want_checkpoint(job); break;
    default: MN_TRY(mn_job_save(job, call->event->from, call->request->serial, err));
    }
    mn_scheduler_activate(call->scheduler, job);
    mn_scheduler_supervise(call->scheduler, call->context);
    return show_job(call, id, NULL, err);
}

static int show_manifest(const struct call *call, struct mn_error *err) {
    struct mn_job *job;
    Mn__Manifest *manifest;
    MN_TRY(find_own_job(call, call->request->read_manifest, &job, err));
    /* After a restart the servers have yet to list their parts. The request is repeated. */
    const struct mn_scheduler *scheduler = call->scheduler;
    if (mn_job_locate_checkpoint(job, &scheduler->roster, &manifest, err) != MN_OK)
        return job->checkpoints.kept_count && call->event->now_ms < scheduler->listening_since_ms +
                                                                        scheduler->config.timeout_ms
                   ? MN_OK
                   : err->code;
    mn_scheduler_respond(call->event, MN_RESPONSE(MANIFEST, manifest, manifest),
                         call->context->outbox);
    mn_message_free(manifest);
    return MN_OK;
}

/* People have no key to the servers, and often no route. The Fetch says whom the answer is for, so
 * nothing need be remembered, and a lost one is simply asked for again. */
static int ask_for_plane(const struct call *call, struct mn_error *err) {
    const Mn__PlaneQuery *query = call->request->read_plane;
    struct mn_job *job;
    MN_TRY(find_own_job(call, query->job, &job, err));
    const struct mn_node *server = mn_roster_find(&call->scheduler->roster, query->server);
    if (!mn_job_keeps_checkpoint(job, query->fetch->key->checkpoint))
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has replaced that checkpoint", job->id);
    if (!server || server->is_dead || !mn_node_is_server(server))
        return mn_fail(err, MN_EINVAL, "a server with part of the checkpoint has gone");
    Mn__Fetch fetch = {MN_MESSAGE(fetch),
                       .key = query->fetch->key,
                       .chunk = query->fetch->chunk,
                       .plane = query->fetch->plane,
                       .iteration = query->fetch->iteration,
                       .has_reader = true,
                       .reader = call->event->from,
                       .has_request = true,
                       .request = call->request->serial};
    mn_outbox_send(call->context->outbox, server->record.id, MN_ENVELOPE(FETCH, fetch, &fetch));
    return MN_OK;
}

void mn_scheduler_relay_plane(const struct mn_event *event, struct mn_outbox *outbox) {
    const Mn__Fetched *fetched = event->message->fetched;
    ProtobufCBinaryData plane = {event->payload_bytes, (uint8_t *)event->payload};
    Mn__Response response = fetched->failure ? MN_RESPONSE(FAILURE, failure, fetched->failure)
                                             : MN_RESPONSE(PLANE, plane, plane);
    response.serial = fetched->fetch->request;
    if (fetched->fetch->reader > MN_SCHEDULER)
        mn_outbox_send(outbox, fetched->fetch->reader, MN_ENVELOPE(RESPONSE, response, &response));
}

static int drain(const struct call *call, struct mn_error *err) {
    struct mn_roster *roster = &call->scheduler->roster;
    struct mn_node *node = mn_roster_find(roster, call->request->drain);
    if (!node)
        return mn_fail(err, MN_EINVAL,
                       "there is no server or worker %016" PRIx64 "; see `monsoon nodes`",
                       call->request->drain);
    mn_roster_drain(roster, node);
    mn_scheduler_list_nodes(call->scheduler, call->event, call->context->outbox);
    mn_scheduler_supervise(call->scheduler, call->context);
    return MN_OK;
}

static int answer_operator(const struct call *call, struct mn_error *err) {
    const Mn__Request *request = call->request;
    struct mn_registry *registry = &call->scheduler->registry;
    uint64_t time_ms = mn_job_time_ms(call->context);
    switch (request->body_case) {
    case MN__REQUEST__BODY_DRAIN: return drain(call, err);
    case MN__REQUEST__BODY_SET_QUEUE:
        MN_TRY(mn_registry_set_queue(registry, request->set_queue, err));
        mn_scheduler_list_queues(call->scheduler, call->event, call->context->outbox);
        return MN_OK;
    case MN__REQUEST__BODY_ADMIT:
        MN_TRY(mn_registry_admit(registry, request->admit, time_ms, err));
        break;
    case MN__REQUEST__BODY_REVOKE:
        MN_TRY(mn_registry_revoke(registry, request->revoke, time_ms, err));
        break;
    case MN__REQUEST__BODY_LIST_PEOPLE: break;
    default: return mn_fail(err, MN_EINVAL, "a request that this scheduler does not know");
    }
    Mn__PersonList list = {MN_MESSAGE(person_list), .n_people = registry->person_count,
                           .people = registry->people};
    mn_scheduler_respond(call->event, MN_RESPONSE(PEOPLE, people, &list), call->context->outbox);
    return MN_OK;
}

static bool is_a_change(const Mn__Request *request) {
    switch (request->body_case) {
    case MN__REQUEST__BODY_WATCH:
    case MN__REQUEST__BODY_LIST_JOBS:
    case MN__REQUEST__BODY_LIST_NODES:
    case MN__REQUEST__BODY_LIST_QUEUES: return false;
    default: return true;
    }
}

static int answer(const struct call *call, struct mn_error *err) {
    const Mn__Request *request = call->request;
    /* This may be the very request whose outcome cannot be stored yet, so it gets no answer. Its
     * sender repeats it. */
    if (call->scheduler->fault.is_stalled && is_a_change(request) &&
        request->body_case != MN__REQUEST__BODY_SUBMIT)
        return MN_OK;
    struct mn_outbox *outbox = call->context->outbox;
    switch (request->body_case) {
    case MN__REQUEST__BODY_SUBMIT: return submit(call, err);
    case MN__REQUEST__BODY_WATCH: return show_job(call, request->watch->job, request->watch, err);
    case MN__REQUEST__BODY_STOP: return change_job(call, request->stop, err);
    case MN__REQUEST__BODY_CANCEL: return change_job(call, request->cancel, err);
    case MN__REQUEST__BODY_SAVE: return change_job(call, request->save, err);
    case MN__REQUEST__BODY_CHECKPOINT: return change_job(call, request->checkpoint, err);
    case MN__REQUEST__BODY_READ_MANIFEST: return show_manifest(call, err);
    case MN__REQUEST__BODY_READ_PLANE: return ask_for_plane(call, err);
    case MN__REQUEST__BODY_LIST_JOBS:
        mn_scheduler_list_jobs(call->scheduler, call->event, call->person, outbox);
        return MN_OK;
    case MN__REQUEST__BODY_LIST_NODES:
        mn_scheduler_list_nodes(call->scheduler, call->event, outbox);
        return MN_OK;
    case MN__REQUEST__BODY_LIST_QUEUES:
        mn_scheduler_list_queues(call->scheduler, call->event, outbox);
        return MN_OK;
    default:
        if (!call->person) return answer_operator(call, err);
        return mn_fail(err, MN_EINVAL,
                       "only the operator may do that, with the scheduler's own cluster.json");
    }
}

void mn_scheduler_answer(struct mn_scheduler *scheduler, const struct mn_event *event,
                         const struct mn_job_context *context) {
    const Mn__Request *request = event->message->request;
    struct call call = {scheduler, event, request, context,
                        event->rights == MN_RIGHTS_MEMBER ? request->on_behalf_of : event->person};
    struct mn_error err;
    if (answer(&call, &err) != MN_OK)
        mn_scheduler_respond(event, MN_RESPONSE(FAILURE, failure, err.text), context->outbox);
}
