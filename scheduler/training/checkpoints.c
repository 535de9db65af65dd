#include "scheduler/training/checkpoints.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/chunk_version.h"
#include "scheduler/jobs/job_parts.h"

enum { KEPT = 3 };

static void order_members(const struct mn_job *job) {
    for (size_t i = 0; i < job->map->message.n_servers; i++)
        job->map->members[i].server->needs_orders = true;
}

static void return_to_idle(struct mn_job *job) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    if (checkpoints->stage == MN_IDLE) return;
    mn_draft_free(checkpoints->draft);
    checkpoints->draft = NULL;
    checkpoints->stage = MN_IDLE;
    checkpoints->has_copy_alone = false;
    if (job->ledger) mn_ledger_release_copy(job->ledger);
    if (!checkpoints->awaits_first) mn_crew_pause(job, 0);
}

void mn_checkpoints_abandon(struct mn_job *job) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    uint64_t iteration;
    bool is_of_cut = checkpoints->stage == MN_IDLE
                         ? job->ledger && mn_ledger_held_copy(job->ledger, &iteration)
                         : !checkpoints->is_snapshot;
    if (is_of_cut && job->saves_done < job->saves_asked) mn_checkpoints_want(checkpoints);
    return_to_idle(job);
}

void mn_checkpoints_forget(struct mn_job *job, uint64_t id) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    size_t count = 0;
    for (size_t i = 0; i < checkpoints->kept_count; i++) {
        if (checkpoints->kept[i]->id == id)
            mn_message_free(checkpoints->kept[i]);
        else
            checkpoints->kept[count++] = checkpoints->kept[i];
    }
    checkpoints->kept_count = count;
    job->is_dirty = true;
}

void mn_checkpoints_retire(struct mn_job *job) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    return_to_idle(job);
    checkpoints->tried = checkpoints->wanted;
    while (checkpoints->kept_count > 1) mn_checkpoints_forget(job, checkpoints->kept[0]->id);
    if (checkpoints->kept_count && !checkpoints->model && job->layout)
        checkpoints->model = mn_message_copy(job->layout->model);
}

void mn_checkpoints_release(struct mn_checkpoints *checkpoints) {
    assert(!checkpoints->draft);
    while (checkpoints->kept_count) mn_message_free(checkpoints->kept[--checkpoints->kept_count]);
    mn_message_free(checkpoints->model);
    free(checkpoints->kept);
    free(checkpoints->failure);
}

bool mn_job_keeps_checkpoint(const struct mn_job *job, uint64_t id) {
    const struct mn_checkpoints *checkpoints = &job->checkpoints;
    for (size_t i = 0; i < checkpoints->kept_count; i++)
        if (mn_manifest_needs(checkpoints->kept[i], id)) return true;
    return checkpoints->draft && mn_manifest_needs(mn_draft_manifest(checkpoints->draft), id);
}

static bool has_keeper(const struct mn_roster *roster) {
    for (size_t i = 0; i < roster->count; i++)
        if (mn_node_has_disk(roster->nodes[i])) return true;
    return false;
}

/* `failure` is NULL if the checkpoint stands. Nobody waits for it any longer, either way. */
static void conclude(struct mn_job *job, const char *failure) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    free(checkpoints->failure);
    checkpoints->failure = mn_copy_text(failure);
    checkpoints->is_possible &= !failure;
    checkpoints->due_ms = MN_NEVER;
    if (checkpoints->is_snapshot) {
        checkpoints->tried = checkpoints->served;
        mn_custody_settle(job, failure ? NULL : mn_checkpoints_newest(checkpoints));
    }
    checkpoints->awaits_first = false;
    return_to_idle(job);
    mn_crew_pause(job, 0);
    job->is_dirty = job->has_news_for_tasks = true;
}

static void begin_writing(struct mn_job *job, uint64_t iteration, Mn__ChunkVersions *versions,
                          const struct mn_job_context *context) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    checkpoints->stage = MN_WRITING;
    checkpoints->draft =
        mn_draft_new(&(struct mn_draft_config){.job = job->id,
                                               .id = checkpoints->id,
                                               .iteration = iteration,
                                               .layout = job->layout,
                                               .map = job->map,
                                               .newest = mn_checkpoints_newest(checkpoints),
                                               .versions = versions},
                     context->roster);
}

static void begin_snapshot(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    if (mn_stored_model_is_awaited(job, context->now_ms)) return;
    checkpoints->is_snapshot = true;
    checkpoints->served = checkpoints->wanted;
    if (!has_keeper(context->roster)) {
        mn_custody_mark(job);
        conclude(job, "no server has a --state folder");
        return;
    }
    /* The first can share a cut's copy, since the chunks have not moved since. */
    if (job->ledger && !mn_ledger_hold_copy(job->ledger) && !checkpoints->awaits_first) return;
    checkpoints->id = ++*context->serial;
    checkpoints->stage = MN_PAUSING;
    mn_crew_pause(job, checkpoints->id);
}

