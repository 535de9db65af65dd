#include "scheduler/training/checkpoints.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/chunk_version.h"

enum { KEPT = 3 };

static bool holds_cut(const struct mn_checkpoints *checkpoints, uint64_t *iteration) {
    return checkpoints->phase == MN_IDLE && checkpoints->training->stage == MN_TRAINING &&
           mn_ledger_held_copy(checkpoints->training->ledger, iteration);
}

static void return_to_idle(struct mn_checkpoints *checkpoints) {
    struct mn_training *training = checkpoints->training;
    assert((checkpoints->phase == MN_WRITING) == (checkpoints->pending != NULL));
    if (checkpoints->phase == MN_IDLE) return;
    mn_pending_free(checkpoints->pending);
    checkpoints->pending = NULL;
    checkpoints->phase = MN_IDLE;
    checkpoints->has_copy_alone = false;
    if (training->stage == MN_TRAINING) mn_ledger_release_copy(training->ledger);
    if (!training->awaits_first_checkpoint) mn_training_pause(training, 0);
}

void mn_checkpoints_abandon(struct mn_checkpoints *checkpoints) {
    const struct mn_saves *saves = &checkpoints->training->attempt->saves;
    bool is_of_cut = checkpoints->phase == MN_IDLE ? holds_cut(checkpoints, &(uint64_t){0})
                                                   : !checkpoints->is_snapshot;
    if (is_of_cut && saves->done < saves->asked) mn_checkpoints_want(checkpoints);
    return_to_idle(checkpoints);
}

/* Servers delete its parts only on orders that follow the stored record. */
void mn_checkpoints_forget(struct mn_checkpoints *checkpoints, uint64_t id) {
    size_t count = 0;
    for (size_t i = 0; i < checkpoints->kept_count; i++) {
        if (checkpoints->kept[i]->id == id)
            mn_message_free(checkpoints->kept[i]);
        else
            checkpoints->kept[count++] = checkpoints->kept[i];
    }
    checkpoints->kept_count = count;
    checkpoints->training->info->is_dirty = true;
}

void mn_checkpoints_retire(struct mn_checkpoints *checkpoints) {
    return_to_idle(checkpoints);
    mn_message_free(checkpoints->inheritance);
    checkpoints->inheritance = NULL;
    checkpoints->tried = checkpoints->wanted;
    checkpoints->unsaved = (struct mn_unsaved){0};
    while (checkpoints->kept_count > 1)
        mn_checkpoints_forget(checkpoints, checkpoints->kept[0]->id);
    if (checkpoints->kept_count && !checkpoints->model && checkpoints->training->layout)
        checkpoints->model = mn_message_copy(checkpoints->training->layout->model);
}

void mn_checkpoints_release(struct mn_checkpoints *checkpoints) {
    assert(checkpoints->phase == MN_IDLE);
    while (checkpoints->kept_count) mn_message_free(checkpoints->kept[--checkpoints->kept_count]);
    mn_message_free(checkpoints->model);
    free(checkpoints->kept);
    free(checkpoints->failure);
}

int mn_checkpoints_adapt(struct mn_checkpoints *checkpoints, struct mn_error *err) {
    struct mn_training *training = checkpoints->training;
    Mn__Checkpoint *newest = mn_checkpoints_newest(checkpoints);
    if (!checkpoints->model) return MN_OK;
    MN_TRY(mn_manifest_adapt(newest, checkpoints->model, training->layout->model, &training->policy,
                             err));
    mn_declaration_keep_seeds(checkpoints->model, training->layout->model);
    mn_message_free(checkpoints->model);
    checkpoints->model = NULL;
    training->iteration = newest->iteration;
    mn_stored_model_rewind(&checkpoints->stored_model, newest);
    return MN_OK;
}

