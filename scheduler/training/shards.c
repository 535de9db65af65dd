/* A job's servers: the first placement, failover, rollback, and moves towards balance. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "scheduler/jobs/job_parts.h"

enum {
    /* How many timeouts a rollback waits for the latest checkpoint before it takes an older one. */
    PATIENCE_TIMEOUTS = 10,
    REFUSAL_PAUSE_MS = 30000,
};

void mn_shards_publish(struct mn_job *job, struct mn_holder *holders, uint64_t generation,
                       uint64_t era, uint64_t term) {
    Mn__ShardMap header = {
        MN_MESSAGE(shard_map),         .generation = generation,
        .era = era ? era : generation, .term = term ? term : generation,
        .policy = &job->policy,        .allow_shared_memory = job->spec->allow_shared_memory};
    header.is_rebuildable = mn_job_is_rebuildable(job);
    mn_checkpoints_abandon(job);
    mn_shard_map_free(job->map);
    job->map = mn_shard_map_new(&header, holders, job->layout->chunk_count);
    mn_memory_book(job);
    job->shard_spec.model = job->layout->model;
    job->shard_spec.map = &job->map->message;
    job->balanced_version = UINT64_MAX;
    job->is_dirty = true;
}

static uint64_t next_generation(const struct mn_job *job) {
    return job->map ? job->map->message.generation + 1 : 1;
}

static struct mn_holder *copy_holders(const struct mn_job *job) {
    return mn_copy_bytes(job->map->holders, job->map->message.n_holders * sizeof(struct mn_holder));
}

void mn_shards_renew(struct mn_job *job) {
    mn_shards_publish(job, copy_holders(job), next_generation(job), job->map->message.era,
                      job->map->message.term);
}

/* Takes over the holders. Returns `has_changed`. */
static bool publish_if(struct mn_job *job, bool has_changed, struct mn_holder *holders) {
    if (has_changed)
        mn_shards_publish(job, holders, next_generation(job), job->map->message.era,
                          job->map->message.term);
    else
        free(holders);
    return has_changed;
}

static struct mn_placement_goal choose_goal(const struct mn_job *job,
                                            const struct mn_roster *roster) {
    struct mn_placement_goal goal = {.replicas = job->spec->replicas,
                                     .generation = next_generation(job)};
    mn_memory_choose_servers(job, roster, job->lost_since_ms != MN_NEVER, &goal);
    return goal;
}

/* Differs if the checkpoint does, or the servers that it comes from, whose ids are random. */
static uint64_t digest_of(const Mn__Restore *restore) {
    uint64_t digest = restore->checkpoint->id;
    for (size_t i = 0; i < restore->n_sources; i++) digest += restore->sources[i]->server->node;
    return digest;
}

/* It may have been the only place with the steps of tasks that have gone. */
static void give_up_checkpoint(struct mn_job *job, uint64_t id) {
    mn_checkpoints_forget(job, id);
    if (!mn_job_is_rebuildable(job)) return;
    job->custody.unsaved = MN_MAX(job->custody.unsaved, MN_OF_LOST_TASK);
    job->custody.is_in_snapshot = false;
    for (uint32_t rank = 0; rank < job->worker_ranks; rank++)
        if (job->seats[rank].has_exited || job->seats[rank].custody.is_saved)
            job->custody.unsaved = MN_OF_EXITED_TASK;
}

/* Returns false if the job has to wait. With no checkpoint at all, it starts from the beginning. */
static bool choose_restore(struct mn_job *job, const struct mn_job_context *context,
                           Mn__Restore **restore) {
    const struct mn_checkpoints *checkpoints = &job->checkpoints;
    bool is_patient =
        job->lost_since_ms > context->now_ms - PATIENCE_TIMEOUTS * context->timeout_ms;
    *restore = NULL;
    for (size_t i = checkpoints->kept_count; i-- > 0;) {
        *restore = mn_manifest_locate(checkpoints->kept[i], job->id, context->roster);
        if (!*restore && !is_patient) continue;
        if (!*restore || digest_of(*restore) != checkpoints->damaged_digest) break;
        /* These files are damaged, but a sound copy may be on a server that has yet to return. */
        bool has_other_files = (*restore)->n_sources < mn_manifest_files(checkpoints->kept[i]);
        mn_message_free(*restore);
        *restore = NULL;
        if (has_other_files && is_patient) break;
        if (checkpoints->kept[i]->has_job) {
            mn_job_fail(job, context, "the checkpoint to go on from is damaged");
            return false;
        }
        give_up_checkpoint(job, checkpoints->kept[i]->id);
    }
    if (*restore || checkpoints->kept_count == 0) return true;
    snprintf(job->reason, sizeof job->reason,
             "%swaiting for a server whose --state holds the checkpoint of iteration %" PRIu64,
             job->map ? "a shard was lost; " : "",
             mn_checkpoint_shown_iteration(mn_checkpoints_newest(checkpoints)));
    return false;
}

