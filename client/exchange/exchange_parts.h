/* What the files behind exchange.h share. */
#pragma once

#include "client/exchange/exchange.h"

struct chunk {
    uint64_t request; /* 0 unless an answer is awaited */
    uint64_t version; /* of the weights held */
    size_t in_flight_bytes;
    bool needs_acknowledgement, needs_values, is_queued, has_norm;
    double squared_norm;
};

struct server {
    const Mn__ServerAddress *address;
    bool is_attached, is_shared;
    uint32_t *queue; /* a heap, with room for all of its chunks */
    size_t capacity, queued;
    size_t awaited, in_flight_bytes;
    int64_t resend_at_ms, patience_ms;
};

struct mn_exchange {
    struct mn_exchange_config config;
    Mn__ShardMap *map;
    struct chunk *chunks;
    struct server *servers;
    uint64_t latest_request;

    struct mn_exchange_state state;
    bool is_store, is_offer, overwrites, is_push, is_pull;
    uint32_t plane;
    float *values;
    uint64_t ticket;
    Mn__Step *step;
    Mn__Pull pull;
    uint32_t norm_count;
};

static inline struct server *owner_of(const struct mn_exchange *exchange, uint32_t index) {
    return &exchange->servers[exchange->map->holders[(size_t)index * MN_PLACES] - 1];
}

static inline void leave_window(struct mn_exchange *exchange, uint32_t index) {
    owner_of(exchange, index)->in_flight_bytes -= exchange->chunks[index].in_flight_bytes;
    exchange->chunks[index].in_flight_bytes = 0;
}

static inline void stop_awaiting(struct mn_exchange *exchange, uint32_t index) {
    leave_window(exchange, index);
    owner_of(exchange, index)->awaited -= exchange->chunks[index].request != 0;
    exchange->chunks[index].request = 0;
}

static inline void requeue_awaited(struct mn_exchange *exchange, const struct server *server) {
    for (uint32_t index = 0; index < exchange->config.layout->dense_chunk_count; index++)
        if (exchange->chunks[index].request && (!server || owner_of(exchange, index) == server))
            mn_exchange_release(exchange, index);
}
