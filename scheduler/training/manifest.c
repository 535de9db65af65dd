#include "scheduler/training/manifest.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/model/chunk_version.h"
#include "lib/model/declaration.h"

bool mn_manifest_needs(const Mn__Checkpoint *checkpoint, uint64_t id) {
    for (size_t i = 0; i <= checkpoint->n_bases; i++)
        if (mn_checkpoint_link(checkpoint, i)->id == id) return true;
    return false;
}

size_t mn_manifest_files(const Mn__Checkpoint *checkpoint) {
    size_t files = 0;
    for (size_t i = 0; i <= checkpoint->n_bases; i++)
        files += mn_checkpoint_link(checkpoint, i)->files;
    return files;
}

uint64_t mn_manifest_bytes(const Mn__Checkpoint *checkpoint) {
    uint64_t bytes = 0;
    for (size_t i = 0; i <= checkpoint->n_bases; i++)
        bytes += mn_checkpoint_link(checkpoint, i)->bytes;
    return bytes;
}

bool mn_node_has_disk(const struct mn_node *node) {
    return !node->is_dead && node->report && node->report->has_disk;
}

bool mn_node_can_write(const struct mn_node *node) {
    return mn_node_is_usable(node) && mn_node_has_disk(node);
}

const Mn__PartState *mn_node_find_part(const struct mn_node *server, const Mn__PartKey *key) {
    for (size_t i = 0; server->parts && i < server->parts->n_parts; i++) {
        const Mn__PartKey *other = server->parts->parts[i]->key;
        if (other->job == key->job && other->checkpoint == key->checkpoint &&
            other->part == key->part)
            return server->parts->parts[i];
    }
    return NULL;
}

static bool lacks_copies(const Mn__Checkpoint *link, uint64_t owner,
                         const struct mn_roster *roster) {
    uint32_t last_part = 0;
    for (size_t chunk = 0; chunk < link->n_parts; chunk++)
        last_part = MN_MAX(last_part, link->parts[chunk]);
    for (uint32_t part = 0; part <= last_part; part++) {
        bool is_used = false;
        for (size_t chunk = 0; chunk < link->n_parts && !is_used; chunk++)
            is_used = link->parts[chunk] == part;
        Mn__PartKey key = {MN_MESSAGE(part_key), .job = owner, .checkpoint = link->id,
                           .part = part};
        size_t copies = 0, writers = 0;
        for (size_t i = 0; is_used && i < roster->count; i++) {
            if (!mn_node_can_write(roster->nodes[i])) continue;
            writers++;
            copies += mn_node_find_part(roster->nodes[i], &key) != NULL;
        }
        if (copies < MN_MIN(writers, MN_WRITERS)) return true;
    }
    return false;
}

bool mn_manifest_has_lost_copies(const Mn__Checkpoint *checkpoint, uint64_t job,
                                 const struct mn_roster *roster) {
    for (size_t i = 0; i <= checkpoint->n_bases; i++)
        if (lacks_copies(mn_checkpoint_link(checkpoint, i), mn_checkpoint_owner(checkpoint, job),
                         roster))
            return true;
    return false;
}

/* Adds the link's sources. Returns whether they have all its parts; of a base, those with rows. */
static bool locate_link(const Mn__Checkpoint *link, uint32_t row_chunks, uint64_t owner,
                        const struct mn_roster *roster, Mn__Restore *restore) {
    bool is_base = link != restore->checkpoint;
    size_t first = restore->n_sources;
    for (size_t i = 0; i < roster->count; i++) {
        const struct mn_node *node = roster->nodes[i];
        for (size_t j = 0; !node->is_dead && node->parts && j < node->parts->n_parts; j++) {
            const Mn__PartState *state = node->parts->parts[j];
            if (state->key->job != owner || state->key->checkpoint != link->id || state->failure)
                continue;
            Mn__ServerAddress address = {MN_MESSAGE(server_address), .node = node->record.id,
                                         .address = node->record.address};
            Mn__PartSource source = {MN_MESSAGE(part_source), .part = state->key->part,
                                     .server = &address, .has_checkpoint = is_base,
                                     .checkpoint = link->id};
            MN_APPEND(restore->sources, restore->n_sources, mn_message_copy(&source));
        }
    }
    bool is_whole = true;
    for (size_t chunk = is_base ? link->n_parts - row_chunks : 0; chunk < link->n_parts && is_whole;
         chunk++) {
        is_whole = false;
        for (size_t i = first; i < restore->n_sources; i++)
            is_whole |= restore->sources[i]->part == link->parts[chunk];
    }
    return is_whole;
}

