#include "scheduler/training/pending_checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

enum { MAX_CHAIN = 16 };

struct part {
    Mn__PartOrder order;
    Mn__PartKey key;
    Mn__PartSource source;
    struct mn_node *writers[MN_WRITERS];
    Mn__Saving saving;
    uint64_t awaited_writers[MN_WRITERS];
};

struct mn_pending {
    Mn__Checkpoint manifest;
    struct part *parts; /* one for each member of the map; those with no chunks are unused */
    size_t part_count;
};

/* The first that can from `start` on, in the roster's order, which spreads the parts; but one on
 * another host than `first` if there is any. */
static struct mn_node *pick_writer(const struct mn_roster *roster, const struct mn_node *start,
                                   const struct mn_node *first) {
    size_t at = 0;
    while (roster->nodes[at] != start) at++;
    struct mn_node *nearby = NULL;
    for (size_t i = 0; i < roster->count; i++) {
        struct mn_node *node = roster->nodes[(at + i) % roster->count];
        if (node == first || !mn_node_can_write(node)) continue;
        if (!first || strcmp(node->record.host, first->record.host) != 0) return node;
        if (!nearby) nearby = node;
    }
    for (size_t i = 0; i < roster->count && !nearby && !first; i++)
        if (mn_node_has_disk(roster->nodes[i])) nearby = roster->nodes[i];
    return nearby;
}

/* The checkpoint to build on, or NULL if this should have all the rows: when the chain is long, is
 * another job's, has lost copies, or would take twice as long to restore. */
static const Mn__Checkpoint *choose_base(const struct mn_training *training,
                                         const Mn__Checkpoint *newest,
                                         const struct mn_roster *roster) {
    if (training->layout->model->n_tables == 0 || !newest || newest->has_job) return NULL;
    uint64_t changed_bytes = 0;
    for (size_t i = 1; i <= newest->n_bases; i++)
        changed_bytes += mn_checkpoint_link(newest, i)->row_bytes;
    bool is_worn = newest->n_bases + 1 >= MAX_CHAIN ||
                   changed_bytes >= mn_checkpoint_link(newest, 0)->row_bytes;
    if (is_worn) return NULL;
    return mn_manifest_has_lost_copies(newest, training->info->id, roster) ? NULL : newest;
}

static void build_on(Mn__Checkpoint *manifest, const Mn__Checkpoint *base) {
    for (size_t i = 0; i <= base->n_bases; i++) {
        Mn__Checkpoint link = *mn_checkpoint_link(base, i);
        link.n_bases = 0;
        link.versions = NULL;
        MN_APPEND(manifest->bases, manifest->n_bases, mn_message_copy(&link));
    }
}

struct mn_pending *mn_pending_new(const struct mn_training *training, Mn__Checkpoint head,
                                  const Mn__Checkpoint *newest, const struct mn_roster *roster) {
    const Mn__ShardMap *map = &training->map->message;
    const struct mn_layout *layout = training->layout;
    struct mn_pending *pending = mn_alloc(1, sizeof *pending);
    head.n_parts = layout->chunk_count;
    head.parts = mn_alloc(layout->chunk_count, sizeof *head.parts);
    head.has_era = head.has_round_tickets = true;
    head.era = map->era;
    head.round_tickets = map->policy->is_sync ? map->policy->workers : 0;
    pending->manifest = head;
    const Mn__Checkpoint *base = choose_base(training, newest, roster);
    if (base) build_on(&pending->manifest, base);
    pending->part_count = map->n_servers;
    pending->parts = mn_alloc(pending->part_count, sizeof *pending->parts);
    for (uint32_t i = 0; i < pending->part_count; i++) {
        struct part *part = &pending->parts[i];
        part->key = (Mn__PartKey){MN_MESSAGE(part_key), .job = training->info->id,
                                  .checkpoint = head.id, .part = i};
        part->source =
            (Mn__PartSource){MN_MESSAGE(part_source), .part = i, .server = map->servers[i]};
        part->order = (Mn__PartOrder){MN_MESSAGE(part_order),
                                      .key = &part->key,
                                      .era = map->era,
                                      .iteration = head.iteration,
                                      .planes = mn_layout_planes(layout),
                                      .source = &part->source,
                                      .has_first_row_chunk = layout->model->n_tables > 0,
                                      .first_row_chunk = layout->dense_chunk_count,
                                      .has_rows_since = base != NULL,
                                      .rows_since = base ? base->iteration : 0};
    }
    for (uint32_t chunk = 0; chunk < layout->chunk_count; chunk++) {
        uint32_t index = head.parts[chunk] = map->holders[(size_t)chunk * MN_PLACES] - 1;
        struct part *part = &pending->parts[index];
        for (int i = 0; i < MN_WRITERS && part->order.n_chunks == 0; i++) {
            part->writers[i] =
                pick_writer(roster, training->map->members[index].server, part->writers[0]);
            if (part->writers[i]) part->writers[i]->needs_orders = true;
        }
        MN_APPEND(part->order.chunks, part->order.n_chunks, chunk);
    }
    return pending;
}

