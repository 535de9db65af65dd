#include "server/memory_shares.h"

#include "lib/base/memory.h"

enum { PROGRAM_BYTES = 24 << 20 };

size_t mn_server_overhead_bytes(size_t memory_bytes) {
    return MN_MIN(memory_bytes / 4, PROGRAM_BYTES) + memory_bytes / 64;
}

static size_t bytes_for_rows(const struct mn_memory_claims *claims) {
    size_t bytes = claims->memory_bytes - mn_server_overhead_bytes(claims->memory_bytes), least = 0;
    for (size_t i = 0; i < claims->count; i++) {
        const struct mn_memory_claim *claim = claims->at(claims->context, i);
        bytes -= MN_MIN(bytes, claim->fixed_bytes);
        least += claim->least_bytes;
    }
    bytes = MN_MAX(bytes, least);
    return claims->row_memory_bytes ? MN_MIN(bytes, claims->row_memory_bytes) : bytes;
}

/* Each pass serves those that want no more than the level, which raises it for the others. */
size_t mn_memory_share(const struct mn_memory_claims *claims, const struct mn_memory_claim *claim) {
    size_t bytes = bytes_for_rows(claims);
    for (size_t level = 0;;) {
        size_t left = bytes, served = 0, unserved = 0;
        for (size_t i = 0; i < claims->count; i++) {
            size_t wanted = claims->at(claims->context, i)->wanted_bytes;
            unserved += wanted > level;
            served += wanted > 0 && wanted <= level;
            left -= wanted <= level ? wanted : 0;
        }
        if (unserved == 0) return claim->wanted_bytes + left / MN_MAX(served, 1);
        if (left / unserved <= level) return MN_MIN(claim->wanted_bytes, level);
        level = left / unserved;
    }
}

/* A cache may be a little past its share at any time, which the overhead allows for. */
bool mn_memory_is_owed(const struct mn_memory_claims *claims, const struct mn_memory_claim *claim) {
    size_t fixed = 0, used = 0;
    for (size_t i = 0; i < claims->count; i++) {
        const struct mn_memory_claim *each = claims->at(claims->context, i);
        fixed += each->fixed_bytes;
        used += each == claim ? 0 : each->used_bytes;
    }
    size_t slack = mn_server_overhead_bytes(claims->memory_bytes) / 2;
    return used > bytes_for_rows(claims) + slack && fixed + used > claims->memory_bytes - slack;
}
