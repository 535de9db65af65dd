/* A job's checkpoints. Each primary's chunks form a part, which two servers write to their disks
 * from the copy that a cut has left, while training goes on. The manifest joins the job's record
 * last, and only then is the oldest checkpoint let go.
 *
 * Of tables, most checkpoints have only the rows that have changed since the one before. Each
 * manifest names its whole chain, whose parts stay for as long as a kept checkpoint needs them. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "scheduler/job_parts.h"

enum { KEPT = 3, KEEPERS = 2, MAX_CHAIN = 16 };

struct part {
    Mn__PartOrder order;
    Mn__PartKey key;
    Mn__PartSource source;
    struct mn_node *keepers[KEEPERS];
    Mn__Saving saving;
    uint64_t awaited_keepers[KEEPERS];
};

struct mn_checkpoint_draft {
    Mn__Checkpoint manifest;
    struct part *parts; /* one for each member of the map; those with no chunks are unused */
    size_t part_count;
    bool has_cut_alone; /* no task will read it again */
};

/* Of its chain, oldest first: the checkpoint itself is number `n_bases`. */
static const Mn__Checkpoint *link_of(const Mn__Checkpoint *checkpoint, size_t index) {
    return index < checkpoint->n_bases ? checkpoint->bases[index] : checkpoint;
}

static const Mn__PartState *reported_part(const struct mn_node *server, const Mn__PartKey *key) {
    for (size_t i = 0; server->report && i < server->report->n_parts; i++) {
        const Mn__PartKey *other = server->report->parts[i]->key;
        if (other->job == key->job && other->checkpoint == key->checkpoint &&
            other->part == key->part)
            return server->report->parts[i];
    }
    return NULL;
}

void mn_checkpoints_abandon_draft(struct mn_job *job) {
    struct mn_checkpoint_draft *draft = job->checkpoints.draft;
    if (!draft) return;
    for (size_t i = 0; i < draft->part_count; i++) free(draft->parts[i].order.chunks);
    for (size_t i = 0; i < draft->manifest.n_bases; i++) mn_message_free(draft->manifest.bases[i]);
    free(draft->manifest.bases);
    free(draft->parts);
    free(draft->manifest.parts);
    free(draft);
    job->checkpoints.draft = NULL;
    if (job->ledger) mn_ledger_release_copy(job->ledger);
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

void mn_checkpoints_release(struct mn_job *job) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    mn_checkpoints_abandon_draft(job);
    while (checkpoints->kept_count) mn_message_free(checkpoints->kept[--checkpoints->kept_count]);
    free(checkpoints->kept);
    checkpoints->kept = NULL;
}

static bool needs(const Mn__Checkpoint *checkpoint, uint64_t id) {
    for (size_t i = 0; i <= checkpoint->n_bases; i++)
        if (link_of(checkpoint, i)->id == id) return true;
    return false;
}

bool mn_job_keeps_checkpoint(const struct mn_job *job, uint64_t checkpoint) {
    for (size_t i = 0; i < job->checkpoints.kept_count; i++)
        if (needs(job->checkpoints.kept[i], checkpoint)) return true;
    return job->checkpoints.draft && needs(&job->checkpoints.draft->manifest, checkpoint);
}

static bool can_keep(const struct mn_node *node) {
    return mn_node_is_usable(node) && node->report && node->report->has_disk;
}

/* The first that can from `start` on, in the roster's order, which spreads the parts; but one on
 * another host than `first` if there is any. */
static struct mn_node *pick_keeper(const struct mn_roster *roster, const struct mn_node *start,
                                   const struct mn_node *first) {
    size_t at = 0;
    while (roster->nodes[at] != start) at++;
    struct mn_node *nearby = NULL;
    for (size_t i = 0; i < roster->count; i++) {
        struct mn_node *node = roster->nodes[(at + i) % roster->count];
        if (node == first || !can_keep(node)) continue;
        if (!first || strcmp(node->record.host, first->record.host) != 0) return node;
        if (!nearby) nearby = node;
    }
    return nearby;
}

