#include "scheduler/queue/shrinking.h"

#include <stdlib.h>

#include "lib/base/memory.h"
#include "scheduler/jobs/job_parts.h"

struct offer {
    struct mn_job *job;
    uint32_t rank;
    struct mn_room *room;
};

/* Shares count only if the loser stays at or above the winner, so that nothing is traded back. */
static bool must_yield(const struct mn_shrinking *shrinking, const struct mn_demands *demands,
                       const struct mn_job *job, const struct offer *offers, size_t offer_count) {
    const struct mn_job *claimant = shrinking->claimant;
    bool is_growth = shrinking->claim == MN_CLAIM_GROWTH;
    bool is_lower = job->spec->priority < claimant->spec->priority;
    if (is_growth && !mn_job_is_elastic(job)) return false;
    if (shrinking->claim == MN_CLAIM_OVERDUE || (is_lower && !is_growth)) return true;
    if (job->queue == claimant->queue) return is_lower;

    struct mn_amount theirs = job->queue->reserved, ours = claimant->queue->reserved;
    mn_amount_add(&theirs, -1, mn_seats_size(job, 0));
    for (size_t i = 0; i < offer_count; i++)
        if (offers[i].job->queue == job->queue)
            mn_amount_add(&theirs, -1, mn_seats_size(offers[i].job, 0));
    for (size_t i = 0; i < demands->count; i++)
        mn_amount_add(&ours, demands->kinds[i].count, demands->kinds[i].size);
    /* A queue that holds nothing gets its first job whatever the shares. */
    return (!is_growth && claimant->queue->reserved.of[MN_SLOTS] == 0) ||
           mn_amount_part(theirs, shrinking->whole) / job->queue->share >=
               mn_amount_part(ours, shrinking->whole) / claimant->queue->share;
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

static void take_needed(struct offer *offers, size_t count, const struct mn_job *claimant,
                        const struct mn_job_context *context) {
    for (size_t i = count; i-- > 0;) {
        struct offer *offer = &offers[i];
        struct mn_amount size = mn_seats_size(offer->job, 0);
        if (mn_amount_fits(offer->room->left, size))
            mn_amount_add(&offer->room->left, -1, size);
        else
            mn_seats_yield(offer->job, offer->rank, context);
    }
    for (size_t i = 0; i < count; i++) mn_seats_close_ranks(offers[i].job, claimant->id, context);
}

struct mn_node **mn_shrink_for(const struct mn_shrinking *shrinking, struct mn_rooms *rooms,
                               const struct mn_demands *demands,
                               const struct mn_job_context *context) {
    struct offer *offers = NULL;
    size_t count = 0;
    struct mn_node **workers = NULL;
    for (size_t i = shrinking->running_count; !workers && i-- > 0;) {
        struct mn_job *job = shrinking->running[i];
        uint32_t surplus = job == shrinking->claimant ? 0 : mn_seats_surplus(job);
        for (uint32_t rank = job->worker_ranks; !workers && surplus > 0 && rank-- > 0;) {
            if (!must_yield(shrinking, demands, job, offers, count)) break;
            struct mn_room *room = useful_room(rooms, job->seats[rank].worker, demands);
            if (!room) continue;
            MN_APPEND(offers, count, (struct offer){job, rank, room});
            mn_amount_add(&room->left, 1, mn_seats_size(job, 0));
            surplus--;
            workers = mn_rooms_pack(rooms, demands);
        }
    }
    if (workers) take_needed(offers, count, shrinking->claimant, context);
    free(offers);
    return workers;
}
