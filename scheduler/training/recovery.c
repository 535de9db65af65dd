#include "scheduler/training/recovery.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/base/text.h"
#include "lib/model/chunk_version.h"
#include "scheduler/training/inheritance.h"

enum {
    /* How many timeouts a rollback waits for the latest checkpoint before it takes an older one. */
    PATIENCE_TIMEOUTS = 10,
    REFUSAL_PAUSE_MS = 30000,
};

static const struct mn_setback no_setback = {MN_NO_SETBACK, NULL};

/* The one place where the health changes. From MN_ERA_BLOCKED only a new era leads to MN_WHOLE. A
 * job that is being loaded or released is in MN_UNPLACED, and may take any. */
static void set_health(struct mn_recovery *recovery, enum mn_health health) {
    static const unsigned successors[] = {[MN_ERA_DUE] = 1 << MN_ERA_BLOCKED,
                                          [MN_ERA_BLOCKED] = 1 << MN_WHOLE,
                                          [MN_WHOLE] = 1 << MN_MISSING | 1 << MN_ERA_DUE,
                                          [MN_MISSING] = 1 << MN_WHOLE | 1 << MN_ERA_BLOCKED};
    assert(health == recovery->health || successors[recovery->health] & 1u << health ||
           recovery->training->stage == MN_UNPLACED);
    assert(recovery->training->map || health == MN_ERA_DUE || health == MN_ERA_BLOCKED);
    recovery->health = health;
}

static bool is_waiting(const struct mn_recovery *recovery) {
    return recovery->health == MN_ERA_BLOCKED || recovery->health == MN_MISSING;
}

void mn_recovery_give_up_era(struct mn_recovery *recovery) {
    set_health(recovery, is_waiting(recovery) ? MN_ERA_BLOCKED : MN_ERA_DUE);
}

static uint64_t next_generation(const struct mn_training *training) {
    return training->map ? training->map->message.generation + 1 : 1;
}

/* Makes the next generation, and takes over the holders. An `era` or `term` of 0 means that this
 * generation begins one. */
static void publish(struct mn_recovery *recovery, struct mn_holder *holders, uint64_t generation,
                    uint64_t era, uint64_t term) {
    struct mn_training *training = recovery->training;
    assert(!training->map || generation == next_generation(training));
    Mn__ShardMap header = {MN_MESSAGE(shard_map), .generation = generation,
                           .policy = &training->policy};
    header.era = era ? era : generation;
    header.term = term ? term : generation;
    header.allow_shared_memory = training->info->spec->allow_shared_memory;
    header.has_is_rebuildable = header.is_rebuildable = mn_is_rebuildable(training);
    mn_checkpoints_abandon(recovery->checkpoints);
    mn_shard_map_free(training->map);
    training->map = mn_shard_map_new(&header, holders, training->layout->chunk_count);
    mn_memory_book(&recovery->memory);
    recovery->shard_spec.model = training->layout->model;
    recovery->shard_spec.map = &training->map->message;
    recovery->balanced_version = UINT64_MAX;
    training->info->is_dirty = true;
}

static struct mn_holder *copy_holders(const struct mn_shard_map *map) {
    return mn_copy_bytes(map->holders, map->message.n_holders * sizeof *map->holders);
}

/* In the same era and term. Takes over the holders, and returns `has_changed`. */
static bool publish_if(struct mn_recovery *recovery, bool has_changed, struct mn_holder *holders) {
    const Mn__ShardMap *map = &recovery->training->map->message;
    if (has_changed)
        publish(recovery, holders, map->generation + 1, map->era, map->term);
    else
        free(holders);
    return has_changed;
}

/* Enters a stage in a new generation with the same holders. Servers then refuse whatever was sent
 * with the old map, however late it comes. */
static void fence_and_enter(struct mn_recovery *recovery, enum mn_stage stage) {
    publish_if(recovery, true, copy_holders(recovery->training->map));
    mn_training_enter(recovery->training, stage, NULL);
}

/* Whether the loss of this task leaves only the servers knowing how far it came. In async mode it
 * had not reported its latest pushes. In sync mode its tickets are no-ops, so with nobody else left
 * each would be a round with no step in it. And in either, it may have left a push staged. */
static bool needs_survey(const struct mn_training *training, const struct mn_slot *slot) {
    if (training->stage != MN_TRAINING || !mn_is_rebuildable(training)) return false;
    MN_EACH_WORKER_SLOT (other, training->attempt)
        if (training->policy.is_sync && !training->policy.stages_pushes && other != slot &&
            other->is_ready && !other->has_left)
            return false;
    return slot->is_ready && !slot->has_left;
}

/* The task may still run, and push. That is safe: a chunk takes each ticket once, whoever sends it,
 * and the task's reports find no slot. */
void mn_recovery_drop_task(struct mn_recovery *recovery, uint32_t rank, Mn__TaskStatus__State state,
                           const char *reason, uint64_t time_ms) {
    struct mn_training *training = recovery->training;
    const struct mn_slot *slot = &training->attempt->slots[rank];
    mn_unsaved_drop_task(&recovery->checkpoints->unsaved, training, slot,
                         state == MN__TASK_STATUS__STATE__SUCCEEDED);
    recovery->wants_survey |= needs_survey(training, slot);
    mn_stored_model_drop_task(&recovery->checkpoints->stored_model, slot);
    mn_attempt_vacate(training->attempt, rank, state, reason, time_ms);
    if (training->stage == MN_TRAINING && rank < training->attempt->worker_ranks)
        mn_ledger_vacate(training->ledger, rank);
}

