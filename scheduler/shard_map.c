#include "scheduler/shard_map.h"

#include <stdlib.h>

#include "base/memory.h"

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
    *message = (Mn__ShardMap){
        MN_MESSAGE(shard_map), header->generation,
        header->era,           header->term,
        header->policy,        header->allow_shared_memory,
        .n_holders = places,   .holders = mn_alloc(places, sizeof *message->holders),
        .n_tenures = places,   .tenures = mn_alloc(places, sizeof *message->tenures)};
    map->holders = holders;
    for (size_t i = 0; i < places; i++) {
        struct mn_node *server = holders[i].server;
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
        member->address = (Mn__ServerAddress){MN_MESSAGE(server_address), member->server->record.id,
                                              member->server->record.address};
        message->servers[i] = &member->address;
        member->server->load++;
        member->server->chunks += member->chunks;
        member->server->needs_orders = true;
    }
    return map;
}

void mn_shard_map_free(struct mn_shard_map *map) {
    if (!map) return;
    for (size_t i = 0; i < map->message.n_servers; i++) {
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

bool mn_shard_map_tickets(const struct mn_shard_map *map, Mn__TicketRange *range) {
    *range = (Mn__TicketRange){MN_MESSAGE(ticket_range), UINT64_MAX, 0};
    for (size_t i = 0; i < map->message.n_servers; i++) {
        if (!map->members[i].has_tickets) return false;
        range->all_taken_below =
            MN_MIN(range->all_taken_below, map->members[i].tickets.all_taken_below);
        range->none_taken_from =
            MN_MAX(range->none_taken_from, map->members[i].tickets.none_taken_from);
    }
    return true;
}