/* Whether a part has fewer copies on lasting servers than a new checkpoint would give it. */
static bool lacks_copies(const struct mn_job *job, const Mn__Checkpoint *checkpoint,
                         const struct mn_roster *roster) {
    uint32_t last_part = 0;
    for (size_t chunk = 0; chunk < checkpoint->n_parts; chunk++)
        last_part = MN_MAX(last_part, checkpoint->parts[chunk]);
    for (uint32_t part = 0; part <= last_part; part++) {
        bool is_used = false;
        for (size_t chunk = 0; chunk < checkpoint->n_parts && !is_used; chunk++)
            is_used = checkpoint->parts[chunk] == part;
        Mn__PartKey key = {MN_MESSAGE(part_key), job->id, checkpoint->id, part};
        size_t copies = 0, keepers = 0;
        for (size_t i = 0; is_used && i < roster->count; i++) {
            keepers += can_keep(roster->nodes[i]);
            copies += can_keep(roster->nodes[i]) && reported_part(roster->nodes[i], &key);
        }
        if (copies < MN_MIN(keepers, KEEPERS)) return true;
    }
    return false;
}

static bool has_lost_copies(const struct mn_job *job, const Mn__Checkpoint *checkpoint,
                            const struct mn_roster *roster) {
    for (size_t i = 0; i <= checkpoint->n_bases; i++)
        if (lacks_copies(job, link_of(checkpoint, i), roster)) return true;
    return false;
}

/* The checkpoint that the next can build on, or NULL if that should have all the rows: when the
 * chain is long, has lost copies, or would take twice as long to restore. */
static const Mn__Checkpoint *choose_base(const struct mn_job *job, const struct mn_roster *roster) {
    const struct mn_checkpoints *checkpoints = &job->checkpoints;
    if (job->layout->model->n_tables == 0 || checkpoints->kept_count == 0) return NULL;
    const Mn__Checkpoint *newest = checkpoints->kept[checkpoints->kept_count - 1];
    uint64_t changed_bytes = 0;
    for (size_t i = 1; i <= newest->n_bases; i++) changed_bytes += link_of(newest, i)->row_bytes;
    bool is_worn =
        newest->n_bases + 1 >= MAX_CHAIN || changed_bytes >= link_of(newest, 0)->row_bytes;
    return is_worn || has_lost_copies(job, newest, roster) ? NULL : newest;
}

static void build_on(Mn__Checkpoint *manifest, const Mn__Checkpoint *base) {
    for (size_t i = 0; i <= base->n_bases; i++) {
        Mn__Checkpoint link = *link_of(base, i);
        link.n_bases = 0;
        MN_APPEND(manifest->bases, manifest->n_bases, mn_message_copy(&link));
    }
}

static void begin_draft(struct mn_job *job, uint64_t iteration,
                        const struct mn_job_context *context) {
    const Mn__ShardMap *map = &job->map->message;
    uint32_t chunks = job->layout->chunk_count;
    struct mn_checkpoint_draft *draft = job->checkpoints.draft = mn_alloc(1, sizeof *draft);
    draft->manifest = (Mn__Checkpoint){MN_MESSAGE(checkpoint), ++*context->serial, iteration,
                                       chunks, mn_alloc(chunks, sizeof(uint32_t))};
    const Mn__Checkpoint *base = choose_base(job, context->roster);
    if (base) build_on(&draft->manifest, base);
    draft->part_count = map->n_servers;
    draft->parts = mn_alloc(draft->part_count, sizeof *draft->parts);
    for (uint32_t i = 0; i < draft->part_count; i++) {
        struct part *part = &draft->parts[i];
        part->key = (Mn__PartKey){MN_MESSAGE(part_key), job->id, draft->manifest.id, i};
        part->source = (Mn__PartSource){MN_MESSAGE(part_source), i, map->servers[i]};
        part->order = (Mn__PartOrder){MN_MESSAGE(part_order),
                                      &part->key,
                                      map->era,
                                      iteration,
                                      mn_layout_planes(job->layout),
                                      .source = &part->source,
                                      .has_first_row_chunk = job->layout->model->n_tables > 0,
                                      .first_row_chunk = job->layout->dense_chunk_count,
                                      .has_rows_since = base != NULL,
                                      .rows_since = base ? base->iteration : 0};
    }
    for (uint32_t chunk = 0; chunk < chunks; chunk++) {
        uint32_t index = draft->manifest.parts[chunk] = map->holders[(size_t)chunk * MN_PLACES] - 1;
        struct part *part = &draft->parts[index];
        for (int i = 0; i < KEEPERS && part->order.n_chunks == 0; i++) {
            part->keepers[i] =
                pick_keeper(context->roster, job->map->members[index].server, part->keepers[0]);
            if (part->keepers[i]) part->keepers[i]->needs_orders = true;
        }
        MN_APPEND(part->order.chunks, part->order.n_chunks, chunk);
    }
}

