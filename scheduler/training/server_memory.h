/* Whether the servers have the memory for a job. Its size is known once a task has declared the
 * model, and is reckoned as a server would. Servers have the last word: what one refuses corrects
 * the reckoning, so no placement is tried twice in vain. */
#pragma once

#include "scheduler/training/training.h"

struct mn_memory {
    struct mn_training *training;
    uint64_t array_bytes; /* of one replica */
    uint64_t row_bytes;   /* likewise, when the servers last said */
    uint64_t extra_bytes; /* over all servers, as refusals have shown */
};

/* For a job with a layout and a policy. */
void mn_memory_measure(struct mn_memory *memory);

/* Sets `goal->servers`. Those that have the room are preferred, and an era begins on fewer than the
 * job's most if only that many have it. */
void mn_memory_choose_servers(const struct mn_memory *memory, const struct mn_roster *roster,
                              bool begins_era, struct mn_placement_goal *goal);

enum mn_memory_verdict {
    MN_MEMORY_FREE, /* or there is no server at all */
    MN_MEMORY_TAKEN,
    MN_MEMORY_SHORT, /* even with idle servers */
};

/* For a new era. Unless the memory is free, this gives the job its reason. */
enum mn_memory_verdict mn_memory_judge(const struct mn_memory *memory,
                                       const struct mn_roster *roster);

/* Whether no missing server can be the cause of the lack. If so, this gives the job its reason. */
bool mn_memory_can_never_fit(const struct mn_memory *memory, const struct mn_job_context *context);

/* Counts a new map's shards against their servers, until those say what they hold. */
void mn_memory_book(struct mn_memory *memory);

/* `lacks_memory`: the server cannot hold its shard, so the era is being given up. */
void mn_memory_hear(struct mn_memory *memory, struct mn_member *member, const Mn__ShardState *state,
                    bool lacks_memory);
