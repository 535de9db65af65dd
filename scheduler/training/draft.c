#include "scheduler/training/draft.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

enum { MAX_CHAIN = 16 };

struct part {
    Mn__PartOrder order;
    Mn__PartKey key;
    Mn__PartSource source;
    struct mn_node *keepers[MN_KEEPERS];
    Mn__Saving saving;
    uint64_t awaited_keepers[MN_KEEPERS];
};

struct mn_draft {
    Mn__Checkpoint manifest;
    struct part *parts; /* one for each member of the map; those with no chunks are unused */
    size_t part_count;
};

/* The first that can from `start` on, in the roster's order, which spreads the parts; but one on
 * another host than `first` if there is any. */
static struct mn_node *pick_keeper(const struct mn_roster *roster, const struct mn_node *start,
                                   const struct mn_node *first) {
    size_t at = 0;
    while (roster->nodes[at] != start) at++;
    struct mn_node *nearby = NULL;
    for (size_t i = 0; i < roster->count; i++) {
        struct mn_node *node = roster->nodes[(at + i) % roster->count];
        if (node == first || !mn_node_can_keep(node)) continue;
        if (!first || strcmp(node->record.host, first->record.host) != 0) return node;
        if (!nearby) nearby = node;
    }
    for (size_t i = 0; i < roster->count && !nearby && !first; i++)
        if (mn_node_has_disk(roster->nodes[i])) nearby = roster->nodes[i];
    return nearby;
}

/* The checkpoint to build on, or NULL if this should have all the rows: when the chain is long, is
 * another job's, has lost copies, or would take twice as long to restore. */
static const Mn__Checkpoint *choose_base(const struct mn_draft_config *config,
                                         const struct mn_roster *roster) {
    const Mn__Checkpoint *newest = config->newest;
    if (config->layout->model->n_tables == 0 || !newest || newest->has_job) return NULL;
    uint64_t changed_bytes = 0;
    for (size_t i = 1; i <= newest->n_bases; i++)
        changed_bytes += mn_checkpoint_link(newest, i)->row_bytes;
    bool is_worn = newest->n_bases + 1 >= MAX_CHAIN ||
                   changed_bytes >= mn_checkpoint_link(newest, 0)->row_bytes;
    return is_worn || mn_manifest_has_lost_copies(newest, config->job, roster) ? NULL : newest;
}

static void build_on(Mn__Checkpoint *manifest, const Mn__Checkpoint *base) {
    for (size_t i = 0; i <= base->n_bases; i++) {
        Mn__Checkpoint link = *mn_checkpoint_link(base, i);
        link.n_bases = 0;
        link.versions = NULL;
        MN_APPEND(manifest->bases, manifest->n_bases, mn_message_copy(&link));
    }
}

