#include "scheduler/attempt/attempt.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "client/monsoon.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { LISTED_PAST_TASKS = 64 /* beyond two for each slot */ };

void mn_attempt_init(struct mn_attempt *attempt, struct mn_job_info *info) {
    const Mn__JobSpec *spec = info->spec;
    *attempt = (struct mn_attempt){info, .number = 1, .finished_ms = MN_NEVER};
    attempt->needs = mn_alloc(1 + spec->n_roles, sizeof *attempt->needs);
    for (size_t kind = 0; kind <= spec->n_roles; kind++)
        attempt->needs[kind] =
            mn_amount_resources(mn_amount_of(1, kind ? spec->roles[kind - 1]->needs : spec->needs));
}

void mn_attempt_release(struct mn_attempt *attempt) {
    assert(!attempt->slots);
    for (size_t i = 0; i < attempt->task_count; i++) mn_message_free(attempt->tasks[i]);
    free(attempt->tasks);
    free(attempt->needs);
    free(attempt->saves.failure);
    free(attempt->saves.pending_failure);
}

size_t mn_attempt_kind(const struct mn_attempt *attempt, uint32_t rank) {
    const Mn__JobSpec *spec = &attempt->info->current;
    size_t kind = 0;
    for (uint32_t end = attempt->worker_ranks; rank >= end && kind < spec->n_roles; kind++)
        end += spec->roles[kind]->count;
    return kind;
}

struct mn_amount mn_attempt_size(const struct mn_attempt *attempt, size_t kind) {
    return mn_amount_of(1, &attempt->needs[kind]);
}

struct mn_demands mn_attempt_minimum(const struct mn_attempt *attempt) {
    const Mn__JobSpec *spec = &attempt->info->current;
    struct mn_demands demands = {{{mn_attempt_size(attempt, 0), spec->min_workers}}, 1, spec->user};
    for (size_t i = 0; i < spec->n_roles; i++)
        demands.kinds[demands.count++] =
            (struct mn_demand){mn_attempt_size(attempt, 1 + i), spec->roles[i]->count};
    return demands;
}

uint32_t mn_attempt_role_slots(const struct mn_attempt *attempt) {
    const Mn__JobSpec *spec = &attempt->info->current;
    uint32_t count = 0;
    for (size_t i = 0; i < spec->n_roles; i++) count += spec->roles[i]->count;
    return count;
}

uint32_t mn_attempt_workers(const struct mn_attempt *attempt) {
    uint32_t count = 0;
    MN_EACH_WORKER_SLOT (slot, attempt) count += slot->worker != NULL;
    return count;
}