void mn_recovery_cut_off_task(struct mn_recovery *recovery) {
    const struct mn_training *training = recovery->training;
    recovery->wants_survey |= training->stage == MN_TRAINING && training->policy.stages_pushes;
}

static void forget_settlement(struct mn_recovery *recovery) {
    mn_message_free(recovery->settlement);
    recovery->settlement = NULL;
}

static void stop_task(struct mn_recovery *recovery, const struct mn_slot *slot, uint64_t time_ms) {
    mn_recovery_drop_task(recovery, slot->order.rank, MN__TASK_STATUS__STATE__STOPPED, NULL,
                          time_ms);
}

void mn_recovery_drop_tasks(struct mn_recovery *recovery, uint64_t time_ms) {
    MN_EACH_SLOT (slot, recovery->training->attempt)
        if (slot->worker) stop_task(recovery, slot, time_ms);
    mn_attempt_close(recovery->training->attempt);
}

/* The job then runs as if for the first time, which is right whatever its tasks have done. */
static void start_all_again(struct mn_recovery *recovery, const struct mn_job_context *context) {
    mn_job_note(recovery->training->info, context,
                "No checkpoint holds the first weights and what was stored with them, so all tasks "
                "start again");
    mn_recovery_drop_tasks(recovery, context->time_ms);
    recovery->training->milestones.is_loaded = false;
    recovery->training->awaits_first_checkpoint = true;
}

/* A store that was under way when the shard was lost may be reported only now. */
bool mn_recovery_check_task(struct mn_recovery *recovery, const struct mn_slot *slot,
                            const struct mn_job_context *context) {
    struct mn_checkpoints *checkpoints = recovery->checkpoints;
    if (recovery->training->info->current.is_builtin || slot->steps.report.changes == 0 ||
        slot->steps.report.first_era >= recovery->loaded_era)
        return false;
    start_all_again(recovery, context);
    while (checkpoints->kept_count) mn_checkpoints_forget(checkpoints, checkpoints->kept[0]->id);
    mn_recovery_give_up_era(recovery);
    return true;
}

static uint64_t round_tickets(const struct mn_training *training) {
    return training->policy.is_sync ? training->policy.workers : 1;
}

/* A new ledger knows nothing of the old one's leases. It belongs to a new term, and results from
 * before that are not counted, so each ticket that the chunks may lack is leased again. */
static void begin_training(struct mn_recovery *recovery, struct mn_version_bounds bounds,
                           const Mn__ChunkVersions *survey, const struct mn_job_context *context) {
    struct mn_training *training = recovery->training;
    struct mn_job_info *info = training->info;
    assert(training->map->message.term == training->map->message.generation);
    assert(recovery->checkpoints->phase == MN_IDLE);
    struct mn_ledger *ledger = mn_ledger_new(&(struct mn_ledger_config){
        .model = training->layout->model,
        .policy = &training->policy,
        .milestones = &training->milestones,
        .tickets = {MN_MESSAGE(ticket_range), .all_taken_below = bounds.all_taken_below,
                    .none_taken_from = bounds.none_taken_from},
        /* With local steps, each has first to say which tickets it has stepped. */
        .awaited_ranks = training->milestones.is_loaded && !training->layout->model->has_rounds
                             ? 1
                             : mn_attempt_workers(training->attempt),
        .loads_on_first_rank = !info->current.is_builtin,
        .survey = survey,
        .defers_finish = !info->current.is_builtin || !info->spec->discards_model});
    mn_training_enter(training, MN_TRAINING, ledger);
    if (info->was_stopped) mn_ledger_stop(ledger);
    training->iteration = mn_ledger_iteration(ledger);
    training->earlier_elapsed_ms = training->totals.elapsed_ms;
    if (mn_has_own_data(training)) training->totals.tickets = bounds.least_pushes;

    uint64_t each = round_tickets(training), end = mn_round_up(bounds.none_taken_from, each);
    uint64_t rounds = training->policy.is_sync ? end / each : 0;
    recovery->checkpoints->unsaved.below = rounds;
    MN_EACH_WORKER_SLOT (slot, training->attempt) slot->steps.finished_below = rounds;
    recovery->is_rebuild = false;
    recovery->is_count_sure = true;
    forget_settlement(recovery);
    mn_training_pause(training, training->awaits_first_checkpoint ? ++*context->serial : 0);
    info->is_dirty = training->has_news_for_tasks = true;
}

/* Differs if the checkpoint does, or the servers that it comes from, whose ids are random. */
static uint64_t digest_of(const Mn__Restore *restore) {
    uint64_t digest = restore->checkpoint->id;
    for (size_t i = 0; i < restore->n_sources; i++) digest += restore->sources[i]->server->node;
    return digest;
}

/* It may have been the only place with the steps of tasks that have gone. */
static void give_up_checkpoint(struct mn_checkpoints *checkpoints, uint64_t id) {
    struct mn_unsaved *unsaved = &checkpoints->unsaved;
    mn_checkpoints_forget(checkpoints, id);
    if (!mn_is_rebuildable(checkpoints->training)) return;
    unsaved->steps = MN_MAX(unsaved->steps, MN_OF_LOST_TASK);
    unsaved->is_in_snapshot = false;
    MN_EACH_WORKER_SLOT (slot, checkpoints->training->attempt)
        if (slot->has_exited || slot->steps.is_saved) unsaved->steps = MN_OF_EXITED_TASK;
}

/* Finds the checkpoint to restore, and gives up all that are newer. `*restore` stays NULL if there
 * is none, or the job has to wait for one. Returns false if an inherited one is damaged. */