/* Dense chunks and row chunks differ in size, so each kind is balanced by itself. */
static bool improve(const struct mn_layout *layout, struct mn_holder *holders,
                    const struct mn_placement_goal *goal) {
    uint32_t dense = layout->dense_chunk_count;
    bool has_changed = mn_placement_improve(holders, dense, goal);
    return mn_placement_improve(holders + (size_t)dense * MN_PLACES, layout->chunk_count - dense,
                                goal) ||
           has_changed;
}

static void deal(const struct mn_layout *layout, struct mn_holder *holders,
                 const struct mn_placement_goal *goal) {
    uint32_t dense = layout->dense_chunk_count;
    mn_placement_deal(holders, dense, goal);
    mn_placement_deal(holders + (size_t)dense * MN_PLACES, layout->chunk_count - dense, goal);
}

static void begin_era(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_placement_goal goal = choose_goal(job, context->roster);
    Mn__Restore *restore;
    if (goal.server_count == 0) snprintf(job->reason, sizeof job->reason, "waiting for a server");
    if (goal.server_count == 0 || !choose_restore(job, context, &restore)) {
        free(goal.servers);
        return;
    }
    const Mn__Checkpoint *checkpoint = restore ? restore->checkpoint : NULL;
    while (checkpoint && mn_checkpoints_newest(&job->checkpoints)->id != checkpoint->id)
        give_up_checkpoint(job, mn_checkpoints_newest(&job->checkpoints)->id);
    uint64_t term = mn_recovery_plan_era(job, checkpoint, context);

    struct mn_holder *holders =
        mn_alloc((size_t)job->layout->chunk_count * MN_PLACES, sizeof *holders);
    deal(job->layout, holders, &goal);
    free(goal.servers);
    mn_shards_publish(job, holders, goal.generation, 0, term);
    mn_message_free(job->shard_spec.restore);
    job->shard_spec.restore = restore;
    job->must_roll_back = false;
    job->lost_since_ms = MN_NEVER;
    context->roster->version++;
    mn_recovery_begin_era(job, checkpoint, context);
}

static bool has_lost_a_source(const struct mn_job *job, const struct mn_roster *roster) {
    const Mn__Restore *restore = job->shard_spec.restore;
    for (size_t i = 0; restore && i < restore->n_sources; i++) {
        const struct mn_node *source = mn_roster_find(roster, restore->sources[i]->server->node);
        if (!source || source->is_dead) return true;
    }
    return false;
}

static const struct mn_node *dead_member(const struct mn_shard_map *map) {
    for (size_t i = 0; i < map->message.n_servers; i++)
        if (map->members[i].server->is_dead) return map->members[i].server;
    return NULL;
}

static void move_towards_balance(struct mn_job *job, const struct mn_job_context *context) {
    if (job->balanced_version == context->roster->version || context->now_ms < job->move_again_ms ||
        job->checkpoints.stage != MN_IDLE || !job->ledger || !mn_shard_map_is_synced(job->map))
        return;
    struct mn_placement_goal goal = choose_goal(job, context->roster);
    struct mn_holder *holders = copy_holders(job);
    if (!publish_if(job, improve(job->layout, holders, &goal), holders))
        job->balanced_version = context->roster->version;
    free(goal.servers);
}

void mn_shards_supervise(struct mn_job *job, const struct mn_job_context *context) {
    uint32_t chunks = job->layout->chunk_count;
    const struct mn_node *dead = job->map ? dead_member(job->map) : NULL;
    job->must_roll_back |= has_lost_a_source(job, context->roster);
    /* Until a new era begins the map stands, so a server that comes back in time has lost nothing.
     */
    if (!job->map || job->must_roll_back ||
        (dead && mn_placement_copies(job->map->holders, chunks) == 0)) {
        job->lost_since_ms = MN_MIN(job->lost_since_ms, context->now_ms);
        if (mn_memory_admit(job, context)) begin_era(job, context);
        return;
    }
    job->lost_since_ms = MN_NEVER;
    if (dead) {
        mn_job_note(job, context, "Lost %s; its replicas carry on", dead->name);
        struct mn_holder *holders = copy_holders(job);
        publish_if(job, mn_placement_fail_over(holders, chunks, false), holders);
    } else {
        move_towards_balance(job, context);
    }
}

