/* Which servers should hold which chunks. These change an array of MN_PLACES holders for each
 * chunk: its primary, then its followers.
 *
 * Only a complete follower is ever promoted, and when the primary changes the other followers start
 * again from nothing: they may be ahead of the new primary, or behind it. */
#pragma once

#include "scheduler/cluster/roster.h"

struct mn_holder {
    struct mn_node *server; /* NULL for an empty place */
    uint64_t tenure;
    bool is_complete; /* it has all that was ever acknowledged */
};

struct mn_placement_goal {
    struct mn_node **servers;
    size_t server_count;
    uint32_t replicas;
    uint64_t generation;    /* for new tenures */
    const bool *lacks_room; /* NULL, or for each node of the roster */
};

/* Picks up to `wanted` usable servers: those that hold chunks already, unless another is clearly
 * less loaded, and then the least loaded; last, those that lack room. `holders` may be NULL. Free
 * `goal->servers`. */
void mn_placement_choose_servers(const struct mn_roster *roster, const struct mn_holder *holders,
                                 uint32_t chunk_count, size_t wanted,
                                 struct mn_placement_goal *goal);

/* Gives the chunks out in turn, which makes equal shards and spreads each layer over them all. */
void mn_placement_spread(struct mn_holder *holders, uint32_t chunk_count,
                         const struct mn_placement_goal *goal);

/* The fewest complete copies on live servers that any chunk has. */
uint32_t mn_placement_copies(const struct mn_holder *holders, uint32_t chunk_count);

/* Removes the dead, and with `drop_incomplete`, unfinished followers too. Every chunk must have a
 * copy left. This and the next return whether anything changed. */
bool mn_placement_fail_over(struct mn_holder *holders, uint32_t chunk_count, bool drop_incomplete);

/* One step towards equal shards with all their replicas on the goal's servers. A move takes two:
 * add a follower, and once that is complete, promote it. All followers must be complete. */
bool mn_placement_improve(struct mn_holder *holders, uint32_t chunk_count,
                          const struct mn_placement_goal *goal);