static bool choose_restore(struct mn_recovery *recovery, const struct mn_job_context *context,
                           Mn__Restore **restore) {
    struct mn_checkpoints *checkpoints = recovery->checkpoints;
    bool is_patient =
        recovery->waiting_since_ms > context->now_ms - PATIENCE_TIMEOUTS * context->timeout_ms;
    for (size_t i = checkpoints->kept_count; i-- > 0;) {
        Mn__Checkpoint *checkpoint = checkpoints->kept[i];
        *restore = mn_manifest_locate(checkpoint, recovery->training->layout->model,
                                      recovery->training->info->id, context->roster);
        if (!*restore && !is_patient) continue;
        if (!*restore || digest_of(*restore) != recovery->damaged_digest) break;
        /* These files are damaged, but a sound copy may be on a server that has yet to return. */
        bool has_other_files = (*restore)->n_sources < mn_manifest_files(checkpoint);
        mn_message_free(*restore);
        *restore = NULL;
        if (has_other_files && is_patient) break;
        if (checkpoint->has_job) return false;
        give_up_checkpoint(checkpoints, checkpoint->id);
    }
    while (*restore && mn_checkpoints_newest(checkpoints)->id != (*restore)->checkpoint->id)
        give_up_checkpoint(checkpoints, mn_checkpoints_newest(checkpoints)->id);
    if (checkpoints->kept_count > 0 || !checkpoints->inheritance) return true;
    *restore = mn_inheritance_locate(checkpoints->inheritance, context->roster);
    if (!*restore || digest_of(*restore) != recovery->damaged_digest) return true;
    mn_message_free(*restore);
    *restore = NULL;
    return false;
}

/* Without a checkpoint, `iteration` is the first. */
static void note_rollback(struct mn_recovery *recovery, bool has_checkpoint, uint64_t iteration,
                          const struct mn_job_context *context) {
    struct mn_training *training = recovery->training;
    uint64_t redone = training->iteration - MN_MIN(iteration, training->iteration);
    mn_job_note(training->info, context,
                "A shard was lost: rolling back to %s %" PRIu64 ", which redoes %" PRIu64
                " iterations%s",
                has_checkpoint ? "the checkpoint of iteration" : "the start at iteration",
                iteration, redone,
                training->layout->model->has_rounds
                    ? ", and any later local steps that were not yet counted"
                    : "");
    training->redone_iterations += redone;
    /* Our own tasks read the first weights from their files. A user's has them only until it
     * trains. */
    if (!has_checkpoint && !training->info->current.is_builtin &&
        !training->awaits_first_checkpoint)
        start_all_again(recovery, context);
}

/* Places the model afresh, from `restore`, which it takes over, or with NULL from the start.
 * Servers drop all of an earlier era. A rebuild keeps the term, since the tasks' work is not lost.
 */
static void begin_era(struct mn_recovery *recovery, const struct mn_placement_goal *goal,
                      Mn__Restore *restore, const struct mn_job_context *context) {
    struct mn_training *training = recovery->training;
    Mn__Milestones *milestones = &training->milestones;
    const struct mn_layout *layout = training->layout;
    const Mn__Checkpoint *checkpoint = restore && !restore->tables_of ? restore->checkpoint : NULL;
    uint64_t iteration = checkpoint ? checkpoint->iteration : training->first_iteration;
    bool is_first = training->stage == MN_UNPLACED;
    bool is_rebuild = mn_is_rebuildable(training) && !milestones->is_finished &&
                      (checkpoint || (milestones->is_loaded && !training->awaits_first_checkpoint));
    if (!is_first && !is_rebuild) note_rollback(recovery, checkpoint != NULL, iteration, context);

    struct mn_holder *holders = mn_alloc((size_t)layout->chunk_count * MN_PLACES, sizeof *holders);
    /* Dense chunks and row chunks differ in size, so each kind is balanced by itself. */
    uint32_t dense = layout->dense_chunk_count;
    mn_placement_spread(holders, dense, goal);
    mn_placement_spread(holders + (size_t)dense * MN_PLACES, layout->chunk_count - dense, goal);
    publish(recovery, holders, goal->generation, 0,
            is_rebuild && !is_first ? training->map->message.term : 0);
    mn_message_free(recovery->shard_spec.restore);
    recovery->shard_spec.restore = restore;
    forget_settlement(recovery);
    set_health(recovery, MN_WHOLE);
    context->roster->version++;

    uint64_t each = round_tickets(training), ticket = iteration * each;
    struct mn_version_bounds bounds = {.all_taken_below = ticket, .none_taken_from = ticket};
    bounds.least_pushes = ticket - training->first_iteration * each;
    if (checkpoint && checkpoint->versions) bounds = mn_chunk_versions_bounds(checkpoint->versions);
    if (!milestones->is_finished)
        mn_milestones_rewind(milestones, layout->model, bounds.all_taken_below / each,
                             checkpoint || is_rebuild);
    training->awaits_first_checkpoint =
        !milestones->is_loaded && !training->info->current.is_builtin;
    if (!milestones->is_loaded) {
        recovery->loaded_era = training->map->message.era;
        recovery->checkpoints->unsaved = (struct mn_unsaved){0};
    }
    if (!is_rebuild) {
        mn_stored_model_rewind(&recovery->checkpoints->stored_model, checkpoint);
        begin_training(recovery, bounds, checkpoint ? checkpoint->versions : NULL, context);
        return;
    }
    mn_training_enter(training, MN_REBUILDING, NULL);
    recovery->is_rebuild = true;
    recovery->base = (Mn__CheckpointMark){
        MN_MESSAGE(checkpoint_mark), .id = checkpoint ? checkpoint->id : 0, .iteration = iteration};
    mn_training_pause(training, ++*context->serial);
}