Mn__Restore *mn_manifest_locate(Mn__Checkpoint *checkpoint, const Mn__Model *model, uint64_t job,
                                const struct mn_roster *roster) {
    Mn__Restore restore = {MN_MESSAGE(restore), .checkpoint = checkpoint};
    bool is_whole = true;
    for (size_t i = 0; i <= checkpoint->n_bases && is_whole; i++)
        is_whole = locate_link(mn_checkpoint_link(checkpoint, i), mn_model_row_chunks(model),
                               mn_checkpoint_owner(checkpoint, job), roster, &restore);
    Mn__Restore *copy = is_whole ? mn_message_copy(&restore) : NULL;
    for (size_t i = 0; i < restore.n_sources; i++) mn_message_free(restore.sources[i]);
    free(restore.sources);
    return copy;
}

/* A job may go on for longer, with other cuts and another codec. */
static int check_model(const Mn__Model *before, const Mn__Model *model, struct mn_error *err) {
    Mn__Model alike = *model;
    alike.end_iteration = before->end_iteration;
    alike.n_cut_periods = before->n_cut_periods;
    alike.cut_periods = before->cut_periods;
    alike.cut_at_start = before->cut_at_start;
    alike.codec = before->codec;
    if (mn_declaration_compare(before, &alike, err) == MN_OK) return MN_OK;
    mn_error_prefix(err, "the checkpoint to go on from is of another model");
    return err->code = MN_EINVAL;
}

/* With own data tickets are mere numbers, so another kind of job can begin them afresh. */
static void renumber(Mn__Checkpoint *checkpoint, struct mn_version_bounds bounds,
                     uint32_t round_tickets) {
    Mn__ChunkVersion version = {MN_MESSAGE(chunk_version), .iteration = bounds.most_iteration,
                                .pushes = bounds.least_pushes,
                                .taken_below = bounds.most_iteration * MN_MAX(round_tickets, 1)};
    mn_message_free(checkpoint->versions);
    checkpoint->versions = mn_chunk_versions_new();
    mn_chunk_versions_add(checkpoint->versions, &version);
    mn_chunk_versions_close(checkpoint->versions);
    checkpoint->round_tickets = round_tickets;
}

int mn_manifest_adapt(Mn__Checkpoint *checkpoint, const Mn__Model *before, const Mn__Model *model,
                      const Mn__Policy *policy, struct mn_error *err) {
    MN_TRY(check_model(before, model, err));
    uint64_t iteration = checkpoint->iteration, each = MN_MAX(checkpoint->round_tickets, 1);
    struct mn_version_bounds bounds = {iteration, iteration, iteration * each, iteration * each,
                                       .none_taken_from = iteration * each};
    if (checkpoint->versions) bounds = mn_chunk_versions_bounds(checkpoint->versions);
    if ((bounds.none_taken_from + each - 1) / each > model->end_iteration)
        return mn_fail(err, MN_EINVAL,
                       "the checkpoint to go on from is of iteration %" PRIu64
                       ", which is past this job's end at %" PRIu64,
                       iteration, model->end_iteration);
    uint32_t round_tickets = policy->is_sync ? policy->workers : 0;
    if (round_tickets != checkpoint->round_tickets && !model->has_own_data)
        return mn_fail(err, MN_EINVAL,
                       "an iteration would mean other batches than it did for the checkpoint to go "
                       "on from; give the same --consistency, and in sync mode the same --workers");
    if (round_tickets != checkpoint->round_tickets) renumber(checkpoint, bounds, round_tickets);
    /* Generations and digests begin again with each job. */
    for (size_t i = 0; checkpoint->versions && i < checkpoint->versions->n_distinct; i++)
        checkpoint->versions->distinct[i]->generation = checkpoint->versions->distinct[i]->digest =
            0;
    return MN_OK;
}
