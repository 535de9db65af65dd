/* A job's places on workers, and the list of the tasks that have filled them. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "scheduler/jobs/job_parts.h"

enum { LISTED_PAST_TASKS = 64 /* beyond two full crews */ };

static const char gave_way[] = "it gave way to another job";

size_t mn_seats_kind(const struct mn_job *job, uint32_t rank) {
    size_t kind = 0;
    for (uint32_t end = job->worker_ranks; rank >= end && kind < job->current.n_roles; kind++)
        end += job->current.roles[kind]->count;
    return kind;
}

struct mn_amount mn_seats_size(const struct mn_job *job, size_t kind) {
    return mn_amount_of(1, &job->needs[kind]);
}

struct mn_demands mn_seats_minimum(const struct mn_job *job) {
    struct mn_demands demands = {
        {{mn_seats_size(job, 0), job->current.min_workers}}, 1, job->spec->user};
    for (size_t i = 0; i < job->current.n_roles; i++)
        demands.kinds[demands.count++] =
            (struct mn_demand){mn_seats_size(job, 1 + i), job->current.roles[i]->count};
    return demands;
}

uint32_t mn_seats_of_roles(const Mn__JobSpec *spec) {
    uint32_t count = 0;
    for (size_t i = 0; i < spec->n_roles; i++) count += spec->roles[i]->count;
    return count;
}

uint32_t mn_seats_taken(const struct mn_job *job) {
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++)
        count += job->seats[rank].worker != NULL;
    return count;
}

static bool is_vacant(const struct mn_seat *seat) {
    return !seat->worker && !seat->has_exited;
}

uint32_t mn_seats_vacancies(const struct mn_job *job) {
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++) count += is_vacant(&job->seats[rank]);
    return job->milestones.is_finished ? 0 : count;
}

uint32_t mn_seats_shortfall(const struct mn_job *job) {
    uint32_t vacancies = mn_seats_vacancies(job),
             optional =
                 mn_job_is_elastic(job) ? job->current.workers - job->current.min_workers : 0;
    return vacancies - MN_MIN(vacancies, optional);
}

uint32_t mn_seats_surplus(const struct mn_job *job) {
    if (job->worker_ranks <= job->current.min_workers || job->milestones.is_finished) return 0;
    /* A command that shrinks starts again, which would waste the tasks that are through. */
    for (uint32_t rank = 0; !mn_job_is_elastic(job) && rank < job->seat_count; rank++)
        if (!job->seats[rank].worker) return 0;
    uint32_t taken = mn_seats_taken(job);
    return taken - MN_MIN(taken, job->current.min_workers);
}

/* A task cannot give up files that it has been dealt, nor take on those of one that has gone. */
void mn_seats_settle(struct mn_job *job, uint32_t workers) {
    const char *mode = job->spec->job_files ? job->spec->job_files->input_mode : NULL;
    if (mode && strcmp(mode, "whole") != 0)
        job->current.min_workers = job->current.workers = workers;
    if (job->seats && mn_job_is_elastic(job))
        job->seat_count = job->worker_ranks = job->current.workers;
}

void mn_seats_open(struct mn_job *job, uint32_t worker_ranks) {
    uint32_t others = mn_seats_of_roles(&job->current);
    job->seats = mn_alloc(job->current.workers + others, sizeof *job->seats);
    job->addresses = mn_alloc(job->current.workers + others, sizeof *job->addresses);
    job->worker_ranks = worker_ranks;
    job->seat_count = worker_ranks + others;
}

static Mn__TaskStatus *list_task(struct mn_job *job, uint32_t rank, uint64_t time_ms) {
    const struct mn_seat *seat = &job->seats[rank];
    for (size_t i = job->task_count; i-- > 0;)
        if (job->tasks[i]->task == seat->order.task) return job->tasks[i];

    size_t kept = 0, excess = job->task_count -
                              MN_MIN(job->task_count, 2 * job->seat_count + LISTED_PAST_TASKS);
    for (size_t i = 0; i < job->task_count; i++)
        if (i - kept < excess && job->tasks[i]->has_ended_ms)
            mn_message_free(job->tasks[i]);
        else
            job->tasks[kept++] = job->tasks[i];
    job->task_count = kept;

    size_t kind = mn_seats_kind(job, rank);
    char *role = kind        ? job->current.roles[kind - 1]->name
                 : job->step ? job->spec->steps[job->step - 1]->name
                             : "worker";
    Mn__TaskStatus status = {MN_MESSAGE(task_status),
                             .task = seat->order.task,
                             .rank = rank,
                             .role = role,
                             .host = seat->worker->record.host,
                             .node = seat->worker->record.id,
                             .attempt = job->attempt,
                             .started_ms = time_ms};
    return MN_APPEND(job->tasks, job->task_count, mn_message_copy(&status));
}

static void reserve(struct mn_job *job, uint32_t rank, int times) {
    struct mn_node *worker = job->seats[rank].worker;
    struct mn_amount size = mn_seats_size(job, mn_seats_kind(job, rank));
    mn_amount_add(&worker->reserved, times, size);
    mn_amount_add(&job->queue->reserved, times, size);
    worker->load += (uint32_t)times;
    job->is_dirty = worker->needs_orders = true;
}