bool mn_checkpoints_need(const struct mn_checkpoints *checkpoints, uint64_t id) {
    for (size_t i = 0; i < checkpoints->kept_count; i++)
        if (mn_manifest_needs(checkpoints->kept[i], id)) return true;
    if (checkpoints->inheritance && mn_manifest_needs(checkpoints->inheritance->checkpoint, id))
        return true;
    return checkpoints->pending && mn_manifest_needs(mn_pending_manifest(checkpoints->pending), id);
}

bool mn_checkpoints_have_final(const struct mn_checkpoints *checkpoints) {
    const Mn__Checkpoint *newest = mn_checkpoints_newest(checkpoints);
    const struct mn_training *training = checkpoints->training;
    uint64_t end = training->milestones.end_iteration;
    /* A task that was out of reach at a stop may still have brought its local steps. */
    bool may_be_past = training->layout && training->layout->model->has_rounds;
    return newest && (newest->iteration == end || (may_be_past && newest->iteration > end));
}

bool mn_checkpoints_are_owed(const struct mn_checkpoints *checkpoints) {
    return checkpoints->tried < checkpoints->wanted || checkpoints->phase != MN_IDLE ||
           holds_cut(checkpoints, &(uint64_t){0});
}

static bool has_writer(const struct mn_roster *roster) {
    for (size_t i = 0; i < roster->count; i++)
        if (mn_node_has_disk(roster->nodes[i])) return true;
    return false;
}

/* `failure` is NULL if the checkpoint stands. Nobody waits for it any longer, either way. */
static void conclude(struct mn_checkpoints *checkpoints, const char *failure) {
    struct mn_training *training = checkpoints->training;
    mn_replace_text(&checkpoints->failure, mn_copy_text(failure));
    checkpoints->is_possible &= !failure;
    checkpoints->due_ms = MN_NEVER;
    if (checkpoints->is_snapshot) {
        assert(checkpoints->tried <= checkpoints->served);
        checkpoints->tried = checkpoints->served;
        mn_unsaved_settle(&checkpoints->unsaved, training->attempt,
                          failure ? NULL : mn_checkpoints_newest(checkpoints));
    }
    training->awaits_first_checkpoint = false;
    return_to_idle(checkpoints);
    mn_training_pause(training, 0);
    training->info->is_dirty = training->has_news_for_tasks = true;
}

static void begin_writing(struct mn_checkpoints *checkpoints, uint64_t iteration,
                          Mn__ChunkVersions *versions, const struct mn_job_context *context) {
    assert(checkpoints->phase == (checkpoints->is_snapshot ? MN_COPYING : MN_IDLE));
    checkpoints->phase = MN_WRITING;
    Mn__Checkpoint head = {MN_MESSAGE(checkpoint), .id = checkpoints->id, .iteration = iteration,
                           .versions = versions};
    checkpoints->pending = mn_pending_new(checkpoints->training, head,
                                          mn_checkpoints_newest(checkpoints), context->roster);
}

/* From here on the snapshot serves every request so far, and has the steps of all that have left.
 */
static void mark_snapshot(struct mn_checkpoints *checkpoints) {
    checkpoints->served = checkpoints->wanted;
    mn_unsaved_mark(&checkpoints->unsaved, checkpoints->training->attempt);
}

static void begin_snapshot(struct mn_checkpoints *checkpoints,
                           const struct mn_job_context *context) {
    struct mn_training *training = checkpoints->training;
    assert(checkpoints->phase == MN_IDLE);
    if (mn_stored_model_is_awaited(&checkpoints->stored_model, context->now_ms)) return;
    checkpoints->is_snapshot = true;
    if (!has_writer(context->roster)) {
        mark_snapshot(checkpoints);
        conclude(checkpoints, "no server has a --state folder");
        return;
    }
    /* The first can share a cut's copy, since the chunks have not moved since. */
    if (training->stage == MN_TRAINING && !mn_ledger_hold_copy(training->ledger) &&
        !training->awaits_first_checkpoint)
        return;
    checkpoints->id = ++*context->serial;
    checkpoints->phase = MN_PAUSING;
    mn_training_pause(training, checkpoints->id);
}