void mn_pending_free(struct mn_pending *pending) {
    if (!pending) return;
    for (size_t i = 0; i < pending->part_count; i++) free(pending->parts[i].order.chunks);
    for (size_t i = 0; i < pending->manifest.n_bases; i++)
        mn_message_free(pending->manifest.bases[i]);
    mn_message_free(pending->manifest.versions);
    free(pending->manifest.bases);
    free(pending->manifest.parts);
    free(pending->parts);
    free(pending);
}

const Mn__Checkpoint *mn_pending_manifest(const struct mn_pending *pending) {
    return &pending->manifest;
}

enum mn_pending_outcome mn_pending_settle(struct mn_pending *pending, const char **failure) {
    Mn__Checkpoint *manifest = &pending->manifest;
    bool is_whole = true;
    *failure = NULL;
    manifest->files = 0;
    manifest->bytes = manifest->row_bytes = 0;
    for (const struct part *part = pending->parts; part < pending->parts + pending->part_count;
         part++) {
        bool has_copy = part->order.n_chunks == 0;
        for (int i = 0; i < MN_WRITERS; i++) {
            if (!part->writers[i] || part->writers[i]->is_dead) continue;
            const Mn__PartState *state = mn_node_find_part(part->writers[i], &part->key);
            if (!state) return MN_PENDING_OPEN;
            if (state->failure) *failure = state->failure;
            if (state->failure) continue;
            if (!has_copy) manifest->row_bytes += state->row_bytes;
            has_copy = true;
            manifest->files++;
            manifest->bytes += state->bytes;
        }
        is_whole &= has_copy;
    }
    manifest->has_files = manifest->has_bytes = true;
    manifest->has_row_bytes = manifest->row_bytes > 0;
    return is_whole ? MN_PENDING_WHOLE : MN_PENDING_FAILED;
}

void mn_pending_order_writer(struct mn_pending *pending, const struct mn_node *server,
                             Mn__ServerOrders *orders) {
    for (size_t i = 0; i < pending->part_count; i++)
        if (pending->parts[i].writers[0] == server || pending->parts[i].writers[1] == server)
            MN_APPEND(orders->parts, orders->n_parts, &pending->parts[i].order);
}

Mn__Saving *mn_pending_saving(struct mn_pending *pending, size_t member) {
    struct part *part = &pending->parts[member];
    part->saving = (Mn__Saving){MN_MESSAGE(saving),
                                .checkpoint = pending->manifest.id,
                                .iteration = pending->manifest.iteration,
                                .has_rows_since = part->order.has_rows_since,
                                .rows_since = part->order.rows_since,
                                .writers = part->awaited_writers};
    for (int i = 0; i < MN_WRITERS; i++)
        if (part->writers[i] && !part->writers[i]->is_dead &&
            !mn_node_find_part(part->writers[i], &part->key))
            part->awaited_writers[part->saving.n_writers++] = part->writers[i]->record.id;
    return &part->saving;
}
