#include "server/settlement.h"

#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/planted.h"

enum { BYTES_AT_ONCE = 16 << 20 };

struct mn_settlement {
    struct mn_service_config config;
    struct mn_dense_service *dense;
    struct mn_row_service *rows;
    Mn__Settlement *order;
    uint32_t next_chunk;
};

static bool has_name(const uint64_t *names, size_t count, uint64_t name) {
    while (count > 0 && names[count - 1] != name) count--;
    return count > 0;
}

static void add_name(uint64_t **names, size_t *count, uint64_t name) {
    if (!has_name(*names, *count, name)) MN_APPEND(*names, *count, name);
}

/* Rank by rank, so that a name is nearly always the last on its list. */
void mn_settlement_list(const struct mn_job_rules *rules, const struct mn_held_chunk *chunks,
                        Mn__ChunkVersions *survey) {
    for (uint32_t rank = 0; rules->policy->stages_pushes && rank < rules->policy->workers; rank++) {
        for (uint32_t chunk = 0; chunk < rules->layout->chunk_count; chunk++) {
            if (!chunks[chunk].is_led) continue;
            const struct mn_staged *push = mn_staging_entry(chunks[chunk].staging, rank);
            if (push->step)
                add_name(&survey->staged, &survey->n_staged, push->name);
            else if (push->name)
                add_name(&survey->committed, &survey->n_committed, push->name);
        }
    }
}

struct mn_settlement *mn_settlement_new(const struct mn_service_config *config,
                                        struct mn_dense_service *dense, struct mn_row_service *rows,
                                        const Mn__Settlement *order) {
    struct mn_settlement settlement = {*config, dense, rows, .order = mn_message_copy(order)};
    return mn_copy_bytes(&settlement, sizeof settlement);
}

void mn_settlement_free(struct mn_settlement *settlement) {
    if (!settlement) return;
    mn_message_free(settlement->order);
    free(settlement);
}

bool mn_settlement_is_done(const struct mn_settlement *settlement) {
    return settlement->next_chunk == settlement->config.rules->layout->chunk_count;
}

bool mn_settlement_is_due(const struct mn_settlement *settlement) {
    return !mn_settlement_is_done(settlement) &&
           mn_forwarder_is_drained(settlement->config.forwarder);
}

static int settle(struct mn_settlement *settlement, uint32_t chunk, uint32_t rank,
                  struct mn_error *err) {
    const struct mn_held_chunk *held = &settlement->config.chunks[chunk];
    const Mn__Settlement *order = settlement->order;
    uint64_t name = mn_staging_entry(held->staging, rank)->name;
    if (!has_name(order->commits, order->n_commits, name) || MN_PLANTED(settlement_drops_all)) {
        mn_staging_close(held->staging, rank, 0);
        mn_forwarder_record_staged(settlement->config.forwarder, chunk, rank);
        return MN_OK;
    }
    if (held->rows) return mn_row_service_commit(settlement->rows, chunk, rank, err);
    mn_dense_service_commit(settlement->dense, chunk, rank);
    return MN_OK;
}

int mn_settlement_advance(struct mn_settlement *settlement, struct mn_error *err) {
    const struct mn_service_config *config = &settlement->config;
    for (size_t bytes = 0; bytes < BYTES_AT_ONCE && !mn_settlement_is_done(settlement);) {
        uint32_t chunk = settlement->next_chunk++;
        const struct mn_held_chunk *held = &config->chunks[chunk];
        for (uint32_t rank = 0; held->is_led && rank < config->rules->policy->workers; rank++) {
            const struct mn_staged *push = mn_staging_entry(held->staging, rank);
            if (!push->step) continue;
            bytes += push->bytes;
            MN_TRY(settle(settlement, chunk, rank, err));
        }
    }
    return MN_OK;
}
