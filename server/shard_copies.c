/* What a shard tells the scheduler of its chunks' tickets, and the copies that checkpoints read. */
#include "lib/base/memory.h"
#include "server/shard_parts.h"

static Mn__ChunkVersions *describe_chunks(const struct mn_shard *shard, enum mn_ticket_set set) {
    Mn__ChunkVersions *versions = mn_chunk_versions_new();
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++) {
        const struct mn_held_chunk *held = &shard->chunks[chunk];
        if (!held->requests) continue;
        struct mn_chunk_version version;
        if (held->chunk)
            mn_chunk_describe(held->chunk, set, &version);
        else
            mn_row_chunk_describe(held->rows, set, &version);
        version.generation = shard->generation;
        Mn__ChunkVersion message = mn_chunk_version_message(&version);
        mn_chunk_versions_add(versions, &message);
    }
    mn_chunk_versions_close(versions);
    return versions;
}

Mn__ChunkVersions *mn_shard_survey(const struct mn_shard *shard) {
    if (shard->restore || !mn_forwarder_is_drained(shard->forwarder)) return NULL;
    return describe_chunks(shard, MN_TICKETS_TAKEN);
}

/* Followers take no part: if this server dies, the checkpoint is given up and taken again. */
void mn_shard_snapshot(struct mn_shard *shard, uint64_t checkpoint) {
    if (checkpoint == shard->snapshot || (checkpoint && (shard->restore || shard->failure))) return;
    mn_message_free(shard->snapshot_versions);
    shard->snapshot_versions = NULL;
    shard->snapshot = checkpoint;
    shard->is_snapshot_whole = checkpoint != 0;
    if (!checkpoint) return;
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++) {
        const struct mn_held_chunk *held = &shard->chunks[chunk];
        if (held->requests && held->chunk) mn_chunk_snapshot(held->chunk);
        if (held->requests && held->rows) mn_row_chunk_snapshot(held->rows);
    }
    shard->snapshot_versions = describe_chunks(shard, MN_TICKETS_APPLIED);
}

uint64_t mn_shard_copy_for(const struct mn_shard *shard, uint64_t checkpoint, uint64_t iteration) {
    return checkpoint && checkpoint == shard->snapshot ? MN_ANY_COPY : iteration;
}

void *mn_shard_fetch(struct mn_shard *shard, uint64_t keeper, const Mn__Fetch *fetch,
                     size_t *bytes) {
    Mn__Fetch wanted = *fetch;
    wanted.iteration = mn_shard_copy_for(shard, fetch->key->checkpoint, fetch->iteration);
    if (fetch->era != shard->era || fetch->chunk >= shard->layout->chunk_count ||
        !shard->chunks[fetch->chunk].requests ||
        (wanted.iteration == MN_ANY_COPY && !shard->is_snapshot_whole))
        return NULL;
    if (shard->chunks[fetch->chunk].rows) return mn_shard_fetch_page(shard, keeper, &wanted, bytes);
    *bytes = mn_layout_chunk_values(shard->layout, fetch->chunk) * sizeof(float);
    const float *values =
        mn_chunk_copied_plane(shard->chunks[fetch->chunk].chunk, wanted.iteration, fetch->plane);
    return values ? mn_copy_bytes(values, *bytes) : NULL;
}
