/* A checkpoint that is being written. Each primary's chunks form a part, which two servers write to
 * their disks from the copies that a cut or a snapshot has left, while training goes on. */
#pragma once

#include "scheduler/training/manifest.h"
#include "scheduler/training/training.h"

struct mn_pending;

/* `head` has the id, the iteration and, unless this is of a cut, the snapshot's versions, which are
 * taken over. It may build on `newest`, or NULL. The map must not change while it is pending. */
struct mn_pending *mn_pending_new(const struct mn_training *training, Mn__Checkpoint head,
                                  const Mn__Checkpoint *newest, const struct mn_roster *roster);
void mn_pending_free(struct mn_pending *pending);

const Mn__Checkpoint *mn_pending_manifest(const struct mn_pending *pending);

/* Once every writer has answered or died, it stands if each part has one copy. `*failure` is then
 * NULL or one writer's, and lasts until that server reports again. */
enum mn_pending_outcome { MN_PENDING_OPEN, MN_PENDING_WHOLE, MN_PENDING_FAILED };
enum mn_pending_outcome mn_pending_settle(struct mn_pending *pending, const char **failure);

/* What a writer is to write, and what the primary of `member` still has to keep for its writers.
 * Both borrow from the checkpoint. */
void mn_pending_order_writer(struct mn_pending *pending, const struct mn_node *server,
                             Mn__ServerOrders *orders);
Mn__Saving *mn_pending_saving(struct mn_pending *pending, size_t member);
