#include "scheduler/training/shard_map.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/model/chunk_version.h"

struct mn_member *mn_shard_map_member(const struct mn_shard_map *map,
                                      const struct mn_node *server) {
    for (size_t i = 0; i < map->message.n_servers; i++)
        if (map->members[i].server == server) return &map->members[i];
    return NULL;
}

struct mn_shard_map *mn_shard_map_new(const Mn__ShardMap *header, struct mn_holder *holders,
                                      uint32_t chunk_count) {
    size_t places = (size_t)chunk_count * MN_PLACES;
    struct mn_shard_map *map = mn_alloc(1, sizeof *map);
    Mn__ShardMap *message = &map->message;
    *message = *header;
    message->n_holders = message->n_tenures = places;
    message->holders = mn_alloc(places, sizeof *message->holders);
    message->tenures = mn_alloc(places, sizeof *message->tenures);
    map->holders = holders;
    for (size_t i = 0; i < places; i++) {
        struct mn_node *server = holders[i].server;
        assert(i % MN_PLACES != 0 || (server && holders[i].is_complete));
        if (!server) continue;
        if (!mn_shard_map_member(map, server))
            MN_APPEND(map->members, message->n_servers, (struct mn_member){.server = server});
        struct mn_member *member = mn_shard_map_member(map, server);
        member->chunks++;
        message->holders[i] = (uint32_t)(member - map->members) + 1;
        message->tenures[i] = holders[i].tenure;
    }
    message->servers = mn_alloc(message->n_servers, sizeof *message->servers);
    for (size_t i = 0; i < message->n_servers; i++) {
        struct mn_member *member = &map->members[i];
        member->address =
            (Mn__ServerAddress){MN_MESSAGE(server_address), .node = member->server->record.id,
                                .address = member->server->record.address};
        message->servers[i] = &member->address;
        member->server->load++;
        member->server->chunks += member->chunks;
    }
    mn_shard_map_order_members(map);
    return map;
}

void mn_shard_map_free(struct mn_shard_map *map) {
    if (!map) return;
    for (size_t i = 0; i < map->message.n_servers; i++) {
        mn_message_free(map->members[i].versions[MN_SURVEY]);
        mn_message_free(map->members[i].versions[MN_SNAPSHOT]);
        assert(map->members[i].server->load > 0);
        map->members[i].server->load--;
        map->members[i].server->booked_bytes -= map->members[i].booked_bytes;
        map->members[i].server->chunks -= map->members[i].chunks;
        map->members[i].server->needs_orders = true;
    }
    free(map->message.servers);
    free(map->message.holders);
    free(map->message.tenures);
    free(map->members);
    free(map->holders);
    free(map);
}

const Mn__ShardState *mn_shard_map_state(const struct mn_shard_map *map,
                                         const struct mn_member *member, uint64_t job) {
    const Mn__ServerReport *report = member->server->report;
    for (size_t i = 0; report && i < report->n_shards; i++)
        if (report->shards[i]->job == job &&
            report->shards[i]->generation == map->message.generation)
            return report->shards[i];
    return NULL;
}

void mn_shard_map_order_members(const struct mn_shard_map *map) {
    for (size_t i = 0; i < map->message.n_servers; i++) map->members[i].server->needs_orders = true;
}

bool mn_shard_map_is_ready(const struct mn_shard_map *map) {
    for (size_t i = 0; i < map->message.n_servers; i++)
        if (!map->members[i].is_ready) return false;
    return true;
}

bool mn_shard_map_is_synced(const struct mn_shard_map *map) {
    for (size_t i = 0; i < map->message.n_servers; i++)
        if (!map->members[i].is_synced) return false;
    return true;
}

/* Each member lists the chunks that it leads, in rising order. */
Mn__ChunkVersions *mn_shard_map_versions(const struct mn_shard_map *map, enum mn_listing listing) {
    const Mn__ShardMap *message = &map->message;
    for (size_t i = 0; i < message->n_servers; i++)
        if (!map->members[i].versions[listing]) return NULL;
    Mn__ChunkVersions *all = mn_chunk_versions_new();
    size_t *seen = mn_alloc(message->n_servers, sizeof *seen);
    for (size_t place = 0; all && place < message->n_holders; place += MN_PLACES) {
        size_t i = message->holders[place] - 1;
        const Mn__ChunkVersion *version =
            mn_chunk_versions_at(map->members[i].versions[listing], seen[i]++);
        if (version) {
            mn_chunk_versions_add(all, version);
        } else {
            mn_message_free(all);
            all = NULL;
        }
    }
    if (all) mn_chunk_versions_close(all);
    free(seen);
    return all;
}
