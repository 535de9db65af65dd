#include "scheduler/shard_map.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"

struct mn_shard_map *mn_shard_map_new(const struct mn_shard_map_config *config) {
    uint32_t servers = config->spec->servers, chunks = config->layout->chunk_count;
    struct mn_shard_map *map = mn_alloc(1, sizeof *map);
    map->placements = mn_alloc(servers, sizeof *map->placements);
    map->message = (Mn__ShardMap){
        MN_MESSAGE(shard_map),    .generation = config->generation,
        .policy = config->policy, .allow_shared_memory = config->spec->allow_shared_memory,
        .n_servers = servers,     .servers = mn_alloc(servers, sizeof *map->message.servers),
        .n_owners = chunks,       .owners = mn_alloc(chunks, sizeof *map->message.owners)};
    for (uint32_t i = 0; i < servers; i++) {
        struct mn_placement *placement = &map->placements[i];
        placement->spec =
            (Mn__ShardSpec){MN_MESSAGE(shard_spec), config->layout->model, config->policy,
                            .chunks = mn_alloc(chunks / servers + 1, sizeof(uint32_t))};
        placement->order = (Mn__ShardOrder){MN_MESSAGE(shard_order), config->job,
                                            config->generation, &placement->spec};
        placement->address = (Mn__ServerAddress){MN_MESSAGE(server_address), config->servers[i]->id,
                                                 mn_copy_text(config->servers[i]->address)};
        map->message.servers[i] = &placement->address;
        /* Chunks are of one size, so dealing them in turn makes equal shards, and spreads each
         * layer's push over all the servers. */
        for (uint32_t chunk = i; chunk < chunks; chunk += servers) {
            placement->spec.chunks[placement->spec.n_chunks++] = chunk;
            map->message.owners[chunk] = i;
        }
    }
    return map;
}

void mn_shard_map_free(struct mn_shard_map *map) {
    if (!map) return;
    for (size_t i = 0; i < map->message.n_servers; i++) {
        free(map->placements[i].spec.chunks);
        free(map->placements[i].address.address);
    }
    free(map->message.servers);
    free(map->message.owners);
    free(map->placements);
    free(map);
}

bool mn_shard_map_is_ready(const struct mn_shard_map *map) {
    for (size_t i = 0; i < map->message.n_servers; i++)
        if (map->placements[i].order.spec) return false;
    return true;
}
