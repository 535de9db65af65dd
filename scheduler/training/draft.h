/* A checkpoint that is being written. Each primary's chunks form a part, which two servers write to
 * their disks from the copies that a cut or a snapshot has left, while training goes on. */
#pragma once

#include "lib/model/layout.h"
#include "scheduler/training/manifest.h"
#include "scheduler/training/shard_map.h"

struct mn_draft;

/* The map outlives the draft. */
struct mn_draft_config {
    uint64_t job, id, iteration;
    const struct mn_layout *layout;
    const struct mn_shard_map *map;
    const Mn__Checkpoint *newest; /* that it may build on; or NULL */
    Mn__ChunkVersions *versions;  /* of the snapshot, taken over; NULL for a cut */
};

struct mn_draft *mn_draft_new(const struct mn_draft_config *config, const struct mn_roster *roster);
void mn_draft_free(struct mn_draft *draft);

const Mn__Checkpoint *mn_draft_manifest(const struct mn_draft *draft);

/* Once every keeper has answered or died, it stands if each part has one copy. `*failure` is then
 * NULL or one keeper's, and lasts until that server reports again. */
enum mn_draft_outcome { MN_DRAFT_PENDING, MN_DRAFT_WHOLE, MN_DRAFT_FAILED };
enum mn_draft_outcome mn_draft_settle(struct mn_draft *draft, const char **failure);

/* What a keeper is to write, and what the primary of `member` still has to keep for its keepers.
 * Both borrow from the draft. */
void mn_draft_order_keeper(struct mn_draft *draft, const struct mn_node *server,
                           Mn__ServerOrders *orders);
Mn__Saving *mn_draft_saving(struct mn_draft *draft, size_t member);