static struct mn_placement_goal choose_goal(const struct mn_recovery *recovery,
                                            const struct mn_roster *roster) {
    struct mn_placement_goal goal = {.replicas = recovery->training->info->spec->replicas,
                                     .generation = next_generation(recovery->training)};
    mn_memory_choose_servers(&recovery->memory, roster, is_waiting(recovery), &goal);
    return goal;
}

/* A job that has trained waits for as long as it takes. One that has not may as well go. */
static struct mn_setback wait_for_memory(struct mn_recovery *recovery,
                                         const struct mn_job_context *context) {
    const struct mn_training *training = recovery->training;
    if (training->milestones.is_loaded || recovery->checkpoints->kept_count > 0 ||
        training->iteration > training->first_iteration)
        return no_setback;
    if (mn_memory_can_never_fit(&recovery->memory, context))
        return (struct mn_setback){MN_FAIL_JOB, mn_copy_text(training->info->reason)};
    return training->stage == MN_UNPLACED ? (struct mn_setback){MN_REQUEUE, NULL} : no_setback;
}

static struct mn_setback try_new_era(struct mn_recovery *recovery,
                                     const struct mn_job_context *context) {
    struct mn_training *training = recovery->training;
    if (mn_memory_judge(&recovery->memory, context->roster) != MN_MEMORY_FREE)
        return wait_for_memory(recovery, context);
    struct mn_placement_goal goal = choose_goal(recovery, context->roster);
    struct mn_setback setback = no_setback;
    Mn__Restore *restore = NULL;
    if (goal.server_count == 0)
        mn_job_explain(training->info, "waiting for a server");
    else if (!choose_restore(recovery, context, &restore))
        setback = (struct mn_setback){MN_FAIL_JOB, mn_copy_text(MN_DAMAGED_CHECKPOINT)};
    else if (restore ||
             (recovery->checkpoints->kept_count == 0 && !recovery->checkpoints->inheritance))
        begin_era(recovery, &goal, restore, context);
    else if (recovery->checkpoints->kept_count == 0)
        mn_job_explain(training->info,
                       "waiting for a server whose --state holds the tables of job %" PRIu64,
                       training->info->spec->tables_from);
    else
        mn_job_explain(
            training->info,
            "%swaiting for a server whose --state holds the checkpoint of iteration %" PRIu64,
            training->stage == MN_UNPLACED ? "" : "a shard was lost; ",
            mn_checkpoint_shown_iteration(mn_checkpoints_newest(recovery->checkpoints)));
    free(goal.servers);
    return setback;
}

