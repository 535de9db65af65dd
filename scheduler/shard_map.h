/* Which server holds which chunk of one job, in the forms that servers and tasks are sent. */
#pragma once

#include "client/layout.h"
#include "scheduler/roster.h"

struct mn_placement {
    Mn__ShardOrder order; /* its `spec` is NULL once the server has the shard */
    Mn__ShardSpec spec;
    Mn__ServerAddress address;
};

struct mn_shard_map {
    Mn__ShardMap message;
    struct mn_placement *placements; /* one for each server */
};

struct mn_shard_map_config {
    uint64_t job, generation;
    const Mn__JobSpec *spec;
    const struct mn_layout *layout; /* this and the policy outlive the map */
    Mn__Policy *policy;
    struct mn_node *const *servers;
};

struct mn_shard_map *mn_shard_map_new(const struct mn_shard_map_config *config);
void mn_shard_map_free(struct mn_shard_map *map);

/* Whether every server has its shard. */
bool mn_shard_map_is_ready(const struct mn_shard_map *map);
