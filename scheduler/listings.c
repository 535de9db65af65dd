/* The lists of jobs, nodes and queues. */
#include <stdlib.h>

#include "lib/base/memory.h"
#include "scheduler/core_parts.h"
#include "scheduler/jobs/job_parts.h"

enum {
    JOBS_PER_PAGE = 500,
    SUSPECT_MS = 3 * MN_HEARTBEAT_MS,
    STATES = MN__JOB_STATUS__STATE__CANCELLED + 1
};

/* Free it. */
static Mn__JobStatus *read_status(const struct mn_scheduler *scheduler,
                                  const struct mn_entry *entry) {
    if (entry->job) {
        Mn__JobStatus status = mn_scheduler_job_status(scheduler, entry->job);
        return mn_message_copy(&status);
    }
    size_t bytes;
    const uint8_t *record =
        scheduler->config.read_record(scheduler->config.reader_context, entry->id, &bytes);
    Mn__JobSummary *summary = record ? mn__job_summary__unpack(NULL, bytes, record) : NULL;
    if (!summary) return NULL;
    Mn__JobStatus *status = summary->status;
    summary->status = NULL;
    mn_message_free(summary);
    while (status->n_notes) free(status->notes[--status->n_notes]);
    return status;
}

static bool is_wanted(Mn__JobStatus__State state, const Mn__JobQuery *query) {
    for (size_t i = 0; i < query->n_states; i++)
        if (query->states[i] == state) return true;
    return query->n_states == 0;
}

void mn_scheduler_list_jobs(struct mn_scheduler *scheduler, const struct mn_event *event,
                            const char *person, struct mn_outbox *outbox) {
    Mn__JobQuery query = *event->message->request->list_jobs;
    query.n_states = MN_MIN(query.n_states, 4 * STATES);
    size_t limit = query.has_limit ? MN_MIN(query.limit, JOBS_PER_PAGE) : JOBS_PER_PAGE;
    Mn__JobStatus *page[JOBS_PER_PAGE];
    uint64_t counts[STATES] = {0};
    Mn__JobList list = {MN_MESSAGE(job_list), .n_jobs = 0,        .jobs = page,
                        .has_older = true,    .n_counts = STATES, .counts = counts};
    bool is_sure = true;
    for (size_t i = scheduler->history.count; i-- > 0;) {
        const struct mn_entry *entry = &scheduler->history.entries[i];
        if (!mn_entry_matches(entry, &query)) continue;
        counts[mn_entry_state(entry)]++;
        if (!is_wanted(mn_entry_state(entry), &query) ||
            (query.before && entry->id >= query.before))
            continue;
        if (list.n_jobs == limit) {
            list.older++;
            continue;
        }
        is_sure &= !entry->job || !mn_scheduler_is_unsure(scheduler, entry->job, event->now_ms);
        if ((page[list.n_jobs] = read_status(scheduler, entry))) list.n_jobs++;
    }
    for (size_t i = 0; person && i < list.n_jobs; i++)
        if (strcmp(page[i]->user, person) != 0) mn_job_hide_last_words(page[i]);
    if (is_sure) mn_scheduler_respond(event, MN_RESPONSE(JOBS, jobs, &list), outbox);
    for (size_t i = 0; i < list.n_jobs; i++) mn_message_free(page[i]);
}

static Mn__NodeStatus describe_node(const struct mn_node *node, int64_t now_ms) {
    Mn__NodeStatus status = {MN_MESSAGE(node_status),
                             .id = node->record.id,
                             .role = mn_node_is_server(node) ? MN__NODE_STATUS__ROLE__SERVER
                                                             : MN__NODE_STATUS__ROLE__WORKER,
                             .state = MN__NODE_STATUS__STATE__ALIVE,
                             .host = node->record.host,
                             .pid = node->record.pid,
                             .address = node->record.address,
                             .slots = (uint32_t)node->capacity.of[MN_SLOTS],
                             .load = node->load,
                             .chunks = node->chunks,
                             .usage = node->usage,
                             .fault = node->fault,
                             .sole_user = node->sole_user};
    if (node->fault) status.state = MN__NODE_STATUS__STATE__FAULTY;
    if (node->is_draining) status.state = MN__NODE_STATUS__STATE__DRAINING;
    if (node->heard_ms < now_ms - SUSPECT_MS || node->report_sequence == 0)
        status.state = MN__NODE_STATUS__STATE__SUSPECT;
    if (node->is_dead) status.state = MN__NODE_STATUS__STATE__DEAD;
    return status;
}