static void advance_pause(struct mn_job *job) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    if (!checkpoints->awaits_first && !mn_custody_is_paused(job)) return;
    if (mn_stored_model_is_changing(job)) return;
    if (job->stored_model.is_torn) {
        checkpoints->served = checkpoints->wanted;
        mn_custody_mark(job);
        conclude(job, "a task was lost halfway through storing its weights");
        return;
    }
    checkpoints->stored_steps = job->stored_model.stored_steps;
    checkpoints->stage = MN_COPYING;
    checkpoints->served = checkpoints->wanted;
    mn_custody_mark(job);
    for (size_t i = 0; i < job->map->message.n_servers; i++) {
        mn_message_free(job->map->members[i].snapshot);
        job->map->members[i].snapshot = NULL;
    }
    order_members(job);
}

static void advance_copy(struct mn_job *job, const struct mn_job_context *context) {
    Mn__ChunkVersions *versions = mn_shard_map_snapshot(job->map);
    if (!versions) return;
    struct mn_version_bounds bounds = mn_chunk_versions_bounds(versions);
    /* A rollback to it would compute a round from mixed weights, and so change the result's bits.
     */
    if (job->policy.is_sync && !job->layout->model->has_own_data && !job->is_ending &&
        bounds.least_iteration != bounds.most_iteration) {
        mn_message_free(versions);
        conclude(job, "a round has reached only some of the model, and waits for a task");
        return;
    }
    if (!job->checkpoints.awaits_first) mn_crew_pause(job, 0);
    begin_writing(job, bounds.least_iteration, versions, context);
}

static void advance_writing(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    const Mn__Checkpoint *manifest = mn_draft_manifest(checkpoints->draft);
    const char *failure;
    enum mn_draft_outcome outcome = mn_draft_settle(checkpoints->draft, &failure);
    if (outcome == MN_DRAFT_PENDING) return;
    bool is_whole = outcome == MN_DRAFT_WHOLE;
    if (!is_whole && !failure) {
        mn_checkpoints_abandon(job); /* its keepers have died, and there may be others */
        return;
    }
    if (failure)
        mn_job_note(job, context, "The checkpoint of iteration %" PRIu64 " %s: %s",
                    manifest->iteration,
                    is_whole ? "has one copy of a part, not two" : "was not written", failure);
    if (is_whole) {
        Mn__Checkpoint *kept = mn_message_copy(manifest);
        kept->has_steps =
            job->stored_model.is_used || (mn_job_counts_pushes(job) && kept->versions);
        if (job->stored_model.is_used)
            kept->steps = checkpoints->stored_steps;
        else if (kept->has_steps)
            kept->steps =
                job->first_iteration + mn_chunk_versions_bounds(kept->versions).least_pushes;
        MN_APPEND(checkpoints->kept, checkpoints->kept_count, kept);
        if (checkpoints->kept_count > KEPT) mn_checkpoints_forget(job, checkpoints->kept[0]->id);
    }
    conclude(job, is_whole ? NULL : failure);
}

static bool gets_copy_alone(const struct mn_job *job) {
    const struct mn_checkpoints *checkpoints = &job->checkpoints;
    if (!checkpoints->draft || checkpoints->has_copy_alone || !job->ledger ||
        job->layout->model->n_tables == 0)
        return false;
    const Mn__Checkpoint *manifest = mn_draft_manifest(checkpoints->draft);
    return mn_ledger_oldest_copy(job->ledger) >
           (manifest->versions ? mn_chunk_versions_bounds(manifest->versions).most_iteration
                               : manifest->iteration);
}

static bool holds_cut(const struct mn_job *job, uint64_t *iteration) {
    return job->checkpoints.stage == MN_IDLE && job->ledger &&
           mn_ledger_held_copy(job->ledger, iteration);
}

static bool is_first_due(const struct mn_job *job) {
    return job->milestones.is_loaded && mn_custody_is_held_up(job);
}

static bool is_due(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    const Mn__Checkpoint *newest = mn_checkpoints_newest(checkpoints);
    uint64_t period_ms = job->spec->checkpoint_period_ms;
    if (period_ms && checkpoints->due_ms == MN_NEVER)
        checkpoints->due_ms = context->now_ms + (int64_t)period_ms;
    if (newest && checkpoints->checked_version != context->roster->version &&
        mn_manifest_has_lost_copies(newest, job->id, context->roster))
        checkpoints->due_ms = context->now_ms;
    checkpoints->checked_version = context->roster->version;
    return context->now_ms >= checkpoints->due_ms && has_keeper(context->roster) &&
           job->iteration > (newest ? newest->iteration : job->first_iteration);
}