/* Once every keeper has answered or died, a checkpoint stands if each part has one copy. */
static void settle_draft(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    const struct mn_checkpoint_draft *draft = checkpoints->draft;
    const char *failure = NULL;
    bool is_whole = true;
    uint32_t files = 0;
    uint64_t row_bytes = 0;
    for (const struct part *part = draft->parts; part < draft->parts + draft->part_count; part++) {
        bool has_copy = part->order.n_chunks == 0;
        for (int i = 0; i < KEEPERS; i++) {
            if (!part->keepers[i] || part->keepers[i]->is_dead) continue;
            const Mn__PartState *state = reported_part(part->keepers[i], &part->key);
            if (!state) return;
            if (!has_copy && !state->failure) row_bytes += state->row_bytes;
            has_copy |= !state->failure;
            files += !state->failure;
            if (state->failure) failure = state->failure;
        }
        is_whole &= has_copy;
    }
    if (failure)
        mn_job_note(job, context, "The checkpoint of iteration %" PRIu64 " %s: %s",
                    draft->manifest.iteration,
                    is_whole ? "has one copy of a part, not two" : "was not written", failure);
    if (is_whole) {
        Mn__Checkpoint manifest = draft->manifest;
        manifest.has_files = true;
        manifest.files = files;
        manifest.has_row_bytes = row_bytes > 0;
        manifest.row_bytes = row_bytes;
        MN_APPEND(checkpoints->kept, checkpoints->kept_count, mn_message_copy(&manifest));
        if (checkpoints->kept_count > KEPT) mn_checkpoints_forget(job, checkpoints->kept[0]->id);
        job->is_dirty = true;
    }
    checkpoints->due_ms = MN_NEVER;
    mn_checkpoints_abandon_draft(job);
}

static bool gets_cut_alone(const struct mn_job *job) {
    const struct mn_checkpoint_draft *draft = job->checkpoints.draft;
    return draft && !draft->has_cut_alone && job->layout->model->n_tables > 0 &&
           mn_ledger_oldest_copy(job->ledger) > draft->manifest.iteration;
}

bool mn_checkpoints_are_pressing(const struct mn_job *job) {
    uint64_t iteration;
    if (!job->ledger || job->layout->model->n_tables == 0) return false;
    return job->checkpoints.draft ? gets_cut_alone(job)
                                  : mn_ledger_held_copy(job->ledger, &iteration);
}

void mn_checkpoints_supervise(struct mn_job *job, const struct mn_job_context *context) {
    struct mn_checkpoints *checkpoints = &job->checkpoints;
    if (!job->ledger || job->spec->checkpoint_period_ms == 0) return;
    if (checkpoints->due_ms == MN_NEVER)
        checkpoints->due_ms = context->now_ms + (int64_t)job->spec->checkpoint_period_ms;
    if (job->lost_since_ms != MN_NEVER) mn_checkpoints_abandon_draft(job);
    if (job->lost_since_ms != MN_NEVER || !mn_shard_map_is_ready(job->map)) return;

    const Mn__Checkpoint *newest =
        checkpoints->kept_count ? checkpoints->kept[checkpoints->kept_count - 1] : NULL;
    if (newest && checkpoints->checked_version != context->roster->version &&
        has_lost_copies(job, newest, context->roster))
        checkpoints->due_ms = context->now_ms;
    checkpoints->checked_version = context->roster->version;

    if (gets_cut_alone(job)) {
        checkpoints->draft->has_cut_alone = true;
        for (size_t i = 0; i < job->map->message.n_servers; i++)
            job->map->members[i].server->needs_orders = true;
    }

    uint64_t latest = newest ? newest->iteration : job->first_iteration;
    uint64_t iteration;
    if (checkpoints->draft) {
        settle_draft(job, context);
    } else if (mn_ledger_held_copy(job->ledger, &iteration)) {
        begin_draft(job, iteration, context);
    } else if ((checkpoints->is_wanted || context->now_ms >= checkpoints->due_ms) &&
               job->iteration > latest &&
               pick_keeper(context->roster, job->map->members[0].server, NULL)) {
        mn_ledger_request_copy(job->ledger);
        checkpoints->is_wanted = false;
    }
}