/* It may have left a push staged. The end of its attempt is near, and settles that. */
static bool has_task_failed(const struct mn_training *training) {
    MN_EACH_WORKER_SLOT (slot, training->attempt)
        if (mn_slot_has_failed(slot)) return training->policy.stages_pushes;
    return false;
}

static void advance_pause(struct mn_checkpoints *checkpoints) {
    struct mn_training *training = checkpoints->training;
    if (!training->awaits_first_checkpoint && !mn_tasks_are_paused(training, false)) return;
    if (mn_stored_model_is_changing(&checkpoints->stored_model) || has_task_failed(training))
        return;
    mark_snapshot(checkpoints);
    if (checkpoints->stored_model.is_torn) {
        conclude(checkpoints, "a task was lost halfway through storing its weights");
        return;
    }
    checkpoints->stored_steps = checkpoints->stored_model.stored_steps;
    checkpoints->phase = MN_COPYING;
    for (size_t i = 0; i < training->map->message.n_servers; i++) {
        mn_message_free(training->map->members[i].versions[MN_SNAPSHOT]);
        training->map->members[i].versions[MN_SNAPSHOT] = NULL;
    }
    mn_shard_map_order_members(training->map);
}

static void advance_copy(struct mn_checkpoints *checkpoints, const struct mn_job_context *context) {
    struct mn_training *training = checkpoints->training;
    Mn__ChunkVersions *versions = mn_shard_map_versions(training->map, MN_SNAPSHOT);
    if (!versions) return;
    struct mn_version_bounds bounds = mn_chunk_versions_bounds(versions);
    /* A rollback to it would compute a round from mixed weights, and so change the bits. */
    if (training->policy.is_sync && !mn_has_own_data(training) && training->stage != MN_FLUSHING &&
        bounds.least_iteration != bounds.most_iteration) {
        mn_message_free(versions);
        conclude(checkpoints, "a round has reached only some of the model, and waits for a task");
        return;
    }
    if (!training->awaits_first_checkpoint) mn_training_pause(training, 0);
    begin_writing(checkpoints, bounds.least_iteration, versions, context);
}

static void keep(struct mn_checkpoints *checkpoints, const Mn__Checkpoint *manifest) {
    const struct mn_training *training = checkpoints->training;
    Mn__Checkpoint *kept = mn_message_copy(manifest);
    bool is_stored = checkpoints->stored_model.is_used;
    kept->has_steps = is_stored || (mn_counts_pushes(training) && kept->versions);
    if (is_stored)
        kept->steps = checkpoints->stored_steps;
    else if (kept->has_steps)
        kept->steps =
            training->first_iteration + mn_chunk_versions_bounds(kept->versions).least_pushes;
    MN_APPEND(checkpoints->kept, checkpoints->kept_count, kept);
    if (checkpoints->kept_count > KEPT)
        mn_checkpoints_forget(checkpoints, checkpoints->kept[0]->id);
}

static void advance_writing(struct mn_checkpoints *checkpoints,
                            const struct mn_job_context *context) {
    const Mn__Checkpoint *manifest = mn_pending_manifest(checkpoints->pending);
    const char *failure;
    enum mn_pending_outcome outcome = mn_pending_settle(checkpoints->pending, &failure);
    if (outcome == MN_PENDING_OPEN) return;
    bool is_whole = outcome == MN_PENDING_WHOLE;
    if (!is_whole && !failure) {
        mn_checkpoints_abandon(checkpoints); /* its writers have died, and there may be others */
        return;
    }
    if (failure)
        mn_job_note(checkpoints->training->info, context,
                    "The checkpoint of iteration %" PRIu64 " %s: %s", manifest->iteration,
                    is_whole ? "has one copy of a part, not two" : "was not written", failure);
    if (is_whole) keep(checkpoints, manifest);
    conclude(checkpoints, is_whole ? NULL : failure);
}

