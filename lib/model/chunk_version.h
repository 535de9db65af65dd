/* Which changes a chunk's values include. It goes with weights to a task and with a snapshot into a
 * checkpoint, so that a chunk which is made again from either still takes each ticket once. */
#pragma once

#include "proto/message.h"

enum { MN_TAKEN_WORDS = MN_TICKET_SPAN / 64 + 1 };

struct mn_chunk_version {
    uint64_t generation; /* in which the values were read; 0 if they are of no known version */
    uint64_t iteration;
    uint64_t stores;
    uint64_t pushes; /* the tickets that were not no-ops */
    uint64_t
        digest; /* of those that must be whole, in any order: equal on all chunks if they are */
    uint64_t taken_below;
    /* A bit for each later ticket that is taken, from the multiple of 64 at or under that mark. */
    uint64_t word_count, taken[MN_TAKEN_WORDS];
};

/* The message borrows from the version. */
Mn__ChunkVersion mn_chunk_version_message(const struct mn_chunk_version *version);

/* Returns false if the message is malformed. */
bool mn_chunk_version_read(const Mn__ChunkVersion *message, struct mn_chunk_version *version);

bool mn_chunk_version_has(const Mn__ChunkVersion *version, uint64_t ticket);

/* No ticket from the result up is taken. */
uint64_t mn_chunk_version_end(const Mn__ChunkVersion *version);

/* A list grows by one chunk at a time, and is then closed. Free it with mn_message_free. */
Mn__ChunkVersions *mn_chunk_versions_new(void);
void mn_chunk_versions_add(Mn__ChunkVersions *versions, const Mn__ChunkVersion *version);
void mn_chunk_versions_close(Mn__ChunkVersions *versions);

/* What holds over all the chunks of a list that is not empty. */
struct mn_version_bounds {
    uint64_t least_iteration, most_iteration, least_pushes;
    uint64_t all_taken_below, none_taken_from;
    bool is_torn; /* some push that must be whole is on only some of them */
};
struct mn_version_bounds mn_chunk_versions_bounds(const Mn__ChunkVersions *versions);

/* NULL if the list has no such chunk. */
const Mn__ChunkVersion *mn_chunk_versions_at(const Mn__ChunkVersions *versions, size_t index);
