#include "lib/model/chunk_version.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

Mn__ChunkVersion mn_chunk_version_message(const struct mn_chunk_version *version) {
    return (Mn__ChunkVersion){MN_MESSAGE(chunk_version),
                              .generation = version->generation,
                              .iteration = version->iteration,
                              .stores = version->stores,
                              .pushes = version->pushes,
                              .has_digest = version->digest != 0,
                              .digest = version->digest,
                              .taken_below = version->taken_below,
                              .n_taken = MN_MIN(version->word_count, MN_TAKEN_WORDS),
                              .taken = (uint64_t *)version->taken};
}

bool mn_chunk_version_read(const Mn__ChunkVersion *message, struct mn_chunk_version *version) {
    if (message->n_taken > MN_TAKEN_WORDS) return false;
    *version = (struct mn_chunk_version){.generation = message->generation,
                                         .iteration = message->iteration,
                                         .stores = message->stores,
                                         .pushes = message->pushes,
                                         .digest = message->digest,
                                         .taken_below = message->taken_below,
                                         .word_count = message->n_taken};
    for (size_t i = 0; i < message->n_taken; i++) version->taken[i] = message->taken[i];
    return true;
}

bool mn_chunk_version_has(const Mn__ChunkVersion *version, uint64_t ticket) {
    if (ticket < version->taken_below) return true;
    uint64_t word = ticket / 64 - version->taken_below / 64;
    return word < version->n_taken && version->taken[word] >> ticket % 64 & 1;
}

uint64_t mn_chunk_version_end(const Mn__ChunkVersion *version) {
    uint64_t end = (version->taken_below / 64 + version->n_taken) * 64;
    while (end > version->taken_below && !mn_chunk_version_has(version, end - 1)) end--;
    return MN_MAX(end, version->taken_below);
}

Mn__ChunkVersions *mn_chunk_versions_new(void) {
    Mn__ChunkVersions *versions = mn_alloc(1, sizeof *versions);
    mn__chunk_versions__init(versions);
    return versions;
}

static bool are_same(const Mn__ChunkVersion *a, const Mn__ChunkVersion *b) {
    return a->generation == b->generation && a->iteration == b->iteration &&
           a->stores == b->stores && a->pushes == b->pushes && a->digest == b->digest &&
           a->taken_below == b->taken_below && a->n_taken == b->n_taken &&
           (a->n_taken == 0 || memcmp(a->taken, b->taken, a->n_taken * sizeof *a->taken) == 0);
}

void mn_chunk_versions_add(Mn__ChunkVersions *versions, const Mn__ChunkVersion *version) {
    uint32_t index = 0;
    while (index < versions->n_distinct && !are_same(versions->distinct[index], version)) index++;
    if (index == versions->n_distinct)
        MN_APPEND(versions->distinct, versions->n_distinct, mn_message_copy(version));
    MN_APPEND(versions->indexes, versions->n_indexes, index);
}

void mn_chunk_versions_close(Mn__ChunkVersions *versions) {
    if (versions->n_distinct > 1) return;
    free(versions->indexes);
    versions->indexes = NULL;
    versions->n_indexes = 0;
}

const Mn__ChunkVersion *mn_chunk_versions_at(const Mn__ChunkVersions *versions, size_t index) {
    if (versions->n_distinct == 1) return versions->distinct[0];
    bool is_there = index < versions->n_indexes && versions->indexes[index] < versions->n_distinct;
    return is_there ? versions->distinct[versions->indexes[index]] : NULL;
}

struct mn_version_bounds mn_chunk_versions_bounds(const Mn__ChunkVersions *versions) {
    struct mn_version_bounds bounds = {
        .least_iteration = UINT64_MAX, .least_pushes = UINT64_MAX, .all_taken_below = UINT64_MAX};
    for (size_t i = 0; i < versions->n_distinct; i++) {
        const Mn__ChunkVersion *version = versions->distinct[i];
        uint64_t end = mn_chunk_version_end(version);
        bounds.least_iteration = MN_MIN(bounds.least_iteration, version->iteration);
        bounds.most_iteration = MN_MAX(bounds.most_iteration, version->iteration);
        bounds.least_pushes = MN_MIN(bounds.least_pushes, version->pushes);
        bounds.all_taken_below = MN_MIN(bounds.all_taken_below, version->taken_below);
        bounds.none_taken_from = MN_MAX(bounds.none_taken_from, end);
        bounds.is_torn |= version->digest != versions->distinct[0]->digest;
    }
    return bounds;
}