static bool has_lost_a_source(const Mn__Restore *restore, const struct mn_roster *roster) {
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

/* One step at a time, and only when every follower is complete: any of them may be promoted. */
static void move_towards_balance(struct mn_recovery *recovery,
                                 const struct mn_job_context *context) {
    const struct mn_training *training = recovery->training;
    if (recovery->balanced_version == context->roster->version ||
        context->now_ms < recovery->move_again_ms || recovery->checkpoints->phase != MN_IDLE ||
        training->stage != MN_TRAINING || !mn_shard_map_is_synced(training->map))
        return;
    struct mn_placement_goal goal = choose_goal(recovery, context->roster);
    struct mn_holder *holders = copy_holders(training->map);
    uint32_t dense = training->layout->dense_chunk_count, all = training->layout->chunk_count;
    bool has_changed = mn_placement_improve(holders, dense, &goal);
    has_changed |= mn_placement_improve(holders + (size_t)dense * MN_PLACES, all - dense, &goal);
    if (!publish_if(recovery, has_changed, holders))
        recovery->balanced_version = context->roster->version;
    free(goal.servers);
}

/* A complete follower has all that was ever acknowledged, and confirms nothing more to its old
 * primary once it has this map. So it is safe even if that server only seemed dead. */
static bool fail_over(struct mn_recovery *recovery, bool drops_incomplete) {
    struct mn_holder *holders = copy_holders(recovery->training->map);
    uint32_t chunks = recovery->training->layout->chunk_count;
    return publish_if(recovery, mn_placement_fail_over(holders, chunks, drops_incomplete), holders);
}

struct mn_setback mn_recovery_place(struct mn_recovery *recovery,
                                    const struct mn_job_context *context) {
    struct mn_training *training = recovery->training;
    if (has_lost_a_source(recovery->shard_spec.restore, context->roster))
        mn_recovery_give_up_era(recovery);
    bool has_era = mn_recovery_has_era(recovery);
    const struct mn_node *dead = has_era ? dead_member(training->map) : NULL;
    /* Until a new era begins the map stands, so a server that is back in time has lost nothing. */
    if (!has_era || (dead && mn_training_copies(training) == 0)) {
        if (!is_waiting(recovery)) recovery->waiting_since_ms = context->now_ms;
        set_health(recovery, has_era ? MN_MISSING : MN_ERA_BLOCKED);
        return try_new_era(recovery, context);
    }
    set_health(recovery, MN_WHOLE);
    if (dead) {
        mn_job_note(training->info, context, "Lost %s; its replicas carry on", dead->name);
        fail_over(recovery, false);
    } else {
        move_towards_balance(recovery, context);
    }
    return no_setback;
}

static bool has_any_pushed(const struct mn_attempt *attempt) {
    MN_EACH_WORKER_SLOT (slot, attempt)
        if (mn_slot_holds_steps(slot) && slot->steps.report.has_pushed) return true;
    return false;
}

void mn_recovery_forget_lost_steps(struct mn_recovery *recovery) {
    struct mn_training *training = recovery->training;
    struct mn_checkpoints *checkpoints = recovery->checkpoints;
    assert(recovery->is_rebuild && !mn_recovery_has_era(recovery));
    uint64_t iteration = recovery->base.iteration;
    training->redone_iterations += training->iteration - MN_MIN(iteration, training->iteration);
    training->iteration = iteration;
    training->totals.tickets = 0;
    mn_stored_model_rewind(&checkpoints->stored_model, mn_checkpoints_newest(checkpoints));
    checkpoints->unsaved = (struct mn_unsaved){0};
}

/* Some steps are gone for good, so no task that counts on them may go on. One that starts again
 * counts on nothing: it finds the checkpoint's weights, and the checkpoint's iteration. */
static struct mn_setback give_up_rebuild(struct mn_recovery *recovery, const char *cause,
                                         const struct mn_job_context *context) {
    struct mn_attempt *attempt = recovery->training->attempt;
    mn_recovery_give_up_era(recovery);
    if (!recovery->base.id) {
        start_all_again(recovery, context);
    } else if (has_any_pushed(attempt) ||
               recovery->checkpoints->unsaved.steps == MN_OF_EXITED_TASK) {
        char *text = mn_format("a shard was lost, and %s. The checkpoint of iteration %" PRIu64
                               " is kept: go on from it with `monsoon resubmit --resume`, and use "
                               "--replicas 2 to ride out such a loss",
                               cause, recovery->base.iteration);
        return (struct mn_setback){MN_FAIL_ATTEMPT, text};
    } else {
        mn_job_note(attempt->info, context,
                    "No task that had trained is left, so all start again from the checkpoint of "
                    "iteration %" PRIu64,
                    recovery->base.iteration);
        MN_EACH_WORKER_SLOT (slot, attempt)
            if (mn_slot_holds_steps(slot)) stop_task(recovery, slot, context->time_ms);
    }
    mn_recovery_forget_lost_steps(recovery);
    return no_setback;
}

static const char of_gone_task[] = "a task that has gone took with it steps that no checkpoint has";
static const char of_dropped_rows[] =
    "the tasks no longer hold all their rows' pushes since the checkpoint";

/* Each task names the generation that it has rebuilt, so a late report of an earlier rebuild does
 * not count, and after any change to the map all send again. */
static struct mn_setback advance_rebuild(struct mn_recovery *recovery,
                                         const struct mn_job_context *context) {
    const struct mn_training *training = recovery->training;
    bool lacks_rows = false, has_rebuilt = true;
    MN_EACH_WORKER_SLOT (slot, training->attempt) {
        if (!mn_slot_holds_steps(slot)) continue;
        if (slot->steps.report.rebuild != training->map->message.generation) return no_setback;
        lacks_rows |= slot->steps.report.lacks_rows;
        has_rebuilt &= slot->steps.report.has_rebuilt;
    }
    if (lacks_rows) return give_up_rebuild(recovery, of_dropped_rows, context);
    /* Others' weights may have a lost task's steps, which the survey's count will show. Its rows'
     * pushes were in its log alone. */
    bool is_unsaved = recovery->checkpoints->unsaved.steps != MN_ALL_SAVED;
    bool has_pushed = has_any_pushed(training->attempt);
    bool can_tell = training->layout->model->n_tables == 0 && recovery->is_count_sure && has_pushed;
    if ((is_unsaved && !can_tell) || (!has_pushed && !recovery->base.id))
        return give_up_rebuild(recovery, of_gone_task, context);
    if (has_rebuilt) fence_and_enter(recovery, MN_DRAINING);
    return no_setback;
}

/* A task is told of this pause only together with the map, so its answer covers any push that it
 * has to repeat. The next generation shuts out a task that was given up meanwhile. */
static void advance_drain(struct mn_recovery *recovery, const struct mn_job_context *context) {
    struct mn_training *training = recovery->training;
    if (recovery->paused_generation != training->map->message.generation) {
        recovery->paused_generation = training->map->message.generation;
        mn_training_pause(training, ++*context->serial);
    }
    if (mn_tasks_are_paused(training, recovery->is_rebuild))
        fence_and_enter(recovery, MN_SURVEYING);
}

/* A lost task's share of the last round was still under way, as far as any other task knows. */
static bool has_every_step(const struct mn_recovery *recovery, struct mn_version_bounds bounds) {
    const struct mn_training *training = recovery->training;
    if (!recovery->is_count_sure) return recovery->checkpoints->unsaved.steps == MN_ALL_SAVED;
    return training->policy.is_sync ? bounds.least_iteration + 1 >= training->iteration
                                    : bounds.least_pushes >= training->totals.tickets;
}

static void note_rebuild(struct mn_recovery *recovery, const struct mn_job_context *context) {
    const struct mn_training *training = recovery->training;
    if (!has_any_pushed(training->attempt)) return;
    char state[100] = "";
    if (mn_layout_planes(training->layout) > 1 && training->layout->dense_chunk_count > 0)
        snprintf(state, sizeof state,
                 "; the tensors' optimizer state has gone back to that of iteration %" PRIu64,
                 recovery->base.iteration);
    mn_job_note(training->info, context,
                "A shard was lost, and is rebuilt from the tasks with all their steps%s", state);
}

static bool has_name(const uint64_t *names, size_t count, uint64_t name) {
    while (count > 0 && names[count - 1] != name) count--;
    return count > 0;
}

static bool is_committed(const struct mn_shard_map *map, uint64_t name) {
    for (size_t i = 0; i < map->message.n_servers; i++) {
        const Mn__ChunkVersions *survey = map->members[i].versions[MN_SURVEY];
        if (has_name(survey->committed, survey->n_committed, name)) return true;
    }
    return false;
}

/* server/settlement.h says why this is safe. The settlement comes with a new generation, so that
 * the survey which follows it cannot be mistaken for the one before. */
bool mn_recovery_settle(struct mn_recovery *recovery) {
    const struct mn_shard_map *map = recovery->training->map;
    if (!recovery->training->policy.stages_pushes) return true;
    for (size_t i = 0; i < map->message.n_servers; i++)
        if (!map->members[i].versions[MN_SURVEY]) return false;
    Mn__Settlement settlement = {MN_MESSAGE(settlement)};
    bool is_settled = true;
    for (size_t i = 0; i < map->message.n_servers; i++) {
        const Mn__ChunkVersions *survey = map->members[i].versions[MN_SURVEY];
        is_settled &= survey->n_staged == 0;
        for (size_t j = 0; j < survey->n_staged; j++)
            if (!has_name(settlement.commits, settlement.n_commits, survey->staged[j]) &&
                is_committed(map, survey->staged[j]))
                MN_APPEND(settlement.commits, settlement.n_commits, survey->staged[j]);
    }
    if (is_settled) return true;
    forget_settlement(recovery);
    recovery->settlement = mn_message_copy(&settlement);
    free(settlement.commits);
    publish_if(recovery, true, copy_holders(map));
    return false;
}

/* It takes a second fault, such as the loss of the server that had the rest of the push. */
static struct mn_setback give_up_torn_model(struct mn_recovery *recovery,
                                            const struct mn_job_context *context) {
    if (recovery->is_rebuild && has_any_pushed(recovery->training->attempt))
        return give_up_rebuild(recovery, of_gone_task, context);
    mn_recovery_give_up_era(recovery);
    return (struct mn_setback){
        MN_FAIL_JOB,
        mn_copy_text("a push has reached only part of the model, and its task has gone. "
                     "The latest checkpoint is kept: go on from it with `monsoon "
                     "resubmit --resume`")};
}

/* No task has this map, so no push can change a chunk after its server has answered. */
static struct mn_setback advance_survey(struct mn_recovery *recovery,
                                        const struct mn_job_context *context) {
    struct mn_training *training = recovery->training;
    if (!mn_recovery_settle(recovery)) return no_setback;
    Mn__ChunkVersions *survey = mn_shard_map_versions(training->map, MN_SURVEY);
    if (!survey) return no_setback;
    struct mn_version_bounds bounds = mn_chunk_versions_bounds(survey);
    bounds.is_torn &= !MN_PLANTED(settlement_drops_all);
    bool is_whole = !bounds.is_torn && (!recovery->is_rebuild || has_every_step(recovery, bounds));
    if (is_whole) {
        if (recovery->is_rebuild) note_rebuild(recovery, context);
        training->info->reason[0] = '\0';
        /* Servers pay no heed to terms, so the map can still take a new one. */
        training->map->message.term = training->map->message.generation;
        begin_training(recovery, bounds, survey, context);
    }
    mn_message_free(survey);
    if (bounds.is_torn) return give_up_torn_model(recovery, context);
    return is_whole ? no_setback : give_up_rebuild(recovery, of_gone_task, context);
}

/* One that has left and closed its session is not watched otherwise. */
static void drop_silent_leavers(struct mn_recovery *recovery, int64_t heard_since_ms) {
    MN_EACH_WORKER_SLOT (slot, recovery->training->attempt) {
        if (!slot->has_left || !mn_slot_holds_steps(slot) || slot->heard_ms >= heard_since_ms)
            continue;
        mn_unsaved_drop_task(&recovery->checkpoints->unsaved, recovery->training, slot, true);
        slot->heard_ms = 0;
    }
}

struct mn_setback mn_recovery_supervise(struct mn_recovery *recovery, int64_t heard_since_ms,
                                        const struct mn_job_context *context) {
    struct mn_training *training = recovery->training;
    struct mn_setback setback = mn_recovery_place(recovery, context);
    if (recovery->health != MN_WHOLE) return setback;
    assert(setback.kind == MN_NO_SETBACK);
    assert(!recovery->is_rebuild ||
           (training->stage != MN_TRAINING && training->stage != MN_FLUSHING));

    /* The new generation shuts out whatever of a lost task's is still on its way. */
    if (recovery->wants_survey && training->stage == MN_TRAINING &&
        !training->milestones.is_finished && !training->awaits_first_checkpoint)
        fence_and_enter(recovery, MN_DRAINING);
    recovery->wants_survey = false;
    if (recovery->is_rebuild) {
        mn_job_explain(training->info, "%s",
                       recovery->shard_spec.restore
                           ? "restoring a checkpoint"
                           : "rebuilding a lost shard from what the tasks hold");
        drop_silent_leavers(recovery, heard_since_ms);
    }
    if (!mn_shard_map_is_ready(training->map)) return no_setback;
    if (training->stage == MN_REBUILDING) return advance_rebuild(recovery, context);
    if (training->stage == MN_SURVEYING) return advance_survey(recovery, context);
    if (training->stage == MN_DRAINING) advance_drain(recovery, context);
    return no_setback;
}

/* Whether the map only adds copies to a model that is whole without them. */
static bool is_moving(const struct mn_recovery *recovery) {
    const struct mn_training *training = recovery->training;
    return training->map->message.generation > training->map->message.era &&
           training->milestones.is_loaded && !recovery->shard_spec.restore &&
           mn_training_copies(training) > 0;
}

/* Returns whether it was only a move that failed. */
static bool undo_move(struct mn_recovery *recovery, const Mn__ShardState *state) {
    const struct mn_training *training = recovery->training;
    bool is_move = is_moving(recovery) || (!state->refusal && training->milestones.is_loaded &&
                                           mn_training_copies(training) > 0);
    return is_move && fail_over(recovery, true);
}

static void hear_damage(struct mn_recovery *recovery, const char *reason,
                        const struct mn_job_context *context) {
    const Mn__Restore *restore = recovery->shard_spec.restore;
    if (!restore) return;
    mn_job_note(recovery->training->info, context,
                "The checkpoint of iteration %" PRIu64 " cannot be restored: %s",
                restore->checkpoint->iteration, reason);
    recovery->damaged_digest = digest_of(restore);
    mn_recovery_give_up_era(recovery);
}

static void hear_progress(struct mn_recovery *recovery, struct mn_member *member,
                          const Mn__ShardState *state) {
    struct mn_training *training = recovery->training;
    struct mn_shard_map *map = training->map;
    bool was_ready = mn_shard_map_is_ready(map), was_synced = mn_shard_map_is_synced(map);
    member->has_adopted = true;
    member->is_ready = state->is_ready;
    member->is_synced = state->is_synced;
    Mn__ChunkVersions **listed = member->versions;
    if (state->survey && !listed[MN_SURVEY]) listed[MN_SURVEY] = mn_message_copy(state->survey);
    if (state->snapshot_versions && !listed[MN_SNAPSHOT] &&
        state->snapshot == recovery->checkpoints->id)
        listed[MN_SNAPSHOT] = mn_message_copy(state->snapshot_versions);
    if (!mn_shard_map_is_ready(map)) return;

    if (!was_ready) mn_shard_map_order_members(map);
    training->has_news_for_tasks |= !was_ready;
    training->info->is_dirty |= recovery->shard_spec.restore != NULL;
    mn_message_free(recovery->shard_spec.restore);
    recovery->shard_spec.restore = NULL;
    if (was_synced || !mn_shard_map_is_synced(map)) return;
    for (size_t i = 0; i < map->message.n_holders; i++) {
        training->info->is_dirty |= map->holders[i].server && !map->holders[i].is_complete;
        map->holders[i].is_complete = map->holders[i].server != NULL;
    }
}

static struct mn_member *member_of(const struct mn_recovery *recovery,
                                   const struct mn_node *server) {
    if (!mn_recovery_has_era(recovery)) return NULL;
    return mn_shard_map_member(recovery->training->map, server);
}

/* A server repeats its state in every report. Whatever it calls for ends this generation, or the
 * era, so it is acted on once. */
struct mn_setback mn_recovery_hear_server(struct mn_recovery *recovery,
                                          const struct mn_node *server,
                                          const struct mn_job_context *context) {
    struct mn_training *training = recovery->training;
    struct mn_member *member = member_of(recovery, server);
    for (size_t i = 0; member && i < server->report->n_shards; i++) {
        const Mn__ShardState *state = server->report->shards[i];
        if (state->job != training->info->id ||
            state->generation != training->map->message.generation)
            continue;
        const char *refusal = state->refusal ? state->refusal : state->overflow;
        bool lacks_memory = state->has_needed_bytes && !is_moving(recovery);
        mn_memory_hear(&recovery->memory, member, state, lacks_memory);
        if (state->stall && !member->is_stalled)
            mn_job_note(training->info, context, "The job is %s", state->stall);
        member->is_stalled = state->stall != NULL;
        if (lacks_memory) {
            mn_recovery_give_up_era(recovery);
        } else if (state->failure || (refusal && !undo_move(recovery, state))) {
            const char *cause = state->failure ? state->failure : refusal;
            return (struct mn_setback){MN_FAIL_JOB, mn_format("%s: %s", server->name, cause)};
        } else if (refusal) {
            mn_job_note(training->info, context, "Shards stay where they are, because of %s: %s",
                        server->name, refusal);
            recovery->move_again_ms = context->now_ms + REFUSAL_PAUSE_MS;
        } else if (state->damage) {
            hear_damage(recovery, state->damage, context);
        } else {
            hear_progress(recovery, member, state);
        }
        break;
    }
    return no_setback;
}

void mn_recovery_order_server(struct mn_recovery *recovery, const struct mn_node *server,
                              Mn__ServerOrders *orders) {
    const struct mn_training *training = recovery->training;
    if (recovery->checkpoints->phase == MN_WRITING)
        mn_pending_order_writer(recovery->checkpoints->pending, server, orders);
    struct mn_member *member = member_of(recovery, server);
    if (!member) return;
    bool wants_survey = training->stage == MN_SURVEYING ||
                        (training->stage == MN_FLUSHING && training->policy.stages_pushes);
    member->order = (Mn__ShardOrder){MN_MESSAGE(shard_order),
                                     .job = training->info->id,
                                     .generation = training->map->message.generation,
                                     .spec = member->has_adopted ? NULL : &recovery->shard_spec,
                                     .is_active = mn_shard_map_is_ready(training->map),
                                     .wants_survey = wants_survey,
                                     .settlement = wants_survey ? recovery->settlement : NULL};
    mn_checkpoints_order_member(recovery->checkpoints, member);
    MN_APPEND(orders->shards, orders->n_shards, &member->order);
}

/* The stored generation is the latest that anyone was told of, so the next is new to all. Leases
 * are not stored: a survey says which tickets were taken. Tasks with their own data cannot redo a
 * push, so they first complete theirs, in the old term. */
int mn_recovery_load(struct mn_recovery *recovery, const Mn__JobRecord *record,
                     const struct mn_job_context *context, struct mn_error *err) {
    struct mn_training *training = recovery->training;
    struct mn_checkpoints *checkpoints = recovery->checkpoints;
    const Mn__ShardMap *map = record->map;
    MN_TRY(mn_layout_check_map(training->layout, map, err));
    bool fits = record->n_servers == map->n_servers && record->n_is_complete == map->n_holders;
    for (size_t i = 0; i < record->n_servers; i++) fits &= record->servers[i]->address != NULL;
    if (!fits) return mn_fail(err, MN_EINVAL, "its servers do not fit its shard map");

    /* The policy is the stored one: the servers' arrays are laid out for it. */
    training->policy = *map->policy;
    training->policy.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&mn__policy__descriptor);
    if (!training->attempt->slots) mn_attempt_settle(training->attempt, map->policy->workers);
    struct mn_holder *holders = mn_alloc(map->n_holders, sizeof *holders);
    for (size_t i = 0; i < map->n_holders; i++) {
        if (!map->holders[i]) continue;
        const Mn__NodeRecord *server = record->servers[map->holders[i] - 1];
        holders[i] =
            (struct mn_holder){mn_roster_load(context->roster, server, context->now_ms),
                               map->tenures[i], record->is_complete[i] || i % MN_PLACES == 0};
    }
    recovery->loaded_era = record->loaded_era;
    training->awaits_first_checkpoint = record->awaits_first_checkpoint;
    checkpoints->unsaved.steps = MN_MIN(record->unsaved_steps, MN_OF_EXITED_TASK);
    mn_stored_model_rewind(&checkpoints->stored_model, mn_checkpoints_newest(checkpoints));
    /* Manifests of version 0.1 do not say this. */
    for (size_t i = 0; i < checkpoints->kept_count; i++) {
        checkpoints->kept[i]->has_round_tickets = true;
        checkpoints->kept[i]->round_tickets = map->policy->is_sync ? map->policy->workers : 0;
    }
    bool drains = mn_has_own_data(training) && training->milestones.is_loaded &&
                  !training->milestones.is_finished;
    publish(recovery, holders, map->generation + 1, map->era, drains ? map->term : 0);
    set_health(recovery, record->is_restoring ? MN_ERA_DUE : MN_WHOLE);
    mn_training_enter(training, drains ? MN_DRAINING : MN_SURVEYING, NULL);
    if (drains) mn_training_pause(training, ++*context->serial);
    if (!record->has_outcome) return MN_OK;
    mn_training_enter(training, MN_FLUSHING, NULL);
    mn_checkpoints_want(checkpoints);
    return MN_OK;
}

