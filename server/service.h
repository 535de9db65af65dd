/* What a shard lends, for one generation, to the two services that answer its tasks:
 * dense/dense_service.h and rows/row_service.h. */
#pragma once

#include "lib/transport/region.h"
#include "server/replication/forwarder.h"
#include "server/update_threads.h"

/* The task that has a rank now. */
struct mn_rank {
    uint64_t task, peer;
    struct mn_region *region, *row_region; /* NULL unless it has attached them */
};

struct mn_service_config {
    const struct mn_job_rules *rules;
    const struct mn_held_chunk *chunks;
    uint64_t generation;
    bool is_rebuildable;
    const struct mn_rank *ranks;
    struct mn_forwarder *forwarder;
    struct mn_update_threads *threads; /* may be NULL */
};

/* Fails on a phase (see staging.h) that no correct task would give this push. */
int mn_service_check_phase(const struct mn_service_config *config, Mn__Phase phase,
                           const Mn__Step *step, bool wants_values, struct mn_error *err);