struct mn_draft *mn_draft_new(const struct mn_draft_config *config,
                              const struct mn_roster *roster) {
    const Mn__ShardMap *map = &config->map->message;
    const struct mn_layout *layout = config->layout;
    struct mn_draft *draft = mn_alloc(1, sizeof *draft);
    draft->manifest =
        (Mn__Checkpoint){MN_MESSAGE(checkpoint),
                         .id = config->id,
                         .iteration = config->iteration,
                         .n_parts = layout->chunk_count,
                         .parts = mn_alloc(layout->chunk_count, sizeof(uint32_t)),
                         .versions = config->versions,
                         .has_round_tickets = true,
                         .round_tickets = map->policy->is_sync ? map->policy->workers : 0};
    const Mn__Checkpoint *base = choose_base(config, roster);
    if (base) build_on(&draft->manifest, base);
    draft->part_count = map->n_servers;
    draft->parts = mn_alloc(draft->part_count, sizeof *draft->parts);
    for (uint32_t i = 0; i < draft->part_count; i++) {
        struct part *part = &draft->parts[i];
        part->key = (Mn__PartKey){MN_MESSAGE(part_key), .job = config->job,
                                  .checkpoint = config->id, .part = i};
        part->source =
            (Mn__PartSource){MN_MESSAGE(part_source), .part = i, .server = map->servers[i]};
        part->order = (Mn__PartOrder){MN_MESSAGE(part_order),
                                      .key = &part->key,
                                      .era = map->era,
                                      .iteration = config->iteration,
                                      .planes = mn_layout_planes(layout),
                                      .source = &part->source,
                                      .has_first_row_chunk = layout->model->n_tables > 0,
                                      .first_row_chunk = layout->dense_chunk_count,
                                      .has_rows_since = base != NULL,
                                      .rows_since = base ? base->iteration : 0};
    }
    for (uint32_t chunk = 0; chunk < layout->chunk_count; chunk++) {
        uint32_t index = draft->manifest.parts[chunk] = map->holders[(size_t)chunk * MN_PLACES] - 1;
        struct part *part = &draft->parts[index];
        for (int i = 0; i < MN_KEEPERS && part->order.n_chunks == 0; i++) {
            part->keepers[i] =
                pick_keeper(roster, config->map->members[index].server, part->keepers[0]);
            if (part->keepers[i]) part->keepers[i]->needs_orders = true;
        }
        MN_APPEND(part->order.chunks, part->order.n_chunks, chunk);
    }
    return draft;
}

void mn_draft_free(struct mn_draft *draft) {
    if (!draft) return;
    for (size_t i = 0; i < draft->part_count; i++) free(draft->parts[i].order.chunks);
    for (size_t i = 0; i < draft->manifest.n_bases; i++) mn_message_free(draft->manifest.bases[i]);
    mn_message_free(draft->manifest.versions);
    free(draft->manifest.bases);
    free(draft->manifest.parts);
    free(draft->parts);
    free(draft);
}

const Mn__Checkpoint *mn_draft_manifest(const struct mn_draft *draft) {
    return &draft->manifest;
}

enum mn_draft_outcome mn_draft_settle(struct mn_draft *draft, const char **failure) {
    Mn__Checkpoint *manifest = &draft->manifest;
    bool is_whole = true;
    *failure = NULL;
    manifest->files = 0;
    manifest->bytes = manifest->row_bytes = 0;
    for (const struct part *part = draft->parts; part < draft->parts + draft->part_count; part++) {
        bool has_copy = part->order.n_chunks == 0;
        for (int i = 0; i < MN_KEEPERS; i++) {
            if (!part->keepers[i] || part->keepers[i]->is_dead) continue;
            const Mn__PartState *state = mn_node_find_part(part->keepers[i], &part->key);
            if (!state) return MN_DRAFT_PENDING;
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
    return is_whole ? MN_DRAFT_WHOLE : MN_DRAFT_FAILED;
}

void mn_draft_order_keeper(struct mn_draft *draft, const struct mn_node *server,
                           Mn__ServerOrders *orders) {
    for (size_t i = 0; i < draft->part_count; i++)
        if (draft->parts[i].keepers[0] == server || draft->parts[i].keepers[1] == server)
            MN_APPEND(orders->parts, orders->n_parts, &draft->parts[i].order);
}

Mn__Saving *mn_draft_saving(struct mn_draft *draft, size_t member) {
    struct part *part = &draft->parts[member];
    part->saving = (Mn__Saving){MN_MESSAGE(saving),
                                .checkpoint = draft->manifest.id,
                                .iteration = draft->manifest.iteration,
                                .has_rows_since = part->order.has_rows_since,
                                .rows_since = part->order.rows_since,
                                .writers = part->awaited_keepers};
    for (int i = 0; i < MN_KEEPERS; i++)
        if (part->keepers[i] && !part->keepers[i]->is_dead &&
            !mn_node_find_part(part->keepers[i], &part->key))
            part->awaited_keepers[part->saving.n_writers++] = part->keepers[i]->record.id;
    return &part->saving;
}