/* Where the task is in `filled`, or would be. */
static size_t place_of(const struct mn_attempt *attempt, uint64_t task) {
    size_t low = 0;
    for (size_t high = attempt->filled_count; low < high;) {
        size_t middle = (low + high) / 2;
        if (attempt->filled[middle].task < task)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int mn_attempt_find(const struct mn_attempt *attempt, uint64_t task) {
    size_t at = place_of(attempt, task);
    bool is_there = at < attempt->filled_count && attempt->filled[at].task == task;
    return is_there ? (int)attempt->filled[at].rank : MN_NO_RANK;
}

/* A task cannot give up files that it has been given, nor take on those of one that has gone. */
void mn_attempt_settle(struct mn_attempt *attempt, uint32_t workers) {
    Mn__JobSpec *spec = &attempt->info->current;
    const char *mode = spec->job_files ? spec->job_files->input_mode : NULL;
    if (mode && strcmp(mode, "whole") != 0) spec->min_workers = spec->workers = workers;
    if (attempt->slots && !spec->framework)
        attempt->slot_count = attempt->worker_ranks = spec->workers;
}

void mn_attempt_open(struct mn_attempt *attempt, uint32_t worker_ranks) {
    uint32_t others = mn_attempt_role_slots(attempt), most = attempt->info->current.workers;
    assert(!attempt->slots && worker_ranks <= most);
    attempt->slots = mn_alloc(most + others, sizeof *attempt->slots);
    attempt->addresses = mn_alloc(most + others, sizeof *attempt->addresses);
    attempt->filled = mn_alloc(most + others, sizeof *attempt->filled);
    attempt->worker_ranks = worker_ranks;
    attempt->slot_count = worker_ranks + others;
}

static Mn__TaskStatus *list_task(struct mn_attempt *attempt, uint32_t rank, uint64_t time_ms) {
    const struct mn_job_info *info = attempt->info;
    const struct mn_slot *slot = &attempt->slots[rank];
    size_t count = attempt->task_count;
    for (size_t i = count; i-- > 0;)
        if (attempt->tasks[i]->task == slot->order.task) return attempt->tasks[i];

    size_t kept = 0, excess = count - MN_MIN(count, 2 * attempt->slot_count + LISTED_PAST_TASKS);
    for (size_t i = 0; i < count; i++)
        if (i - kept < excess && attempt->tasks[i]->has_ended_ms)
            mn_message_free(attempt->tasks[i]);
        else
            attempt->tasks[kept++] = attempt->tasks[i];
    attempt->task_count = kept;

    size_t kind = mn_attempt_kind(attempt, rank);
    char *role = kind         ? info->current.roles[kind - 1]->name
                 : info->step ? info->spec->steps[info->step - 1]->name
                              : "worker";
    Mn__TaskStatus status = {MN_MESSAGE(task_status),
                             .task = slot->order.task,
                             .rank = rank,
                             .role = role,
                             .host = slot->worker->record.host,
                             .node = slot->worker->record.id,
                             .attempt = attempt->number,
                             .started_ms = time_ms};
    return MN_APPEND(attempt->tasks, attempt->task_count, mn_message_copy(&status));
}

/* The record is stored before the worker is told, so a restart never finds a task that it does not
 * know, nor promises its room again. */
static void reserve(struct mn_attempt *attempt, uint32_t rank, int times) {
    struct mn_node *worker = attempt->slots[rank].worker;
    struct mn_amount size = mn_attempt_size(attempt, mn_attempt_kind(attempt, rank));
    mn_amount_add(&worker->reserved, times, size);
    mn_amount_add(&attempt->queue->reserved, times, size);
    attempt->info->is_dirty = worker->needs_orders = true;
}

void mn_attempt_fill(struct mn_attempt *attempt, uint32_t rank, struct mn_node *worker,
                     uint64_t task, const struct mn_job_context *context) {
    assert(rank < attempt->slot_count && !attempt->slots[rank].worker);
    struct mn_job_info *info = attempt->info;
    Mn__Resources *needs = &attempt->needs[mn_attempt_kind(attempt, rank)];
    Mn__TaskOrder order = {MN_MESSAGE(task_order), .task = task,
                           .job = info->id,        .rank = rank,
                           .spec = &info->current, .needs = needs,
                           .has_attempt = true,    .attempt = attempt->number,
                           .has_workers = true,    .workers = attempt->worker_ranks,
                           .has_saves = true,      .saves = attempt->saves.ordered,
                           .has_step = true,       .step = info->step};
    attempt->slots[rank] = (struct mn_slot){worker, .order = order};
    attempt->slots[rank].status = list_task(attempt, rank, context->time_ms);
    reserve(attempt, rank, 1);
    MN_APPEND(worker->tasks, worker->load, (struct mn_placed_task){attempt, rank});
    size_t at = place_of(attempt, task);
    memmove(&attempt->filled[at + 1], &attempt->filled[at],
            (attempt->filled_count++ - at) * sizeof *attempt->filled);
    attempt->filled[at] = (struct mn_task_rank){task, rank};
}

static void unlist(struct mn_attempt *attempt, uint32_t rank) {
    struct mn_node *worker = attempt->slots[rank].worker;
    size_t at = 0;
    while (worker->tasks[at].attempt != attempt || worker->tasks[at].rank != rank) at++;
    assert(at < worker->load);
    memmove(&worker->tasks[at], &worker->tasks[at + 1],
            (--worker->load - at) * sizeof *worker->tasks);
    for (at = place_of(attempt, attempt->slots[rank].order.task); attempt->filled[at].rank != rank;)
        at++;
    memmove(&attempt->filled[at], &attempt->filled[at + 1],
            (--attempt->filled_count - at) * sizeof *attempt->filled);
}

void mn_attempt_vacate(struct mn_attempt *attempt, uint32_t rank, Mn__TaskStatus__State state,
                       const char *reason, uint64_t time_ms) {
    assert(rank < attempt->slot_count && attempt->slots[rank].worker);
    Mn__TaskStatus *status = attempt->slots[rank].status;
    status->state = state;
    status->has_ended_ms = true;
    status->ended_ms = time_ms;
    mn_replace_text(&status->reason, mn_copy_text(reason));
    struct mn_node *worker = attempt->slots[rank].worker;
    if (state == MN__TASK_STATUS__STATE__STOPPED && !worker->is_dead)
        mn_node_note_stopping(worker, attempt->info->id);
    reserve(attempt, rank, -1);
    unlist(attempt, rank);
    free(attempt->slots[rank].failure.how);
    free(attempt->slots[rank].failure.cause);
    attempt->slots[rank] = (struct mn_slot){0};
}

void mn_attempt_close(struct mn_attempt *attempt) {
    MN_EACH_SLOT (slot, attempt) assert(!slot->worker);
    while (attempt->slot_count) free(attempt->addresses[--attempt->slot_count]);
    while (attempt->offer_count) mn_message_free(attempt->offers[--attempt->offer_count]);
    free(attempt->slots);
    free(attempt->addresses);
    free(attempt->filled);
    free(attempt->offers);
    free(attempt->mismatch);
    attempt->slots = NULL, attempt->addresses = NULL, attempt->filled = NULL;
    attempt->offers = NULL, attempt->mismatch = NULL;
    attempt->passed_barriers = attempt->main_rank = attempt->worker_ranks = attempt->address_count =
        0;
    attempt->info->is_dirty = true;
}

uint64_t mn_attempt_first_after_shrinking(const struct mn_attempt *attempt) {
    bool has_shrunk = false;
    for (size_t i = 0; i < attempt->task_count; i++) {
        const Mn__TaskStatus *task = attempt->tasks[i];
        if (task->attempt != attempt->number) continue;
        if (task->state == MN__TASK_STATUS__STATE__SUCCEEDED) return has_shrunk ? task->task : 0;
        has_shrunk |= task->reason && strcmp(task->reason, MN_GAVE_WAY) == 0;
    }
    return 0;
}

static void order_workers(struct mn_attempt *attempt) {
    attempt->info->is_dirty = true;
    MN_EACH_SLOT (slot, attempt)
        if (slot->worker) slot->worker->needs_orders = true;
}

void mn_attempt_update_progress(struct mn_attempt *attempt) {
    if (!attempt->has_new_progress) return;
    attempt->has_new_progress = false;
    float sum = 0, count = 0;
    MN_EACH_SLOT (slot, attempt) {
        if (!slot->has_exited && !(slot->status && slot->status->has_progress)) continue;
        sum += slot->has_exited ? 1 : slot->status->progress;
        count++;
    }
    if (count == 0) return;
    attempt->has_progress = true;
    attempt->progress = sum / count;
}

/* A report has the task's whole state, and the roster has dropped any that is not the newest. So
 * the next makes up for a lost one, and the spec and addresses are sent until one confirms them. */
void mn_attempt_hear_worker(struct mn_attempt *attempt, uint32_t rank, const Mn__TaskState *state) {
    struct mn_slot *slot = &attempt->slots[rank];
    slot->order.spec = NULL;
    slot->knows_addresses = state->knows_addresses;
    if (state->save_failure && state->saves > MN_MAX(slot->saves, attempt->saves.done))
        mn_attempt_fail_save(attempt,
                             mn_format("task %" PRIu32 ": %.800s", rank, state->save_failure));
    slot->saves = state->saves;
    slot->status->state = MN__TASK_STATUS__STATE__RUNNING;
    if (state->has_progress && state->progress >= 0 && state->progress <= 1) {
        slot->status->has_progress = true;
        slot->status->progress = state->progress;
        attempt->has_new_progress = true;
    }
    if (!state->address || !attempt->info->current.framework || attempt->addresses[rank]) return;
    attempt->addresses[rank] = mn_format("%.300s", state->address);
    if (++attempt->address_count >= attempt->slot_count) order_workers(attempt);
}

Mn__TaskOrder *mn_attempt_order(struct mn_placed_task task) {
    const struct mn_attempt *attempt = task.attempt;
    struct mn_slot *slot = &attempt->slots[task.rank];
    bool tells = attempt->address_count == attempt->slot_count && !slot->knows_addresses;
    slot->order.addresses = attempt->addresses;
    slot->order.n_addresses = tells ? attempt->slot_count : 0;
    slot->order.saves = attempt->saves.ordered;
    return &slot->order;
}

void mn_attempt_order_saves(struct mn_attempt *attempt, uint32_t saves) {
    attempt->saves.ordered = MN_MAX(attempt->saves.ordered, saves);
    order_workers(attempt);
}

void mn_attempt_fail_save(struct mn_attempt *attempt, char *cause) {
    mn_replace_text(&attempt->saves.pending_failure, cause);
}

/* Forgets the offers for barriers below `barrier`, and that of `replaced`'s rank and barrier. */
static void drop_offers(struct mn_attempt *attempt, uint64_t barrier, const Mn__Offer *replaced) {
    size_t kept = 0;
    for (size_t i = 0; i < attempt->offer_count; i++) {
        Mn__Offer *offer = attempt->offers[i];
        bool is_replaced = replaced && offer->rank == replaced->rank;
        if (offer->barrier < barrier || (is_replaced && offer->barrier > attempt->passed_barriers))
            mn_message_free(offer);
        else
            attempt->offers[kept++] = offer;
    }
    attempt->offer_count = kept;
}

/* A task repeats its offer until it has the others'. A repeat replaces the first, and one for a
 * barrier that has been passed is ignored, so all tasks get the same set. */
int mn_attempt_hear_offer(struct mn_attempt *attempt, uint32_t rank, const Mn__Offer *offer,
                          struct mn_error *err) {
    struct mn_slot *slot = &attempt->slots[rank];
    slot->awaits_offers &= offer != NULL;
    if (!offer || offer->barrier <= attempt->passed_barriers) return MN_OK;
    if (offer->rank != rank || offer->data.len > MONSOON_GATHER_BYTES / attempt->worker_ranks)
        return mn_fail(err, MN_EINVAL, "a task brought too much to a barrier, or for another rank");
    drop_offers(attempt, 0, offer);
    MN_APPEND(attempt->offers, attempt->offer_count, mn_message_copy(offer));
    slot->awaits_offers = true;
    return MN_OK;
}

/* A barrier waits for tasks that are still starting, but not for a replacement that is behind. So
 * all who were at one have its offers before the next can be passed. */
bool mn_attempt_pass_barrier(struct mn_attempt *attempt) {
    uint64_t lowest = UINT64_MAX;
    MN_EACH_WORKER_SLOT (slot, attempt) {
        if (slot->reached_barriers > attempt->passed_barriers)
            lowest = MN_MIN(lowest, slot->reached_barriers);
        else if (slot->worker && !slot->has_left &&
                 (!slot->peer || slot->reached_barriers == attempt->passed_barriers))
            return false;
    }
    if (lowest == UINT64_MAX) return false;
    attempt->passed_barriers = lowest;
    attempt->main_rank = 0;
    while (attempt->slots[attempt->main_rank].reached_barriers != lowest) attempt->main_rank++;
    drop_offers(attempt, lowest, NULL);
    return true;
}