static void begin_if_needed(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    uint64_t iteration;
    bool is_wanted = checkpoints->tried < checkpoints->wanted;
    if (holds_cut(job, &iteration)) {
        checkpoints->is_snapshot = false;
        checkpoints->id = ++*context->serial;
        begin_writing(job, iteration, NULL, context);
    } else if (job->is_ending || mn_ledger_has_done_last_cut(job->ledger)) {
        if (is_wanted) begin_snapshot(job, context);
    } else if (checkpoints->awaits_first) {
        if (is_first_due(job)) begin_snapshot(job, context);
    } else if (is_wanted || (job->layout->model->has_own_data && is_due(job, context))) {
        begin_snapshot(job, context);
    } else if (!job->layout->model->has_own_data && is_due(job, context)) {
        mn_ledger_request_copy(job->ledger);
    }
}

void mn_checkpoints_supervise(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    if (!job->ledger && !job->is_ending) return;
    if (job->lost_since_ms != MN_NEVER) mn_checkpoints_abandon(job);
    if (job->lost_since_ms != MN_NEVER || !mn_shard_map_is_ready(job->map)) return;
    checkpoints->is_possible = has_keeper(context->roster) && !checkpoints->failure;

    if (checkpoints->stage == MN_WRITING) advance_writing(job, context);
    if (checkpoints->stage == MN_IDLE) begin_if_needed(job, context);
    if (checkpoints->stage == MN_PAUSING) advance_pause(job);
    if (checkpoints->stage == MN_COPYING) advance_copy(job, context);
    if (gets_copy_alone(job)) {
        checkpoints->has_copy_alone = true;
        order_members(job);
    }
}

bool mn_checkpoints_are_pressing(const struct mn_job *job) {
    const struct mn_checkpoints *checkpoints = &job->checkpoints;
    uint64_t iteration;
    if (!job->ledger || job->milestones.is_finished) return false;
    if (checkpoints->stage != MN_IDLE)
        return checkpoints->stage == MN_PAUSING || gets_copy_alone(job);
    if (checkpoints->awaits_first) return is_first_due(job);
    return checkpoints->tried < checkpoints->wanted || holds_cut(job, &iteration);
}

bool mn_checkpoints_are_owed(const struct mn_job *job) {
    const struct mn_checkpoints *checkpoints = &job->checkpoints;
    uint64_t iteration;
    return checkpoints->tried < checkpoints->wanted || checkpoints->stage != MN_IDLE ||
           holds_cut(job, &iteration);
}

void mn_checkpoints_keep_cut(struct mn_job *job) {
    if (!job->layout->model->has_own_data && !job->checkpoints.awaits_first &&
        job->checkpoints.is_possible)
        mn_ledger_request_copy(job->ledger);
}

void mn_checkpoints_follow_save(struct mn_job *job, uint64_t iteration) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    const Mn__Checkpoint *newest = mn_checkpoints_newest(checkpoints);
    uint64_t held;
    bool has_it = mn_ledger_held_copy(job->ledger, &held)
                      ? held == iteration
                      : newest && newest->iteration == iteration && !checkpoints->failure;
    if (!has_it || job->layout->model->has_own_data) mn_checkpoints_want(checkpoints);
}

void mn_checkpoints_order_server(struct mn_job *job, const struct mn_node *server,
                                 Mn__ServerOrders *orders) {
    if (job->checkpoints.draft) mn_draft_order_keeper(job->checkpoints.draft, server, orders);
}

void mn_checkpoints_order_member(struct mn_job *job, struct mn_member *member) {
    const struct mn_checkpoints *checkpoints = &job->checkpoints;
    member->order.has_snapshot = checkpoints->is_snapshot && checkpoints->stage >= MN_COPYING;
    member->order.snapshot = member->order.has_snapshot ? checkpoints->id : 0;
    if (!job->ledger || job->layout->model->n_tables == 0) return;
    uint64_t held, oldest = mn_ledger_oldest_copy(job->ledger);
    if (!checkpoints->has_copy_alone && mn_ledger_held_copy(job->ledger, &held))
        oldest = MN_MIN(oldest, held);
    if (!checkpoints->has_copy_alone && member->order.has_snapshot) oldest = 0;
    member->order.has_cuts_released_below = true;
    member->order.cuts_released_below = oldest;
    if (checkpoints->has_copy_alone)
        member->order.saving = mn_draft_saving(checkpoints->draft, member - job->map->members);
}