bool mn_shards_are_moving(const struct mn_job *job) {
    return job->map->message.generation > job->map->message.era && job->milestones.is_loaded &&
           !job->shard_spec.restore &&
           mn_placement_copies(job->map->holders, job->layout->chunk_count) > 0;
}

static void hear_refusal(struct mn_job *job, const struct mn_node *server,
                         const Mn__ShardState *state, const struct mn_job_context *context) {
    const char *reason = state->refusal ? state->refusal : state->overflow;
    struct mn_holder *holders = copy_holders(job);
    uint32_t chunks = job->layout->chunk_count;
    bool is_move = mn_shards_are_moving(job) || (!state->refusal && job->milestones.is_loaded &&
                                                 mn_placement_copies(holders, chunks) > 0);
    if (!publish_if(job, is_move && mn_placement_fail_over(holders, chunks, true), holders)) {
        mn_job_fail(job, context, "%s: %s", server->name, reason);
        return;
    }
    mn_job_note(job, context, "Shards stay where they are, because of %s: %s", server->name,
                reason);
    job->move_again_ms = context->now_ms + REFUSAL_PAUSE_MS;
}

static void hear_damage(struct mn_job *job, const char *reason,
                        const struct mn_job_context *context) {
    const Mn__Restore *restore = job->shard_spec.restore;
    if (!restore || job->must_roll_back) return;
    mn_job_note(job, context, "The checkpoint of iteration %" PRIu64 " cannot be restored: %s",
                restore->checkpoint->iteration, reason);
    job->checkpoints.damaged_digest = digest_of(restore);
    job->must_roll_back = true;
}

static void hear_progress(struct mn_job *job, struct mn_member *member,
                          const Mn__ShardState *state) {
    struct mn_shard_map *map = job->map;
    bool was_ready = mn_shard_map_is_ready(map);
    bool was_synced = mn_shard_map_is_synced(map);
    member->has_adopted = true;
    member->is_ready = state->is_ready;
    member->is_synced = state->is_synced;
    if (state->survey && !member->survey) member->survey = mn_message_copy(state->survey);
    if (state->snapshot_versions && !member->snapshot && state->snapshot == job->checkpoints.id)
        member->snapshot = mn_message_copy(state->snapshot_versions);
    if (!mn_shard_map_is_ready(map)) return;

    for (size_t i = 0; !was_ready && i < map->message.n_servers; i++)
        map->members[i].server->needs_orders = true;
    job->is_dirty |= job->shard_spec.restore != NULL;
    mn_message_free(job->shard_spec.restore);
    job->shard_spec.restore = NULL;
    if (!was_synced && mn_shard_map_is_synced(map)) {
        for (size_t i = 0; i < map->message.n_holders; i++) {
            job->is_dirty |= map->holders[i].server && !map->holders[i].is_complete;
            map->holders[i].is_complete = map->holders[i].server != NULL;
        }
    }
    job->has_news_for_tasks |= !was_ready;
}

void mn_job_hear_server(struct mn_job *job, const struct mn_node *server,
                        const struct mn_job_context *context) {
    struct mn_member *member =
        job->map && !job->must_roll_back ? mn_shard_map_member(job->map, server) : NULL;
    for (size_t i = 0; member && i < server->report->n_shards; i++) {
        const Mn__ShardState *state = server->report->shards[i];
        if (state->job != job->id || state->generation != job->map->message.generation) continue;
        mn_memory_hear(job, member, state);
        if (state->has_needed_bytes && !mn_shards_are_moving(job))
            job->must_roll_back = true;
        else if (state->failure)
            mn_job_fail(job, context, "%s: %s", server->name, state->failure);
        else if (state->refusal || state->overflow)
            hear_refusal(job, server, state, context);
        else if (state->damage)
            hear_damage(job, state->damage, context);
        else
            hear_progress(job, member, state);
        return;
    }
}

void mn_job_order_server(struct mn_job *job, const struct mn_node *server,
                         Mn__ServerOrders *orders) {
    mn_checkpoints_order_server(job, server, orders);
    struct mn_member *member =
        job->map && !job->must_roll_back ? mn_shard_map_member(job->map, server) : NULL;
    if (!member) return;
    member->order = (Mn__ShardOrder){MN_MESSAGE(shard_order),
                                     .job = job->id,
                                     .generation = job->map->message.generation,
                                     .spec = member->has_adopted ? NULL : &job->shard_spec,
                                     .is_active = mn_shard_map_is_ready(job->map),
                                     .wants_survey = job->recovery.stage == MN_SURVEYING};
    mn_checkpoints_order_member(job, member);
    MN_APPEND(orders->shards, orders->n_shards, &member->order);
}
