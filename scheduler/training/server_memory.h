/* Whether the servers have the memory for a job. Its size is known once a task has declared the
 * model, and is reckoned as a server would. Servers have the last word: what one refuses corrects
 * the reckoning, so no placement is tried twice in vain. */
#pragma once

#include "scheduler/jobs/job.h"
#include "scheduler/training/shard_map.h"

/* Starts zeroed. */
struct mn_job_size {
    uint64_t array_bytes; /* of one replica */
    uint64_t row_bytes;   /* likewise, when the servers last said */
    uint64_t extra_bytes; /* over all servers, as refusals have shown */
};

/* For a job with a layout and a policy. */
void mn_memory_measure(struct mn_job *job);

/* Sets `goal->servers`. Those that have the room are preferred, and an era begins on fewer than the
 * job's most if only that many have it. */
void mn_memory_choose_servers(const struct mn_job *job, const struct mn_roster *roster,
                              bool begins_era, struct mn_placement_goal *goal);

enum mn_memory_verdict {
    MN_MEMORY_FREE, /* or there is no server at all */
    MN_MEMORY_TAKEN,
    MN_MEMORY_SHORT, /* even with idle servers */
};

/* For a new era. Unless the memory is free, this gives the job its reason. */
enum mn_memory_verdict mn_memory_judge(struct mn_job *job, const struct mn_roster *roster);

/* Returns whether a running job can begin an era. If not, one that has had no servers yet goes back
 * to the queue, so that it holds no workers; or fails, if no missing server can be the cause. */
bool mn_memory_admit(struct mn_job *job, const struct mn_job_context *context);

/* Counts a new map's shards against their servers, until those say what they hold. */
void mn_memory_book(struct mn_job *job);
void mn_memory_hear(struct mn_job *job, struct mn_member *member, const Mn__ShardState *state);
