/* One generation of a job's placement: the message that servers and tasks are sent, and what each
 * server has said of it. A map counts towards its servers' loads for as long as it exists. */
#pragma once

#include "scheduler/training/placement.h"

/* Servers list their chunks' versions when asked for a survey, and with each snapshot. */
enum mn_listing { MN_SURVEY, MN_SNAPSHOT, MN_LISTINGS };

struct mn_member {
    struct mn_node *server;
    Mn__ServerAddress address;
    Mn__ShardOrder order;
    uint32_t chunks;
    uint64_t booked_bytes, row_bytes; /* see server_memory.h */
    bool has_adopted, is_ready, is_synced, is_stalled;
    Mn__ChunkVersions *versions[MN_LISTINGS]; /* NULL until it has given them */
};

struct mn_shard_map {
    Mn__ShardMap message;
    struct mn_holder *holders;
    struct mn_member *members; /* as message.servers */
};

/* `header` has the fields that do not depend on the holders, which are taken over. */
struct mn_shard_map *mn_shard_map_new(const Mn__ShardMap *header, struct mn_holder *holders,
                                      uint32_t chunk_count);
void mn_shard_map_free(struct mn_shard_map *map);

struct mn_member *mn_shard_map_member(const struct mn_shard_map *map, const struct mn_node *server);

/* What a member last said of the job's shard in this generation, or NULL. It borrows from the
 * report. */
const Mn__ShardState *mn_shard_map_state(const struct mn_shard_map *map,
                                         const struct mn_member *member, uint64_t job);

/* Has orders sent to every member. */
void mn_shard_map_order_members(const struct mn_shard_map *map);

/* Whether that holds for every member. */
bool mn_shard_map_is_ready(const struct mn_shard_map *map);
bool mn_shard_map_is_synced(const struct mn_shard_map *map);

/* Of all chunks; or NULL until every member has given them. Free them with mn_message_free. */
Mn__ChunkVersions *mn_shard_map_versions(const struct mn_shard_map *map, enum mn_listing listing);