void mn_seats_fill(struct mn_job *job, uint32_t rank, struct mn_node *worker, uint64_t task,
                   const struct mn_job_context *context) {
    Mn__TaskOrder order = {MN_MESSAGE(task_order), .task = task,
                           .job = job->id,         .rank = rank,
                           .spec = &job->current,  .needs = &job->needs[mn_seats_kind(job, rank)],
                           .has_attempt = true,    .attempt = job->attempt,
                           .has_workers = true,    .workers = job->worker_ranks,
                           .has_saves = true,      .saves = job->saves_ordered,
                           .has_step = true,       .step = job->step};
    job->seats[rank] = (struct mn_seat){worker, .order = order};
    job->seats[rank].status = list_task(job, rank, mn_job_time_ms(context));
    reserve(job, rank, 1);
}

void mn_seats_fill_vacancy(struct mn_job *job, struct mn_node *worker,
                           const struct mn_job_context *context) {
    uint32_t rank = 0;
    while (!is_vacant(&job->seats[rank])) rank++;
    mn_seats_fill(job, rank, worker, ++*context->serial, context);
}

void mn_seats_grant(struct mn_job *job, struct mn_node **minimum, struct mn_node **more,
                    uint32_t more_count, const struct mn_job_context *context) {
    uint32_t least = job->current.min_workers, granted = least + more_count;
    mn_seats_open(job, mn_job_is_elastic(job) ? job->current.workers : granted);
    for (uint32_t rank = 0; rank < granted + mn_seats_of_roles(&job->current); rank++) {
        struct mn_node *worker = rank < least     ? minimum[rank]
                                 : rank < granted ? more[rank - least]
                                                  : minimum[rank - more_count];
        mn_seats_fill(job, rank, worker, ++*context->serial, context);
    }
}

void mn_seats_vacate(struct mn_job *job, uint32_t rank, Mn__TaskStatus__State state,
                     const char *reason, const struct mn_job_context *context) {
    Mn__TaskStatus *status = job->seats[rank].status;
    status->state = state;
    status->has_ended_ms = true;
    status->ended_ms = context ? mn_job_time_ms(context) : 0;
    free(status->reason);
    status->reason = mn_copy_text(reason);
    mn_custody_part(job, &job->seats[rank], state == MN__TASK_STATUS__STATE__SUCCEEDED);
    mn_recovery_part(job, &job->seats[rank]);
    mn_stored_model_part(job, &job->seats[rank]);
    reserve(job, rank, -1);
    job->seats[rank] = (struct mn_seat){0};
    if (job->ledger && rank < job->worker_ranks) mn_ledger_vacate(job->ledger, rank);
}

void mn_seats_release(struct mn_job *job, const struct mn_job_context *context) {
    for (uint32_t rank = 0; rank < job->seat_count; rank++) {
        if (job->seats[rank].worker)
            mn_seats_vacate(job, rank, MN__TASK_STATUS__STATE__STOPPED, NULL, context);
        free(job->addresses[rank]);
    }
    free(job->seats);
    free(job->addresses);
    job->seats = NULL, job->addresses = NULL;
    job->seat_count = job->worker_ranks = job->address_count = 0;
    job->passed_barriers = 0;
    while (job->offer_count) mn_message_free(job->offers[--job->offer_count]);
    free(job->offers);
    job->offers = NULL;
    free(job->mismatch);
    job->mismatch = NULL;
    job->is_dirty = true;
}

void mn_seats_yield(struct mn_job *job, uint32_t rank, const struct mn_job_context *context) {
    mn_seats_vacate(job, rank, MN__TASK_STATUS__STATE__STOPPED, gave_way, context);
    job->has_yielded = true;
}

void mn_seats_close_ranks(struct mn_job *job, uint64_t claimant,
                          const struct mn_job_context *context) {
    if (!job->has_yielded) return;
    job->has_yielded = false;
    uint32_t taken = mn_seats_taken(job), count = 0;
    mn_job_note(job, context, "%s with %" PRIu32 " worker%s, to make room for job %" PRIu64,
                mn_job_is_elastic(job) ? "Going on" : "Starting again", taken,
                taken == 1 ? "" : "s", claimant);
    if (mn_job_is_elastic(job)) return;

    /* Its tasks have divided the work by their number. */
    struct mn_node **workers = mn_alloc(job->seat_count, sizeof *workers);
    for (uint32_t rank = 0; rank < job->seat_count; rank++)
        if (job->seats[rank].worker) workers[count++] = job->seats[rank].worker;
    mn_seats_release(job, context);
    mn_seats_open(job, taken);
    for (uint32_t rank = 0; rank < count; rank++)
        mn_seats_fill(job, rank, workers[rank], ++*context->serial, context);
    free(workers);
}

uint64_t mn_seats_first_after_shrinking(const struct mn_job *job) {
    bool has_shrunk = false;
    for (size_t i = 0; i < job->task_count; i++) {
        const Mn__TaskStatus *task = job->tasks[i];
        if (task->attempt != job->attempt) continue;
        if (task->state == MN__TASK_STATUS__STATE__SUCCEEDED) return has_shrunk ? task->task : 0;
        has_shrunk |= task->reason && strcmp(task->reason, gave_way) == 0;
    }
    return 0;
}

int mn_seats_find(const struct mn_job *job, uint64_t task) {
    for (uint32_t rank = 0; rank < job->seat_count; rank++)
        if (job->seats[rank].order.task == task && job->seats[rank].worker) return (int)rank;
    return MN_NO_RANK;
}
