#include "scheduler/queue/planner.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "scheduler/jobs/job_parts.h"
#include "scheduler/queue/shrinking.h"

enum {
    DEPTH = 100, /* behind this many waiting jobs, no more are tried */
    SERVED_MEMORY_MS = 600000,
};

struct plan {
    struct mn_planner *planner;
    const struct mn_job_context *context;
    struct mn_rooms unkept; /* each worker's capacity, less what is kept for jobs that wait */
    struct mn_rooms rooms;  /* scratch */
    struct mn_amount whole;
    struct mn_job **running;
    size_t running_count;
    const struct mn_job *first_waiting;
    size_t waiting_count;
};

static bool is_more_urgent(const struct mn_job *a, const struct mn_job *b) {
    return a->spec->priority != b->spec->priority ? a->spec->priority > b->spec->priority
                                                  : a->id < b->id;
}

static size_t place_of(const struct mn_planner *planner, const struct mn_job *job) {
    size_t low = 0;
    for (size_t high = planner->job_count; low < high;) {
        size_t middle = (low + high) / 2;
        if (is_more_urgent(planner->jobs[middle], job))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void mn_planner_add(struct mn_planner *planner, struct mn_job *job) {
    size_t at = place_of(planner, job);
    MN_APPEND(planner->jobs, planner->job_count, job);
    memmove(&planner->jobs[at + 1], &planner->jobs[at], (planner->job_count - 1 - at) * sizeof job);
    planner->jobs[at] = job;
}

void mn_planner_remove(struct mn_planner *planner, const struct mn_job *job) {
    size_t at = place_of(planner, job);
    memmove(&planner->jobs[at], &planner->jobs[at + 1], (--planner->job_count - at) * sizeof job);
}

static bool is_suspect(const struct mn_job *job) {
    return job->losses.streak >= MN_SUSPICIOUS_LOSSES;
}

/* The job on that worker which this one is kept apart from, or NULL. */
static const struct mn_job *fellow_suspect(const struct plan *plan, const struct mn_job *job,
                                           const struct mn_node *worker) {
    for (size_t i = 0; is_suspect(job) && i < plan->running_count; i++) {
        const struct mn_job *other = plan->running[i];
        for (uint32_t rank = 0; other != job && is_suspect(other) && rank < other->seat_count;
             rank++)
            if (other->seats[rank].worker == worker) return other;
    }
    return NULL;
}

/* Adds to a job's reason why a live worker is closed to it. Returns whether one is. */
static bool explain_closed_worker(const struct plan *plan, struct mn_job *job) {
    const struct mn_roster *roster = plan->context->roster;
    size_t used = strlen(job->reason), size = sizeof job->reason - used;
    char *rest = job->reason + used;
    for (size_t i = 0; i < roster->count && !*rest; i++) {
        const struct mn_node *worker = roster->nodes[i];
        if (worker->is_dead || worker->is_draining) continue;
        const struct mn_job *other = fellow_suspect(plan, job, worker);
        if (!mn_node_serves(worker, job->spec->user))
            snprintf(rest, size, "; %s cannot isolate tasks, so it takes only the jobs of %s",
                     worker->name, worker->sole_user);
        else if (worker->fault)
            snprintf(rest, size, "; %s takes no tasks: %s", worker->name, worker->fault);
        else if (other)
            snprintf(rest, size,
                     "; it is kept apart from job %" PRIu64
                     ", since both keep losing their workers",
                     other->id);
    }
    return *rest;
}

/* What is open to the job, and neither reserved by a task nor kept. */
static struct mn_rooms *free_rooms(struct plan *plan, const struct mn_job *job) {
    for (size_t i = 0; i < plan->unkept.count; i++) {
        struct mn_room *room = &plan->rooms.items[i];
        *room = plan->unkept.items[i];
        if (!MN_PLANTED(no_reservations)) mn_amount_add(&room->left, -1, room->worker->reserved);
        room->is_closed = !mn_node_serves(room->worker, job->spec->user) ||
                          fellow_suspect(plan, job, room->worker);
        if (room->is_closed) room->left = (struct mn_amount){0};
    }
    return &plan->rooms;
}

static struct mn_node **find_workers(struct plan *plan, struct mn_job *job,
                                     const struct mn_demands *demands, enum mn_claim claim) {
    struct mn_node **workers = mn_rooms_pack(free_rooms(plan, job), demands);
    if (workers) return workers;
    struct mn_shrinking shrinking = {job, claim, plan->running, plan->running_count, plan->whole};
    return mn_shrink_for(&shrinking, &plan->rooms, demands, plan->context);
}

/* On every worker, as much as these tasks could take of it: any of them may come free first. */
static void keep_room(struct plan *plan, const struct mn_job *job,
                      const struct mn_demands *demands) {
    for (size_t i = 0; i < plan->unkept.count; i++) {
        if (!mn_node_serves(plan->unkept.items[i].worker, job->spec->user)) continue;
        struct mn_amount *left = &plan->unkept.items[i].left;
        for (const struct mn_demand *kind = demands->kinds; kind < demands->kinds + demands->count;
             kind++) {
            int64_t fits = mn_amount_fits(*left, kind->size);
            mn_amount_add(left, -MN_MIN(fits, kind->count), kind->size);
        }
    }
    if (!plan->first_waiting) plan->first_waiting = job;
    plan->waiting_count++;
}

static void describe_demand(struct mn_demand demand, char *text, size_t size) {
    struct mn_amount_text each = mn_amount_text(demand.size, demand.size);
    snprintf(text, size, "%" PRIu32 " task%s%s%s%s", demand.count, demand.count == 1 ? "" : "s",
             *each.text ? " with " : "", each.text, *each.text && demand.count > 1 ? " each" : "");
}

/* The first kind that does not fit even by itself, or NULL. */
static const struct mn_demand *scarce_kind(const struct mn_rooms *rooms,
                                           const struct mn_demands *demands) {
    for (size_t i = 0; i < demands->count; i++)
        if (mn_rooms_fit(rooms, demands->kinds[i].size) < demands->kinds[i].count)
            return &demands->kinds[i];
    return NULL;
}

static void explain_misfit(const struct plan *plan, struct mn_job *job,
                           const struct mn_demands *demands) {
    struct mn_rooms rooms = mn_rooms_empty(plan->context->roster, demands->user);
    const struct mn_demand *kind = scarce_kind(&rooms, demands);
    struct mn_amount most = {0};
    for (size_t i = 0; i < rooms.count; i++)
        for (int j = 0; j < MN_DIMENSIONS; j++)
            most.of[j] = MN_MAX(most.of[j], rooms.items[i].left.of[j]);
    char needs[160] = "its workers and other roles at once", have[200] = "they are too small";
    int64_t fits = kind ? mn_rooms_fit(&rooms, kind->size) : 0;
    if (kind) describe_demand(*kind, needs, sizeof needs);
    if (fits)
        snprintf(have, sizeof have, "they have room for %" PRId64 " when idle", fits);
    else if (kind && mn_amount_fits(most, kind->size))
        snprintf(have, sizeof have, "none of them has all of that");
    else if (kind)
        snprintf(have, sizeof have, "the most that one has is %s",
                 mn_amount_text(most, kind->size).text);
    if (rooms.count == 0)
        snprintf(job->reason, sizeof job->reason, "waiting for a worker");
    else
        snprintf(job->reason, sizeof job->reason,
                 "it can never fit on the present workers: it needs %s, and %s", needs, have);
    if (!explain_closed_worker(plan, job) && rooms.count == 0)
        snprintf(job->reason, sizeof job->reason, "waiting for a worker; the cluster has none");
    free(rooms.items);
}

static bool could_fit(const struct plan *plan, struct mn_job *job) {
    const struct mn_roster *roster = plan->context->roster;
    bool is_queued = job->state == MN__JOB_STATUS__STATE__QUEUED;
    if (is_queued && job->judged_supply == roster->supply) return job->can_fit;
    job->judged_supply = roster->supply;
    job->behind = 0;
    struct mn_demands demands = mn_seats_minimum(job);
    uint32_t servers = mn_roster_usable_servers(roster);
    job->can_fit = mn_demands_can_fit(&demands, roster);
    if (!job->can_fit) {
        explain_misfit(plan, job, &demands);
    } else if (is_queued && servers < job->spec->min_servers) {
        snprintf(job->reason, sizeof job->reason,
                 "waiting for servers: it needs %" PRIu32 ", and the cluster has %" PRIu32,
                 job->spec->min_servers, servers);
        job->can_fit = false;
    }
    return job->can_fit;
}

static bool is_overdue(const struct plan *plan, const struct mn_job *job) {
    return (int64_t)job->submitted_ms <=
           (int64_t)mn_job_time_ms(plan->context) - plan->planner->patience_ms;
}

/* Whether room on workers is all that it waits for. If not, it has its reason, and none is kept for
 * it. */
static bool could_start(const struct plan *plan, struct mn_job *job) {
    if (!could_fit(plan, job)) return false;
    if (mn_job_is_running(job) || !job->layout) return true;
    struct mn_roster *roster = plan->context->roster;
    enum mn_memory_verdict verdict = mn_memory_judge(job, roster);
    if (verdict == MN_MEMORY_TAKEN && !roster->memory_claimant && is_overdue(plan, job))
        roster->memory_claimant = job->id;
    return verdict == MN_MEMORY_FREE;
}

static void explain_wait(struct plan *plan, struct mn_job *job, const struct mn_demands *demands) {
    const struct mn_rooms *rooms = free_rooms(plan, job);
    const struct mn_demand *kind = scarce_kind(rooms, demands);
    char needs[160] = "its workers and other roles at once", ahead[64] = "";
    if (kind) describe_demand(*kind, needs, sizeof needs);
    if (plan->first_waiting)
        snprintf(ahead, sizeof ahead, " behind job %" PRIu64 ", and", plan->first_waiting->id);
    snprintf(job->reason, sizeof job->reason,
             "waiting%s for room for %s (%" PRId64 " would fit now)", ahead, needs,
             kind ? mn_rooms_fit(rooms, kind->size) : 0);
    explain_closed_worker(plan, job);
    job->behind = 0;
}

static bool try_start(struct plan *plan, struct mn_job *job, enum mn_claim claim) {
    if (!could_start(plan, job)) return false;
    if (plan->waiting_count >= DEPTH) {
        if (job->behind != plan->first_waiting->id)
            snprintf(job->reason, sizeof job->reason,
                     "waiting behind job %" PRIu64 " and over %d others", plan->first_waiting->id,
                     DEPTH - 2);
        job->behind = plan->first_waiting->id;
        return false;
    }
    struct mn_demands demands = mn_seats_minimum(job);
    struct mn_node **workers = find_workers(plan, job, &demands, claim);
    if (!workers) {
        explain_wait(plan, job, &demands);
        keep_room(plan, job, &demands);
        return false;
    }
    /* A command cannot grow later, so a job takes at once all that it can use. */
    struct mn_demands extra = {{demands.kinds[0]}, .count = 1};
    int64_t fits = mn_rooms_fit(&plan->rooms, extra.kinds[0].size);
    extra.kinds[0].count = (uint32_t)MN_MIN(fits, job->current.workers - job->current.min_workers);
    struct mn_node **more = mn_rooms_pack(&plan->rooms, &extra);
    if (!mn_job_is_running(job)) MN_APPEND(plan->running, plan->running_count, job);
    mn_job_start(job, plan->context);
    mn_seats_grant(job, workers, more, extra.kinds[0].count, plan->context);
    /* Its model is known, so it takes the servers' memory before another can count on that. */
    if (job->layout && !job->map) mn_shards_supervise(job, plan->context);
    free(workers);
    free(more);
    return true;
}

static bool add_task(struct plan *plan, struct mn_job *job, enum mn_claim claim) {
    struct mn_demands one = {{{mn_seats_size(job, 0), 1}}, .count = 1};
    struct mn_node **worker = find_workers(plan, job, &one, claim);
    if (!worker) return false;
    mn_seats_fill_vacancy(job, *worker, plan->context);
    free(worker);
    return true;
}

static void repair(struct plan *plan, struct mn_job *job) {
    if (!job->seats) {
        try_start(plan, job, MN_CLAIM_MINIMUM);
        return;
    }
    uint32_t missing = mn_seats_shortfall(job);
    while (missing > 0 && add_task(plan, job, MN_CLAIM_MINIMUM)) missing--;
    if (missing == 0) return;
    /* What it lacks of its servers is the graver news. */
    if (!mn_job_is_elastic(job) || (mn_seats_taken(job) == 0 && !*job->reason)) {
        snprintf(job->reason, sizeof job->reason, "waiting for a worker");
        explain_closed_worker(plan, job);
    }
    keep_room(plan, job, &(struct mn_demands){{{mn_seats_size(job, 0), missing}}, .count = 1});
}

static bool is_queued(const struct mn_job *job) {
    return job->state == MN__JOB_STATUS__STATE__QUEUED;
}

static bool can_grow(const struct mn_job *job) {
    return mn_job_is_elastic(job) && mn_seats_vacancies(job) > 0;
}

static bool goes_before(const struct plan *plan, const struct mn_job *a, const struct mn_job *b) {
    const struct mn_queue *x = a->queue, *y = b->queue;
    double x_use = mn_amount_part(x->reserved, plan->whole) / x->share,
           y_use = mn_amount_part(y->reserved, plan->whole) / y->share;
    if (x_use != y_use) return x_use < y_use;
    /* The past decides where one job takes the whole cluster, so that neither holds anything. */
    double x_served = x->served / x->share, y_served = y->served / y->share;
    if (a->spec->priority == b->spec->priority && x_served != y_served) return x_served < y_served;
    return is_more_urgent(a, b);
}

static void rewind_queues(const struct plan *plan) {
    const struct mn_registry *registry = plan->context->registry;
    for (size_t i = 0; i < registry->queue_count; i++) registry->queues[i]->cursor = 0;
}

/* It stays the next of its queue until the caller advances that queue's cursor. */
static struct mn_job *next_job(const struct plan *plan, bool (*is_wanted)(const struct mn_job *)) {
    const struct mn_registry *registry = plan->context->registry;
    struct mn_job *best = NULL;
    for (size_t i = 0; i < registry->queue_count; i++) {
        struct mn_queue *queue = registry->queues[i];
        for (; queue->job_count && queue->cursor < plan->planner->job_count; queue->cursor++) {
            struct mn_job *job = plan->planner->jobs[queue->cursor];
            if (job->queue != queue || !is_wanted(job)) continue;
            if (!best || goes_before(plan, job, best)) best = job;
            break;
        }
    }
    return best;
}

static struct mn_job *find_elder(const struct plan *plan) {
    const struct mn_planner *planner = plan->planner;
    struct mn_job *elder = NULL;
    for (size_t i = 0; i < planner->job_count; i++) {
        struct mn_job *job = planner->jobs[i];
        if (is_queued(job) && is_overdue(plan, job) && (!elder || job->id < elder->id) &&
            could_start(plan, job))
            elder = job;
    }
    return elder;
}

static void start_queued_jobs(struct plan *plan) {
    struct mn_planner *planner = plan->planner;
    struct mn_job *elder = planner->was_elders_turn ? NULL : find_elder(plan);
    if (elder) planner->was_elders_turn = try_start(plan, elder, MN_CLAIM_OVERDUE);
    rewind_queues(plan);
    for (struct mn_job *job; (job = next_job(plan, is_queued)); job->queue->cursor++)
        if (job != elder && try_start(plan, job, MN_CLAIM_MINIMUM))
            planner->was_elders_turn = false;
    /* With nobody to give way to, the elder keeps the turn. */
    struct mn_job *next_elder = planner->was_elders_turn ? find_elder(plan) : NULL;
    if (!plan->first_waiting || plan->first_waiting == next_elder) planner->was_elders_turn = false;
}

static void account(const struct plan *plan) {
    const struct mn_registry *registry = plan->context->registry;
    double kept =
        exp((double)(plan->planner->planned_ms - plan->context->now_ms) / SERVED_MEMORY_MS);
    for (size_t i = 0; i < registry->queue_count; i++) {
        struct mn_queue *queue = registry->queues[i];
        queue->served = queue->served * kept + queue->use * (1 - kept);
    }
    plan->planner->planned_ms = plan->context->now_ms;
}

void mn_planner_plan(struct mn_planner *planner, const struct mn_job_context *context) {
    struct plan plan = {planner, context, mn_rooms_empty(context->roster, NULL),
                        .rooms = mn_rooms_empty(context->roster, NULL)};
    for (size_t i = 0; i < plan.rooms.count; i++)
        mn_amount_add(&plan.whole, 1, plan.rooms.items[i].left);
    for (size_t i = 0; i < planner->job_count; i++)
        if (mn_job_is_running(planner->jobs[i]))
            MN_APPEND(plan.running, plan.running_count, planner->jobs[i]);
    account(&plan);
    context->roster->memory_claimant = 0;

    for (size_t i = 0; i < plan.running_count; i++) repair(&plan, plan.running[i]);
    start_queued_jobs(&plan);
    rewind_queues(&plan);
    for (struct mn_job *job; (job = next_job(&plan, can_grow));)
        job->queue->cursor += !add_task(&plan, job, MN_CLAIM_GROWTH);

    for (size_t i = 0; i < context->registry->queue_count; i++) {
        struct mn_queue *queue = context->registry->queues[i];
        queue->use = mn_amount_part(queue->reserved, plan.whole);
    }
    free(plan.running);
    free(plan.rooms.items);
    free(plan.unkept.items);
}