static bool gets_copy_alone(const struct mn_checkpoints *checkpoints) {
    const struct mn_training *training = checkpoints->training;
    if (checkpoints->phase != MN_WRITING || checkpoints->has_copy_alone ||
        training->stage != MN_TRAINING || training->layout->model->n_tables == 0)
        return false;
    const Mn__Checkpoint *manifest = mn_pending_manifest(checkpoints->pending);
    return mn_ledger_oldest_copy(training->ledger) >
           (manifest->versions ? mn_chunk_versions_bounds(manifest->versions).most_iteration
                               : manifest->iteration);
}

static bool is_first_due(const struct mn_training *training) {
    MN_EACH_WORKER_SLOT (slot, training->attempt)
        if (slot->steps.report.is_held_up) return training->milestones.is_loaded;
    return false;
}

static bool is_due(struct mn_checkpoints *checkpoints, const struct mn_job_context *context) {
    const struct mn_training *training = checkpoints->training;
    const Mn__Checkpoint *newest = mn_checkpoints_newest(checkpoints);
    uint64_t period_ms = training->info->spec->checkpoint_period_ms;
    if (period_ms && checkpoints->due_ms == MN_NEVER)
        checkpoints->due_ms = context->now_ms + (int64_t)period_ms;
    if (newest && checkpoints->checked_version != context->roster->version &&
        mn_manifest_has_lost_copies(newest, training->info->id, context->roster))
        checkpoints->due_ms = context->now_ms;
    checkpoints->checked_version = context->roster->version;
    return context->now_ms >= checkpoints->due_ms && has_writer(context->roster) &&
           training->iteration > (newest ? newest->iteration : training->first_iteration);
}

/* With local steps a cut would end the rounds early, and send a task all the weights. */
static bool takes_cuts(const struct mn_training *training) {
    return !mn_has_own_data(training) && !training->layout->model->has_rounds;
}

static void begin_if_needed(struct mn_checkpoints *checkpoints,
                            const struct mn_job_context *context) {
    struct mn_training *training = checkpoints->training;
    uint64_t iteration;
    bool is_wanted = checkpoints->tried < checkpoints->wanted;
    if (holds_cut(checkpoints, &iteration)) {
        checkpoints->is_snapshot = false;
        checkpoints->id = ++*context->serial;
        begin_writing(checkpoints, iteration, NULL, context);
    } else if (training->stage == MN_FLUSHING || mn_ledger_has_done_last_cut(training->ledger)) {
        if (is_wanted) begin_snapshot(checkpoints, context);
    } else if (training->awaits_first_checkpoint) {
        if (is_first_due(training)) begin_snapshot(checkpoints, context);
    } else if (is_wanted || (!takes_cuts(training) && is_due(checkpoints, context))) {
        begin_snapshot(checkpoints, context);
    } else if (takes_cuts(training) && is_due(checkpoints, context)) {
        mn_ledger_request_copy(training->ledger);
    }
}

static void advance(struct mn_checkpoints *checkpoints, const struct mn_job_context *context) {
    checkpoints->is_possible = has_writer(context->roster) && !checkpoints->failure;
    if (checkpoints->phase == MN_WRITING) advance_writing(checkpoints, context);
    if (checkpoints->phase == MN_IDLE) begin_if_needed(checkpoints, context);
    if (checkpoints->phase == MN_PAUSING) advance_pause(checkpoints);
    if (checkpoints->phase == MN_COPYING) advance_copy(checkpoints, context);
    if (!gets_copy_alone(checkpoints)) return;
    checkpoints->has_copy_alone = true;
    mn_shard_map_order_members(checkpoints->training->map);
}