/* The new generation shuts out the tasks, which may take a while to stop. */
void mn_recovery_flush(struct mn_recovery *recovery) {
    assert(!recovery->training->attempt->slots && !mn_recovery_is_restoring(recovery));
    fence_and_enter(recovery, MN_FLUSHING);
    mn_checkpoints_want(recovery->checkpoints);
}

void mn_recovery_release(struct mn_recovery *recovery, uint64_t time_ms) {
    mn_recovery_drop_tasks(recovery, time_ms);
    mn_checkpoints_retire(recovery->checkpoints);
    mn_training_release(recovery->training);
    mn_message_free(recovery->shard_spec.restore);
    recovery->shard_spec.restore = NULL;
    recovery->wants_survey = recovery->is_rebuild = false;
    forget_settlement(recovery);
    set_health(recovery, MN_ERA_DUE);
}

bool mn_recovery_is_under_way(const struct mn_recovery *recovery) {
    enum mn_stage stage = recovery->training->stage;
    return (stage == MN_REBUILDING || stage == MN_DRAINING || stage == MN_SURVEYING) &&
           !is_waiting(recovery) && !recovery->training->milestones.is_finished;
}

bool mn_recovery_is_pressing(const struct mn_recovery *recovery) {
    enum mn_stage stage = recovery->training->stage;
    if (is_waiting(recovery) || recovery->training->milestones.is_finished) return false;
    if (stage != MN_TRAINING) return stage == MN_REBUILDING || stage == MN_DRAINING;
    return recovery->wants_survey || mn_checkpoints_are_pressing(recovery->checkpoints);
}

/* While the servers are surveyed no task may push, or their account would be out of date. */
bool mn_recovery_admits_tasks(const struct mn_recovery *recovery) {
    const struct mn_training *training = recovery->training;
    if (!mn_recovery_has_era(recovery) || !mn_shard_map_is_ready(training->map)) return false;
    bool has_pause = recovery->paused_generation == training->map->message.generation;
    return training->stage == MN_TRAINING || (training->stage == MN_DRAINING && has_pause);
}

bool mn_recovery_is_restoring(const struct mn_recovery *recovery) {
    return !mn_recovery_has_era(recovery) || recovery->is_rebuild || recovery->shard_spec.restore;
}

bool mn_recovery_has_lost_final_model(const struct mn_recovery *recovery) {
    const struct mn_training *training = recovery->training;
    return training->milestones.is_finished && training->stage != MN_UNPLACED &&
           !mn_checkpoints_have_final(recovery->checkpoints) &&
           (!mn_recovery_has_era(recovery) || mn_training_copies(training) == 0);
}