void mn_scheduler_list_nodes(const struct mn_scheduler *scheduler, const struct mn_event *event,
                             struct mn_outbox *outbox) {
    const struct mn_scheduler_config *config = &scheduler->config;
    size_t count = 1 + scheduler->roster.count;
    Mn__NodeStatus *nodes = mn_alloc(count, sizeof *nodes);
    Mn__NodeList list = {MN_MESSAGE(node_list), .n_nodes = count,
                         .nodes = mn_alloc(count, sizeof *list.nodes)};
    Mn__Resources *amounts = mn_alloc(2 * count, sizeof *amounts);
    char *fault = (char *)mn_scheduler_fault(scheduler, 0);
    nodes[0] = (Mn__NodeStatus){MN_MESSAGE(node_status),
                                .id = MN_SCHEDULER,
                                .role = MN__NODE_STATUS__ROLE__SCHEDULER,
                                .state = fault ? MN__NODE_STATUS__STATE__FAULTY
                                               : MN__NODE_STATUS__STATE__ALIVE,
                                .host = (char *)config->host,
                                .pid = config->pid,
                                .address = (char *)config->address,
                                .usage = config->usage,
                                .dashboard = config->dashboard,
                                .fault = fault,
                                .has_kept_bytes = true,
                                .kept_bytes = scheduler->history.kept_bytes,
                                .has_kept_bytes_limit = true,
                                .kept_bytes_limit = config->kept_bytes};
    for (size_t i = 0; i < count; i++) {
        list.nodes[i] = &nodes[i];
        if (i == 0) continue;
        const struct mn_node *node = scheduler->roster.nodes[i - 1];
        nodes[i] = describe_node(node, event->now_ms);
        if (mn_node_is_server(node)) continue;
        nodes[i].capacity = &amounts[2 * i];
        nodes[i].reserved = &amounts[2 * i + 1];
        *nodes[i].capacity = mn_amount_resources(node->capacity);
        *nodes[i].reserved = mn_amount_resources(node->reserved);
    }
    mn_scheduler_respond(event, MN_RESPONSE(NODES, nodes, &list), outbox);
    free(list.nodes);
    free(amounts);
    free(nodes);
}

void mn_scheduler_list_queues(const struct mn_scheduler *scheduler, const struct mn_event *event,
                              struct mn_outbox *outbox) {
    const struct mn_registry *registry = &scheduler->registry;
    Mn__QueueList list = {MN_MESSAGE(queue_list), .n_queues = 0, .queues = NULL};
    for (size_t i = 0; i < registry->queue_count; i++) {
        const struct mn_queue *queue = registry->queues[i];
        uint32_t running = 0;
        for (size_t j = 0; j < scheduler->active_count; j++)
            running +=
                scheduler->active[j]->queue == queue && mn_job_is_running(scheduler->active[j]);
        Mn__Resources reserved = mn_amount_resources(queue->reserved);
        Mn__QueueStatus status = {
            MN_MESSAGE(queue_status),
            .queue = &(Mn__Queue){MN_MESSAGE(queue), .name = queue->name, .share = queue->share},
            .queued = (uint32_t)queue->job_count - running,
            .running = running,
            .tasks = (uint32_t)queue->reserved.of[MN_SLOTS],
            .reserved = &reserved,
            .use = (float)queue->use};
        MN_APPEND(list.queues, list.n_queues, mn_message_copy(&status));
    }
    mn_scheduler_respond(event, MN_RESPONSE(QUEUES, queues, &list), outbox);
    for (size_t i = 0; i < list.n_queues; i++) mn_message_free(list.queues[i]);
    free(list.queues);
}