void mn_checkpoints_order_server(struct mn_job *job, const struct mn_node *server,
                                 Mn__ServerOrders *orders) {
    struct mn_checkpoint_draft *draft = job->checkpoints.draft;
    for (size_t i = 0; draft && i < draft->part_count; i++)
        if (draft->parts[i].keepers[0] == server || draft->parts[i].keepers[1] == server)
            MN_APPEND(orders->parts, orders->n_parts, &draft->parts[i].order);
}

void mn_checkpoints_order_member(struct mn_job *job, struct mn_member *member) {
    if (!job->ledger || job->layout->model->n_tables == 0) return;
    struct mn_checkpoint_draft *draft = job->checkpoints.draft;
    bool is_alone = draft && draft->has_cut_alone;
    uint64_t held, oldest = mn_ledger_oldest_copy(job->ledger);
    if (!is_alone && mn_ledger_held_copy(job->ledger, &held)) oldest = MN_MIN(oldest, held);
    member->order.has_cuts_released_below = true;
    member->order.cuts_released_below = oldest;
    if (!is_alone) return;

    struct part *part = &draft->parts[member - job->map->members];
    part->saving = (Mn__Saving){MN_MESSAGE(saving),        draft->manifest.id,
                                draft->manifest.iteration, part->order.has_rows_since,
                                part->order.rows_since,    .keepers = part->awaited_keepers};
    for (int i = 0; i < KEEPERS; i++)
        if (part->keepers[i] && !part->keepers[i]->is_dead &&
            !reported_part(part->keepers[i], &part->key))
            part->awaited_keepers[part->saving.n_keepers++] = part->keepers[i]->record.id;
    member->order.saving = &part->saving;
}

size_t mn_checkpoint_files(const Mn__Checkpoint *checkpoint) {
    size_t files = 0;
    for (size_t i = 0; i <= checkpoint->n_bases; i++) files += link_of(checkpoint, i)->files;
    return files;
}

/* Adds the sources of one link of the chain. Returns whether they have all that is needed of it. */
static bool locate_link(const struct mn_job *job, const Mn__Checkpoint *link,
                        const struct mn_roster *roster, Mn__Restore *restore) {
    bool is_base = link != restore->checkpoint;
    size_t first = restore->n_sources;
    for (size_t i = 0; i < roster->count; i++) {
        const struct mn_node *node = roster->nodes[i];
        for (size_t j = 0; !node->is_dead && node->report && j < node->report->n_parts; j++) {
            const Mn__PartState *state = node->report->parts[j];
            if (state->key->job != job->id || state->key->checkpoint != link->id || state->failure)
                continue;
            Mn__ServerAddress address = {MN_MESSAGE(server_address), node->record.id,
                                         node->record.address};
            Mn__PartSource source = {MN_MESSAGE(part_source), state->key->part, &address, is_base,
                                     link->id};
            MN_APPEND(restore->sources, restore->n_sources, mn_message_copy(&source));
        }
    }
    bool is_whole = true;
    for (size_t chunk = is_base ? job->layout->dense_chunk_count : 0;
         chunk < link->n_parts && is_whole; chunk++) {
        is_whole = false;
        for (size_t i = first; i < restore->n_sources; i++)
            is_whole |= restore->sources[i]->part == link->parts[chunk];
    }
    return is_whole;
}

Mn__Restore *mn_checkpoint_locate(const struct mn_job *job, Mn__Checkpoint *checkpoint,
                                  const struct mn_roster *roster) {
    Mn__Restore restore = {MN_MESSAGE(restore), .checkpoint = checkpoint};
    bool is_whole = true;
    for (size_t i = 0; i <= checkpoint->n_bases && is_whole; i++)
        is_whole = locate_link(job, link_of(checkpoint, i), roster, &restore);
    Mn__Restore *copy = is_whole ? mn_message_copy(&restore) : NULL;
    for (size_t i = 0; i < restore.n_sources; i++) mn_message_free(restore.sources[i]);
    free(restore.sources);
    return copy;
}
