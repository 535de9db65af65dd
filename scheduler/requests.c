/* The scheduler's answers to people. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "scheduler/core_parts.h"

enum { NOTES_PER_STATUS = 256, JOBS_PER_PAGE = 500, SUSPECT_MS = 3 * MN_HEARTBEAT_MS };

static void respond(const struct mn_event *event, Mn__Response response, struct mn_outbox *outbox) {
    response.serial = event->message->request->serial;
    mn_outbox_send(outbox, event->from, MN_ENVELOPE(RESPONSE, response, &response));
}

/* After a restart, an answer waits for the servers' account of the job (the request is repeated
 * meanwhile), so that an iteration never seems to go back. */
static bool is_unsure(const struct mn_scheduler *scheduler, const struct mn_job *job,
                      int64_t now_ms) {
    return mn_job_is_recovering(job) &&
           now_ms < scheduler->listening_since_ms + 2 * scheduler->config.timeout_ms;
}

static void list_jobs(const struct mn_scheduler *scheduler, const struct mn_event *event,
                      struct mn_outbox *outbox) {
    Mn__JobStatus *page = mn_alloc(JOBS_PER_PAGE, sizeof *page), *entries[JOBS_PER_PAGE];
    Mn__JobList list = {MN_MESSAGE(job_list), 0, entries};
    bool is_sure = true;
    for (uint64_t i = event->message->request->list_jobs->before;
         i < scheduler->job_count && list.n_jobs < JOBS_PER_PAGE; i++) {
        is_sure &= !is_unsure(scheduler, scheduler->jobs[i], event->now_ms);
        page[list.n_jobs] = mn_job_status(scheduler->jobs[i]);
        entries[list.n_jobs] = &page[list.n_jobs];
        list.n_jobs++;
    }
    if (is_sure)
        respond(event,
                (Mn__Response){MN_MESSAGE(response), 0, MN__RESPONSE__BODY_JOBS, .jobs = &list},
                outbox);
    free(page);
}

static Mn__NodeStatus describe_node(const struct mn_node *node, int64_t now_ms) {
    Mn__NodeStatus status = {MN_MESSAGE(node_status),
                             node->record.id,
                             mn_node_is_server(node) ? MN__NODE_STATUS__ROLE__SERVER
                                                     : MN__NODE_STATUS__ROLE__WORKER,
                             MN__NODE_STATUS__STATE__ALIVE,
                             node->record.host,
                             node->record.pid,
                             node->record.address,
                             node->slots,
                             node->load,
                             node->chunks};
    if (node->is_draining) status.state = MN__NODE_STATUS__STATE__DRAINING;
    if (node->heard_ms < now_ms - SUSPECT_MS || node->report_sequence == 0)
        status.state = MN__NODE_STATUS__STATE__SUSPECT;
    if (node->is_dead) status.state = MN__NODE_STATUS__STATE__DEAD;
    return status;
}

static void list_nodes(const struct mn_scheduler *scheduler, const struct mn_event *event,
                       struct mn_outbox *outbox) {
    const struct mn_scheduler_config *config = &scheduler->config;
    size_t count = 1 + scheduler->roster.count;
    Mn__NodeStatus *nodes = mn_alloc(count, sizeof *nodes);
    Mn__NodeList list = {MN_MESSAGE(node_list), count, mn_alloc(count, sizeof *list.nodes)};
    nodes[0] = (Mn__NodeStatus){
        MN_MESSAGE(node_status),      MN_SCHEDULER,       MN__NODE_STATUS__ROLE__SCHEDULER,
        .host = (char *)config->host, .pid = config->pid, .address = (char *)config->address};
    for (size_t i = 0; i < count; i++) {
        if (i > 0) nodes[i] = describe_node(scheduler->roster.nodes[i - 1], event->now_ms);
        list.nodes[i] = &nodes[i];
    }
    respond(event,
            (Mn__Response){MN_MESSAGE(response), 0, MN__RESPONSE__BODY_NODES, .nodes = &list},
            outbox);
    free(list.nodes);
    free(nodes);
}

static int drain(struct mn_scheduler *scheduler, uint64_t id, struct mn_error *err) {
    struct mn_node *node = mn_roster_find(&scheduler->roster, id);
    if (!node)
        return mn_fail(err, MN_EINVAL,
                       "there is no server or worker %016" PRIx64 "; see `monsoon nodes`", id);
    mn_roster_drain(&scheduler->roster, node);
    return MN_OK;
}

static int submit(struct mn_scheduler *scheduler, const struct mn_event *event, uint64_t *id,
                  struct mn_error *err) {
    const Mn__Request *request = event->message->request;
    for (*id = scheduler->job_count; *id > 0; --*id)
        if (mn_job_came_from(scheduler->jobs[*id - 1], event->from, request->serial)) return MN_OK;
    struct mn_job *job;
    *id = scheduler->job_count + 1;
    MN_TRY(mn_job_new(*id, event->from, request, &job, err));
    MN_APPEND(scheduler->jobs, scheduler->job_count, job);
    mn_bulletin_add(&scheduler->bulletin, MN_NEWS_QUEUED, *id, NULL);
    return MN_OK;
}

static int try_request(struct mn_scheduler *scheduler, const struct mn_event *event,
                       const struct mn_job_context *context, struct mn_error *err) {
    const Mn__Request *request = event->message->request;
    uint64_t id = 0;
    switch (request->body_case) {
    case MN__REQUEST__BODY_LIST_JOBS: list_jobs(scheduler, event, context->outbox); return MN_OK;
    case MN__REQUEST__BODY_DRAIN: MN_TRY(drain(scheduler, request->drain, err)); /* fall through */
    case MN__REQUEST__BODY_LIST_NODES: list_nodes(scheduler, event, context->outbox); return MN_OK;
    case MN__REQUEST__BODY_SUBMIT: MN_TRY(submit(scheduler, event, &id, err)); break;
    case MN__REQUEST__BODY_STOP: id = request->stop; break;
    case MN__REQUEST__BODY_CANCEL: id = request->cancel; break;
    case MN__REQUEST__BODY_WATCH: id = request->watch->job; break;
    default: return mn_fail(err, MN_EINVAL, "a request that this scheduler does not know");
    }
    struct mn_job *job = mn_scheduler_find_job(scheduler, id);
    if (!job) return mn_fail(err, MN_EINVAL, "there is no job %" PRIu64, id);
    if (request->body_case == MN__REQUEST__BODY_STOP) mn_job_stop(job, context);
    if (request->body_case == MN__REQUEST__BODY_CANCEL) mn_job_cancel(job, context);
    if (is_unsure(scheduler, job, event->now_ms)) return MN_OK;

    char *notes[NOTES_PER_STATUS];
    Mn__JobStatus status = mn_job_status(job);
    if (request->body_case == MN__REQUEST__BODY_WATCH)
        mn_job_read_notes(job, request->watch->notes_seen, notes, NOTES_PER_STATUS, &status);
    respond(event, (Mn__Response){MN_MESSAGE(response), 0, MN__RESPONSE__BODY_JOB, .job = &status},
            context->outbox);
    return MN_OK;
}

void mn_scheduler_answer(struct mn_scheduler *scheduler, const struct mn_event *event,
                         const struct mn_job_context *context) {
    struct mn_error err;
    if (try_request(scheduler, event, context, &err) != MN_OK)
        respond(event,
                (Mn__Response){MN_MESSAGE(response), 0, MN__RESPONSE__BODY_FAILURE,
                               .failure = err.text},
                context->outbox);
}
