/* A checkpoint's manifest, and where its parts are.
 *
 * Of tables, most checkpoints have only the rows that have changed since the one before. Each
 * manifest names its whole chain, whose parts stay for as long as a kept checkpoint needs them. */
#pragma once

#include "lib/model/checkpoint_chain.h"
#include "scheduler/cluster/roster.h"

enum { MN_WRITERS = 2 /* of each part */ };

/* In the calls below, `job` is the one whose record holds the manifest. */

bool mn_manifest_needs(const Mn__Checkpoint *checkpoint, uint64_t id);

/* That were written for its whole chain. */
size_t mn_manifest_files(const Mn__Checkpoint *checkpoint);
uint64_t mn_manifest_bytes(const Mn__Checkpoint *checkpoint);

/* A server that is being drained is a last resort: its disk outlasts it, but may be out of reach.
 */
bool mn_node_has_disk(const struct mn_node *node);
bool mn_node_can_write(const struct mn_node *node);

/* NULL unless the server has that part, or has failed to write it. */
const Mn__PartState *mn_node_find_part(const struct mn_node *server, const Mn__PartKey *key);

/* Whether a part has fewer copies on lasting servers than a new checkpoint would give it. */
bool mn_manifest_has_lost_copies(const Mn__Checkpoint *checkpoint, uint64_t job,
                                 const struct mn_roster *roster);

/* How to read it, to be freed with mn_message_free; or NULL if a part is on no live server. */
Mn__Restore *mn_manifest_locate(Mn__Checkpoint *checkpoint, const Mn__Model *model, uint64_t job,
                                const struct mn_roster *roster);

/* Readies another job's checkpoint for one that goes on from it. `before` is the model that it
 * holds. Fails, naming the difference, if the new job cannot use it. */
int mn_manifest_adapt(Mn__Checkpoint *checkpoint, const Mn__Model *before, const Mn__Model *model,
                      const Mn__Policy *policy, struct mn_error *err);