/* Tasks hear of the end only once a checkpoint has the final model, or has been tried. */
static void finish_if_kept(struct mn_checkpoints *checkpoints) {
    struct mn_training *training = checkpoints->training;
    if (!mn_ledger_has_done_last_cut(training->ledger) || mn_checkpoints_are_owed(checkpoints))
        return;
    if (!mn_checkpoints_have_final(checkpoints) && !checkpoints->failure) {
        mn_checkpoints_want(checkpoints);
        return;
    }
    training->milestones.is_finished = true;
    training->info->is_dirty = training->has_news_for_tasks = true;
}

void mn_checkpoints_supervise(struct mn_checkpoints *checkpoints, bool is_whole,
                              const struct mn_job_context *context) {
    struct mn_training *training = checkpoints->training;
    if (training->stage != MN_FLUSHING && !mn_checkpoints_are_owed(checkpoints) &&
        mn_unsaved_wants_checkpoint(&checkpoints->unsaved, training,
                                    mn_checkpoints_newest(checkpoints), checkpoints->is_possible))
        mn_checkpoints_want(checkpoints);
    bool can_write = training->stage == MN_TRAINING || training->stage == MN_FLUSHING;
    assert(can_write || checkpoints->phase == MN_IDLE);
    if (can_write && !is_whole) mn_checkpoints_abandon(checkpoints);
    if (can_write && is_whole && mn_shard_map_is_ready(training->map))
        advance(checkpoints, context);
    if (training->stage == MN_TRAINING) finish_if_kept(checkpoints);
}

bool mn_checkpoints_are_pressing(const struct mn_checkpoints *checkpoints) {
    const struct mn_training *training = checkpoints->training;
    if (checkpoints->phase != MN_IDLE)
        return checkpoints->phase == MN_PAUSING || gets_copy_alone(checkpoints);
    MN_EACH_WORKER_SLOT (slot, training->attempt)
        if (slot->has_left && !slot->steps.may_exit) return true;
    if (training->awaits_first_checkpoint) return is_first_due(training);
    return mn_checkpoints_are_owed(checkpoints);
}

void mn_checkpoints_keep_cut(struct mn_checkpoints *checkpoints) {
    struct mn_training *training = checkpoints->training;
    if (!mn_has_own_data(training) && !training->awaits_first_checkpoint &&
        checkpoints->is_possible)
        mn_ledger_request_copy(training->ledger);
}

void mn_checkpoints_follow_save(struct mn_checkpoints *checkpoints, uint64_t iteration) {
    const Mn__Checkpoint *newest = mn_checkpoints_newest(checkpoints);
    uint64_t held;
    bool has_it = mn_ledger_held_copy(checkpoints->training->ledger, &held)
                      ? held == iteration
                      : newest && newest->iteration == iteration && !checkpoints->failure;
    checkpoints->stored_model.wanted_steps = checkpoints->stored_model.steps;
    if (!has_it || mn_has_own_data(checkpoints->training)) mn_checkpoints_want(checkpoints);
}

void mn_checkpoints_order_member(struct mn_checkpoints *checkpoints, struct mn_member *member) {
    const struct mn_training *training = checkpoints->training;
    Mn__ShardOrder *order = &member->order;
    order->has_snapshot = checkpoints->is_snapshot && checkpoints->phase >= MN_COPYING;
    order->snapshot = order->has_snapshot ? checkpoints->id : 0;
    if (training->stage != MN_TRAINING || training->layout->model->n_tables == 0) return;
    uint64_t held, oldest = mn_ledger_oldest_copy(training->ledger);
    if (!checkpoints->has_copy_alone && mn_ledger_held_copy(training->ledger, &held))
        oldest = MN_MIN(oldest, held);
    if (!checkpoints->has_copy_alone && order->has_snapshot) oldest = 0;
    order->has_cuts_released_below = true;
    order->cuts_released_below = oldest;
    if (checkpoints->has_copy_alone)
        order->saving = mn_pending_saving(checkpoints->pending, member - training->map->members);
}
