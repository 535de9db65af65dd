/* The routes that are a request to the core, and its answer as JSON. */
#include <inttypes.h>
#include <string.h>

#include "lib/control/job_json.h"
#include "lib/control/node_json.h"
#include "scheduler/web/parts.h"

enum { STATES = MN__JOB_STATUS__STATE__CANCELLED + 1, DEFAULT_PAGE = 50, LARGEST_PAGE = 500 };

int mn_api_me(struct mn_visit *visit) {
    return mn_visit_reply(visit,
                          json_pack("{so ss}", "user",
                                    visit->person ? mn_json_text(visit->person) : json_null(),
                                    "version", MN_VERSION));
}

int mn_api_nodes(struct mn_visit *visit) {
    const Mn__Response *response;
    MN_TRY(mn_visit_ask(visit, MN_REQUEST(LIST_NODES, list_nodes, true), 500, &response));
    return mn_visit_reply(visit, mn_nodes_json(response->nodes));
}

int mn_api_queues(struct mn_visit *visit) {
    const Mn__Response *response;
    MN_TRY(mn_visit_ask(visit, MN_REQUEST(LIST_QUEUES, list_queues, true), 500, &response));
    json_t *list = json_array();
    for (size_t i = 0; i < response->queues->n_queues; i++)
        json_array_append_new(list, mn_queue_json(response->queues->queues[i]));
    return mn_visit_reply(visit, list);
}

static char *filter(const struct mn_visit *visit, const char *name) {
    const char *text = mn_http_argument(visit->request, name);
    return text && *text ? (char *)text : NULL;
}

/* `query->states` has room for them all. */
static int read_states(struct mn_visit *visit, Mn__JobQuery *query) {
    bool is_wanted[STATES] = {false};
    for (const char *word = filter(visit, "state"); word && *word; word += strspn(word, ",")) {
        size_t length = strcspn(word, ",");
        int state = 0;
        while (state < STATES && (strlen(mn_job_state_name(state)) != length ||
                                  strncmp(mn_job_state_name(state), word, length) != 0))
            state++;
        if (state == STATES)
            return mn_refuse(visit, 400,
                             "\"%.*s\" is not one of queued, running, succeeded, failed, cancelled",
                             (int)length, word);
        if (!is_wanted[state]) query->states[query->n_states++] = state;
        is_wanted[state] = true;
        word += length;
    }
    return MN_OK;
}

int mn_api_jobs(struct mn_visit *visit) {
    Mn__JobStatus__State states[STATES];
    uint64_t limit = DEFAULT_PAGE;
    Mn__JobQuery query = {MN_MESSAGE(job_query),
                          .user = filter(visit, "user"),
                          .queue = filter(visit, "queue"),
                          .name = filter(visit, "name"),
                          .has_limit = true,
                          .states = states};
    MN_TRY(read_states(visit, &query));
    MN_TRY(mn_visit_number(visit, "before", 1, INT64_MAX, &query.before));
    MN_TRY(mn_visit_number(visit, "limit", 1, LARGEST_PAGE, &limit));
    query.has_before = query.before != 0;
    query.limit = (uint32_t)limit;
    const Mn__Response *response;
    MN_TRY(mn_visit_ask(visit, MN_REQUEST(LIST_JOBS, list_jobs, &query), 400, &response));

    const Mn__JobList *list = response->jobs;
    json_t *jobs = json_array(), *counts = json_object();
    for (size_t i = 0; i < list->n_jobs; i++)
        json_array_append_new(jobs, mn_job_json(list->jobs[i]));
    for (size_t state = 0; state < list->n_counts; state++)
        json_object_set_new(counts, mn_job_state_name(state),
                            json_integer((json_int_t)list->counts[state]));
    json_t *next = list->older && list->n_jobs
                       ? json_sprintf("%" PRIu64, list->jobs[list->n_jobs - 1]->id)
                       : json_null();
    return mn_visit_reply(visit,
                          json_pack("{so sI so so}", "jobs", jobs, "older", (json_int_t)list->older,
                                    "next_before", next, "counts", counts));
}

static int reply_with_job(struct mn_visit *visit, const Mn__JobStatus *status) {
    json_t *job = mn_job_json(status);
    bool is_running = status->state == MN__JOB_STATUS__STATE__RUNNING;
    json_object_set_new(job, "is_yours", json_boolean(mn_access_owns(visit, status)));
    json_object_set_new(job, "is_saving",
                        json_boolean(is_running && status->saves_done < status->saves_asked));
    return mn_visit_reply(visit, job);
}

int mn_api_job(struct mn_visit *visit) {
    const Mn__JobStatus *status;
    MN_TRY(mn_access_find_job(visit, true, &status));
    return reply_with_job(visit, status);
}

static int act(struct mn_visit *visit, Mn__Request *request) {
    const Mn__Response *response;
    MN_TRY(mn_access_own_job(visit));
    MN_TRY(mn_visit_ask(visit, request, 409, &response));
    return reply_with_job(visit, response->job);
}

int mn_api_save(struct mn_visit *visit) {
    return act(visit, MN_REQUEST(SAVE, save, visit->job));
}

int mn_api_cancel(struct mn_visit *visit) {
    return act(visit, MN_REQUEST(CANCEL, cancel, visit->job));
}
