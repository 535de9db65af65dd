/* What the conversations about dense chunks and about rows share. */
#pragma once

#include "server/shard_parts.h"

int mn_shard_check_sender(const struct mn_shard *shard, const Mn__Sender *sender,
                          struct mn_error *err);
int mn_shard_check_step(const struct mn_shard *shard, uint64_t ticket, const Mn__Step *step,
                        struct mn_error *err);

/* Notes where a checked sender's answers go. NULL for a task that has been replaced. */
struct mn_rank *mn_shard_greet(struct mn_shard *shard, const Mn__Sender *sender, uint64_t peer);
