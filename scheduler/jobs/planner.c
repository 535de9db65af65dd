#include "scheduler/jobs/planner.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"

enum {
    DEPTH = 100, /* behind this many waiting jobs, no more are tried */
    SERVED_MEMORY_MS = 600000,
    NEEDS_BYTES = 160,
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
    int32_t x = a->info.spec->priority, y = b->info.spec->priority;
    return x != y ? x > y : a->info.id < b->info.id;
}

static size_t place_of(const struct mn_planner *planner, const struct mn_job *job) {
    size_t low = 0;
    for (size_t high = planner->job_count; low < high;) {
        size_t middle = (low + high) / 2;
        if (is_more_urgent(planner->entries[middle].job, job))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void mn_planner_add(struct mn_planner *planner, struct mn_job *job) {
    struct mn_queue_entry entry = {job, mn__job_spec__get_packed_size(job->info.spec),
                                   .judged_supply = UINT64_MAX};
    size_t at = place_of(planner, job);
    MN_APPEND(planner->entries, planner->job_count, entry);
    memmove(&planner->entries[at + 1], &planner->entries[at],
            (planner->job_count - 1 - at) * sizeof entry);
    planner->entries[at] = entry;
    planner->spec_bytes += entry.spec_bytes;
    job->attempt.queue->job_count++;
}

void mn_planner_remove(struct mn_planner *planner, const struct mn_job *job) {
    size_t at = place_of(planner, job);
    struct mn_queue_entry *entry = &planner->entries[at];
    assert(at < planner->job_count && entry->job == job);
    planner->spec_bytes -= entry->spec_bytes;
    job->attempt.queue->job_count--;
    memmove(entry, entry + 1, (--planner->job_count - at) * sizeof *entry);
}

static bool is_suspect(const struct mn_job *job) {
    return job->attempt.losses.streak >= MN_SUSPICIOUS_LOSSES;
}

/* The job on that worker which this one is kept apart from, or NULL. */
static const struct mn_job *fellow_suspect(const struct plan *plan, const struct mn_job *job,
                                           const struct mn_node *worker) {
    for (size_t i = 0; is_suspect(job) && i < plan->running_count; i++) {
        const struct mn_job *other = plan->running[i];
        if (other == job || !is_suspect(other)) continue;
        MN_EACH_SLOT (slot, &other->attempt)
            if (slot->worker == worker) return other;
    }
    return NULL;
}

/* Adds to a job's reason why a live worker is closed to it. Returns whether one is. */
static bool explain_closed_worker(const struct plan *plan, struct mn_job *job) {
    const struct mn_roster *roster = plan->context->roster;
    size_t used = strlen(job->info.reason), size = sizeof job->info.reason - used;
    char *rest = job->info.reason + used;
    for (size_t i = 0; i < roster->count && !*rest; i++) {
        const struct mn_node *worker = roster->nodes[i];
        if (worker->is_dead || worker->is_draining) continue;
        const struct mn_job *other = fellow_suspect(plan, job, worker);
        if (!mn_node_serves(worker, job->info.spec->user))
            snprintf(rest, size, "; %s cannot isolate tasks, so it takes only the jobs of %s",
                     worker->name, worker->sole_user);
        else if (worker->fault)
            snprintf(rest, size, "; %s takes no tasks: %s", worker->name, worker->fault);
        else if (other)
            snprintf(rest, size,
                     "; it is kept apart from job %" PRIu64
                     ", since both keep losing their workers",
                     other->info.id);
    }
    return *rest;
}

/* What is open to the job, and neither reserved by a task nor kept. */
static struct mn_rooms *free_rooms(struct plan *plan, const struct mn_job *job) {
    for (size_t i = 0; i < plan->unkept.count; i++) {
        struct mn_room *room = &plan->rooms.items[i];
        *room = plan->unkept.items[i];
        if (!MN_PLANTED(no_reservations)) mn_amount_add(&room->left, -1, room->worker->reserved);
        room->is_closed = !mn_node_serves(room->worker, job->info.spec->user) ||
                          fellow_suspect(plan, job, room->worker);
        if (room->is_closed) room->left = (struct mn_amount){0};
    }
    return &plan->rooms;
}

/* What the room is for decides whom it may be taken from. */
enum claim {
    CLAIM_MINIMUM, /* a lower priority, or a queue that is further over its share */
    CLAIM_OVERDUE, /* anyone */
    CLAIM_GROWTH,  /* an elastic job: of a lower priority in the same queue, or else by shares */
};

struct request {
    const struct mn_job *job;
    enum claim claim;
    const struct mn_demands *demands;
};

/* Of a job's workers' slots: those that could be filled, and those that need not be. */
static uint32_t vacancies(const struct mn_job *job) {
    uint32_t count = 0;
    MN_EACH_WORKER_SLOT (slot, &job->attempt) count += !slot->worker && !slot->has_exited;
    return job->training.milestones.is_finished ? 0 : count;
}

static uint32_t surplus(const struct mn_job *job) {
    uint32_t least = job->info.current.min_workers;
    if (job->attempt.worker_ranks <= least || job->training.milestones.is_finished) return 0;
    /* A command that shrinks starts again, which would waste the tasks that are through. */
    MN_EACH_SLOT (slot, &job->attempt)
        if (!slot->worker && !mn_job_is_elastic(job)) return 0;
    uint32_t taken = mn_attempt_workers(&job->attempt);
    return taken - MN_MIN(taken, least);
}

struct offer {
    struct mn_job *job;
    uint32_t rank;
    struct mn_room *room;
};

/* Shares count only if the loser stays at or above the winner, so that nothing is traded back. */
static bool must_yield(const struct plan *plan, const struct request *request,
                       const struct mn_job *job, const struct offer *offers, size_t offer_count) {
    const struct mn_queue *queue = job->attempt.queue, *own = request->job->attempt.queue;
    bool is_growth = request->claim == CLAIM_GROWTH;
    bool is_lower = job->info.spec->priority < request->job->info.spec->priority;
    if (is_growth && !mn_job_is_elastic(job)) return false;
    if (request->claim == CLAIM_OVERDUE || (is_lower && !is_growth)) return true;
    if (queue == own) return is_lower;

    struct mn_amount theirs = queue->reserved, ours = own->reserved;
    mn_amount_add(&theirs, -1, mn_attempt_size(&job->attempt, 0));
    for (size_t i = 0; i < offer_count; i++)
        if (offers[i].job->attempt.queue == queue)
            mn_amount_add(&theirs, -1, mn_attempt_size(&offers[i].job->attempt, 0));
    for (size_t i = 0; i < request->demands->count; i++)
        mn_amount_add(&ours, request->demands->kinds[i].count, request->demands->kinds[i].size);
    /* A queue that holds nothing gets its first job whatever the shares. */
    return (!is_growth && own->reserved.of[MN_SLOTS] == 0) ||
           mn_amount_part(theirs, plan->whole) / queue->share >=
               mn_amount_part(ours, plan->whole) / own->share;
}

/* NULL unless the worker could ever hold one of the tasks. */
static struct mn_room *useful_room(const struct mn_rooms *rooms, const struct mn_node *worker,
                                   const struct mn_demands *demands) {
    bool is_useful = false;
    for (size_t i = 0; worker && i < demands->count; i++)
        is_useful |= mn_amount_fits(worker->capacity, demands->kinds[i].size) > 0;
    for (size_t i = 0; is_useful && i < rooms->count; i++)
        if (rooms->items[i].worker == worker && !rooms->items[i].is_closed) return &rooms->items[i];
    return NULL;
}

/* Of a job that has given up some tasks. */
static void go_on_smaller(struct mn_job *job, uint64_t claimant,
                          const struct mn_job_context *context) {
    struct mn_attempt *attempt = &job->attempt;
    if (!attempt->has_yielded) return;
    attempt->has_yielded = false;
    uint32_t left = mn_attempt_workers(attempt), count = 0;
    assert(left > 0);
    mn_job_note(&job->info, context, "%s with %" PRIu32 " worker%s, to make room for job %" PRIu64,
                mn_job_is_elastic(job) ? "Going on" : "Starting again", left, left == 1 ? "" : "s",
                claimant);
    if (mn_job_is_elastic(job)) return;

    /* Its tasks have divided the work by their number. */
    struct mn_node **workers = mn_alloc(attempt->slot_count, sizeof *workers);
    MN_EACH_SLOT (slot, attempt)
        if (slot->worker) workers[count++] = slot->worker;
    mn_recovery_drop_tasks(&job->recovery, context->time_ms);
    mn_attempt_open(attempt, left);
    for (uint32_t rank = 0; rank < count; rank++)
        mn_attempt_fill(attempt, rank, workers[rank], ++*context->serial, context);
    free(workers);
}

static void take_needed(struct offer *offers, size_t count, const struct mn_job *claimant,
                        const struct mn_job_context *context) {
    for (size_t i = count; i-- > 0;) {
        struct offer *offer = &offers[i];
        struct mn_amount size = mn_attempt_size(&offer->job->attempt, 0);
        if (mn_amount_fits(offer->room->left, size)) {
            mn_amount_add(&offer->room->left, -1, size);
            continue;
        }
        mn_recovery_drop_task(&offer->job->recovery, offer->rank, MN__TASK_STATUS__STATE__STOPPED,
                              MN_GAVE_WAY, context->time_ms);
        offer->job->attempt.has_yielded = true;
    }
    for (size_t i = 0; i < count; i++) go_on_smaller(offers[i].job, claimant->info.id, context);
}

/* Like mn_rooms_pack, but takes tasks from other jobs if need be, never below their minimum. No
 * task is stopped unless the demands then fit, and need its room. */
static struct mn_node **find_workers(struct plan *plan, struct request request) {
    struct mn_node **workers = mn_rooms_pack(free_rooms(plan, request.job), request.demands);
    struct offer *offers = NULL;
    size_t count = 0;
    for (size_t i = plan->running_count; !workers && i-- > 0;) {
        struct mn_job *job = plan->running[i];
        uint32_t spare = job == request.job ? 0 : surplus(job);
        for (uint32_t rank = job->attempt.worker_ranks; !workers && spare > 0 && rank-- > 0;) {
            if (!must_yield(plan, &request, job, offers, count)) break;
            struct mn_room *room =
                useful_room(&plan->rooms, job->attempt.slots[rank].worker, request.demands);
            if (!room) continue;
            MN_APPEND(offers, count, (struct offer){job, rank, room});
            mn_amount_add(&room->left, 1, mn_attempt_size(&job->attempt, 0));
            spare--;
            workers = mn_rooms_pack(&plan->rooms, request.demands);
        }
    }
    bool are_spared = true;
    for (size_t i = 0; workers && i < count; i++)
        are_spared &= mn_job_can_spare_task(offers[i].job, plan->context);
    if (!are_spared) {
        free(workers);
        workers = NULL;
    }
    if (workers) take_needed(offers, count, request.job, plan->context);
    free(offers);
    return workers;
}

/* On every worker, as much as these tasks could take of it: any of them may come free first. */
static void keep_room(struct plan *plan, const struct mn_job *job,
                      const struct mn_demands *demands) {
    for (size_t i = 0; i < plan->unkept.count; i++) {
        if (!mn_node_serves(plan->unkept.items[i].worker, job->info.spec->user)) continue;
        struct mn_amount *left = &plan->unkept.items[i].left;
        for (size_t j = 0; j < demands->count; j++) {
            int64_t fits = mn_amount_fits(*left, demands->kinds[j].size);
            mn_amount_add(left, -MN_MIN(fits, demands->kinds[j].count), demands->kinds[j].size);
        }
    }
    if (!plan->first_waiting) plan->first_waiting = job;
    plan->waiting_count++;
}

/* Returns the first kind that does not fit even by itself, or NULL; and says so in `needs`. */
static const struct mn_demand *scarce_kind(const struct mn_rooms *rooms,
                                           const struct mn_demands *demands, char *needs) {
    strcpy(needs, "its workers and other roles at once");
    for (size_t i = 0; i < demands->count; i++) {
        const struct mn_demand *kind = &demands->kinds[i];
        if (mn_rooms_fit(rooms, kind->size) >= kind->count) continue;
        struct mn_amount_text each = mn_amount_text(kind->size, kind->size);
        snprintf(needs, NEEDS_BYTES, "%" PRIu32 " task%s%s%s%s", kind->count,
                 kind->count == 1 ? "" : "s", *each.text ? " with " : "", each.text,
                 *each.text && kind->count > 1 ? " each" : "");
        return kind;
    }
    return NULL;
}

static void explain_misfit(const struct plan *plan, struct mn_job *job,
                           const struct mn_demands *demands) {
    struct mn_rooms rooms = mn_rooms_empty(plan->context->roster, demands->user);
    char needs[NEEDS_BYTES], have[200] = "they are too small";
    const struct mn_demand *kind = scarce_kind(&rooms, demands, needs);
    struct mn_amount most = {0};
    for (size_t i = 0; i < rooms.count; i++)
        for (int j = 0; j < MN_DIMENSIONS; j++)
            most.of[j] = MN_MAX(most.of[j], rooms.items[i].left.of[j]);
    int64_t fits = kind ? mn_rooms_fit(&rooms, kind->size) : 0;
    if (fits)
        snprintf(have, sizeof have, "they have room for %" PRId64 " when idle", fits);
    else if (kind && mn_amount_fits(most, kind->size))
        snprintf(have, sizeof have, "none of them has all of that");
    else if (kind)
        snprintf(have, sizeof have, "the most that one has is %s",
                 mn_amount_text(most, kind->size).text);
    if (rooms.count == 0)
        mn_job_explain(&job->info, "waiting for a worker");
    else
        mn_job_explain(&job->info, "it can never fit on the present workers: it needs %s, and %s",
                       needs, have);
    if (!explain_closed_worker(plan, job) && rooms.count == 0)
        mn_job_explain(&job->info, "waiting for a worker; the cluster has none");
    free(rooms.items);
}

static bool could_fit(const struct plan *plan, struct mn_queue_entry *entry) {
    struct mn_job *job = entry->job;
    const struct mn_roster *roster = plan->context->roster;
    bool is_queued = mn_job_is_queued(job);
    if (is_queued && entry->judged_supply == roster->supply) return entry->can_fit;
    entry->judged_supply = roster->supply;
    entry->behind = 0;
    struct mn_demands demands = mn_attempt_minimum(&job->attempt);
    uint32_t servers = mn_roster_usable_servers(roster);
    entry->can_fit = mn_demands_can_fit(&demands, roster);
    if (!entry->can_fit) {
        explain_misfit(plan, job, &demands);
    } else if (is_queued && servers < job->info.spec->min_servers) {
        mn_job_explain(&job->info,
                       "waiting for servers: it needs %" PRIu32 ", and the cluster has %" PRIu32,
                       job->info.spec->min_servers, servers);
        entry->can_fit = false;
    }
    return entry->can_fit;
}

static bool is_overdue(const struct plan *plan, const struct mn_job *job) {
    return (int64_t)job->submitted_ms <=
           (int64_t)plan->context->time_ms - plan->planner->patience_ms;
}

/* Whether room on workers is all that it waits for. If not, it has its reason, and none is kept for
 * it. */
static bool could_start(const struct plan *plan, struct mn_queue_entry *entry) {
    struct mn_job *job = entry->job;
    if (!could_fit(plan, entry)) return false;
    if (mn_job_is_running(job) || !job->training.layout) return true;
    struct mn_roster *roster = plan->context->roster;
    enum mn_memory_verdict verdict = mn_memory_judge(&job->recovery.memory, roster);
    if (verdict == MN_MEMORY_TAKEN && !roster->memory_claimant && is_overdue(plan, job))
        roster->memory_claimant = job->info.id;
    return verdict == MN_MEMORY_FREE;
}

static void explain_wait(struct plan *plan, struct mn_job *job, const struct mn_demands *demands) {
    const struct mn_rooms *rooms = free_rooms(plan, job);
    char needs[NEEDS_BYTES], ahead[64] = "";
    const struct mn_demand *kind = scarce_kind(rooms, demands, needs);
    if (plan->first_waiting)
        snprintf(ahead, sizeof ahead, " behind job %" PRIu64 ", and", plan->first_waiting->info.id);
    mn_job_explain(&job->info, "waiting%s for room for %s (%" PRId64 " would fit now)", ahead,
                   needs, kind ? mn_rooms_fit(rooms, kind->size) : 0);
    explain_closed_worker(plan, job);
}

static bool try_start(struct plan *plan, struct mn_queue_entry *entry, enum claim claim) {
    struct mn_job *job = entry->job;
    if (!could_start(plan, entry)) return false;
    if (plan->waiting_count >= DEPTH) {
        if (entry->behind != plan->first_waiting->info.id)
            mn_job_explain(&job->info, "waiting behind job %" PRIu64 " and over %d others",
                           plan->first_waiting->info.id, DEPTH - 2);
        entry->behind = plan->first_waiting->info.id;
        return false;
    }
    struct mn_demands demands = mn_attempt_minimum(&job->attempt);
    struct mn_node **workers = find_workers(plan, (struct request){job, claim, &demands});
    if (!workers) {
        explain_wait(plan, job, &demands);
        entry->behind = 0;
        keep_room(plan, job, &demands);
        return false;
    }
    /* A command cannot grow later, so a job takes at once all that it can use. */
    uint32_t least = job->info.current.min_workers, others = mn_attempt_role_slots(&job->attempt);
    int64_t fits = mn_rooms_fit(&plan->rooms, demands.kinds[0].size);
    uint32_t extra = (uint32_t)MN_MIN(fits, job->info.current.workers - least);
    struct mn_demands growth = {{{demands.kinds[0].size, extra}}, .count = 1};
    struct mn_node **more = mn_rooms_pack(&plan->rooms, &growth);
    workers = mn_resize(workers, least + extra + others, sizeof *workers);
    memmove(workers + least + extra, workers + least, others * sizeof *workers);
    for (uint32_t i = 0; i < extra; i++) workers[least + i] = more[i];
    if (!mn_job_is_running(job)) MN_APPEND(plan->running, plan->running_count, job);
    mn_job_start(job, workers, least + extra, plan->context);
    free(workers);
    free(more);
    return true;
}

static bool add_task(struct plan *plan, struct mn_job *job, enum claim claim) {
    struct mn_demands one = {{{mn_attempt_size(&job->attempt, 0), 1}}, .count = 1};
    struct mn_node **worker = find_workers(plan, (struct request){job, claim, &one});
    if (!worker) return false;
    uint32_t rank = 0;
    while (job->attempt.slots[rank].worker || job->attempt.slots[rank].has_exited) rank++;
    mn_attempt_fill(&job->attempt, rank, *worker, ++*plan->context->serial, plan->context);
    free(worker);
    return true;
}

static void repair(struct plan *plan, struct mn_job *job) {
    if (!job->attempt.slots) {
        try_start(plan, &plan->planner->entries[place_of(plan->planner, job)], CLAIM_MINIMUM);
        return;
    }
    const Mn__JobSpec *spec = &job->info.current;
    uint32_t missing = vacancies(job);
    if (mn_job_is_elastic(job)) missing -= MN_MIN(missing, spec->workers - spec->min_workers);
    while (missing > 0 && add_task(plan, job, CLAIM_MINIMUM)) missing--;
    if (missing == 0) return;
    /* What it lacks of its servers is the graver news. */
    if (!mn_job_is_elastic(job) || (mn_attempt_workers(&job->attempt) == 0 && !*job->info.reason)) {
        mn_job_explain(&job->info, "waiting for a worker");
        explain_closed_worker(plan, job);
    }
    keep_room(plan, job,
              &(struct mn_demands){{{mn_attempt_size(&job->attempt, 0), missing}}, .count = 1});
}

static bool can_grow(const struct mn_job *job) {
    return mn_job_is_elastic(job) && vacancies(job) > 0;
}

static bool goes_before(const struct plan *plan, const struct mn_job *a, const struct mn_job *b) {
    const struct mn_queue *x = a->attempt.queue, *y = b->attempt.queue;
    double x_use = mn_amount_part(x->reserved, plan->whole) / x->share,
           y_use = mn_amount_part(y->reserved, plan->whole) / y->share;
    if (x_use != y_use) return x_use < y_use;
    /* The past decides where one job takes the whole cluster, so that neither holds anything. */
    double x_served = x->served / x->share, y_served = y->served / y->share;
    if (a->info.spec->priority == b->info.spec->priority && x_served != y_served)
        return x_served < y_served;
    return is_more_urgent(a, b);
}

static void rewind_queues(const struct plan *plan) {
    const struct mn_registry *registry = plan->context->registry;
    for (size_t i = 0; i < registry->queue_count; i++) registry->queues[i]->cursor = 0;
}

/* It stays the next of its queue until the caller advances that queue's cursor. */
static struct mn_queue_entry *next_entry(const struct plan *plan,
                                         bool (*is_wanted)(const struct mn_job *)) {
    const struct mn_registry *registry = plan->context->registry;
    struct mn_queue_entry *best = NULL;
    for (size_t i = 0; i < registry->queue_count; i++) {
        struct mn_queue *queue = registry->queues[i];
        for (; queue->job_count && queue->cursor < plan->planner->job_count; queue->cursor++) {
            struct mn_queue_entry *entry = &plan->planner->entries[queue->cursor];
            if (entry->job->attempt.queue != queue || !is_wanted(entry->job)) continue;
            if (!best || goes_before(plan, entry->job, best->job)) best = entry;
            break;
        }
    }
    return best;
}

/* The oldest that has waited too long, and could start. */
static struct mn_queue_entry *find_overdue(const struct plan *plan) {
    struct mn_queue_entry *oldest = NULL;
    for (size_t i = 0; i < plan->planner->job_count; i++) {
        struct mn_queue_entry *entry = &plan->planner->entries[i];
        if (mn_job_is_queued(entry->job) && is_overdue(plan, entry->job) &&
            (!oldest || entry->job->info.id < oldest->job->info.id) && could_start(plan, entry))
            oldest = entry;
    }
    return oldest;
}

static void start_queued_jobs(struct plan *plan) {
    bool *was_overdue = &plan->planner->was_last_start_overdue;
    struct mn_queue_entry *overdue = *was_overdue ? NULL : find_overdue(plan), *entry;
    if (overdue) *was_overdue = try_start(plan, overdue, CLAIM_OVERDUE);
    rewind_queues(plan);
    for (; (entry = next_entry(plan, mn_job_is_queued)); entry->job->attempt.queue->cursor++)
        if (entry != overdue && try_start(plan, entry, CLAIM_MINIMUM)) *was_overdue = false;
    /* With nobody to give way to, the overdue keep the turn. */
    overdue = *was_overdue ? find_overdue(plan) : NULL;
    if (!plan->first_waiting || (overdue && plan->first_waiting == overdue->job))
        *was_overdue = false;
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
        if (mn_job_is_running(planner->entries[i].job))
            MN_APPEND(plan.running, plan.running_count, planner->entries[i].job);
    account(&plan);
    context->roster->memory_claimant = 0;

    for (size_t i = 0; i < plan.running_count; i++) repair(&plan, plan.running[i]);
    start_queued_jobs(&plan);
    rewind_queues(&plan);
    for (struct mn_queue_entry *entry; (entry = next_entry(&plan, can_grow));)
        entry->job->attempt.queue->cursor += !add_task(&plan, entry->job, CLAIM_GROWTH);

    for (size_t i = 0; i < context->registry->queue_count; i++) {
        struct mn_queue *queue = context->registry->queues[i];
        queue->use = mn_amount_part(queue->reserved, plan.whole);
    }
    free(plan.running);
    free(plan.rooms.items);
    free(plan.unkept.items);
}
